"""What the rest of allocsim knows of an allocator model."""

from typing import Protocol

from allocsim import _core
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace


class Model(Protocol):
    """A model with its settings chosen. Equal models behave alike."""

    @property
    def name(self) -> str:
        """Its key in ``MODELS``."""

    @property
    def ties(self) -> str:
        """Why a trace can't settle the ties that its allocator counts, as a sentence's start."""

    def describe(self) -> str:
        """A few words for a report."""

    def to_dict(self) -> dict[str, str | None]:
        """Its ``conf`` and ``torch``, for the JSON."""

    def build(self, driver: _core.Driver, machine: Machine) -> _core.Allocator:
        """A fresh allocator over that driver."""

    def limit(self, machine: Machine) -> int | None:
        """The most that it may reserve on that machine, or None for no limit."""

    def assumptions(self, machine: Machine, device_trace: DeviceTrace) -> list[str]:
        """Whatever in the model itself makes a what-if answer less than exact."""
