"""The table that ``torch.cuda.memory_summary()`` prints."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from allocsim._util.notes import phrase
from allocsim.analysis.account import AccountLine
from allocsim.models.allocators import choose_model

_TITLE = re.compile(r"PyTorch CUDA memory summary, device ID (\d{1,4})")
_CELL = r" *\| *(\d{1,18}) *([KMGTP]?)i?B"
_ROW = re.compile(rf"(Allocated|Active|Requested|GPU reserved|Non-releasable) memory{_CELL}{_CELL}")
_RETRIES = re.compile(r"cudaMalloc retries: *(\d{1,18})")
_LONGEST_TABLE = 20_000


def _line(sign: str, name: str, size: int) -> AccountLine:
    return AccountLine(sign, name, size, choose_model("torch").meaning_of(name))


class MemorySummary(NamedTuple):
    device: int
    now: dict[str, int]
    peak: dict[str, int]
    retries: int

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
    found: dict[int, MemorySummary] = {}
    titles = list(_TITLE.finditer(text))
    for title, end in zip(titles, [t.start() for t in titles[1:]] + [len(text)], strict=False):
        table = text[title.end() : min(end, title.end() + _LONGEST_TABLE)]
        now, peak = {}, {}
        for name, *cells in reversed(_ROW.findall(table)):
            now[name], peak[name] = (
                int(n) << 10 * " KMGTP".index(u or " ") for n, u in (cells[:2], cells[2:])
            )
        retries = _RETRIES.search(table)
        if "Allocated" in now and "GPU reserved" in now:
            new = MemorySummary(int(title[1]), now, peak, int(retries[1]) if retries else 0)
            found[new.device] = max(new, found.get(new.device, new), key=lambda s: s.reserved)
    return list(found.values())
