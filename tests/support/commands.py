def assert_one_screen(text):
    assert max(map(len, text.splitlines())) <= 80
    assert len(text.splitlines()) <= 30


def flowing(text):
    """A report without its line breaks."""
    return " ".join(text.split())
