"""Keeps a run's made-up results away from the user's files and services."""

import glob
import os
import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from allocsim.errors import InputError
from allocsim.launch.virtual.downloads import keep_bytecode, keep_downloads, keep_files
from allocsim.launch.virtual.virtual_gpu import LIBRARY

BINARY = LIBRARY.with_name("allocsim-sandbox")

_CACHES = {".cache", ".pytest_cache", ".locks", ".no_exist", "xet", "CACHEDIR.TAG"}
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
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Or it finds its address by way of a public one.
}
# The sandbox would refuse these native clients, and their libraries can download without them.
_PYTHON_CLIENTS = {"BOTO_DISABLE_CRT": "true", "HF_HUB_ENABLE_HF_TRANSFER": "0"}
_SHARED_COMPILE_CACHES = ("FX_GRAPH", "AUTOTUNE", "AUTOGRAD", "BUNDLED_AUTOTUNE")


class FileChange(NamedTuple):
    """What the command believes that it did to a file or folder."""

    kind: str
    """``created``, ``changed`` or ``removed``."""
    path: str


class Lifetime(NamedTuple):
    """Of a process or a thread, by ``time.monotonic``."""

    pid: int
    start: float
    end: float
    has_failed: bool
    """While the command went on."""


class SandboxReport(NamedTuple):
    changes: tuple[FileChange, ...] = ()
    refusals: tuple[str, ...] = ()
    ran_out_of_space: bool = False
    spared: tuple[str, ...] = ()
    """What would have reached another process."""
    kept: tuple[str, ...] = ()
    lifetimes: tuple[Lifetime, ...] = ()


def sandboxed_environment(
    environment: Mapping[str, str], folder: Path, online: bool
) -> dict[str, str]:
    """The environment with trackers off, and with temporary compile caches for made-up timings."""
    return {
        **environment,
        **_TRACKERS_OFF,
        **({} if online else _PYTHON_CLIENTS),
        **{f"TORCHINDUCTOR_{cache}_REMOTE_CACHE": "0" for cache in _SHARED_COMPILE_CACHES},
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "VLLM_CACHE_ROOT": str(folder / "vllm"),
    }


class Sandbox:
    def __init__(self, folder: Path, own_folders: Sequence[Path], online: bool) -> None:
        """Raises InputError where files can't be protected."""
        self._shadow, self._report = folder / "f", folder / "report"
        self._network = "online" if online else "offline"
        self._passing = ["/proc", "/proc/*", "/sys/*"]
        self._passing += [glob.escape(f"{each}/") + "*" for each in own_folders]
        if reason := self._fault(folder / "trial"):
            raise InputError(
                f"your files can't be protected from the command here ({reason}). It would "
                "overwrite checkpoints and logs with made-up ones. Run it on a copy, with "
                "--unprotected"
            )
        self._shadow.mkdir()

    def _fault(self, trial: Path) -> str | None:
        """Tries a write inside the sandbox. Says why it doesn't work here, or None if it does."""
        if not BINARY.exists():
            return "that takes an x86-64 processor"
        trial.mkdir()
        canary = trial.with_name("canary")
        command = [
            str(BINARY),
            str(trial),
            os.devnull,
            self._network,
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
        return [
            str(BINARY),
            str(self._shadow),
            str(self._report),
            self._network,
            *self._passing,
            "--",
            *command,
        ]

    def finish(self, wanted: Collection[str]) -> SandboxReport:
        """Keeps the downloads, new bytecode and the files in ``wanted``."""
        records = self._report.read_bytes().split(b"\0")[:-1] if self._report.exists() else ()
        entries = [(chr(record[0]), os.fsdecode(record[1:])) for record in records]
        kept = tuple(keep_files(self._shadow, wanted, {p for kind, p in entries if kind == "M"}))
        keep_downloads(self._shadow)
        lifetimes = (words.split() for kind, words in entries if kind == "X")
        keep_bytecode(self._shadow, [path for kind, path in entries if kind == "A"])
        changes = (FileChange(_KINDS[kind], path) for kind, path in entries if kind in _KINDS)
        return SandboxReport(
            tuple(each for each in changes if _is_notable(each, kept)),
            tuple(f"a connection to {peer}" for kind, peer in entries if kind == "N"),
            ("F", "") in entries,
            tuple(what for kind, what in entries if kind == "R"),
            kept,
            tuple(Lifetime(int(p), float(a), float(b), x == "1") for p, a, b, x in lifetimes),
        )


def _is_notable(change: FileChange, kept: Collection[str]) -> bool:
    """Whether to list a change. New caches, temporary files and kept files are left out."""
    if "__pycache__" in change.path or "/.locks/" in change.path:
        return False
    path = Path(change.path)
    if change.path in kept:
        return False
    scratch = {Path(tempfile.gettempdir()).resolve(), Path("/dev/shm")} - {Path.cwd()}
    is_cache = not _CACHES.isdisjoint(path.parts)
    return change.kind != "created" or not (
        is_cache or path.parent in scratch or os.path.lexists(path)
    )
