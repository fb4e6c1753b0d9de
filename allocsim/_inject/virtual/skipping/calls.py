"""Runs each outermost call of a module, or returns fresh results if it is known to repeat."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch

from .. import backward, compiling, cuda_stubs, variation
from ..journal import note_made_up_results, run_config
from ..length.stop_policy import stop_policy
from ..patching import override
from ..source.tracer import untraced
from ..usage import usage
from ..values import reads
from ..values.host_copies import forget, value_of
from .gradients import Gradients
from .results import Template, describe, differentiable_in
from .skipped_work import TOLERANCE, Graph, skipped_work
from .state import Layout, State, Unprovable, is_users_class, settings, side_effects

_FEWEST_KERNELS = 24  # A smaller call is as quick to run.
_SHORT_JOB = 20_000  # In kernels. So much always runs.
_MOST_KNOWN = 4096
_CALLS_OF_A_LOOP = 3  # A loop may be timed, and its speed is a made-up result too.
# A model that has failed to repeat so often is left alone for a while. A proof that fails is slow.
_MOST_MISSES, _MISSES_OF_A_PROOF, _FIRST_REST = 2048, 256, 64

_call_module = torch.nn.Module.__call__
_address = torch._C._storage_address


@dataclass(eq=False)
class _Known:
    """A call that changed nothing."""

    template: Template
    held: int
    """What it leaves in memory beside its results."""
    live: int
    """The most that was live when it began."""
    stamp: tuple[int, int]
    """The state of the cache, and the generation."""
    reached: set[int] = field(default_factory=set)
    """The results through which a backward pass has gone."""
    gradients: Gradients | None = None


class _Model:
    """What is known of one module's calls."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[bool, bool]] = Counter()
        self.calls = self.largest_input = self.kernels = self.misses = self.resting = 0
        self.next_rest = _FIRST_REST
        self.layout: Layout | None = None
        self.layouts: dict[int, Layout] = {}
        self.known: dict[tuple[Any, ...], _Known] = {}
        self.read_counts: dict[tuple[Any, ...], int] = {}

    def state_of(self, module: Any) -> State:
        state = self.layout and self.layout.read(module)
        if state and self.layouts.get(state.addresses) is self.layout:
            return state
        self.miss(_MISSES_OF_A_PROOF)
        self.layout = Layout(module)
        if (state := self.layout.read(module)) is None:
            raise Unprovable
        self.layout = self.layouts.setdefault(state.addresses, self.layout)
        return state

    def miss(self, weight: int) -> None:
        self.misses += weight
        if self.misses > _MOST_MISSES:
            self.misses, self.resting, self.next_rest = 0, self.next_rest, 2 * self.next_rest


class _Repeats(BaseException):
    """Leaves a call whose remaining work is known."""


class _Thread(threading.local):
    is_inside = False
    call: _Call | None = None
    """The one that may yet turn out to repeat."""


_thread = _Thread()
_models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
_awaiting_backward: weakref.WeakSet[_RealGraph] = weakref.WeakSet()
_reached: set[_RealGraph] = set()


def intercept_calls() -> None:
    @wraps(_call_module)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:  # torch's profiler reads "self".
        if torch.compiler.is_compiling():
            return _call_module(self, *args, **kwargs)
        if _thread.is_inside:
            if _thread.call and not compiling.is_in_compiled_code():
                _thread.call.leave_if_known()
            return _call_module(self, *args, **kwargs)
        if compiling.is_in_compiled_code() or torch._C._current_graph_task_id() != -1:
            return _call_module(self, *args, **kwargs)
        return _call_outermost(self, args, kwargs)

    override(torch.nn.Module, __call__=call)


def _call_outermost(module: Any, args: Any, kwargs: Any) -> Any:
    if type(module).__hash__ is None or not torch.cuda.is_initialized():
        return _call_module(module, *args, **kwargs)
    model = _models.get(module) or _models.setdefault(module, _Model())
    reads.calling_threads.add(threading.current_thread().name)
    model.calls += 1
    if model.calls == _CALLS_OF_A_LOOP:
        note_made_up_results()
    stop_policy().look()
    variation.note_call(model, (*args, *kwargs.values()))
    run = partial(_call_module, module, *args, **kwargs)
    model.resting -= model.resting > 0
    # The parts of the user's own module may repeat where the whole doesn't.
    if model.resting and is_users_class(type(module)) and not module._forward_pre_hooks:
        _make_real()
        return run()
    is_observed = _is_worth_observing(model, module, (*args, *kwargs.values()))
    kernels = cuda_stubs.kernels()
    if model.kernels >= _FEWEST_KERNELS and not model.resting and run_config().skips:
        run = partial(_run_or_skip, model, module, (args, kwargs), run)
    elif model.resting or not model.kernels:
        _make_real()
    _thread.is_inside = True
    try:
        return backward.observing(run) if is_observed else _unobserved(run)
    finally:
        _thread.is_inside, _thread.call = False, None
        model.kernels = max(model.kernels, cuda_stubs.kernels() - kernels, 1)


_unobserved = untraced(backward.not_observing)


def _make_real() -> None:
    if (work := skipped_work()).gradients:
        work.end_stretch()
        work.allocate_gradients()
        work.begin_stretch("a real call")


def _is_worth_observing(model: _Model, module: Any, arguments: tuple[Any, ...]) -> bool:
    """Following lines and labelling nodes would double the time of a step that shows no more."""
    mode = getattr(module, "training", False), torch.is_grad_enabled()
    count = model.counts[mode] = model.counts[mode] + 1
    size = sum(each.numel() for each in arguments if type(each) is torch.Tensor)
    is_largest, model.largest_input = size > model.largest_input, max(size, model.largest_input)
    return is_largest or backward.is_sampled(count)


def _run_or_skip(model: _Model, module: Any, arguments: Any, run: Callable[[], Any]) -> Any:
    work = skipped_work()
    work.calls += 1
    work.is_watching = True
    # Calls on several threads may overlap, and one that is captured must launch its kernels.
    if work.thread != threading.get_ident() or torch.cuda.is_current_stream_capturing():
        work.thread = threading.get_ident()
        work.settle()
    call = None
    with suppress(Unprovable):
        call = _Call(model, module, arguments)
    if call is None:
        model.miss(_MISSES_OF_A_PROOF)
        work.make_real()
        result = run()
        work.begin_stretch("a real call")
        return result
    _thread.call = call
    try:
        with reads.collected_in(call.reads):
            call.leave_if_known()
            if not work.is_skipping:  # Or it will most likely be left after its reads.
                call.note_start()
            result = run()
    except _Repeats:
        pass  # The exception holds the tensors of the part that ran.
    else:
        call.learn(result)
        return result
    return call.skip()


class _Call:
    """Its course is decided by ``key``, and by the values that it reads from the GPU.

    So a call that reads values runs until its reads are all those of a known call.
    """

    def __init__(self, model: _Model, module: Any, arguments: Any) -> None:
        self._model, self._module, self._arguments = model, module, arguments
        self._work = work = skipped_work()
        start = work.end_stretch()
        self._live, self._cache = start.live + work.missing_bytes(), start.cache_changes
        state, (self._described, inputs) = model.state_of(module), describe(arguments)
        # The call may drop some, as it does a cache's old tensors.
        self._inputs = list(map(weakref.ref, inputs))
        self._tensors = [*map(weakref.ref, state.tensors), *self._inputs]
        self._state = state[:2]
        # Gradients that are in memory already are added to, which takes other temporaries.
        first = next((each for each in state.tensors if each.requires_grad), None)
        adds = first is not None and first.is_leaf and first.grad is not None
        self._key = self._state, self._described, settings(), adds
        self.reads: list[Any] = []
        self._reads_checked = -1
        self._side_effects: tuple[Any, ...] | None = None

    def leave_if_known(self) -> None:
        if len(self.reads) == self._reads_checked:
            return
        self._reads_checked, work = len(self.reads), self._work
        known = self._model.known.get((self._key, *self.reads))
        may_skip = work.may_skip and cuda_stubs.kernels() > _SHORT_JOB
        # Where an earlier call of this step was skipped, it is too late to confirm this one.
        is_current = known and (
            known.stamp == (self._cache, work.generation) or (work.graphs and known.stamp[0] >= 0)
        )
        if known and is_current and self._live <= known.live + TOLERANCE:
            if may_skip or work.graphs:
                raise _Repeats
        elif not known and may_skip and len(self.reads) < self._model.read_counts.get(self._key, 0):
            return
        self._run_whole()

    def _run_whole(self) -> None:
        _thread.call = None
        self._work.make_real()

    def note_start(self) -> None:
        tensors: list[Any] = [each() for each in self._tensors]
        self._side_effects = side_effects()
        self._versions = [each.is_inference() or each._version for each in tensors]
        self._older = {_address(each) for each in tensors if each.layout == torch.strided}

    def learn(self, result: Any) -> None:
        model, work, key = self._model, self._work, (self._key, *self.reads)
        self._run_whole()
        if key not in model.known and _awaiting_backward:
            work.settle()  # Had the earlier call been skipped, this one would have lacked it.
        model.miss(1)
        if self._side_effects is None:  # What it was like at its start was not noted.
            work.begin_stretch(key)
            return
        try:
            known = self._as_known(result, model.known.pop(key, None))
        except Unprovable:
            model.miss(_MISSES_OF_A_PROOF)
        else:
            if len(model.known) >= _MOST_KNOWN:
                model.known.clear()
                model.read_counts.clear()
            model.known[key], model.read_counts[self._key] = known, len(self.reads)
        work.begin_stretch(key)

    def _as_known(self, result: Any, before: _Known | None) -> _Known:
        """Raises Unprovable if the call has changed anything."""
        state = self._model.layout and self._model.layout.read(self._module)
        if not state or state[:2] != self._state or side_effects() != self._side_effects:
            raise Unprovable
        if describe(self._arguments)[0] != self._described or self._has_written_values():
            raise Unprovable
        template, stamp = Template(result, self._older), (self._cache, self._work.generation)
        held = usage().live + self._work.missing_bytes() - self._live - template.size
        outputs = differentiable_in(result)
        if held > 0 and not (outputs or torch.is_autocast_enabled()):
            raise Unprovable
        is_confirmed = before and before.stamp == stamp
        live = max(self._live, before.live) if before and is_confirmed else self._live
        known = _Known(template, max(held, 0), live, stamp)
        if outputs:
            trained = [each for each in state.tensors if each.requires_grad]
            if not all(map(Gradients.can_stand_in, trained)) or any(t.is_leaf for t in outputs):
                raise Unprovable
            _awaiting_backward.add(graph := _RealGraph(known, list(map(weakref.ref, trained))))
            for place, output in enumerate(outputs):
                output.grad_fn.register_prehook(partial(graph.note_reached, place))
        return known

    def _has_written_values(self) -> bool:
        """Such as a count of its calls. Batch normalisation's own count is forgotten instead."""
        written = set()
        for reference, version in zip(self._tensors, self._versions):
            if (tensor := reference()) is None:
                return True
            if (tensor.is_inference() or tensor._version) != version and value_of(tensor):
                written.add(id(tensor))
        return bool(written and written - set(map(id, _batch_counts(self._module))))

    def skip(self) -> Any:
        work, key = self._work, (self._key, *self.reads)
        known, self._model.misses = self._model.known[key], 0
        if not work.is_skipping:
            for count in _batch_counts(self._module):
                forget(count)
        graph = Graph(known.held)
        result = known.template.fill(
            [each() for each in self._inputs], partial(_skip_backward, known, graph)
        )
        work.graphs.add(graph)
        del graph  # Without a node of autograd to hold it, it is gone.
        work.is_skipping, work.last_skipped = True, work.calls
        if not work.calls & (work.calls - 1):  # A library may count calls where nothing shows it.
            work.generation += 1
        work.begin_stretch(key, lacks_a_graph=known.held > 0)
        return result


def _batch_counts(module: Any) -> list[Any]:
    found = (each._buffers.get("num_batches_tracked") for each in module.modules())
    return [each for each in found if each is not None]


@dataclass(eq=False)
class _RealGraph:
    """It lives as long as the graph of a real call."""

    known: _Known
    trained: list[Any]

    def note_reached(self, place: int, _gradients: Any) -> None:
        self.known.reached.add(place)
        _awaiting_backward.discard(self)
        _reached.add(self)


def learn_gradients(is_plain: bool) -> None:
    """Call it after a backward pass. A plain one only adds to the parameters' gradients."""
    while _reached:
        graph = _reached.pop()
        found = [p for each in graph.trained if (p := each()) is not None and p.grad is not None]
        # A library that takes the gradients away, as ZeRO does, has work of its own to do.
        if is_plain and all(map(Gradients.can_stand_in, found)) and (found or not graph.trained):
            graph.known.gradients = Gradients(found)
        else:
            graph.known.stamp = -1, -1


def _skip_backward(known: _Known, graph: Graph, reached: set[int]) -> None:
    work = skipped_work()
    work.graphs.discard(graph)
    work.check_gradients()
    if known.gradients is None or not reached <= known.reached:
        work.redo()
    if known.gradients:
        known.gradients.attach()
        work.gradients.add(known.gradients)
