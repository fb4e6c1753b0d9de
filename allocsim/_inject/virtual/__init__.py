"""The part of ``run`` that works inside the user's program.

It may import the program's own torch.
"""

from typing import Literal

VARIABLE = "ALLOCSIM_RUN_CONFIG"
"""Holds the fields of ``journal.RunConfig``, as JSON."""

DEFAULT_STEPS = 3
"""The first step makes the optimizer's state, and the next two show how the cache settles."""

USUAL_LENGTH = 10_000
"""The steps that a job is taken to have, where its length is unknown."""

DEFAULT_LAG = 100

DEFAULT_TIME_LIMIT = 600
"""In seconds, from the first use of the GPU."""

Overhead = Literal[
    "base",
    "stacks",
    "printf",
    "assert",
    "malloc",
    "code",
    "kernel_code",
    "eager_pytorch",
    "eager_cublas",
    "eager_cudnn",
    "cublas",
    "cudnn",
    "cusolver",
    "cufft",
    "streams",
    "graphs",
    "graph_nodes",
    "nccl_code",
    "communicators",
    "lone_communicators",
    "pinned",
    "other",
]
"""What can add to the CUDA context, in the order of ``native/cuda_stubs/settings.hpp``."""

SERVING_OUTSIDE = 128 << 20
"""A guess at what vLLM's own kernels take outside PyTorch while it profiles itself."""

SERVING_DOUBT = 2 << 30
"""About the most that public logs show for it."""

BACKWARD_FILE = "<backward>"
"""The file of a frame that stands for a node of autograd. The lines that made the node follow."""

SKIPPED_FILE = "<skipped>"
"""The file of a frame that marks the memory which skipped batches would have left behind."""
