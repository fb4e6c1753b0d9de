"""PyTorch's own functions for making tensors.

DeepSpeed's ``zero.Init`` replaces those in ``torch`` with ones that allocate on the GPU.
"""

import torch

arange, empty, ones, tensor, zeros = (
    torch.arange,
    torch.empty,
    torch.ones,
    torch.tensor,
    torch.zeros,
)
