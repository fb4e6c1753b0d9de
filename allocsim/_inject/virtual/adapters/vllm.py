"""vLLM: starts one worker with no weights, notes its budget, and stops when the engine is ready."""

from __future__ import annotations

import ctypes
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from ....run_record import SERVING_OUTSIDE, Journal, ServingInfo
from ..journal import note_change, record, run_config, run_everything, write_journal
from ..patching import optional, override, patch, require
from ..source.tracer import untraced
from ..source.unreached import not_reached
from ..stopping import abort_run, save_as_stopped, stop
from ..watcher import show_activity

_IN_A_SCRIPT = "ALLOCSIM_VLLM_IN_A_SCRIPT"
_TOKENIZER = re.compile(r"tokenizer|vocab|tekken|.*\.(model|tiktoken)$")
# These would compile with nvcc, or map the other ranks' memory.
_SWITCHED_OFF = (
    *("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER"),
    "VLLM_ALLREDUCE_USE_SYMM_MEM",
)

# That matters only if an engine is started.
_adapter = optional("its engine can't be started")


def _check_release() -> None:
    for each in record.unpatched:
        if each.library == "vllm":
            abort_run(f"this release of vLLM ({each.release}) is not built like 0.33 to 0.36")


def _utilization(cache: Any) -> float:
    """Where it is left out, a cache that is sized after the warm-up may take the whole card."""
    return float(getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization))


def _note(**figures: Any) -> None:
    vars(record.serving).update(figures)


@_adapter
def skip_missing_tokenizer(arguments: Any) -> None:
    @patch(arguments.EngineArgs, "create_model_config")
    def create_model_config(original: Any, self: Any) -> Any:
        _check_release()
        folder = Path(self.tokenizer or self.model)
        if folder.is_dir() and not any(_TOKENIZER.match(file.name) for file in folder.iterdir()):
            self.skip_tokenizer_init = True
        return original(self)


@_adapter
def load_no_weights(loaders: Any) -> None:
    def load_weights(_: Any, model: Any, config: Any) -> None:
        note_change("change.vllm")
        loaders.DummyModelLoader(loaders.LoadConfig()).load_weights(model, config)

    override(loaders.DefaultModelLoader, load_weights=load_weights, download_model=lambda *_: None)


@_adapter
def start_without_peers(state: Any) -> None:
    os.environ.update(dict.fromkeys(_SWITCHED_OFF, "0"))
    override(state, in_the_same_node_as=lambda group, *_, **__: [True] * group.size())

    @patch(state.GroupCoordinator, "__init__", "use_message_queue_broadcaster")
    def create_alone(original: Any, *args: Any, **options: Any) -> None:
        state.set_custom_all_reduce(False)
        original(*args, **{**options, "use_message_queue_broadcaster": False})


@_adapter
def use_stand_in_nccl(wrapper: Any) -> None:
    """vLLM looks its functions up in the real library, past the one that is preloaded."""

    @patch(wrapper.NCCLLibrary, "__init__")
    def load_and_replace(original: Any, self: Any, *args: Any, **options: Any) -> None:
        original(self, *args, **options)
        for name, real in self._funcs.items():
            own = self._funcs[name] = getattr(ctypes.CDLL(None), name, real)
            own.restype, own.argtypes = real.restype, real.argtypes


@_adapter
def run_one_worker(executors: Any) -> None:
    @patch(executors.Executor, "get_class")
    def get_class(original: Any, config: Any) -> Any:
        parallel = config.parallel_config
        if parallel.distributed_executor_backend == "external_launcher":
            return original(config)
        if parallel.data_parallel_size > 1:
            abort_run("vLLM's data parallelism isn't covered. Leave it out to see one replica")
        return _one_worker() if parallel.world_size > 1 else original(config)


@cache
def _one_worker() -> type:
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    class OneWorker(UniProcExecutor):  # type: ignore[misc]
        __qualname__ = "OneWorker"
        supports_pp = True

        def _distributed_args(self) -> tuple[str, int, int]:
            parallel, rank = self.parallel_config, run_config().rank
            stages = range(0, parallel.world_size, parallel.tensor_parallel_size)
            write_journal(Journal(engine_stages=list(stages)))
            note_change("change.vllm_parallel")
            return super()._distributed_args()[0], rank, 0

    return OneWorker


def __getattr__(name: str) -> type:
    """The engine's process is sent that class by its name."""
    if name != "OneWorker":
        raise AttributeError(name)
    return _one_worker()


@_adapter
def follow_budget(workers: Any) -> None:
    @patch(workers.Worker, "init_device")
    def init_device(original: Any, self: Any) -> None:
        _check_release()
        config = self.vllm_config
        record.serving = ServingInfo(
            total=run_config().total,
            utilization=_utilization(config.cache_config),
            max_model_len=config.model_config.max_model_len,
            tensor_parallel_size=config.parallel_config.tensor_parallel_size,
            attention_heads=getattr(config.model_config.hf_text_config, "num_attention_heads", 0),
        )
        show_activity("vLLM is starting")
        original(self)

    @patch(workers, "request_memory")
    def request_memory(original: Any, snapshot: Any, config: Any, *args: Any) -> int:
        _note(free_at_start=snapshot.free_memory)
        with _refusing():
            requested: int = original(snapshot, config, *args)
        # A run with no limit still has the true card's budget.
        return min(requested, math.ceil(run_config().total * _utilization(config)))

    @patch(workers, "memory_profiling")
    @contextmanager
    def memory_profiling(original: Any, *args: Any, **options: Any) -> Iterator[Any]:
        with original(*args, **options) as found:
            yield found
        found.total_consumed += SERVING_OUTSIDE
        found.non_kv_cache_memory += SERVING_OUTSIDE
        outside = found.non_torch_increase + SERVING_OUTSIDE
        _note(
            weights=found.weights_memory,
            activations=found.transient_peak_headroom,
            outside_pytorch=outside,
            other_tensors=found.total_consumed - found.weights_memory - outside,
        )

    @patch(workers.Worker, "determine_available_memory")
    def determine_available_memory(original: Any, self: Any) -> int:
        available: int = original(self)
        _note(graphs=getattr(self, "cudagraph_memory_estimate", None), kv_cache_bytes=available)
        _note(utilization=_utilization(self.cache_config))
        return available


@_adapter
def follow_extensible_cache(caches: Any) -> None:
    """From 0.36 on the cache is sized again, by the memory that is free after the warm-up."""
    expected = ("init_free_memory", "free_memory", "committed_bytes", "requested_memory")

    @patch(caches, "measure_kv_cache_bytes", *expected)
    def measure(original: Any, **figures: int) -> int:
        figures["free_memory"] -= SERVING_OUTSIDE
        available: int = original(**figures)
        info, budget = record.serving, figures["requested_memory"]
        # It asks again with a larger budget, only for a hint.
        if info and info.kept_free is None:
            held = figures["init_free_memory"] - figures["free_memory"] - figures["committed_bytes"]
            passing = ("transient_peak_bytes", "torch_reserve_growth_bytes")
            activations = max(figures.get(name, 0) for name in passing)
            _note(
                activations=activations,
                graphs=None,
                other_tensors=held - (info.weights or 0) - (info.outside_pytorch or 0),
                kept_free=max(budget - held - activations - available, 0),
                kv_cache_bytes=min(available, budget - held - activations),
            )
        return available


@_adapter
def stop_when_ready(core: Any) -> None:
    @patch(core.EngineCore, "__init__")
    def start(original: Any, *args: Any, **options: Any) -> None:
        _check_release()
        run_everything()  # Its warm-up repeats itself, and is no loop of the user's.
        untraced(original)(*args, **options)

    @patch(core.EngineCoreProc, "run_busy_loop")
    def run_busy_loop(original: Any, engine: Any) -> None:
        if _IN_A_SCRIPT not in os.environ:
            stop("ready")
        save_as_stopped("ready")  # The script goes on, and will kill this process.
        original(engine)

    _follow_cache(core)


def _follow_cache(core: Any) -> None:
    from vllm.v1.core import kv_cache_planning as planning

    def check(
        run: Callable[[], None],
        available: int,
        needed: int,
        length: int,
        longest: Callable[[int], int],
    ) -> None:
        _note(request_bytes=needed, max_model_len=length)
        if 0 < available < needed:
            _note(longest_request=longest(available))
        with _refusing():
            run()

    def with_callbacks(original: Any, *args: Any) -> None:
        available, needed, length, longest = args
        check(partial(original, *args), available, needed(), length, longest)

    def with_groups(original: Any, *args: Any, **options: Any) -> None:
        *about, available = args[:4]
        needed = planning._max_memory_usage_bytes_from_groups(*about)
        length = about[1].model_config.max_model_len
        longest = partial(planning._estimate_max_model_len_from_groups, *about)
        check(partial(original, *args, **options), available, needed, length, longest)

    name = "_check_enough_kv_cache_memory"
    if "builder" in inspect.signature(getattr(planning, name)).parameters:
        require(
            planning, "_max_memory_usage_bytes_from_groups", "_estimate_max_model_len_from_groups"
        )
        patch(planning, name, "vllm_config", "kv_cache_groups", "available_memory")(with_groups)
    else:
        patch(planning, name, "available_memory", "get_needed_memory")(with_callbacks)

    def update_capacity(original: Any, config: Any, *args: Any) -> None:
        original(config, *args)
        show_activity("vLLM has its cache")
        cache, info = config.cache_config, record.serving
        if info and info.kept_free is not None:
            info.mapped_cache = info.kv_cache_bytes
        _note(
            kv_cache_tokens=cache.kv_cache_size_tokens, concurrency=cache.kv_cache_max_concurrency
        )

    for caller in (core, planning) if hasattr(planning, "finalize_extensible_kv_cache") else [core]:
        patch(caller, "update_kv_cache_capacity")(update_capacity)


@_adapter
def stop_at_first_request(clients: Any) -> None:
    """A script that has made an ``LLM`` runs on beside it, until it asks that for a text."""

    @patch(clients.SyncMPClient, "__init__")
    def connect_from_script(original: Any, *args: Any, **options: Any) -> None:
        os.environ[_IN_A_SCRIPT] = "1"
        original(*args, **options)

    def add_request(*_: Any, **__: Any) -> None:
        write_journal(Journal(not_reached=not_reached(is_cut_short=True)))
        stop("ready")

    override(clients.SyncMPClient, add_request=add_request)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # Its server would kill this process before the trace is saved.
        print(f"ValueError: {error}", file=sys.stderr)
        _note(is_refused=True)
        stop("refused")
