"""Running the model beside a recording."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from allocsim import _core
from allocsim.errors import InputError
from allocsim.models.allocators import Model, TorchModel
from allocsim.models.allocators.torch.release import parse_release
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace, Recording, Trace, as_bytes

AnyModel = TypeVar("AnyModel", bound=Model)


def recorded_model(trace: Trace, conf: str | None = None, torch: str | None = None) -> TorchModel:
    """PyTorch's allocator as the trace describes it, except where told otherwise."""
    release = trace.torch if torch is None else str(parse_release(torch))
    if conf is not None:
        return TorchModel.configure(conf, release)
    try:
        return TorchModel.configure(trace.conf, release)
    except InputError as error:
        raise InputError(f"the recording's own settings can't be used: {error}") from None


@dataclass(frozen=True)
class Reproduction:
    """The model's run beside a recording, with what the file leaves open settled."""

    recorded_run: _core.RecordedRun
    hidden_state: _core.HiddenState
    outcome: _core.Outcome
    comparison: _core.Comparison
    run_until: Callable[[int | None], _core.RecordedRun]

    @classmethod
    def run(
        cls, device_trace: DeviceTrace, recording: Recording, model: TorchModel, machine: Machine
    ) -> "Reproduction":
        run_until = partial(_recorded_run, device_trace, recording, model, machine)
        recorded_run = run_until(None)
        try:
            hidden_state = recorded_run.first_guess()
            followed = recorded_run.follow(hidden_state, keep_timeline=False)
            if followed.comparison.differences:
                hidden_state = recorded_run.infer()
                followed = recorded_run.follow(hidden_state, keep_timeline=False)
        except InputError as error:
            raise InputError(
                f"the recording of GPU {device_trace.device} is damaged: {error}"
            ) from None
        return cls(recorded_run, hidden_state, followed.outcome, followed.comparison, run_until)

    def in_detail(self, until: int | None) -> _core.Outcome:
        """With the timeline and the layout, of so many requests or else of all."""
        return self.run_until(until).follow(self.hidden_state, keep_timeline=True).outcome


def _recorded_run(
    device_trace: DeviceTrace,
    recording: Recording,
    model: TorchModel,
    machine: Machine,
    until: int | None = None,
) -> _core.RecordedRun:
    final_blocks = recording.final_blocks if until is None else recording.final_blocks[:0]
    columns = (
        *(
            device_trace.requests[:until],
            device_trace.pools,
            device_trace.start.segments,
            device_trace.start.blocks,
        ),
        *(recording.addresses[:until], recording.calls, final_blocks),
    )
    return _core.RecordedRun(model.settings(), machine.rules(), *map(as_bytes, columns))


def hides_pools(trace: Trace, device_trace: DeviceTrace) -> bool:
    """Whether a segment that was released may have been a private pool's, unbeknown to us."""
    if device_trace.recording is None or trace.events_name_pools:
        return False
    return len(device_trace.recording.releases) > 0


def has_hidden_state(trace: Trace, device_trace: DeviceTrace) -> bool:
    """Whether the file leaves out things that only the recorded choices can reveal or bear out."""
    if device_trace.recording is None:
        return False
    return (
        len(device_trace.start.segments) > 0
        or len(device_trace.pools) > 1
        or bool(device_trace.recording.calls["guessed"].any())
        or hides_pools(trace, device_trace)
    )


def as_run(model: AnyModel, device_trace: DeviceTrace) -> AnyModel:
    """The model with the memory fraction that the program itself set on this GPU."""
    if (
        isinstance(model, TorchModel)
        and device_trace.card
        and device_trace.card.memory_fraction < 1
    ):
        return model.with_program_fraction(device_trace.card.memory_fraction)
    return model
