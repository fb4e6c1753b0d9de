"""Proving the model on a recording."""

from dataclasses import asdict, dataclass
from typing import Any

from allocsim import _core
from allocsim._util.sizes import format_size
from allocsim.analysis.replay import assumptions
from allocsim.errors import InputError
from allocsim.models.allocators import TorchModel
from allocsim.models.allocators.torch.reproduction import Reproduction, as_run, recorded_model
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace, Frame, Op, Trace
from allocsim.trace.readers import TraceOrPath, as_trace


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
    if any(device_trace.recording is None for device_trace in trace.devices):
        raise InputError(
            "this trace has no recorded segments to verify against; that takes a PyTorch snapshot"
        )
    model = recorded_model(trace, conf, torch)
    notes = tuple(assumptions.about_settings(trace)) if conf is None else ()
    parts = sorted(trace.select(device), key=lambda device_trace: len(device_trace.ooms) == 0)
    answers = [_verify_device(trace, device_trace, model, notes) for device_trace in parts]
    answers.sort(key=lambda answer: answer.differences == 0)
    return Verification(tuple(answers), model)


def _verify_device(
    trace: Trace, device_trace: DeviceTrace, model: TorchModel, notes: tuple[str, ...]
) -> DeviceVerification:
    assert device_trace.recording is not None
    comparison = Reproduction.run(
        device_trace, device_trace.recording, as_run(model, device_trace), Machine()
    ).comparison
    if device_trace.start.reserved and len(device_trace.requests):
        notes += (
            f"The recording began with {format_size(device_trace.start.reserved)} already reserved. That "
            "state was worked out from the final segments and the recorded choices.",
        )
        if comparison.differences and device_trace.start.segments["expandable"].any():
            notes += (
                "The snapshot doesn't say which starting ranges share an expandable segment, and a "
                "wrong guess at that would show as differences.",
            )
    first = _wrong_kind_of_segment(device_trace, model)
    differences = comparison.differences + (first is not None)
    if comparison.first_difference:
        first = _difference(trace, device_trace, comparison.first_difference)
    return DeviceVerification(
        device=device_trace.device,
        allocations=comparison.allocations,
        matched=comparison.matched,
        differences=differences,
        first_difference=first,
        assumptions=(
            *notes,
            *assumptions.about_unchecked_steps(comparison),
            *assumptions.about_hidden_pools(trace, device_trace, comparison),
        ),
    )


def _wrong_kind_of_segment(device_trace: DeviceTrace, model: TorchModel) -> Difference | None:
    """A recording that never grows shows whether it expands only in its starting segments."""
    segments = device_trace.start.segments
    kinds = segments["expandable"][segments["pool"] == 0]
    if len(kinds) == 0 or model.conf.expandable_segments in kinds:
        return None
    growth = (
        _core.AllocatorAction.MAP
        if model.conf.expandable_segments
        else _core.AllocatorAction.NEW_SEGMENT
    )
    if device_trace.recording and growth in device_trace.recording.calls["action"]:
        return None  # The setting was switched before recording began.
    ours, theirs = ("expandable", "ordinary")[:: 1 if model.conf.expandable_segments else -1]
    choices = (Choice(f"start_{kind}", None, None) for kind in (ours, theirs))
    return Difference(-1, None, None, None, next(choices), next(choices), ())


def _difference(trace: Trace, device_trace: DeviceTrace, found: _core.Difference) -> Difference:
    model, recorded = (
        Choice(step.action.name.lower(), step.address or None, step.size or None)
        for step in (found.model, found.recorded)
    )
    if found.request == len(device_trace.requests):
        return Difference(None, None, None, None, model, recorded, ())
    request = device_trace.requests[found.request]
    return Difference(
        event=int(request["event"]),
        op=Op(int(request["op"])).name.lower(),
        requested=int(request["size"]) or None,
        stream=trace.streams[request["stream"]],
        model=model,
        recorded=recorded,
        stack=tuple(trace.stacks[int(request["stack"])]),
    )
