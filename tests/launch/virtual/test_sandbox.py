"""A run leaves the user's files as they were. None of this needs torch."""

import hashlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import allocsim
from allocsim.launch.virtual import sandbox

pytestmark = pytest.mark.skipif(not sandbox.BINARY.exists(), reason="it takes Linux on x86-64")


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
    monkeypatch.setattr(sandbox, "BINARY", Path(shutil.which("false")))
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


def test_a_blob_in_the_hubs_shared_store_is_kept(guarded, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(hub := tmp_path / "hub"))
    name, shared = hashlib.sha256(b"weights").hexdigest(), "blobs/ab/" + "ab" * 32
    script = f"mkdir -p {hub}/blobs/ab && cd {hub} && printf weights >{shared}"
    for model in ("models--a--b", "models--a--c"):
        script += f"""
            mkdir -p {model}/blobs {model}/snapshots/1 && ln -s ../../{shared} {model}/blobs/{name}
            ln -s ../../blobs/{name} {model}/snapshots/1/model.safetensors
        """
    guarded("sh", "-c", script)
    assert [path.read_text() for path in hub.glob("*/snapshots/1/*")] == ["weights"] * 2


def test_packages_are_protected_and_their_new_bytecode_is_kept(guarded, folder, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for name in ("old/__pycache__/x.pyc", "old/x.py", "used/__init__.py"):
        (path := folder / "my-packages" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x = 1")
    before = state_of(folder / "my-packages/old")
    script = (
        f"cd my-packages && mv old gone && rm -rf gone && {sys.executable} -c 'import used'; ls"
    )
    assert guarded("sh", "-c", script)[1] == "used\n"
    assert state_of(folder / "my-packages/old") == before
    assert Path(importlib.util.cache_from_source(path)).is_file()


def test_a_files_flags_stay(python, folder):
    furnish(folder)
    before = state_of(folder)
    program = """
        import contextlib, fcntl, struct
        with contextlib.suppress(OSError), open("a") as file:
            flags, = struct.unpack("l", fcntl.ioctl(file, 0x80086601, bytes(8)))
            fcntl.ioctl(file, 0x40086602, struct.pack("l", flags | 0x40))  # FS_IOC_SETFLAGS
    """
    python(program)
    assert state_of(folder) == before


def test_sockets_in_a_long_temporary_folder(python, monkeypatch):
    with (
        tempfile.TemporaryDirectory(prefix="x" * 48, dir="/tmp") as long,
        monkeypatch.context() as patch,
    ):
        patch.setenv("TMPDIR", long)
        patch.setattr(tempfile, "tempdir", long)
        program = """
            from multiprocessing import Manager
            with Manager() as manager:
                print(manager.list([1, 2])[:])
        """
        assert python(program)[1] == "[1, 2]\n"


def test_a_script_sees_its_folder_renamed_and_its_new_mode(python, folder):
    furnish(folder)
    before = state_of(folder)
    program = """
        import os
        os.chdir("d/d")
        os.rename("../../d", "../../moved")
        open("new", "w").close()
        print(os.getcwd().split("/")[-2], sorted(os.listdir()), open("../b").read())
        for mode in (0o500, 0o750):
            os.chmod("../../e", mode)
            print(oct(os.stat("../../e").st_mode)[-3:], sorted(os.listdir("../../e")))
    """
    listed = "['a', 'e', 'link']"
    assert python(program)[1] == f"moved ['a', 'new'] d/b\n500 {listed}\n750 {listed}\n"
    assert state_of(folder) == before


def test_a_killed_runs_folders_are_removed_by_the_next(folder, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (users := scratch / "allocsim-notes").mkdir()
    command = [sys.executable, "-m", "allocsim", "run", "--gpu", "t4", "sh", "-c"]
    options = {"env": os.environ | {"TMPDIR": str(scratch)}, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "mkdir -m 500 x; echo; sleep 60"], **options) as launcher:
        launcher.stdout.readline()
        in_use = set(scratch.iterdir())
        subprocess.run([*command, "false"], check=False, **options)
        assert set(scratch.iterdir()) == in_use > {users}
        launcher.kill()
    subprocess.run([*command, "false"], check=False, **options)
    assert list(scratch.iterdir()) == [users]


REFUSED = "import logging.handlers as h; h.HTTPHandler('127.0.0.1', '/').emit(None)"


@pytest.mark.parametrize(
    "script",
    [
        "cat /dev/zero >x",
        "cat /dev/zero >x || { rm x; exit 1; }",
        f'cat /dev/zero >x; {sys.executable} -c "{REFUSED}"',
    ],
)
def test_a_full_temporary_folder_is_named(folder, tmp_path, script):
    small = f'mount -t tmpfs -o size=4m none {tmp_path} && TMPDIR={tmp_path} exec "$@"'
    if subprocess.call(["unshare", "-Urm", "sh", "-c", small, "sh", "true"]):
        pytest.skip("it takes a private mount")
    command = [sys.executable, "-m", "allocsim", "run", "--gpu", "t4", "sh", "-c", script]
    done = subprocess.run(
        ["unshare", "-Urm", "sh", "-c", small, "sh", *command], capture_output=True, cwd=tmp_path
    )
    assert (done.returncode, b"ran out of space" in done.stderr) == (2, True)
    assert b"Traceback" not in done.stderr


def test_a_write_shows_through_each_hard_link(guarded, folder):
    (folder / "one").write_text("old\n")
    for name in ("two", "three"):
        (folder / name).hardlink_to(folder / "one")
    _, printed = guarded("sh", "-c", "echo new >> one; rm one; cat two; echo last > three; cat two")
    assert (printed.split(), (folder / "two").read_text()) == (["old", "new", "last"], "old\n")


def test_a_script_does_not_see_the_temporary_folder(guarded, folder):
    make = r"""printf '#! /bin/sh -e \necho $0 $2; readlink /proc/self/cwd /dev/fd/3 3>log' > job"""
    _, printed = guarded("sh", "-c", f"mkdir new; cd new; {make}; chmod +x job; ./job a b")
    assert printed.split() == ["./job", "b", str(folder / "new"), str(folder / "new/log")]
