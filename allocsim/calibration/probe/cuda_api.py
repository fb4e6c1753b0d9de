"""The same calls through CUDA's runtime and through its driver API, by cuda-python."""

import importlib
from abc import ABC, abstractmethod
from typing import Any

from allocsim.errors import InputError


class CudaError(InputError):
    pass


def call(function: Any, *arguments: Any) -> Any:
    """Calls cuda-python, raises for a bad status, and returns the outputs."""
    status, *outputs = function(*arguments)
    if int(status):
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return outputs[0] if len(outputs) == 1 else outputs


def binding(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


class Api(ABC):
    """The calls that the probe makes. Creating an instance creates the CUDA context."""

    _module: Any
    _names: dict[str, str]
    _pool_attributes: tuple[Any, Any]

    def __init__(self, device: int) -> None:
        self.device = device

    def _call(self, name: str, *arguments: Any) -> Any:
        return call(getattr(self._module, self._names[name]), *arguments)

    @abstractmethod
    def _default_pool(self) -> Any: ...

    def free_memory(self) -> int:
        return int(self._call("info")[0])

    def malloc(self, size: int) -> int:
        return int(self._call("malloc", size))

    def free(self, address: int) -> None:
        self._call("free", address)

    def new_stream(self) -> Any:
        non_blocking = 1
        return self._call("stream", non_blocking)

    def synchronize(self) -> None:
        self._call("synchronize")

    def malloc_async(self, size: int, stream: Any) -> int:
        return int(self._call("malloc_async", size, stream))

    def free_async(self, address: int, stream: Any) -> None:
        self._call("free_async", address, stream)

    def trim_pool(self) -> None:
        self._call("trim", self._default_pool(), 0)

    def pool_totals(self) -> tuple[int, int]:
        """The pool's used and reserved bytes."""
        pool = self._default_pool()
        used, reserved = (int(self._call("attribute", pool, a)) for a in self._pool_attributes)
        return used, reserved


class RuntimeApi(Api):
    def __init__(self, device: int) -> None:
        super().__init__(device)
        self._module = runtime = binding("runtime")
        self._names = {
            "info": "cudaMemGetInfo",
            "malloc": "cudaMalloc",
            "free": "cudaFree",
            "stream": "cudaStreamCreateWithFlags",
            "synchronize": "cudaDeviceSynchronize",
            "malloc_async": "cudaMallocAsync",
            "free_async": "cudaFreeAsync",
            "trim": "cudaMemPoolTrimTo",
            "attribute": "cudaMemPoolGetAttribute",
        }
        self._pool_attributes = (
            runtime.cudaMemPoolAttr.cudaMemPoolAttrUsedMemCurrent,
            runtime.cudaMemPoolAttr.cudaMemPoolAttrReservedMemCurrent,
        )
        call(runtime.cudaSetDevice, device)
        self.free(0)

    def _default_pool(self) -> Any:
        return call(self._module.cudaDeviceGetDefaultMemPool, self.device)


class DriverApi(Api):
    def __init__(self, device: int) -> None:
        super().__init__(device)
        self._module = driver = binding("driver")
        self._names = {
            "info": "cuMemGetInfo",
            "malloc": "cuMemAlloc",
            "free": "cuMemFree",
            "stream": "cuStreamCreate",
            "synchronize": "cuCtxSynchronize",
            "malloc_async": "cuMemAllocAsync",
            "free_async": "cuMemFreeAsync",
            "trim": "cuMemPoolTrimTo",
            "attribute": "cuMemPoolGetAttribute",
        }
        self._pool_attributes = (
            driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
            driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
        )
        call(driver.cuInit, 0)
        self._handle = call(driver.cuDeviceGet, device)
        call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, self._handle))

    def _default_pool(self) -> Any:
        return call(self._module.cuDeviceGetDefaultMemPool, self._handle)


APIS: dict[str, type[Api]] = {"runtime": RuntimeApi, "driver": DriverApi}


def attribute(device: int, name: str) -> int:
    driver = binding("driver")
    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(driver.cuDeviceGetAttribute, which, call(driver.cuDeviceGet, device)))


def page_properties(device: int) -> Any:
    """The properties of plain device memory, for the driver API's virtual memory calls."""
    driver = binding("driver")
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    return properties


def map_granularity(device: int) -> int | None:
    if not attribute(device, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
        return None
    driver = binding("driver")
    least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(call(driver.cuMemGetAllocationGranularity, page_properties(device), least))
