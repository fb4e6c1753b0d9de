"""What a tune finds. Sizes are in bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from allocsim._core import UNLIMITED
from allocsim._util.display import Displayed
from allocsim._util.notes import Note, as_dicts, sentences
from allocsim.analysis.replay import Result
from allocsim.analysis.verdict import Verdict
from allocsim.models.allocators import Model
from allocsim.models.gpus import Gpu
from allocsim.models.ledger import Peak


class FailedRequest(NamedTuple):
    event: int
    requested: int


@dataclass(frozen=True)
class Trial:
    """One replay."""

    capacity: int | None
    peak: Peak
    retries: int
    driver_calls: int
    oom: FailedRequest | None
    """The one that stops the program."""
    caught: int = 0
    """The OOMs before that, which the recording shows the program to catch."""

    @property
    def passed(self) -> bool:
        return self.oom is None

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "oom": self.oom and self.oom._asdict()}


@dataclass(frozen=True)
class Candidate:
    """Settings, perhaps with a change to the program."""

    model: Model
    change_note: Note | None
    """None for the program as it is."""
    at_needs: Trial
    """At the smallest capacity that was found to pass."""
    needs_without_retries: int
    at_target: Trial | None
    """At the capacity that was asked about, if any."""
    with_no_limit: int
    """What is committed at the peak when nothing limits it."""
    limit: int | None = None
    """For a pool that keeps all that it gets: the most that these settings let it take."""
    is_steady: bool | None = None
    """Whether it passes when the capacity moves a little. Only the leaders are tested."""
    is_unproven: bool = False
    """Its gain may come from laying out the starting blocks afresh, and not from its settings."""

    @property
    def conf(self) -> str:
        return self.model.conf

    @property
    def change(self) -> str | None:
        return str(self.change_note) if self.change_note else None

    @property
    def can_pass(self) -> bool:
        """False if the settings stop the job however large the card is."""
        return self.at_needs.passed

    @property
    def needs(self) -> int:
        return self.at_needs.capacity or UNLIMITED

    @property
    def trial(self) -> Trial:
        """The replay whose peak, retries and driver calls are shown."""
        return self.at_target or self.at_needs

    def to_dict(self) -> dict[str, Any]:
        return {
            "conf": self.conf,
            **({"change": self.change} if self.change else {}),
            "needs": self.needs if self.can_pass else None,
            "needs_without_retries": self.needs_without_retries if self.can_pass else None,
            "limit": None if self.limit == UNLIMITED else self.limit,
            "notes": as_dicts(filter(None, [self.change_note])),
            **self.trial.to_dict(),
            "at_needs": self.at_needs.to_dict(),
            "steady": self.is_steady,
            "unproven": self.is_unproven,
        }


@dataclass(frozen=True)
class DeviceTuning:
    """The search on one GPU of one trace."""

    trace: str | None
    """The file, if it came from one."""
    device: int
    floor: int
    """The live tensors at their highest. No allocator can do with less."""
    capacity: int | None
    """The one that was asked about, or else the one that the recording's OOM shows."""
    limit: int | None
    """What a memory fraction leaves of that."""
    has_recorded_oom: bool
    present: Candidate
    ranking: tuple[Candidate, ...]
    """Settings and changes to the program together, best first."""
    notes: tuple[Note, ...] = ()
    """Whatever makes the answer less than exact."""
    verdict: Verdict | None = None
    """What ``replay`` says under the settings that are best for the whole job."""
    conditions: Note | None = None
    limits: tuple[Note, ...] = ()
    """What that verdict hinges on, and why the whole job may need more."""

    @property
    def assumptions(self) -> tuple[str, ...]:
        return sentences(self.notes)

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """The settings alone, best first."""
        return tuple(each for each in self.ranking if each.change_note is None)

    @property
    def changes(self) -> tuple[Candidate, ...]:
        return tuple(each for each in self.ranking if each.change_note is not None)

    @property
    def is_too_big(self) -> bool:
        return self.limit is not None and self.floor > self.limit

    def under(self, conf: str) -> Candidate:
        """The candidate with those settings, and no change to the program."""
        return next(each for each in (*self.candidates, self.present) if each.conf == conf)

    def to_dict(self) -> dict[str, Any]:
        ranked = [each.to_dict() | {"rank": place} for place, each in enumerate(self.ranking, 1)]
        return {
            "trace": self.trace,
            "device": self.device,
            "torch": self.present.model.release,
            "floor": self.floor,
            "capacity": self.capacity,
            "recorded_oom": self.has_recorded_oom,
            "verdict": self.verdict and self.verdict.to_dict(),
            "present": self.present.to_dict(),
            "candidates": [each for each in ranked if "change" not in each],
            "changes": [each for each in ranked if "change" in each],
            "assumptions": list(self.assumptions),
            "notes": as_dicts((*self.limits, *self.notes)),
        }


class CardVerdict(NamedTuple):
    """Each is ``fits``, ``tight`` (it depends on the context) or ``fails``."""

    card: str
    present: str
    best: str


@dataclass(frozen=True)
class Tuning(Displayed):
    devices: tuple[DeviceTuning, ...]
    """The worst first, and then by file and number."""
    conf: str | None
    """The settings that are best for all of them. None if a file could not be read."""
    gpu: Gpu | None
    cards: Sequence[CardVerdict]
    unreadable: Mapping[str, str]
    """By file, why."""
    replay_best: Callable[[], Result] = field(repr=False, compare=False)
    notes: tuple[Note, ...] = ()
    """What the best settings clash with, and what was left out of the search."""
    card_confs: Mapping[str, str] = field(default_factory=dict)
    """By card, the best settings where they differ from ``conf``, as JAX's fraction does."""

    @property
    def cautions(self) -> tuple[str, ...]:
        return sentences(self.notes)

    @cached_property
    def best_replay(self) -> Result:
        """Of the worst GPU under the best settings. It is computed on first use."""
        return self.replay_best()

    @property
    def worst(self) -> DeviceTuning:
        return self.devices[0]

    @property
    def fits(self) -> bool | None:
        """Whether every GPU fits under the best settings. None where there is no verdict."""
        if self.conf is None:
            return None
        return all(device.verdict and device.verdict.fits for device in self.devices)

    @property
    def passes(self) -> bool:
        """Whether the best settings get every GPU to the end of its trace. A job that passes may
        still not fit, if it leaks or if it catches an OOM on the way."""
        conf = self.conf
        return conf is not None and all(device.under(conf).trial.passed for device in self.devices)

    @property
    def is_already_best(self) -> bool:
        return all(device.present.conf == self.conf for device in self.devices)

    @property
    def shell_line(self) -> str | None:
        """None where there is nothing to change, or no change would do."""
        if self.conf is None or self.is_already_best or not self.passes:
            return None
        return self.worst.under(self.conf).model.shell_line

    def to_dict(self) -> dict[str, Any]:
        """What ``allocsim tune --json`` prints."""
        return {
            "gpu": self.gpu and self.gpu.name,
            "conf": self.conf,
            "shell": self.shell_line,
            "fits": self.fits,
            "already_best": self.is_already_best,
            "cautions": list(self.cautions),
            "notes": as_dicts(self.notes),
            "cards": [verdict._asdict() for verdict in self.cards],
            "card_confs": dict(self.card_confs),
            "unreadable": [{"trace": path, "error": why} for path, why in self.unreadable.items()],
            "devices": [device.to_dict() for device in self.devices],
        }
