"""Reproducing a log from its own totals. Only the driver's share is modelled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from allocsim import _core
from allocsim.analysis.oom import Oom
from allocsim.models.allocators import choose_model
from allocsim.models.gpus import Machine
from allocsim.models.ledger import Ledger, Peak, Timeline
from allocsim.trace import DeviceTrace, Op, Rows, Totals, as_bytes, new_rows, row_dtype


@dataclass(frozen=True)
class ReplayFromTotals:
    device_trace: DeviceTrace
    totals: Totals
    states: Rows
    """The log's, with what the driver committed."""
    unusable: int

    @classmethod
    def on(cls, machine: Machine, device_trace: DeviceTrace, totals: Totals) -> "ReplayFromTotals":
        unlimited = replace(machine, capacity=None)
        driver = choose_model("none").build(unlimited.new_driver(), unlimited)
        outcome = _core.run_requests(
            driver, as_bytes(totals.segment_calls), _core.Detail(timeline=True)
        )
        after_call = outcome.take_timeline().view(row_dtype("sample"))
        granularity = after_call["committed"] - after_call["reserved"]
        states = totals.states.copy()
        calls_made = np.searchsorted(totals.segment_calls["event"], np.arange(len(states)))
        states["committed"] = states["reserved"] + granularity[calls_made]
        return cls(device_trace, totals, states, machine.driver_values["unusable"])

    @property
    def peak(self) -> Peak:
        return Peak(
            *(int(self.states[name].max()) for name in ("allocated", "reserved", "committed"))
        )

    def ledger_at_most(self, *totals: str) -> Ledger:
        """Where the first of these totals is highest. The others break ties."""
        return self._ledger_of(int(np.lexsort([self.states[name] for name in totals[::-1]])[-1]))

    def _ledger_of(self, state: int) -> Ledger:
        lines = Ledger.from_usage(self.states.view(np.recarray)[state], self._unclassified(state))
        return Ledger(**{name: int(size) for name, size in vars(lines).items()})

    def _unclassified(self, states: Any) -> Any:
        return 0 if self.totals.unclassified is None else self.totals.unclassified[states]

    @property
    def capacity(self) -> int | None:
        """What the allocator could have reserved, going by its first OOM."""
        if len(self.device_trace.ooms) == 0 or self.totals.free_at_failure is None:
            return None
        event = int(self.device_trace.requests["event"][self.device_trace.ooms[0]])
        usable = max(self.totals.free_at_failure - self.unusable, 0)
        return self._ledger_of(event + 1).committed + usable

    @property
    def ooms(self) -> list[Oom]:
        capacity, found = self.capacity, []
        for event, size in self.device_trace.requests[["event", "size"]][
            self.device_trace.ooms
        ].tolist():
            ledger = self._ledger_of(event + 1)
            found.append(Oom(event, size, ledger, capacity, ledger.requested + size))
        return found

    @property
    def memory_stats(self) -> dict[str, int]:
        stats = {
            "num_alloc_retries": self.totals.retries,
            "num_ooms": self.device_trace.count(Op.ATTEMPT),
        }
        for name in ("allocated", "reserved"):
            stats[f"{name}_bytes.all.current"] = int(self.states[name][-1])
            stats[f"{name}_bytes.all.peak"] = int(self.states[name].max())
        return stats

    def timeline(self) -> Timeline:
        requests = np.concatenate([new_rows("request", 1), self.device_trace.requests])
        events = requests["event"].astype(np.int64)
        events[0] = -1
        first = 0 if self.states["reserved"][0] else 1
        rows = self.states[events[first:] + 1].view(np.recarray)
        address = np.where(requests["op"][first:] == Op.ALLOC, rows["address"], 0)
        return Timeline.from_usage(
            rows,
            self._unclassified(events[first:] + 1),
            event=events[first:],
            address=address,
            requests=requests[first:],
        )

    def layouts_after(self, counts: Sequence[int]) -> Rows:
        return new_rows("block_span")  # A log names no segments.
