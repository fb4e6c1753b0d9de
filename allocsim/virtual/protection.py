"""Keeping what a run makes up from the user's files and services."""

import glob
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from allocsim.errors import InputError
from allocsim.virtual.card import LIBRARY
from allocsim.virtual.downloads import keep_downloads

GUARD = LIBRARY.with_name("allocsim-guard")

_CACHES = {".cache", ".locks", ".no_exist", "xet", "CACHEDIR.TAG"}
_KINDS = {"A": "created", "M": "changed", "D": "removed"}
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_SHARED_COMPILE_CACHES = ("FX_GRAPH", "AUTOTUNE", "AUTOGRAD", "BUNDLED_AUTOTUNE")


class Change(NamedTuple):
    """What the command believes that it did to a file or folder."""

    kind: str
    """``created``, ``changed`` or ``removed``."""
    path: str


def sheltered(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """With trackers off, and with compile caches of its own, as they hold made-up timings."""
    return {
        **environment,
        **_TRACKERS_OFF,
        **{f"TORCHINDUCTOR_{cache}_REMOTE_CACHE": "0" for cache in _SHARED_COMPILE_CACHES},
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


class Guard:
    def __init__(self, folder: Path, own_folders: Sequence[Path]) -> None:
        """Raises InputError where files can't be protected."""
        self._shadow, self._changes = folder / "f", folder / "changes"
        self._passing = ["/proc", "/proc/*", "/sys/*", "*-packages/*__pycache__*"]
        self._passing += [glob.escape(f"{each}/") + "*" for each in own_folders]
        if reason := self._fault(folder / "trial"):
            raise InputError(
                f"your files can't be protected from the command here ({reason}). It would "
                "overwrite checkpoints and logs with made-up ones. Run it on a copy, with "
                "--unprotected"
            )
        self._shadow.mkdir()

    def _fault(self, trial: Path) -> str | None:
        if not GUARD.exists():
            return "that takes an x86-64 processor"
        trial.mkdir()
        canary = trial.with_name("canary")
        command = [
            str(GUARD),
            str(trial),
            os.devnull,
            "--",
            "/bin/sh",
            "-c",
            ': >"$0"',
            str(canary),
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode or canary.exists():
            return done.stderr.strip() or "a trial write got through"
        return None

    def around(self, command: Sequence[str]) -> list[str]:
        return [str(GUARD), str(self._shadow), str(self._changes), *self._passing, "--", *command]

    def finish(self) -> tuple[Change, ...]:
        """Keeps the downloads. Gives the other changes, but for new caches and temporary files."""
        keep_downloads(self._shadow)
        entries = self._changes.read_bytes().split(b"\0")[:-1] if self._changes.exists() else ()
        changes = (Change(_KINDS[chr(entry[0])], os.fsdecode(entry[1:])) for entry in entries)
        scratch = {Path(tempfile.gettempdir()).resolve(), Path("/dev/shm")} - {Path.cwd()}

        def is_beneath_notice(path: Path) -> bool:
            is_cache = not _CACHES.isdisjoint(path.parts)
            return is_cache or path.parent in scratch or os.path.lexists(path)

        return tuple(
            change
            for change in changes
            if change.kind != "created" or not is_beneath_notice(Path(change.path))
            if "__pycache__" not in change.path and "/.locks/" not in change.path
        )
