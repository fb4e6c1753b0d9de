"""Fitting text into 80 columns."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from allocsim._util.notes import Note, sentences
from allocsim._util.text import printable

WIDTH = 80
_UNITS = ("B", "KiB", "MiB", "GiB")


def paragraph(text: str, lead: str = "") -> list[str]:
    """Wrap text that may quote a user's file, keeping each size beside its unit."""
    text = printable(text)
    for unit in _UNITS:
        text = text.replace(f" {unit}", f"\0{unit}")
    lines = textwrap.wrap(
        text, WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in lines]


def prose(notes: Iterable[Note]) -> str:
    """The notes' sentences, one after another."""
    return " ".join(sentences(notes))


def bullets(title: str, items: Iterable[str]) -> Iterator[str]:
    """A titled list after a blank line, or nothing if there are no items."""
    for index, item in enumerate(items):
        if index == 0:
            yield from ("", title)
        yield from paragraph(item, "- ")


def table(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    """Columns as wide as their cells. ``alignments`` has a ``<`` or a ``>`` for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
