"""The totals of PyTorch's allocator, as ``memory_summary()`` and training loops print them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from allocsim._util.notes import phrase
from allocsim._util.sizes import GiB, MiB
from allocsim.analysis.account import AccountLine
from allocsim.models.allocators import choose_model

_TITLE = re.compile(r"PyTorch CUDA memory summary, device ID (\d{1,4})")
_CELL = r" *\| *(\d{1,18}) *([KMGTP]?)i?B"
_ROW = re.compile(rf"(Allocated|Active|Requested|GPU reserved|Non-releasable) memory{_CELL}{_CELL}")
_RETRIES = re.compile(r"cudaMalloc retries: *(\d{1,18})")
_OOMS = re.compile(r"CUDA OOMs: *(\d{1,18})")
_FIGURE = r"([0-9]{1,9}(?:\.[0-9]{1,20})?)"
# Each gives allocated memory, its peak, reserved memory and perhaps its peak, in some unit.
_STATUS_LINES = {
    # DeepSpeed, which rounds the last to a whole GiB.
    rf"\bMA {_FIGURE} GB\s+Max_MA {_FIGURE} GB\s+CA {_FIGURE} GB": GiB,
    # Megatron
    rf"memory \(MB\) \| allocated: {_FIGURE} \| max allocated: {_FIGURE} "
    rf"\| (?:reserved|cached): {_FIGURE} \| max (?:reserved|cached): {_FIGURE}": MiB,
}
_STAT = re.compile(
    r"\b(\w{1,20}_bytes\.all\.(?:current|peak)|num_ooms|num_alloc_retries)\W{1,6}([0-9]{1,18})"
)
_STAT_NAMES = {
    "allocated": "Allocated",
    "active": "Active",
    "requested": "Requested",
    "reserved": "GPU reserved",
    "inactive_split": "Non-releasable",
}
_LONGEST_TABLE = 20_000


def _line(sign: str, name: str, size: int) -> AccountLine:
    return AccountLine(sign, name, size, choose_model("torch").meaning_of(name))


class MemorySummary(NamedTuple):
    device: int | None
    now: dict[str, int]
    peak: dict[str, int]
    retries: int = 0
    ooms: int = 0

    @property
    def allocated(self) -> int:
        return self.now["Allocated"]

    @property
    def reserved(self) -> int:
        return self.now["GPU reserved"]

    def lines(self) -> Iterator[AccountLine]:
        """The ledger's lines. The table's figures are rounded, so their differences are clamped."""
        now, allocated = self.now, self.allocated
        idle = max(self.reserved - allocated, 0)
        awaiting = min(max(now.get("Active", allocated) - allocated, 0), idle)
        if "Requested" in now and not awaiting:
            requested = min(now["Requested"], allocated)
            yield _line("+", "requested", requested)
            yield _line("+", "rounding", allocated - requested)
            yield _line("=", "allocated", allocated)
        else:
            yield _line("+", "allocated", allocated)
        yield _line("+", "awaiting_streams", awaiting)
        # With expandable segments PyTorch counts nothing as non-releasable.
        if stranded := min(now.get("Non-releasable", 0), idle - awaiting):
            yield _line("+", "stranded", stranded)
            yield AccountLine(
                "+", "releasable", idle - awaiting - stranded, phrase("ledger.releasable_or_held")
            )
        else:
            yield AccountLine("+", "idle", idle - awaiting, phrase("ledger.idle"))
        yield _line("=", "reserved", allocated + idle)


def summaries_in(text: str) -> list[MemorySummary]:
    """For each GPU, the summary in the text that shows most memory."""
    found: dict[int | None, MemorySummary] = {}
    for new in (*_tables(text), *_status_lines(text), *_stats(text)):
        if "Allocated" in new.now and "GPU reserved" in new.now:
            old = found.get(new.device, new)
            # A program may reset the peaks between its readings.
            peak = {name: max(size, old.peak.get(name, 0)) for name, size in new.peak.items()}
            found[new.device] = max(new, old, key=lambda s: s.reserved)._replace(
                peak=old.peak | peak
            )
    return list(found.values())


def _status_lines(text: str) -> Iterator[MemorySummary]:
    for pattern, unit in _STATUS_LINES.items():
        for line in re.finditer(pattern, text):
            sizes = [round(float(figure) * unit) for figure in line.groups()]
            now, peak = (
                dict(zip(("Allocated", "GPU reserved"), sizes[start::2], strict=False))
                for start in (0, 1)
            )
            yield MemorySummary(None, now, peak)


def _stats(text: str) -> Iterator[MemorySummary]:
    """What ``memory_stats()`` returns, printed in any way. A repeated key begins another."""
    readings: list[dict[str, int]] = [{}]
    for key, value in _STAT.findall(text) if "_bytes.all." in text else ():
        if key in readings[-1]:
            readings.append({})
        readings[-1][key] = int(value)
    for stats in readings:
        now, peak = (
            {n: stats[k] for s, n in _STAT_NAMES.items() if (k := f"{s}_bytes.all.{when}") in stats}
            for when in ("current", "peak")
        )
        counts = (stats.get(key, 0) for key in ("num_alloc_retries", "num_ooms"))
        yield MemorySummary(None, now, peak, *counts)


def _tables(text: str) -> Iterator[MemorySummary]:
    # A paste may begin below the first table's title.
    pieces = ["", *_TITLE.split(text)] if "GPU reserved memory" in text else []
    for device, rest in zip(pieces[::2], pieces[1::2], strict=True):
        start = 0 if device else max(rest.find("Allocated memory"), 0)
        table = rest[start : start + _LONGEST_TABLE]
        now, peak = {}, {}
        for name, *cells in reversed(_ROW.findall(table)):
            now[name], peak[name] = (
                int(n) << 10 * " KMGTP".index(u or " ") for n, u in (cells[:2], cells[2:])
            )
        counts = (int(m[1]) if (m := count.search(table)) else 0 for count in (_RETRIES, _OOMS))
        yield MemorySummary(int(device) if device else None, now, peak, *counts)
