"""Prints each expression whose result on the device differs from that on the host."""

import torch
from torch.nn import functional


def in_place(x):
    y = torch.empty(2, 12, dtype=x.dtype, device=x.device)
    y[0], y[1] = x, 7
    y[:, ::2] *= 2
    y.masked_fill_(y > 9, -1)
    y[y == 2] = 50
    return y.t()


def large_mask(x):
    """Too large to keep, and so worked out only when it is read."""
    is_padding = (x > 4).repeat(50)
    mask = torch.zeros(2, 600, 600, device=x.device).masked_fill(is_padding, -1e9)
    is_padding.zero_()
    mask[1, :, :3] = 7
    row = (1 - mask.triu())[:, 0]
    row[0, x] = 0
    return torch.stack([(row > 1).sum(), (row < 0).sum(), (row == 0).sum()])


EXPRESSIONS = [
    large_mask,
    lambda x: torch.ones(6000, 6000, dtype=torch.bool, device=x.device).tril()[5, :9],
    lambda x: (torch.arange(5_000_000).to(x.device) % 1_000_000 == 3).nonzero(),
    lambda x: x.repeat(300).mode().values,
    lambda x: (x % 3 == 0).nonzero(),
    lambda x: torch.where(x.view(3, 4) > 4)[1],
    lambda x: x.unique(),
    lambda x: x.unique(return_counts=True, return_inverse=True)[2],
    lambda x: (x > 2).unique(),
    lambda x: (x // 4).unique_consecutive(),
    lambda x: (x.view(6, 2) // 5).unique(dim=0),
    lambda x: x[x > 3],
    lambda x: x.float()[x.float() * 0.5 > 1.2],
    lambda x: torch.tensor(torch.ones(12, 50_000, device=x.device)[x < 3].shape),
    lambda x: x.masked_select(x != 1),
    lambda x: x.bincount(),
    lambda x: functional.one_hot(x).sum(0),
    lambda x: x.repeat_interleave(x),
    lambda x: torch.repeat_interleave(x),
    lambda x: torch.cat([x, x[:3]]).cumsum(0).flip(0).roll(2),
    lambda x: torch.stack([x, 2**x, 10 - x, x & 6, x << 1]).clamp(max=99),
    lambda x: x.sort(descending=True, stable=True).indices,
    lambda x: x.topk(3).values,
    lambda x: x.argmax(),
    lambda x: x.gather(0, x % 5).index_select(0, x[:4]),
    lambda x: torch.zeros_like(x).scatter_add_(0, x, x).index_add(0, x, x),
    lambda x: torch.nn.utils.rnn.invert_permutation(x.argsort(stable=True)).unique(),
    lambda x: torch.isin(x, x[:2]),
    lambda x: torch.searchsorted(x.sort().values, x),
    lambda x: functional.pad(x, (1, 2), value=4).diff(),
    lambda x: torch.ones(5, 5, dtype=torch.bool, device=x.device).tril().sum(1),
    lambda x: torch.tensor([x.equal(x + 1), x.equal(x * 1), bool(x.any()), int(x.max())]),
    lambda x: torch.histc(x.float(), 10, 0, 9),
    lambda x: (x.half() / 65536.0 * 65536.0).isfinite(),
    lambda x: (torch.ones(4000, 4000, device=x.device) == 1).all(),
    lambda x: torch.zeros(4000, 4000, device=x.device).nonzero(),
    lambda x: torch.arange(2, 30, 7, device=x.device).to(torch.int32).view(torch.uint8),
    lambda x: x.cpu().pin_memory().to(x.device, non_blocking=True).to("cpu", non_blocking=True),
    in_place,
]

x = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])
for mode in (torch.enable_grad, torch.inference_mode):
    for expression in EXPRESSIONS:
        with mode():
            expected, found = expression(x), expression(x.cuda())
        if (found.shape, found.tolist()) != (expected.shape, expected.tolist()):
            print("line", expression.__code__.co_firstlineno, found, expected)
print("checked", len(EXPRESSIONS))
