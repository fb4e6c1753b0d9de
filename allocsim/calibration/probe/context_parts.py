"""Makes each thing that adds to a context, so that its cost can be read."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from allocsim._util.sizes import GiB, format_size
from allocsim.calibration.probe import libraries
from allocsim.calibration.probe.cuda_api import Api, binding, call
from allocsim.errors import InputError
from allocsim.trace.overheads import DEFAULT_STACK, STREAM_POOL

_MORE_STACK = 512
_PINNED = 2 * GiB
_HEAD = ".version 7.0\n.target sm_52\n.address_size 64\n.global .u32 wanted;\n"
# The kernel can call the function, and never does, as `wanted` is 0.
_CALLER = """.extern .func {result} {name} ({parameters});
.visible .entry probe() {{
  .reg .pred skips; .reg .u32 flag;
  ld.volatile.global.u32 flag, [wanted];
  setp.eq.u32 skips, flag, 0;
  @skips bra done;
  {{ {arguments} call {returned} {name}, ({names}); }}
done:
  ret;
}}
"""
# By the part that each starts: the function, and the bits of its result and of its parameters.
_DEVICE_RUNTIME = {
    "printf": ("vprintf", 32, (64, 64)),
    "assert": ("__assertfail", None, (64, 64, 32, 64, 64)),
    "malloc": ("malloc", 64, (64,)),
}


class Step(NamedTuple):
    name: str
    made: int
    """How many, or for stacks and pinned memory how many bytes."""
    make: Callable[[], object]
    least_free: int = GiB


def ptx_for(part: str | None) -> str:
    """A kernel that needs that part of the device runtime, or with None an empty one."""
    if part is None:
        return _HEAD + ".visible .entry probe() { ret; }\n"
    name, result, widths = _DEVICE_RUNTIME[part]
    parameters = [f".param .b{bits} p{index}" for index, bits in enumerate(widths)]
    output = [f".param .b{result} result"] if result else []
    return _HEAD + _CALLER.format(
        name=name,
        result=f"({output[0]})" if result else "",
        parameters=", ".join(parameters),
        arguments="".join(f"{each}; " for each in (*parameters, *output)),
        returned="(result)," if result else "",
        names=", ".join(f"p{index}" for index in range(len(widths))),
    )


def _launch(kernel: Any, stream: Any = 0) -> None:
    call(binding("driver").cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)


def _run_kernel(part: str | None = None) -> Any:
    driver = binding("driver")
    module = call(driver.cuModuleLoadData, ptx_for(part).encode() + b"\0")
    _launch(kernel := call(driver.cuModuleGetFunction, module, b"probe"))
    return kernel


def _set_stack(size: int) -> None:
    driver = binding("driver")
    call(driver.cuCtxSetLimit, driver.CUlimit.CU_LIMIT_STACK_SIZE, size)


def _run_graphs(stream: Any, graphs: int, nodes: int) -> None:
    driver, kernel = binding("driver"), _run_kernel()
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    for _ in range(graphs):
        call(driver.cuStreamBeginCapture, stream, mode)
        for _ in range(nodes):
            _launch(kernel, stream)
        graph = call(driver.cuGraphInstantiate, call(driver.cuStreamEndCapture, stream), 0)
        call(driver.cuGraphLaunch, graph, stream)


def _pin() -> None:
    if importlib.import_module("psutil").virtual_memory().available < 4 * _PINNED:
        raise InputError(f"it wants {format_size(4 * _PINNED)} of the host's memory free")
    call(binding("driver").cuMemHostAlloc, _PINNED, 0)


def _times(count: int, make: Callable[[], object]) -> Callable[[], object]:
    return lambda: [make() for _ in range(count)]


def steps(cuda: Api) -> Iterator[Step]:
    """The driver takes memory in pages, so many of each small thing are made.

    A library's first use also loads its code. Those steps have ``first_`` before their names.
    """
    yield Step("code", 1, _run_kernel)
    yield from (Step(part, 1, partial(_run_kernel, part)) for part in _DEVICE_RUNTIME)
    yield Step("stacks", _MORE_STACK, partial(_set_stack, DEFAULT_STACK + _MORE_STACK))
    yield Step("streams", STREAM_POOL, _times(STREAM_POOL, cuda.new_stream))
    stream = cuda.new_stream()
    yield Step("graphs", 128, partial(_run_graphs, stream, 128, 1))
    yield Step("graph_nodes", 8000, partial(_run_graphs, stream, 1, 8000))
    yield Step("pinned", _PINNED, _pin)
    address = cuda.malloc(3 * libraries.BUFFER)
    for name, count, use, least_free in (
        ("cublas", 2, partial(libraries.use_cublas, address), GiB),
        ("cudnn", 4, partial(libraries.use_cudnn, address), GiB),
        ("cusolver", 1, libraries.start_cusolver, GiB),
        ("lone_communicators", 1, partial(libraries.start_nccl, cuda.device), 4 * GiB),
    ):
        yield Step(f"first_{name}", 1, use, least_free)
        yield Step(name, count, _times(count, use), least_free)
