"""The errors that allocsim raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Input that can't be used. The message names the cause and the place."""


class UnknownGpuError(InputError):
    """A name that is no card's, or more than one's."""


class PickleNeedsCodeError(InputError):
    """A pickle asks for a class or a function. The message is its dotted name."""


class OutOfMemoryError(MemoryError):
    """The simulated GPU has no room for a request."""

    def __init__(self, requested: int) -> None:
        super().__init__(requested)
        self.requested = requested

    def __str__(self) -> str:
        return f"the simulated GPU has no room for {self.requested:,} more bytes"


class Interrupted(KeyboardInterrupt):
    """Another signal that asks for an end, raised so that all is tidied as after Ctrl-C."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def within(place: str) -> Iterator[None]:
    """Puts the place, such as a file's name, before the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
