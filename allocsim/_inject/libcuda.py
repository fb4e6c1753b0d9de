"""The few driver calls that need neither a CUDA context nor cuda-python."""

from __future__ import annotations

import ctypes
import sys

from ..errors import InputError

_NO_DEVICE = 100
_ELSEWHERE = "Run this on the machine with the GPU; in a container, start it with --gpus all"


def start() -> ctypes.CDLL:
    """Raises InputError, with what to do, where there is no driver or no GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise InputError(f"NVIDIA's driver is not installed here. {_ELSEWHERE}") from None
    status = driver.cuInit(0)
    if status == _NO_DEVICE:
        raise InputError(f"CUDA finds no GPU. Check CUDA_VISIBLE_DEVICES. {_ELSEWHERE}")
    if status:
        raise InputError(f"CUDA can't start (error {status}); nvidia-smi may say why. {_ELSEWHERE}")
    return driver


def bus_id(ordinal: int) -> str | None:
    """The card's PCI address, which is the same in CUDA and NVML although their numbers differ."""
    driver, text = start(), ctypes.create_string_buffer(32)
    ask = getattr(driver, "cuDeviceGetPCIBusId", None)
    return None if ask is None or ask(text, len(text), _device(ordinal)) else text.value.decode()


def name_and_total(ordinal: int) -> tuple[str, int]:
    driver, text, total = start(), ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGetName(text, len(text), _device(ordinal))
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), _device(ordinal))
    return text.value.decode(errors="replace"), total.value


def _device(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    if ordinal not in range(2**31) or start().cuDeviceGet(ctypes.byref(device), ordinal):
        raise InputError(f"CUDA has no GPU {ordinal}; it counts the visible ones from 0")
    return device
