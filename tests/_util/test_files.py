import gzip
import os
import pickle

import pytest

import allocsim
from allocsim._util.files import FileKind, write_atomically
from tests.support.snapshots import one_tensor

NOTE = FileKind("note", b"old")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(save, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = save("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(allocsim.InputError, match="No space left"):
        write_atomically(path, b"new", NOTE)
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "old")


def test_a_link_is_written_through_and_the_mode_is_kept(save):
    (path := save("old")).chmod(0o640)
    path.with_name("link").symlink_to(path)
    write_atomically(path.with_name("link"), b"new", NOTE)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)


def test_a_read_only_file_stays(save):
    (path := save("old")).chmod(0o444)
    with pytest.raises(allocsim.InputError, match="read-only"):
        write_atomically(path, b"new", NOTE)
    assert path.read_text() == "old"


@pytest.mark.parametrize(("name", "cause"), [(".", "ordinary file"), ("no/such", "doesn't exist")])
def test_what_cannot_be_a_file_is_refused(tmp_path, name, cause):
    with pytest.raises(allocsim.InputError, match=cause):
        write_atomically(tmp_path / name, b"", NOTE)


@pytest.fixture
def writers(load, pytestconfig):
    result = allocsim.replay(load(one_tensor()), conf="")
    fitted = allocsim.fit(pytestconfig.rootpath / "traces/k10.csv")
    return {
        "out.pickle": result.save_snapshot,
        "out.html": result.save_html,
        "out.toml": fitted.save,
    }


USERS_FILES = {
    "labels": pickle.dumps({"cat": 0, "dog": 1}, protocol=4),
    "a transcript": pickle.dumps({"segments": [{"start": 0.0, "text": "hello"}]}, protocol=4),
    "gzipped": gzip.compress(pickle.dumps([1, 2]), mtime=0),
    "a page": b"<!doctype html>\n<title>My results</title>",
    "settings": b'format = "json"\n[tool]\n',
}


@pytest.mark.parametrize("content", USERS_FILES)
def test_a_name_alone_never_makes_a_file_replaceable(writers, save, content):
    for name, write in writers.items():
        with pytest.raises(allocsim.InputError, match="would overwrite"):
            write(path := save(USERS_FILES[content], name))
        assert path.read_bytes() == USERS_FILES[content]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_each_output_replaces_its_own_kind_and_no_other(writers, tmp_path, suffix):
    if suffix:
        del writers["out.toml"]  # A profile is never gzipped.
    for name, write in writers.items():
        write(path := tmp_path / (name + suffix))
        write(path)
        for other in writers.keys() - {name}:
            with pytest.raises(allocsim.InputError, match="would overwrite"):
                writers[other](path)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pytorchs_own_snapshot_is_a_trace(writers, save, protocol):
    writers["out.pickle"](path := save(pickle.dumps(one_tensor(), protocol), "old.pickle"))
    assert "allocsim" in pickle.loads(path.read_bytes())
