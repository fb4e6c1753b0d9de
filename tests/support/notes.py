"""Reading a result's notes. tests/reports checks their wording."""


def codes(notes, kind=None):
    return [note.code for note in notes if kind in (None, note.kind)]


def figures(notes, code):
    """Of the one note with that code."""
    (found,) = (note.figures for note in notes if note.code == code)
    return found
