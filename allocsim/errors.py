"""The errors that allocsim raises on purpose."""


class InputError(ValueError):
    """Input that can't be used. The message names the cause and the place."""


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
