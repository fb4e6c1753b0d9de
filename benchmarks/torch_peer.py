"""Builds and runs torch_peer.cpp, in a Python that has torch. Prints its best time and its peak."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import torch

calls_file = Path(sys.argv[1])
library = calls_file.with_name("torch_peer.so")
home = Path(torch.__file__).parent
cuda_headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
subprocess.run(
    [
        *("c++", "-std=c++20", "-O2", "-shared", "-fPIC", "-o", library),
        Path(__file__).with_suffix(".cpp"),
        *(f"-I{home / 'include'}", f"-I{cuda_headers}"),
        *(f"-L{home / 'lib'}", "-lc10", "-lc10_cuda"),
    ],
    check=True,
)

torch.cuda.init()
run_calls = ctypes.CDLL(library).run_calls
run_calls.argtypes, run_calls.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_double
calls = calls_file.read_bytes()
times = []
for _ in range(5):
    times.append(run_calls(calls, len(calls) // 16))
    torch.cuda.empty_cache()
print(min(times), torch.cuda.max_memory_reserved())
