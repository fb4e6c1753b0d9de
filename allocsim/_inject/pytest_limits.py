"""The marker ``limit_gpu_memory``, on a real GPU or on the virtual one."""

from __future__ import annotations

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import pytest

from .._util.sizes import format_size, parse_memory
from ..errors import InputError
from .record import MAX_EVENTS

NAME, MARKER = "allocsim-limits", "limit_gpu_memory"
_NO_GPU = "limit_gpu_memory needs a GPU; with none, use: allocsim run --gpu NAME -- pytest"
_IN_A_CHILD = "limit_gpu_memory can't see into child processes, to which this test leaves work"
_REQUIRED = "ALLOCSIM_REQUIRE_LIMITS"
_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")


class Limits:
    def __init__(
        self,
        python: str = sys.executable,
        amend: Callable[[Any], None] = lambda _: None,
        others_on_gpu: Callable[[], object] = tuple,
    ) -> None:
        """``python`` has allocsim installed, and ``amend`` finishes a snapshot's stacks.

        ``others_on_gpu`` gives the job's other processes that have used the GPU, if that is known.
        """
        self._python, self._amend, self._others_on_gpu = python, amend, others_on_gpu

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _limit_of(item) is None:
            return
        if not find_spec("torch"):
            _skip(item, "limit_gpu_memory measures PyTorch, which is not installed")
        elif not import_module("torch").cuda.is_available():
            _skip(item, _NO_GPU)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        if (limit := _limit_of(item)) is None:
            return (yield)
        torch = import_module("torch")
        torch.cuda.init()
        _free_leftovers(torch)
        children, others = _childrens_time(), self._others_on_gpu()
        with _history(torch) as has_history, _Peaks(torch) as peaks:
            try:
                outcome = yield
            except pytest.skip.Exception:
                if peaks.highest()[1] <= limit:
                    raise
            device, peak = peaks.highest()
            if peak <= limit:
                has_children = _childrens_time() > children
                if has_children and self._others_on_gpu() != others:
                    pytest.fail(f"{_IN_A_CHILD}. Guard it with allocsim diff", pytrace=False)
                if has_children and not peaks.has_allocated():
                    _fail_if_required(_IN_A_CHILD)
                    pytest.skip(_IN_A_CHILD)
                return outcome
            count = peaks.allocations_since_start(device)
            holders = self._holders(torch, device, count) if has_history else ""
        highest, excess, allowed = map(format_size, (peak, peak - limit, limit))
        where = f" on GPU {device}" * bool(device)
        verdict = f"GPU memory peaked at {highest}{where}, {excess} over the limit of {allowed}"
        pytest.fail(f"{verdict}.\n{holders}".strip(), pytrace=False)

    def _holders(self, torch: Any, device: int, allocations: int) -> str:
        """The lines that held the peak, by the part of the history that the test made."""
        snapshot = torch.cuda.memory._snapshot()
        events = snapshot["device_traces"][device]
        starts = [index for index, event in enumerate(events) if event["action"] == "alloc"]
        if allocations == 0:
            events.clear()
        elif 0 < allocations < len(starts):
            start = starts[-allocations]
            while events[start - 1]["action"] in ("segment_alloc", "segment_map"):
                start -= 1
            del events[:start]
        self._amend(snapshot)
        command = [self._python, "-m", "allocsim.cli.peak_holders", str(device)]
        done = subprocess.run(command, input=pickle.dumps(snapshot), capture_output=True)
        return (done.stdout or done.stderr).decode(errors="replace")


def _limit_of(item: pytest.Item) -> int | None:
    """A test's own markers outrank those of its class or module. Of equals, the lowest counts."""
    found = list(item.iter_markers_with_node(MARKER))
    try:
        return min((_size_in(mark) for node, mark in found if node is found[0][0]), default=None)
    except InputError as error:
        problem = f"{MARKER}: {error}"
    pytest.fail(problem, pytrace=False)


def _size_in(marker: pytest.Mark) -> int:
    sizes = [*marker.args, *marker.kwargs.values()]
    if len(sizes) != 1:
        raise InputError('it takes one size, such as "20 GiB"')
    (size,) = sizes
    return parse_memory(str(int(size) if isinstance(size, float) and size > 1e6 else size))


def _skip(item: pytest.Item, reason: str) -> None:
    """Through a marker, so that the report names the test and not this file."""
    _fail_if_required(reason)
    item.add_marker(pytest.mark.skip(reason))


def _fail_if_required(reason: str) -> None:
    if os.environ.get(_REQUIRED, "") not in ("", "0"):
        pytest.fail(f"{reason} ({_REQUIRED} is set)", pytrace=False)


def _childrens_time() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _free_leftovers(torch: Any) -> None:
    """So that the peak doesn't depend on which tests ran before."""
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)  # The traceback of a failed test holds its tensors.
    gc.collect()
    # A CUDA graph may still use a workspace of cuBLAS's.
    if not any(issubclass(kind, torch.cuda.CUDAGraph) for kind in set(map(type, gc.get_objects()))):
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _history(torch: Any) -> Iterator[bool]:
    """Records call stacks, unless that goes on already. Gives False if the backend can't."""
    is_possible = torch.cuda.get_allocator_backend() == "native"
    is_ours = is_possible and not torch._C._cuda_isHistoryEnabled()
    if is_ours:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=MAX_EVENTS)
    try:
        yield is_possible
    finally:
        if is_ours:
            torch.cuda.memory._record_memory_history(None)


class _Peaks(ExitStack):
    """Each GPU's peak of allocated memory within the block, whatever the test itself resets."""

    def __init__(self, torch: Any) -> None:
        super().__init__()
        self._cuda = torch.cuda
        self._peaks = dict.fromkeys(range(torch.cuda.device_count()), 0)
        for device in self._peaks:
            torch.cuda.reset_peak_memory_stats(device)
        self._counts = list(map(self._allocations, self._peaks))
        for name in filter(vars(torch._C).__contains__, _RESETS):
            reset = self._after_reading(getattr(torch._C, name))
            self.enter_context(mock.patch.object(torch._C, name, reset))

    def _after_reading(self, reset: Callable[..., None]) -> Callable[..., None]:
        def read_and_reset(*arguments: Any) -> None:
            self.highest()
            reset(*arguments)

        return read_and_reset

    def _allocations(self, device: int) -> int:
        return int(self._cuda.memory_stats(device).get("allocation.all.allocated", 0))

    def allocations_since_start(self, device: int) -> int:
        return self._allocations(device) - self._counts[device]

    def has_allocated(self) -> bool:
        return any(map(self.allocations_since_start, self._peaks))

    def highest(self) -> tuple[int, int]:
        """The fullest GPU, and its peak so far."""
        for device, peak in self._peaks.items():
            self._peaks[device] = max(peak, self._cuda.max_memory_allocated(device))
        return max(self._peaks.items(), key=lambda each: each[1])
