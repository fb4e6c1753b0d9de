"""Which of the driver's orders of addresses some readings show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocsim import _core
from allocsim.models.gpus.machine import core_rules
from allocsim.models.gpus.profile import ADDRESS_ORDERS
from allocsim.trace import Op, Recording, Rows, as_bytes, new_rows, row_dtype

_MOST_SEGMENTS = 256
_CONVINCING = 0.95

Calls = tuple[Rows, NDArray[np.int64]]
"""A fresh process's calls of cudaMalloc and cudaFree, and the address that each gave."""


def cuda_malloc_samples(requests: Rows, rules: Mapping[str, Any]) -> Rows:
    """The state at the start, and after each call."""
    driver = _core.Driver(core_rules(rules), _core.UNLIMITED, _core.UNLIMITED)
    allocator = _core.CudaMalloc(driver, rules["alignment"])
    outcome = _core.run_requests(allocator, as_bytes(requests), _core.Detail(timeline=True))
    return outcome.take_timeline().view(row_dtype("sample"))


def likely_orders(evidence: Sequence[Calls], rules: Mapping[str, Any]) -> list[str]:
    """The orders that the evidence leaves open. That of ``rules`` is first, if it is among them.

    The host's own mappings lie between the driver's, so an order is judged only by whether new
    memory lies above or below the last. They also mislead, so only a near-perfect score counts.
    """

    def score(order: str) -> float:
        agreed = [np.zeros(0, bool)]
        for requests, addresses in evidence:
            samples = cuda_malloc_samples(requests, {**rules, "addresses": order})
            is_new = np.diff(samples["committed"]) > 0
            ours = samples["address"][1:][is_new].astype(np.int64)
            agreed.append((np.diff(ours) > 0) == (np.diff(addresses[is_new]) > 0))
        steps = np.concatenate(agreed)
        return float(steps.mean()) if len(steps) else 0

    scores = {order: score(order) for order in dict.fromkeys((rules["addresses"], *ADDRESS_ORDERS))}
    best = max(scores.values())
    return [order for order in scores if scores[order] == best or best < _CONVINCING]


def recorded_order(recording: Recording, rules: Mapping[str, Any]) -> str:
    calls = recording.calls
    maps = calls[calls["action"] == _core.AllocatorAction.MAP]
    other_pool = maps[maps["small"] != maps["small"][:1]]
    if len(other_pool) and other_pool["address"][0] < maps["address"][0]:
        return "falling"  # A driver that takes ranges reserves addresses from the bottom up.
    is_fresh = np.cumsum(calls["action"] == _core.AllocatorAction.RELEASE) == 0
    new = calls[is_fresh & (calls["action"] == _core.AllocatorAction.NEW_SEGMENT)][:_MOST_SEGMENTS]
    requests = new_rows("request", len(new))
    requests["op"], requests["block"], requests["size"] = Op.ALLOC, np.arange(len(new)), new["size"]
    return likely_orders([(requests, new["address"].astype(np.int64))], rules)[0]
