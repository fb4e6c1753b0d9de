"""Recording PyTorch: its own snapshot, and what that leaves out."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ..collector import no_collection
from .capture import CaptureOptions, warn, warn_of_wrapping
from .driver_log import own_calls
from .nvml_watcher import NvmlWatcher

_CONF_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_BY_THE_PROGRAM = ("alloc", "free_requested", "oom")
_SNAPSHOT_TRIES = 5
# PyTorch keeps these when it is given new settings that leave them out. It resets the others.
_LASTING_SETTINGS = re.compile(
    r"(expandable_segments|large_segment_size_mb|per_process_memory_fraction"
    r"|throw_on_cudamalloc_oom):[^,]+"
)
_SETTERS = (
    "_accelerator_setAllocatorSettings",
    "_cuda_cudaCachingAllocator_set_allocator_settings",
)


class TorchCapture:
    def __init__(self, torch: Any, options: CaptureOptions) -> None:
        self._torch, self._options = torch, options
        self._watcher: NvmlWatcher | None = None
        self._originals: dict[str, Any] = {}
        self._empty_caches: list[list[int]] = []
        self._steps: list[list[int]] = []
        self._settings: list[str] = []
        self._settings_changes: list[list[int]] = []
        self._forgotten: dict[int, int] = {}
        self._fractions: dict[int, float] = {}
        self._fractions_at_oom: dict[int, float] = {}
        self._changed_midway: set[int] = set()
        self._late = torch.cuda.is_initialized()
        self._is_attached = hasattr(torch._C, "_cuda_getDeviceCount")
        self._was_recording = self._saw_oom = False
        self._aside: bytes | None = None
        self.before_saving: Callable[[], None] | None = None
        """From someone who sees to it that the peak is not among the events that are lost."""
        if self._is_attached:
            self._wrap("_cuda_setMemoryFraction", self._set_fraction)
            for name in _SETTERS:
                self._wrap(name, self._set_settings)
            # Not at once: a program may yet choose its GPUs or settings, or fork.
            torch.cuda._lazy_call(self._start)

    def _start(self) -> None:
        if not self._is_attached:
            return None
        torch, native = self._torch, self._torch._C
        if torch.__version__ < "2.1":
            return warn(f"torch {torch.__version__} can't be recorded; that takes 2.1 or later")
        if torch.cuda.get_allocator_backend() != "native":
            return warn(
                "PyTorch records nothing with this backend. Record without it, and replay with "
                "--conf backend:cudaMallocAsync"
            )
        self._was_recording = native._cuda_isHistoryEnabled()
        torch.cuda.memory._record_memory_history(
            context="all", stacks="python", max_entries=self._options.max_events
        )
        self._devices = range(native._cuda_getDeviceCount())
        self._watcher = NvmlWatcher(
            self._options.nvml, self._devices_in_use, self._reserved, self._late
        )
        for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
            self._wrap(name, self.empty_cache)
        for name in ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"):
            self._wrap(name, self._reset_counters)
        # The program's own calls would stop the recording or shorten it.
        for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
            self._wrap(name, lambda *_, **__: None)
        native._cuda_attach_out_of_memory_observer(self._on_oom)
        self._options.on_start()
        return None

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(self._torch._C, name, None)
        if original is not None:
            self._originals[name] = original
            setattr(
                self._torch._C, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs)
            )

    def detach(self) -> None:
        self._is_attached = False
        for name, original in self._originals.items():
            setattr(self._torch._C, name, original)
        if self._watcher:
            self._watcher.stop()
            if not self._was_recording:
                self._torch.cuda.memory._record_memory_history(None)

    def _devices_in_use(self) -> list[int]:
        return list(filter(self._torch._C._cuda_hasPrimaryContext, self._devices))

    def _reserved(self, device: int) -> int:
        return int(self._torch._C._cuda_memoryStats(device)["reserved_bytes"]["all"]["current"])

    def note_step(self) -> None:
        if self._watcher:
            self._steps.append(self._event_counts())

    # This name in a stack tells the reader that the program itself asked for the release.
    def empty_cache(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        assert self._watcher is not None
        self._watcher.sample()
        self._empty_caches.append(self._event_counts())
        original(*args, **kwargs)

    def _reset_counters(self, original: Callable[..., None], *args: Any) -> None:
        before = self._event_counts()
        original(*args)
        for device, now in enumerate(self._event_counts()):
            self._forgotten[device] = self._forgotten.get(device, 0) + before[device] - now

    def _set_fraction(self, original: Callable[..., None], fraction: float, device: int) -> None:
        original(fraction, device)
        if fraction == self._fractions.get(device, 1.0):
            return
        if self._watcher and self._event_counts()[device]:
            self._changed_midway.add(device)
        self._fractions[device] = fraction

    def _set_settings(self, original: Callable[[str], None], text: str) -> None:
        original(text)
        before = self._settings[-1] if self._settings else _conf_in_environment()
        kept = _LASTING_SETTINGS.finditer(before.replace(" ", ""))
        parts = (*(each[0] for each in kept if each[1] not in text), text.strip().strip(","))
        counts = self._event_counts() if self._watcher else []
        if any(counts):
            self._settings = self._settings or [before]
            self._settings_changes.append(counts)
        else:
            self._settings = []  # Nothing has been allocated under the earlier ones.
        self._settings.append(",".join(filter(None, parts)))

    def _on_oom(self, device: int, *_: int) -> None:
        # The one that was in force at the last OOM is the one that explains it.
        self._fractions_at_oom[device] = self._fractions.get(device, 1.0)
        if self._is_attached and self._watcher and not self._saw_oom:
            self._saw_oom = True
            self._options.on_first_oom()

    def _event_counts(self) -> list[int]:
        """For each GPU, how many allocations, frees and OOMs there have been."""
        counts = []
        for device in self._devices:
            stats = self._torch._C._cuda_memoryStats(device)
            blocks = stats["allocation"]["all"]
            counted = blocks["allocated"] + blocks["freed"] + stats["num_ooms"]
            counts.append(counted + self._forgotten.get(device, 0))
        return counts

    @no_collection()
    def set_aside(self, is_wanted: bool) -> None:
        """Makes the history up to now the one that is saved, or takes that back."""
        self._aside = pickle.dumps(self._snapshot(is_running=True), 4) if is_wanted else None

    @no_collection()
    def content(self, is_complete: bool) -> bytes | None:
        if self._watcher is None:
            return None
        if self.before_saving:
            self.before_saving()
        if (snapshot := pickle.loads(self._aside) if self._aside else self._snapshot()) is None:
            return None
        snapshot["allocsim"]["is_complete"] = is_complete
        snapshot["allocsim"]["driver_calls"] = own_calls()
        if self._options.amend:
            self._options.amend(snapshot)
        return pickle.dumps(snapshot, protocol=4)

    def _snapshot(self, is_running: bool = False) -> Any:
        assert self._watcher is not None
        self._watcher.sample()
        # Other threads may go on allocating, and the counts must be those of the snapshot. A job
        # that is running would outrun a second try, but PyTorch copies the events first of all.
        for _ in range(_SNAPSHOT_TRIES):
            counts = self._event_counts()
            snapshot = self._torch.cuda.memory._snapshot()
            if is_still := is_running or counts == self._event_counts():
                break
        if not snapshot["segments"] and not any(counts):
            return None
        longest = max(map(len, snapshot["device_traces"]))
        if longest >= self._options.max_events and not self.before_saving:
            warn_of_wrapping(self._options.max_events)
        used = sorted({*self._devices_in_use(), *(d for d in self._devices if counts[d])})
        snapshot["allocsim"] = self._watcher.notes(
            framework="torch",
            is_complete=False,
            version=str(self._torch.__version__),
            conf=_conf_in_environment(),
            settings=self._settings,
            # cuDNN's benchmarking empties the cache from C++.
            sees_every_empty_cache=is_still and not self._torch.backends.cudnn.benchmark,
            devices=[self._about(d, snapshot, counts[d] if is_still else None) for d in used],
        )
        return snapshot

    def _about(self, device: int, snapshot: Any, count: int | None) -> dict[str, Any]:
        assert self._watcher is not None
        card = self._torch.cuda.get_device_properties(device)
        next_events: Any = partial(_next_events, device=device, snapshot=snapshot, count=count)
        return {
            "device": device,
            "name": card.name,
            "total": card.total_memory,
            "memory_fraction": (self._fractions | self._fractions_at_oom).get(device, 1.0),
            "memory_fraction_changed": device in self._changed_midway,
            "rejections": self._torch._C._cuda_memoryStats(device).get("num_oom_rejections", 0),
            "empty_cache": sorted({*next_events(self._empty_caches)} - {None}),
            "steps": sorted({*next_events(self._steps)} - {None}),
            "settings_changes": [event or 0 for event in next_events(self._settings_changes)],
            **self._watcher.about_card(device),
        }


def _conf_in_environment() -> str:
    return next((os.environ[name] for name in _CONF_VARIABLES if name in os.environ), "")


def _next_events(
    moments: list[list[int]], device: int, snapshot: Any, count: int | None
) -> list[int | None]:
    """For each moment, the program's next event. A moment is each GPU's count of events by then.

    The history may have wrapped, so events are counted back from its end. A moment before its
    start gives None.
    """
    if count is None or not moments:
        return []
    events = snapshot["device_traces"][device]
    places = [i for i, event in enumerate(events) if event["action"] in _BY_THE_PROGRAM]
    places.append(len(events))
    since = (count - counts[device] for counts in moments)
    return [places[-1 - number] if 0 <= number < len(places) else None for number in since]
