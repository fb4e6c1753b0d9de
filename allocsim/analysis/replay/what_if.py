"""A replay from the program's requests alone."""

from dataclasses import dataclass, replace

import numpy as np

from allocsim import _core
from allocsim.models.allocators import Model
from allocsim.models.allocators.torch.reproduction import Reproduction
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace, InitialState, OnFailure, Op, Rows, as_bytes, new_rows


@dataclass(frozen=True)
class Simulation:
    outcome: _core.Outcome
    device_trace: DeviceTrace
    requests: Rows
    prelude: int = 0
    """How many of the requests only stand for the starting state."""

    def failures(self, *responses: OnFailure) -> list[_core.Failure]:
        """Those that the program answers in one of these ways."""
        blocks, response_to = self.requests["block"], self.device_trace.response_to
        return [f for f in self.outcome.failures if response_to(blocks[f.request]) in responses]

    @property
    def ooms(self) -> list[_core.Failure]:
        """The failures whose error reached the program."""
        return self.failures(OnFailure.CATCH, OnFailure.STOP)

    def request_at(self, index: int) -> tuple[int, int]:
        """Its event, which is -1 for the starting state, and its size."""
        request = self.requests[index]
        return -1 if index < self.prelude else int(request["event"]), int(request["size"])


@dataclass(frozen=True)
class WhatIf:
    device_trace: DeviceTrace
    model: Model
    machine: Machine
    known: Reproduction | None
    """Needed where the file alone doesn't settle the starting state or the kinds of pool."""
    same_rules: bool
    """The model is the recording's own, so the recorded starting layout is one it could have."""
    is_changed: bool = False
    """The requests are no longer the recording's, and already hold all that it revealed."""

    def for_changed(self, device_trace: DeviceTrace, keeps_start: bool) -> "WhatIf":
        return replace(
            self,
            device_trace=device_trace,
            same_rules=self.same_rules and keeps_start,
            is_changed=True,
        )

    def run(self, keep_timeline: bool = False, until: int | None = None) -> Simulation:
        """``until`` counts the program's requests to make. Left out, it is all of them."""
        _, allocator, prelude = self.begin()
        requests = self.program()[:until]
        if len(prelude):
            requests = np.concatenate([prelude, requests], dtype=prelude.dtype)
        outcome = _core.run_requests(
            allocator, as_bytes(requests), keep_timeline, self.device_trace.on_failure
        )
        return Simulation(outcome, self.device_trace, requests, len(prelude))

    def begin(self) -> tuple[_core.Driver, _core.Allocator, Rows]:
        """The models, and the requests that must still be made to reach the starting state."""
        driver = self.machine.new_driver()
        if allocator := self._as_recorded(driver):
            return driver, allocator, new_rows("request")
        driver = self.machine.new_driver()
        return driver, self._empty(driver), _requests_for(self.device_trace.start)

    def program(self) -> Rows:
        """The requests, with the empty_cache() calls that only the recorded choices revealed."""
        requests = self.device_trace.requests
        if (
            self.is_changed
            or self.known is None
            or not (places := self.known.comparison.emptied_before)
        ):
            return requests
        calls = new_rows("request", len(places))
        calls["op"], calls["event"] = Op.EMPTY_CACHE, requests["event"][places]
        return np.insert(requests, places, calls)

    def _as_recorded(self, driver: _core.Driver) -> _core.Allocator | None:
        if self.known is None or not self.same_rules:
            return None
        allocator = self.model.build(driver, self.machine)
        assert isinstance(allocator, _core.CachingAllocator)
        fits = self.known.recorded_run.restore_start(self.known.hidden_state, allocator, driver)
        return allocator if fits else None

    def _empty(self, driver: _core.Driver) -> _core.Allocator:
        allocator = self.model.build(driver, self.machine)
        for number, (no_split, use_on_oom, own_allocator) in enumerate(
            self.device_trace.pools.tolist()
        ):
            no_split |= self.known is not None and self.known.hidden_state.no_split(number)
            allocator.describe_pool(number, no_split, use_on_oom, own_allocator)
        return allocator


def _requests_for(start: InitialState) -> Rows:
    """Ask anew for the starting blocks, in their likeliest order: addresses mostly fall."""
    blocks = start.blocks
    segments = start.segments[blocks["segment"]]
    order = np.lexsort((blocks["address"], -segments["origin"], ~blocks["awaiting"]))
    # A waiting block is freed at once, so that it never counts as allocated beside the others.
    repeated = np.repeat(order, 1 + blocks["awaiting"][order])
    requests = new_rows("request", len(repeated))
    requests["op"] = np.where(np.diff(repeated, prepend=-1) == 0, Op.FREE_LATER, Op.ALLOC)
    requests["block"] = repeated
    requests["size"] = blocks["requested"][repeated]
    requests["stream"] = segments["stream"][repeated]
    requests["pool"] = segments["pool"][repeated]
    return requests
