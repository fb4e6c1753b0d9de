"""How a model's choices compare with those of a recorded allocator."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, Self

from allocsim import _core
from allocsim._util.notes import Note, as_dicts, sentences
from allocsim.trace import DeviceTrace, Frame, Op, Trace


@dataclass(frozen=True)
class Choice:
    """One step, by the model or by the recorded allocator."""

    action: str
    """``place``, ``new_segment``, ``map``, ``release``, ``unmap``, ``force_completion``, ``fail``,
    ``keep``, ``start_expandable``, ``start_ordinary`` or ``end_with_block``."""
    address: int | None = None
    size: int | None = None


@dataclass(frozen=True)
class Difference:
    """A step on which the model and the recording disagree."""

    event: int | None
    """The request's position among the file's events; -1 for the start, None for the end."""
    _: KW_ONLY
    op: str | None = None
    requested: int | None = None
    stream: str | None = None
    model: Choice
    recorded: Choice
    stack: tuple[Frame, ...] = ()

    @classmethod
    def from_core(cls, found: _core.Difference, trace: Trace, device_trace: DeviceTrace) -> Self:
        model, recorded = (
            Choice(choice.action.name.lower(), choice.address or None, choice.size or None)
            for choice in (found.model, found.recorded)
        )
        if found.request == len(device_trace.requests):
            return cls(None, model=model, recorded=recorded)
        request = device_trace.requests[found.request]
        return cls(
            int(request["event"]),
            model=model,
            recorded=recorded,
            op=Op(int(request["op"])).name.lower(),
            requested=int(request["size"]) or None,
            stream=trace.streams[request["stream"]],
            stack=tuple(trace.stacks[int(request["stack"])]),
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"stack": [frame._asdict() for frame in self.stack]}


@dataclass(frozen=True)
class DeviceVerification:
    device: int
    allocations: int
    matched: int
    """Allocations for which the model chose the recorded block, and any new segment's size."""
    differences: int
    """Failed allocations, releases and the final blocks' sizes are compared too."""
    first_difference: Difference | None
    notes: tuple[Note, ...]
    """What was taken on trust, and what to try if there are differences."""

    @classmethod
    def from_core(
        cls, found: _core.Comparison, trace: Trace, device_trace: DeviceTrace, notes: Iterable[Note]
    ) -> Self:
        first = found.first_difference
        return cls(
            device_trace.device,
            found.allocations,
            found.matched,
            found.differences,
            Difference.from_core(first, trace, device_trace) if first else None,
            tuple(notes),
        )

    @property
    def assumptions(self) -> tuple[str, ...]:
        return sentences(self.notes, "assumption")

    def to_dict(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "allocations": self.allocations,
            "matched": self.matched,
            "differences": self.differences,
            "first_difference": self.first_difference and self.first_difference.to_dict(),
            "assumptions": list(self.assumptions),
            "notes": as_dicts(self.notes),
        }
