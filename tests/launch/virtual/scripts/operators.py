"""Runs common operators, forward and backward, and prints the card's attributes."""

import torch
from torch import nn
from torch.nn import functional

torch.set_default_device("cuda")


def numbers(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def indices(count, below=5000):
    return torch.randint(below, (count,))


OPERATORS = [
    lambda t: numbers(200_000, dtype=t).sort().values,
    lambda t: numbers(64, 9000, dtype=t).sort().values,
    lambda t: numbers(64, 50_000, dtype=t).topk(50).values,
    lambda t: numbers(200_000, dtype=t).cumsum(0),
    lambda t: numbers(200_000, dtype=t).median(),
    lambda t: numbers(5000, 8, dtype=t)[indices(9000)],
    lambda t: numbers(9000, dtype=t)[torch.randperm(9000) > 5],
    lambda t: numbers(9000, 8, dtype=t).index_add(0, indices(9000), numbers(9000, 8, dtype=t)),
    lambda t: numbers(9000, dtype=t)[indices(200_000).unique()],
    lambda t: numbers(5000, dtype=t) * indices(9000).bincount(minlength=5000),
    lambda t: numbers(99, dtype=t)[torch.ones(99).multinomial(9)],
    lambda t: nn.Embedding(5000, 64, dtype=t)(indices(9000)),
    lambda t: nn.EmbeddingBag(5000, 64, dtype=t)(indices(9000).view(90, 100)),
    lambda t: nn.Linear(512, 512, dtype=t)(numbers(8, 64, 512, dtype=t)),
    lambda t: nn.LayerNorm(768, dtype=t)(numbers(4096, 768, dtype=t)),
    lambda t: nn.GroupNorm(4, 32, dtype=t)(numbers(8, 32, 64, 64, dtype=t)),
    lambda t: nn.BatchNorm2d(32, dtype=t)(numbers(8, 32, 64, 64, dtype=t)),
    lambda t: nn.Conv2d(32, 32, 3, dtype=t)(numbers(8, 32, 64, 64, dtype=t)),
    lambda t: nn.ConvTranspose2d(32, 32, 3, dtype=t)(numbers(8, 32, 64, 64, dtype=t)),
    lambda t: nn.LSTM(64, 64, dtype=t)(numbers(20, 8, 64, dtype=t))[0],
    lambda t: functional.max_pool2d(numbers(8, 32, 64, 64, dtype=t), 2),
    lambda t: functional.interpolate(numbers(8, 32, 64, 64, dtype=t), 128, mode="bilinear"),
    lambda t: functional.dropout(numbers(512, 512, dtype=t)),
    lambda t: functional.cross_entropy(numbers(512, 5000, dtype=t), indices(512)),
    lambda t: functional.scaled_dot_product_attention(*[numbers(2, 8, 512, 64, dtype=t)] * 3),
    lambda t: torch.fft.rfft(numbers(8, 1024)).abs(),
]

for dtype in (torch.float32, torch.float16, torch.bfloat16):
    for operator in OPERATORS:
        operator(dtype).sum().backward()
card = torch.cuda.get_device_properties(0)
print(card.major, card.minor, card.L2_cache_size, card.multi_processor_count)
