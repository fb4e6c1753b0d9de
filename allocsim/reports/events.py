"""What each call cost, in bytes."""

from collections.abc import Iterator

from allocsim._util.text import printable
from allocsim.analysis.replay import DeviceResult, RequestCost


def report(device: DeviceResult) -> Iterator[str]:
    """One line a request. The widths are fixed, so that a million lines can stream."""
    measured = any(delta is not None for delta in device.trace.measured_deltas)
    yield from ("", f"What each call cost on GPU {device.device}, in bytes committed:")
    yield _line("event", "op", "id", "size", "cost", "committed", "measured" if measured else "")
    for cost in device.costs():
        yield _line(
            str(cost.event),
            cost.op,
            printable(cost.id or ""),
            "" if cost.size is None else f"{cost.size:,}",
            _change(cost.delta),
            f"{cost.committed:,}",
            "out of memory" if cost.failed else _measured(cost),
        )


def _measured(cost: RequestCost) -> str:
    if cost.measured_delta is None:
        return ""
    return "same" if cost.measured_delta == cost.delta else _change(cost.measured_delta)


def _change(size: int) -> str:
    return f"{size:+,}" if size else "0"


def _line(event: str, op: str, name: str, size: str, cost: str, total: str, note: str) -> str:
    what = f"{op:<7} {name}"
    return f"{event:>7}  {what:<17} {size:>13} {cost:>14} {total:>14}  {note}".rstrip()
