"""Proving the model on a recording."""

from dataclasses import asdict, dataclass
from typing import Any

from allocsim import _core
from allocsim.allocators import TorchModel
from allocsim.errors import InputError
from allocsim.gpus import Machine
from allocsim.readers import TraceOrPath, as_trace
from allocsim.replaying import assumptions
from allocsim.replaying.recorded import Reproduction, as_run, recorded_model
from allocsim.sizes import format_size
from allocsim.trace import DeviceTrace, Frame, Op, Trace


@dataclass(frozen=True)
class Choice:
    """One step, by the model or by the recorded allocator."""

    action: str
    """``place``, ``new_segment``, ``map``, ``release``, ``unmap``, ``force_completion``, ``fail``,
    ``keep``, ``start_expandable``, ``start_ordinary`` or ``end_with_block``."""
    address: int | None
    size: int | None


@dataclass(frozen=True)
class Difference:
    """A step on which the model and the recording disagree."""

    event: int | None
    """The request's position among the file's events; -1 for the start, None for the end."""
    op: str | None
    requested: int | None
    stream: str | None
    model: Choice
    recorded: Choice
    stack: tuple[Frame, ...]


@dataclass(frozen=True)
class DeviceVerification:
    device: int
    allocations: int
    matched: int
    """Allocations for which the model chose the recorded block, and any new segment's size."""
    differences: int
    """Failed allocations, releases and the final blocks' sizes are compared too."""
    first_difference: Difference | None
    assumptions: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        result: dict[str, Any] = asdict(self) | {"assumptions": list(self.assumptions)}
        if self.first_difference:
            stack = [frame._asdict() for frame in self.first_difference.stack]
            result["first_difference"]["stack"] = stack
        return result


@dataclass(frozen=True)
class Verification:
    devices: tuple[DeviceVerification, ...]
    """Those that differ first, then those that ran out of memory, and otherwise by number."""
    model: TorchModel

    @property
    def exact(self) -> bool:
        return all(device.differences == 0 for device in self.devices)

    def to_dict(self) -> dict[str, Any]:
        """What ``allocsim verify --json`` prints."""
        return {**self.model.to_dict(), "devices": [device.to_dict() for device in self.devices]}


def verify(
    trace: TraceOrPath,
    *,
    conf: str | None = None,
    torch: str | None = None,
    device: int | None = None,
) -> Verification:
    """Let the model choose every block and segment size, and compare with the recording.

    The model is given only the driver's recorded addresses and refusals. The arguments mean what
    they do for ``replay``.
    """
    trace = as_trace(trace)
    if any(part.recording is None for part in trace.devices):
        raise InputError(
            "this trace has no recorded segments to verify against; that takes a PyTorch snapshot"
        )
    model = recorded_model(trace, conf, torch)
    notes = tuple(assumptions.about_settings(trace)) if conf is None else ()
    parts = sorted(trace.select(device), key=lambda part: len(part.ooms) == 0)
    answers = [_verify_device(trace, part, model, notes) for part in parts]
    answers.sort(key=lambda answer: answer.differences == 0)
    return Verification(tuple(answers), model)


def _verify_device(
    trace: Trace, part: DeviceTrace, model: TorchModel, notes: tuple[str, ...]
) -> DeviceVerification:
    assert part.recording is not None
    comparison = Reproduction.run(part, part.recording, as_run(model, part), Machine()).comparison
    if part.start.reserved and len(part.requests):
        notes += (
            f"The recording began with {format_size(part.start.reserved)} already reserved. That "
            "state was worked out from the final segments and the recorded choices.",
        )
        if comparison.differences and part.start.segments["expandable"].any():
            notes += (
                "The snapshot doesn't say which starting ranges share an expandable segment, and a "
                "wrong guess at that would show as differences.",
            )
    first = _wrong_kind_of_segment(part, model)
    differences = comparison.differences + (first is not None)
    if comparison.first_difference:
        first = _difference(trace, part, comparison.first_difference)
    return DeviceVerification(
        device=part.device,
        allocations=comparison.allocations,
        matched=comparison.matched,
        differences=differences,
        first_difference=first,
        assumptions=(
            *notes,
            *assumptions.about_unchecked_steps(comparison),
            *assumptions.about_hidden_pools(trace, part, comparison),
        ),
    )


def _wrong_kind_of_segment(part: DeviceTrace, model: TorchModel) -> Difference | None:
    """A recording that never grows shows whether it expands only in its starting segments."""
    segments = part.start.segments
    kinds = segments["expandable"][segments["pool"] == 0]
    if len(kinds) == 0 or model.conf.expandable in kinds:
        return None
    growth = _core.Action.MAP if model.conf.expandable else _core.Action.NEW_SEGMENT
    if part.recording and growth in part.recording.calls["action"]:
        return None  # The setting was switched before recording began.
    ours, theirs = ("expandable", "ordinary")[:: 1 if model.conf.expandable else -1]
    choices = (Choice(f"start_{kind}", None, None) for kind in (ours, theirs))
    return Difference(-1, None, None, None, next(choices), next(choices), ())


def _difference(trace: Trace, part: DeviceTrace, found: _core.Difference) -> Difference:
    model, recorded = (
        Choice(step.action.name.lower(), step.address or None, step.size or None)
        for step in (found.model, found.recorded)
    )
    if found.request == len(part.requests):
        return Difference(None, None, None, None, model, recorded, ())
    request = part.requests[found.request]
    return Difference(
        event=int(request["event"]),
        op=Op(int(request["op"])).name.lower(),
        requested=int(request["size"]) or None,
        stream=trace.streams[request["stream"]],
        model=model,
        recorded=recorded,
        stack=tuple(trace.stacks[int(request["stack"])]),
    )
