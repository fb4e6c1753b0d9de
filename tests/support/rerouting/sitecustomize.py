"""Points cuda.bindings.runtime and CuPy at the virtual GPU.

Both link CUDA's runtime statically, so no library can stand in for it. But their Cython modules
reach it through tables of function pointers, and all above those tables is the real thing.
"""

import ctypes
from ctypes import CFUNCTYPE, byref, c_int, c_size_t, c_ssize_t, c_uint, c_void_p, py_object

from cuda.bindings import cyruntime
from cupy_backends.cuda.api import runtime as cupy_runtime

cuda = ctypes.CDLL("libcuda.so.1")
set_pointer = ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)

for name, capsule in cyruntime.__pyx_capi__.items():
    if hasattr(cuda, name):
        set_pointer(capsule, ctypes.cast(getattr(cuda, name), c_void_p))


def output_of(function, *arguments):
    function(byref(output := c_size_t()), *arguments)
    return output.value


def free_and_total():
    total = c_size_t()
    return output_of(cuda.cudaMemGetInfo, byref(total)), total.value


def malloc(size):
    return output_of(cuda.cudaMalloc, c_size_t(size))


def free(address):
    cuda.cudaFree(c_size_t(address))


def new_stream(*_):
    return output_of(cuda.cudaStreamCreateWithFlags)


def set_device(number):
    """The virtual GPU has memory on its first device only, which serves them all."""
    global device
    device = number
    cuda.cudaSetDevice(0)


device = 0
FOR_CUPY = {
    "getDeviceCount": CFUNCTYPE(c_int)(lambda: output_of(cuda.cudaGetDeviceCount)),
    "getDevice": CFUNCTYPE(c_int)(lambda: device),
    "malloc": CFUNCTYPE(c_ssize_t, c_size_t)(malloc),
    "free": CFUNCTYPE(py_object, c_ssize_t)(free),
    "memGetInfo": CFUNCTYPE(py_object)(free_and_total),
    "streamCreateWithPriority": CFUNCTYPE(c_ssize_t, c_uint)(new_stream),
    "streamDestroy": CFUNCTYPE(py_object)(lambda: None),
}
for name, function in FOR_CUPY.items():
    set_pointer(cupy_runtime.__pyx_capi__[name], ctypes.cast(function, c_void_p))
    ctypes.pythonapi.Py_IncRef(py_object(function))  # CuPy still frees as Python shuts down.
cupy_runtime.setDevice = set_device
cupy_runtime.memGetInfo = free_and_total


def fallible_pool():
    """A pool that can run out of memory. A callback above can't raise CuPy's error for that."""
    import cupy

    def allocate(size):
        if not (address := malloc(size)):
            raise cupy_runtime.CUDARuntimeError(2)
        free(address)
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    return cupy.cuda.MemoryPool(allocate)
