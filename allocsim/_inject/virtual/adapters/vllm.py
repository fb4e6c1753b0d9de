"""vLLM: starts one worker with no weights, notes its budget, and stops when the engine is ready."""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any

from .. import SERVING_OUTSIDE
from ..journal import note_change, run_config, serving, write_journal
from ..skipping.pace import pace
from ..source.tracer import untraced
from ..source.unreached import unreached
from ..stopping import abort_run, save_as_stopped, stop

_IN_A_SCRIPT = "ALLOCSIM_VLLM_IN_A_SCRIPT"
_TOKENIZER = re.compile(r"tokenizer|vocab|tekken|.*\.(model|tiktoken)$")
# These would compile with nvcc, or map the other ranks' memory.
_SWITCHED_OFF = (
    *("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER"),
    "VLLM_ALLREDUCE_USE_SYMM_MEM",
)

_misfits: list[Exception] = []
_engines: list[type] = []


def _patch(function: Callable[[Any], None]) -> Callable[[Any], None]:
    """Another release may lack what this patches. That matters only if an engine is started."""

    @wraps(function)
    def patch(module: Any) -> None:
        try:
            function(module)
        except (AttributeError, ImportError) as error:
            _misfits.append(error)
            _check_release()

    return patch


def _check_release() -> None:
    if _misfits and _engines:
        abort_run(f"this release of vLLM is not built like 0.33, which works ({_misfits[0]})")


@_patch
def skip_missing_tokenizer(arguments: Any) -> None:
    create = arguments.EngineArgs.create_model_config

    @wraps(create)
    def create_model_config(self: Any) -> Any:
        folder = Path(self.tokenizer or self.model)
        if folder.is_dir() and not any(_TOKENIZER.match(file.name) for file in folder.iterdir()):
            self.skip_tokenizer_init = True
        return create(self)

    arguments.EngineArgs.create_model_config = create_model_config


@_patch
def load_no_weights(loaders: Any) -> None:
    def load_weights(_: Any, model: Any, config: Any) -> None:
        note_change("change.vllm")
        loaders.DummyModelLoader(loaders.LoadConfig()).load_weights(model, config)

    loaders.DefaultModelLoader.load_weights = load_weights
    loaders.DefaultModelLoader.download_model = lambda *_: None


@_patch
def start_without_peers(state: Any) -> None:
    os.environ.update(dict.fromkeys(_SWITCHED_OFF, "0"))
    create = state.GroupCoordinator.__init__

    @wraps(create)
    def create_alone(*args: Any, **options: Any) -> None:
        state.set_custom_all_reduce(False)
        create(*args, **{**options, "use_message_queue_broadcaster": False})

    state.GroupCoordinator.__init__ = create_alone
    state.in_the_same_node_as = lambda group, *_, **__: [True] * group.size()


@_patch
def use_stand_in_nccl(wrapper: Any) -> None:
    """vLLM looks its functions up in the real library, past the one that is preloaded."""
    load = wrapper.NCCLLibrary.__init__

    @wraps(load)
    def load_and_replace(self: Any, *args: Any, **options: Any) -> None:
        load(self, *args, **options)
        for name, real in self._funcs.items():
            own = self._funcs[name] = getattr(ctypes.CDLL(None), name, real)
            own.restype, own.argtypes = real.restype, real.argtypes

    wrapper.NCCLLibrary.__init__ = load_and_replace


@_patch
def run_one_worker(executors: Any) -> None:
    choose = executors.Executor.get_class

    def get_class(config: Any) -> Any:
        parallel = config.parallel_config
        if parallel.distributed_executor_backend == "external_launcher":
            return choose(config)
        if parallel.data_parallel_size > 1:
            abort_run("vLLM's data parallelism isn't played. Leave it out to see one replica")
        return _one_worker() if parallel.world_size > 1 else choose(config)

    executors.Executor.get_class = staticmethod(get_class)


@cache
def _one_worker() -> type:
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    class OneWorker(UniProcExecutor):  # type: ignore[misc]
        __qualname__ = "OneWorker"
        supports_pp = True

        def _distributed_args(self) -> tuple[str, int, int]:
            parallel, rank = self.parallel_config, run_config().rank
            stages = range(0, parallel.world_size, parallel.tensor_parallel_size)
            write_journal("ranks", list(stages))
            note_change("change.vllm_parallel")
            return super()._distributed_args()[0], rank, 0

    return OneWorker


def __getattr__(name: str) -> type:
    """The engine's process is sent that class by its name."""
    if name != "OneWorker":
        raise AttributeError(name)
    return _one_worker()


@_patch
def follow_budget(workers: Any) -> None:
    worker, profiling = workers.Worker, workers.memory_profiling
    request, determine = workers.request_memory, worker.determine_available_memory
    start = worker.init_device

    @wraps(start)
    def init_device(self: Any) -> None:
        config = self.vllm_config
        serving.update(
            total=run_config().total,
            utilization=config.cache_config.gpu_memory_utilization,
            max_model_len=config.model_config.max_model_len,
            tensor_parallel_size=config.parallel_config.tensor_parallel_size,
            attention_heads=getattr(config.model_config.hf_text_config, "num_attention_heads", 0),
        )
        pace().activity = "vLLM is starting"
        start(self)

    def request_memory(snapshot: Any, config: Any, *args: Any) -> int:
        serving["free_at_start"] = snapshot.free_memory
        with _refusing():
            requested: int = request(snapshot, config, *args)
        # A run with no limit still has the true card's budget.
        return min(requested, math.ceil(run_config().total * config.gpu_memory_utilization))

    @contextmanager
    def memory_profiling(*args: Any, **options: Any) -> Iterator[Any]:
        with profiling(*args, **options) as found:
            yield found
        found.total_consumed += SERVING_OUTSIDE
        found.non_kv_cache_memory += SERVING_OUTSIDE
        outside = found.non_torch_increase + SERVING_OUTSIDE
        serving.update(
            weights=found.weights_memory,
            activations=found.transient_peak_headroom,
            outside_pytorch=outside,
            other_tensors=found.total_consumed - found.weights_memory - outside,
        )

    @wraps(determine)
    def determine_available_memory(self: Any) -> int:
        available: int = determine(self)
        serving.update(
            graphs=getattr(self, "cudagraph_memory_estimate", None), kv_cache_bytes=available
        )
        return available

    workers.request_memory, workers.memory_profiling = request_memory, memory_profiling
    worker.init_device, worker.determine_available_memory = init_device, determine_available_memory


@_patch
def stop_when_ready(core: Any) -> None:
    # Its warm-up repeats itself, and must not be taken for a loop of the user's.
    start = untraced(core.EngineCore.__init__)

    @wraps(start)
    def start_if_known(engine: Any, *args: Any, **options: Any) -> None:
        _engines.append(type(engine))
        _check_release()
        start(engine, *args, **options)

    core.EngineCore.__init__ = start_if_known
    _follow_cache(core)
    serve = core.EngineCoreProc.run_busy_loop

    def run_busy_loop(engine: Any) -> None:
        if _IN_A_SCRIPT not in os.environ:
            stop("ready")
        save_as_stopped("ready")  # The script goes on, and will kill this process.
        serve(engine)

    core.EngineCoreProc.run_busy_loop = run_busy_loop


def _follow_cache(core: Any) -> None:
    from vllm.v1.core import kv_cache_planning as planning

    check, update = planning._check_enough_kv_cache_memory, core.update_kv_cache_capacity

    def check_enough(
        available: int, needed: Callable[[], int], length: int, longest: Callable[[int], int]
    ) -> None:
        serving.update(request_bytes=needed(), max_model_len=length)
        if 0 < available < needed():
            serving["longest_request"] = longest(available)
        with _refusing():
            check(available, needed, length, longest)

    def update_capacity(config: Any, *args: Any) -> None:
        update(config, *args)
        pace().activity = "vLLM has its cache"
        serving.update(
            kv_cache_tokens=config.cache_config.kv_cache_size_tokens,
            concurrency=config.cache_config.kv_cache_max_concurrency,
        )

    planning._check_enough_kv_cache_memory = check_enough
    core.update_kv_cache_capacity = update_capacity


@_patch
def stop_at_first_request(clients: Any) -> None:
    """A script that has made an ``LLM`` runs on beside it, until it asks that for a text."""
    connect = clients.SyncMPClient.__init__

    @wraps(connect)
    def connect_from_script(*args: Any, **options: Any) -> None:
        os.environ[_IN_A_SCRIPT] = "1"
        connect(*args, **options)

    def add_request(*_: Any, **__: Any) -> None:
        write_journal("not_reached", unreached(True, []))
        stop("ready")

    clients.SyncMPClient.__init__ = connect_from_script
    clients.SyncMPClient.add_request = add_request


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # Its server would kill this process before the trace is saved.
        print(f"ValueError: {error}", file=sys.stderr)
        serving["is_refused"] = True
        stop("refused")
