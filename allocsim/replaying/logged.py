"""Reproducing a log from its own totals. Only the driver's share is modelled."""

from dataclasses import dataclass, replace

import numpy as np

from allocsim import _core
from allocsim.allocators.plain import PlainModel
from allocsim.gpus import Machine
from allocsim.ledger import Ledger, Peak, Timeline
from allocsim.replaying.oom import Oom
from allocsim.trace import DeviceTrace, Op, Rows, Totals, as_bytes, layout, new_rows


@dataclass(frozen=True)
class Logged:
    part: DeviceTrace
    totals: Totals
    states: Rows
    """The log's, with what the driver committed."""

    @classmethod
    def on(cls, machine: Machine, part: DeviceTrace, totals: Totals) -> "Logged":
        unlimited = replace(machine, capacity=None)
        driver = PlainModel("none").build(unlimited.new_driver(), unlimited)
        outcome = _core.run_requests(driver, as_bytes(totals.segment_calls), True)
        after_call = outcome.take_timeline().view(layout("sample"))
        granularity = after_call["committed"] - after_call["reserved"]
        states = totals.states.copy()
        calls_made = np.searchsorted(totals.segment_calls["event"], np.arange(len(states)))
        states["committed"] = states["reserved"] + granularity[calls_made]
        return cls(part, totals, states)

    @property
    def peak(self) -> Peak:
        return Peak(
            *(int(self.states[name].max()) for name in ("allocated", "reserved", "committed"))
        )

    @property
    def ledger(self) -> Ledger:
        keys = [self.states[name] for name in ("committed", "allocated", "reserved")]
        return self._ledger_of(int(np.lexsort(keys)[-1]))

    def _ledger_of(self, state: int) -> Ledger:
        row = self.states.view(np.recarray)[state]
        return Ledger(**{k: int(v) for k, v in Ledger.from_usage(row).to_dict().items()})

    @property
    def oom(self) -> Oom | None:
        failures = self.part.requests[self.part.requests["op"] == Op.ATTEMPT]
        if len(failures) == 0:
            return None
        event, size = int(failures[0]["event"]), int(failures[0]["size"])
        ledger, free = self._ledger_of(event + 1), self.totals.free_at_failure
        room = None if free is None else ledger.committed + free
        return Oom(event, size, ledger, room, ledger.requested + size)

    @property
    def memory_stats(self) -> dict[str, int]:
        stats = {
            "num_alloc_retries": self.totals.retries,
            "num_ooms": self.part.count(Op.ATTEMPT),
        }
        for name in ("allocated", "reserved"):
            stats[f"{name}_bytes.all.current"] = int(self.states[name][-1])
            stats[f"{name}_bytes.all.peak"] = int(self.states[name].max())
        return stats

    def timeline(self) -> Timeline:
        requests = np.concatenate([new_rows("request", 1), self.part.requests])
        events = requests["event"].astype(np.int64)
        events[0] = -1
        first = 0 if self.states["reserved"][0] else 1
        rows = self.states[events[first:] + 1].view(np.recarray)
        address = np.where(requests["op"][first:] == Op.ALLOC, rows["address"], 0)
        return Timeline.from_usage(
            rows, event=events[first:], address=address, requests=requests[first:]
        )
