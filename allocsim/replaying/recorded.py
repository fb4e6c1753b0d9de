"""Running the model beside a recording."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from allocsim import _core
from allocsim.allocators import Model, TorchModel
from allocsim.allocators.torch_release import parse_release
from allocsim.errors import InputError
from allocsim.gpus import Machine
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

    subject: _core.Subject
    unknowns: _core.Unknowns
    outcome: _core.Outcome
    comparison: _core.Comparison
    subject_until: Callable[[int | None], _core.Subject]

    @classmethod
    def run(
        cls, part: DeviceTrace, recording: Recording, model: TorchModel, machine: Machine
    ) -> "Reproduction":
        subject_until = partial(_subject, part, recording, model, machine)
        subject = subject_until(None)
        try:
            unknowns = subject.first_guess()
            followed = subject.follow(unknowns, keep_timeline=False)
            if followed.comparison.differences:
                unknowns = subject.infer()
                followed = subject.follow(unknowns, keep_timeline=False)
        except InputError as error:
            raise InputError(f"the recording of GPU {part.device} is damaged: {error}") from None
        return cls(subject, unknowns, followed.outcome, followed.comparison, subject_until)

    def in_detail(self, until: int | None) -> _core.Outcome:
        """With the timeline and the layout, of so many requests or else of all."""
        return self.subject_until(until).follow(self.unknowns, keep_timeline=True).outcome


def _subject(
    part: DeviceTrace,
    recording: Recording,
    model: TorchModel,
    machine: Machine,
    until: int | None = None,
) -> _core.Subject:
    final_blocks = recording.final_blocks if until is None else recording.final_blocks[:0]
    columns = (
        *(part.requests[:until], part.pools, part.start.segments, part.start.blocks),
        *(recording.addresses[:until], recording.calls, final_blocks),
    )
    return _core.Subject(model.settings(), machine.rules(), *map(as_bytes, columns))


def hides_pools(trace: Trace, part: DeviceTrace) -> bool:
    """Whether a segment that was released may have been a private pool's, unbeknown to us."""
    if part.recording is None or trace.events_name_pools:
        return False
    return len(part.recording.releases) > 0


def leaves_unknowns(trace: Trace, part: DeviceTrace) -> bool:
    """Whether the file leaves out things that only the recorded choices can reveal or bear out."""
    if part.recording is None:
        return False
    return (
        len(part.start.segments) > 0
        or len(part.pools) > 1
        or bool(part.recording.calls["guessed"].any())
        or hides_pools(trace, part)
    )


def as_run(model: AnyModel, part: DeviceTrace) -> AnyModel:
    """The model with the memory fraction that the program itself set on this GPU."""
    if isinstance(model, TorchModel) and part.card and part.card.memory_fraction < 1:
        return model.with_program_fraction(part.card.memory_fraction)
    return model
