import os

import pytest

import allocsim
from allocsim.files import write_atomically


def test_a_failed_write_leaves_the_old_file_and_nothing_else(save, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = save("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(allocsim.InputError, match="No space left"):
        write_atomically(path, b"new")
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "old")


def test_a_link_is_written_through(save):
    path = save("old")
    path.with_name("link").symlink_to(path)
    write_atomically(path.with_name("link"), b"new")
    assert path.read_text() == "new"


@pytest.mark.parametrize(("name", "cause"), [(".", "ordinary file"), ("no/such", "doesn't exist")])
def test_what_cannot_be_a_file_is_refused(tmp_path, name, cause):
    with pytest.raises(allocsim.InputError, match=cause):
        write_atomically(tmp_path / name, b"")
