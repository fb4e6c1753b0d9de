import os
import tempfile
from pathlib import Path

from allocsim._util.scratch import scratch_folder


def test_another_runs_folder_may_vanish_while_it_is_looked_at(tmp_path, monkeypatch):
    (other := tmp_path / "allocsim-other").mkdir()
    scandir = os.scandir

    def remove_and_scan(path):
        if isinstance(path, (str, Path)) and Path(path) == other:
            other.rmdir()
        return scandir(path)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "scandir", remove_and_scan)
    with scratch_folder() as folder:
        assert folder.is_dir()
