"""One tiny operation each in NVIDIA's libraries, which makes them load what they need."""

import ctypes
import importlib
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any

from allocsim.errors import InputError

SIDE = 32
BUFFER = 4 * SIDE * SIDE
"""Each operation takes three of these, in a row from one address."""

# In both libraries 0 stands for: no transpose, NCHW, float, and the algorithm with no workspace.
_PLAIN = 0
_CROSS_CORRELATION = 1


class _Library:
    def __init__(self, name: str, package: str) -> None:
        finder = importlib.import_module("cuda.pathfinder")
        try:
            self.functions = ctypes.CDLL(finder.load_nvidia_dynamic_lib(name).abs_path)
        except finder.DynamicLibNotFoundError:
            raise InputError(f"{name} was not found (pip install {package})") from None

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.functions, function)(*arguments):
            raise InputError(f"{function} failed with status {status}")

    def create(self, function: str) -> c_void_p:
        self.call(function, byref(handle := c_void_p()))
        return handle


def _buffers(address: int) -> list[c_void_p]:
    return [c_void_p(address + index * BUFFER) for index in range(3)]


def use_cublas(address: int) -> str:
    """Multiply two matrices. Returns the library's version."""
    cublas = _Library("cublas", "nvidia-cublas, or nvidia-cublas-cu12")
    handle = cublas.create("cublasCreate_v2")
    a, b, product = _buffers(address)
    one, zero = byref(c_float(1)), byref(c_float(0))
    shape = (_PLAIN, _PLAIN, SIDE, SIDE, SIDE)
    cublas.call("cublasSgemm_v2", handle, *shape, one, a, SIDE, b, SIDE, zero, product, SIDE)
    cublas.call("cublasGetVersion_v2", handle, byref(version := c_int()))
    return str(version.value)


def use_cudnn(address: int) -> str:
    """Convolve one image with a 3 by 3 filter. Returns the library's version."""
    cudnn = _Library("cudnn", "nvidia-cudnn-cu13, or -cu12")
    handle = cudnn.create("cudnnCreate")
    image = cudnn.create("cudnnCreateTensorDescriptor")
    cudnn.call("cudnnSetTensor4dDescriptor", image, _PLAIN, _PLAIN, 1, 1, SIDE, SIDE)
    kernel = cudnn.create("cudnnCreateFilterDescriptor")
    cudnn.call("cudnnSetFilter4dDescriptor", kernel, _PLAIN, _PLAIN, 1, 1, 3, 3)
    convolution = cudnn.create("cudnnCreateConvolutionDescriptor")
    padding_stride_dilation = (1, 1) * 3
    settings = (*padding_stride_dilation, _CROSS_CORRELATION, _PLAIN)
    cudnn.call("cudnnSetConvolution2dDescriptor", convolution, *settings)

    pixels, weights, result = _buffers(address)
    inputs = (byref(c_float(1)), image, pixels, kernel, weights, convolution, _PLAIN)
    no_workspace = (None, c_size_t(0))
    output = (byref(c_float(0)), image, result)
    cudnn.call("cudnnConvolutionForward", handle, *inputs, *no_workspace, *output)
    return str(cudnn.functions.cudnnGetVersion())


def start_cusolver() -> None:
    _Library("cusolver", "nvidia-cusolver, or -cu12").create("cusolverDnCreate")


def start_nccl(device: int) -> None:
    """Make a group of one rank."""
    nccl = _Library("nccl", "nvidia-nccl-cu13, or -cu12")
    nccl.call("ncclCommInitAll", byref(c_void_p()), 1, byref(c_int(device)))
