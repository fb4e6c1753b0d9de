"""The virtual GPU's own entry points. Its library is already loaded."""

import ctypes

_library = ctypes.CDLL(None)

StopHandler = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
cover = ctypes.CFUNCTYPE(None, StopHandler)(("allocsim_cover", _library))
answer_reads_with = ctypes.CFUNCTYPE(None, ctypes.c_int64)(("allocsim_answer_reads_with", _library))
NO_ANSWER = -1
ReadHandler = ctypes.CFUNCTYPE(None)
on_unanswered_read = ctypes.CFUNCTYPE(None, ReadHandler)(("allocsim_on_unanswered_read", _library))
communicators = ctypes.CFUNCTYPE(ctypes.c_int)(("allocsim_communicators", _library))
workspace = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_size_t)(("allocsim_workspace", _library))
