"""The functions that ``native/cuda_stubs`` exports for allocsim itself. It is preloaded."""

from __future__ import annotations

import ctypes
from itertools import count, takewhile

_library = ctypes.CDLL(None)

StopHandler = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
stub_unsupported_calls = ctypes.CFUNCTYPE(None, StopHandler)(
    ("allocsim_stub_unsupported", _library)
)
answer_reads_with = ctypes.CFUNCTYPE(None, ctypes.c_int64)(("allocsim_answer_reads_with", _library))
NO_ANSWER = -1
ReadHandler = ctypes.CFUNCTYPE(None)
on_unanswered_read = ctypes.CFUNCTYPE(None, ReadHandler)(("allocsim_on_unanswered_read", _library))
kernels = ctypes.PYFUNCTYPE(ctypes.c_int64)(("allocsim_kernels", _library))
listed_devices = ctypes.PYFUNCTYPE(ctypes.c_int)(("allocsim_listed_devices", _library))
_device_in_use = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(
    ("allocsim_device_in_use", _library)
)
communicators = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(("allocsim_communicators", _library))
set_split_size = ctypes.CFUNCTYPE(None, ctypes.c_int)(("allocsim_set_split_size", _library))
host_peak = ctypes.CFUNCTYPE(ctypes.c_uint64)(("allocsim_host_peak", _library))
pinned = ctypes.CFUNCTYPE(ctypes.c_uint64)(("allocsim_pinned", _library))
nccl_ran_out = ctypes.CFUNCTYPE(ctypes.c_bool)(("allocsim_nccl_ran_out", _library))
_workspace = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_bool, ctypes.c_size_t)(
    ("allocsim_workspace", _library)
)


def devices_in_use() -> list[int]:
    """Those on which this process has a context."""
    return list(takewhile(lambda device: device >= 0, map(_device_in_use, count())))


def workspaces(optional: bool) -> set[int]:
    """The sizes given for libraries' workspaces. PyTorch can do without the ``optional`` ones."""
    return set(takewhile(bool, (_workspace(optional, index) for index in count())))
