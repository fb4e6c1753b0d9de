"""A run leaves the user's files and services as they were. None of this needs torch."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import allocsim
from allocsim.virtual import protection

pytestmark = pytest.mark.skipif(not protection.GUARD.exists(), reason="it takes Linux on x86-64")


@pytest.fixture
def guarded(folder, capfd):
    """Runs a command that leaves no trace. Gives its changes, and what it printed."""

    def run(*command, **options):
        done = allocsim.run(["sh", "-c", '"$@" && exit 9', "sh", *command], gpu="t4", **options)
        printed = capfd.readouterr()
        assert done.status == 9, printed.err
        return done, printed.out

    return run


def furnish(folder):
    for name in ("a", "b", "d/a", "d/b", "d/d/a", "e/a", "e/e/b"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "link").symlink_to("d")
    (folder / "e/link").symlink_to("../a")


def state_of(folder):
    def state(path):
        status = path.lstat()
        return status.st_mode, status.st_ctime_ns, path.is_file() and path.read_bytes()

    return {path: state(path) for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize("seed", range(int(os.environ.get("ALLOCSIM_SEEDS", "25"))))
def test_a_script_sees_what_it_would_and_changes_nothing(guarded, folder, tmp_path, seed):
    command = [
        sys.executable,
        "-S",
        str(Path(__file__).with_name("scripts") / "file_calls.py"),
        str(seed),
    ]
    furnish(folder)
    furnish(tmp_path / "copy")
    before = state_of(folder)
    assert guarded(*command)[1] == subprocess.check_output(
        command, cwd=tmp_path / "copy", text=True
    )
    assert state_of(folder) == before


RAW_CALLS = r"""
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main() {
  write(syscall(SYS_open, "a", O_WRONLY | O_TRUNC), "new", 3);
  write(syscall(SYS_openat, AT_FDCWD, "/proc/self/cwd/b", O_WRONLY | O_APPEND), "+", 1);
  return syscall(SYS_rename, "d", "moved") + syscall(SYS_unlink, "e/a");
}
"""


def test_native_code_with_no_c_library_in_between(guarded, folder, tmp_path):
    program = tmp_path / "program"
    subprocess.run(
        ["c++", "-static", "-xc++", "-", "-o", program], input=RAW_CALLS, text=True, check=True
    )
    furnish(folder)
    before = state_of(folder)
    script = f"{program} && ln b hard && echo ! >>hard && cat a b moved/d/a && ls e"
    done, printed = guarded("sh", "-c", script)
    assert printed == "newb+!\nd/d/ae\nlink\n"
    assert state_of(folder) == before
    assert [(kind, Path(path).name) for kind, path in done.diverted] == [
        *(("changed", "a"), ("changed", "b"), ("removed", "d")),
        *(("removed", "a"), ("created", "hard"), ("created", "moved")),
    ]


def test_workers_sockets_and_shared_memory(guarded):
    program = """
from multiprocessing import Manager, shared_memory
with Manager() as manager:
    print(manager.list([1, 2])[:])
memory = shared_memory.SharedMemory(create=True, size=9)
print(shared_memory.SharedMemory(memory.name).size)
memory.unlink()
"""
    done, printed = guarded(sys.executable, "-c", program)
    assert (printed, done.diverted) == ("[1, 2]\n9\n", ())


def test_only_true_downloads_are_kept(guarded, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    old, new, made_up = (hashlib.sha256(text).hexdigest() for text in (b"old", b"new", b"real"))
    (model := tmp_path / "hub/models--a--b/blobs").mkdir(parents=True)
    (model / old).write_text("old")
    script = f"""
        cd {model}/.. && mkdir -p snapshots/1 refs && printf 1 >refs/main && touch snapshots/1/saved
        printf 0 >blobs/{old} && printf new >blobs/{new} && printf 0 >blobs/{made_up}
        ln -s ../../blobs/{new} snapshots/1/kept && ln -s ../../blobs/{made_up} snapshots/1/lost
    """
    done, _ = guarded("sh", "-c", script)
    files = [path for path in model.parent.rglob("*") if not path.is_dir()]
    expected = {old: "old", new: "new", "kept": "new", "main": "1"}
    assert {path.name: path.read_text() for path in files} == expected
    assert ("changed", str(model / old)) in done.diverted


def test_without_protection_it_refuses_unless_told(guarded, folder, monkeypatch):
    monkeypatch.setattr(protection, "GUARD", Path(shutil.which("false")))
    with pytest.raises(allocsim.InputError, match=r"can't be protected.*--unprotected"):
        guarded("touch", "x")
    assert list(folder.iterdir()) == []
    guarded("touch", "x", unprotected=True)
    assert list(folder.iterdir()) == [folder / "x"]


def test_a_signal_reaches_the_command_and_nothing_is_left(folder, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    script = "trap 'exit 5' TERM; sleep 60 & echo $!; wait"
    command = [sys.executable, "-m", "allocsim", "run", "--gpu", "t4", "sh", "-c", script]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as launcher:
        straggler = Path("/proc", launcher.stdout.readline().decode().strip(), "cmdline")
        launcher.send_signal(signal.SIGTERM)
        launcher.communicate()
    assert (launcher.returncode, list(scratch.iterdir())) == (5, [])
    assert not straggler.exists() or not straggler.read_bytes()


@pytest.mark.parametrize("online", [False, True])
def test_downloads_pass_and_uploads_do_not(guarded, serve, online):
    address, seen = serve(200, {})
    program = f"""
import contextlib, os, urllib.request
open_url = urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open
open_url("{address}")
with contextlib.suppress(RuntimeError):
    open_url("{address}", b"loss=1")
print(os.environ["WANDB_MODE"])
"""
    done, printed = guarded(sys.executable, "-c", program, online=online)
    assert (printed, seen) == ("disabled\n", ["GET", "POST"][: 1 + online])
    assert done.blocked == (() if online else ("a POST request to 127.0.0.1",))


TRACKERS = {
    "mlflow/tracking/_tracking_service/utils.py": """
import os
get_tracking_uri = lambda: os.environ.get("MLFLOW_TRACKING_URI", "local")
_resolve_tracking_uri = lambda uri=None: uri or get_tracking_uri()
""",
    "wandb/apis/public/service_api.py": """
class ServiceApi:
    send_api_request = lambda self, request: print(request.graphql_request.query)
""",
    "program.py": """
import contextlib, os
from types import SimpleNamespace as Fields
os.environ["MLFLOW_TRACKING_URI"] = "server"
from mlflow.tracking._tracking_service.utils import _resolve_tracking_uri
from wandb.apis.public.service_api import ServiceApi
print(_resolve_tracking_uri()[:5], _resolve_tracking_uri("server")[:5])
for kind, query in ("graphql", "query"), ("graphql", "mutation"), ("stop_run", "stop"):
    fields = lambda: [(Fields(name=kind + "_request"), None)]
    with contextlib.suppress(RuntimeError):
        request = Fields(ListFields=fields, graphql_request=Fields(query=query))
        ServiceApi().send_api_request(request)
""",
}


def test_trackers_that_the_script_points_at_a_server(guarded, folder):
    """The trackers here are mocks of the modules that choose the server and write to it."""
    for name, text in TRACKERS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    done, printed = guarded(sys.executable, "program.py")
    assert printed.split() == ["file:", "file:", "query"]
    assert done.blocked == ("MLflow's tracking server", "a POST request to Weights & Biases")
