"""Which traces a recording saved."""

from collections.abc import Iterator

from allocsim._util.text import printable
from allocsim.launch.record import Recorded


def report(recorded: Recorded) -> Iterator[str]:
    for path in recorded.traces:
        yield printable(f"saved {path}")
    for path in recorded.unfinished:
        yield printable(f"{path} will be saved when its process ends")
    if not recorded.traces and not recorded.unfinished:
        yield (
            "nothing was recorded: no Python process allocated on a GPU through PyTorch or CuPy, "
            "or it was killed outright. Python must not run with -I, -E or -S, and PYTHONPATH must "
            "reach it."
        )
