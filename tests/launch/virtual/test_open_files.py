"""Files that are open when they are first written, and large ones that never are."""

import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

from allocsim.launch.virtual import sandbox
from tests.support.programs import MiB

pytestmark = pytest.mark.skipif(not sandbox.BINARY.exists(), reason="it takes Linux on x86-64")

# The MiB that the guard has copied.
HELD = """
    import os
    def held():
        guard = f"/proc/{os.environ['ALLOCSIM_SANDBOX']}"
        written = dict(line.split(": ") for line in open(guard + "/io"))["wchar"]
        return int(written) >> 20
"""


@pytest.fixture
def large(folder):
    """32 MiB of data, and then a hole of 4 GiB."""
    with (path := folder / "large").open("wb") as file:
        file.write(b"r" * 32 * MiB)
        file.truncate(4096 * MiB)
    before = path.stat()
    yield path
    assert path.stat().st_ctime_ns == before.st_ctime_ns


@pytest.fixture
def run(python):
    return lambda text: python(textwrap.dedent(HELD) + textwrap.dedent(text))


def test_reading_through_a_writable_descriptor_copies_nothing(run, large):
    done, printed = run("""
        import numpy
        tokens = numpy.memmap("large", "S1")
        with open("large", "r+b") as file:
            print(tokens[5].decode(), numpy.fromfile(file, "S1", 1)[0].decode(), held())
    """)
    assert (printed, done.diverted) == ("r r 0\n", ())


WRITES = {
    "write": "file.seek(1); file.write(b'w'); file.flush()",
    "through a copy of the descriptor": "os.pwrite(os.dup(file.fileno()), b'w', 1)",
    "a mapping": "mapping[1:2] = b'w'",
    "a thread": "(t := Thread(target=mapping.__setitem__, args=[1, 119])).start(); t.join()",
    "a child": "os.wait() if os.fork() else (mapping.__setitem__(1, 119), os._exit(0))",
    "another program": "os.system('printf w | dd of=large bs=1 seek=1 conv=notrunc')",
    "a new name": "os.rename('large', 'x'); mapping[1:2] = b'w'; os.rename('x', 'large')",
}


@pytest.mark.parametrize("how", WRITES)
def test_the_first_write_is_seen_through_all_that_are_open(run, large, how):
    done, printed = run(f"""
        import mmap
        from threading import Thread
        file, reader = open("large", "r+b"), open("large", "rb", 0)
        mapping = mmap.mmap(file.fileno(), 0)
        reader.read(1)
        {WRITES[how]}
        seen = mapping[:3], reader.read(2), os.pread(file.fileno(), 3, 0)
        print(*(each.decode() for each in seen), open("large").read(3), end=" ")
        print(os.stat("large").st_blocks >> 11, file.seek(0, 2) >> 20)
    """)
    assert printed == "rwr wr rwr rwr 32 4096\n"
    assert done.diverted == (("changed", str(large)),)


def test_many_writers_at_once_lose_nothing(run, large):
    program = """
        import multiprocessing, threading, time, numpy
        tokens = numpy.memmap("large", "u1")
        def fill(worker):
            file = os.open("large", os.O_RDWR)
            calls = [(tokens.__setitem__, (worker * 4 + i, 7)) for i in range(2)]
            calls += [(os.pwrite, (file, b"\\7", worker * 4 + i)) for i in (2, 3)]
            threads = [threading.Thread(target=call, args=args) for call, args in calls]
            [each.start() for each in threads]
            [each.join() for each in threads]
        with multiprocessing.get_context("fork").Pool(4) as pool:
            pool.map(fill, range(16), 1)
        print(tokens[:64].sum())
    """
    assert run(program)[1] == f"{64 * 7}\n"


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite(run, folder, journal):
    with closing(sqlite3.connect(path := folder / "db", isolation_level=None)) as database:
        database.execute(f"pragma journal_mode = {journal}")
        database.execute("create table t as select zeroblob(9 << 20)")
    before = path.read_bytes()
    program = """
        import sqlite3
        count = lambda database: database.execute("select count(*) from t").fetchone()[0]
        reader = sqlite3.connect("db")
        count(reader)
        reader.close()
        print(held())
        reader, writer = sqlite3.connect("db"), sqlite3.connect("db", isolation_level=None)
        for _ in range(3):
            count(reader)
            writer.execute("insert into t values (1)")
            writer.execute("pragma wal_checkpoint")
        print(count(reader), count(sqlite3.connect("db")))
    """
    assert (run(program)[1], path.read_bytes() == before) == ("0\n4 4\n", True)


def test_a_small_file_that_is_only_read_is_not_listed(run, folder):
    (folder / "small").write_text("real")
    assert run("open('small', 'r+').read()")[0].diverted == ()


def test_a_lock_taken_before_the_first_write_still_excludes(run, folder):
    (folder / "lock").write_text("")
    program = """
        import fcntl
        fcntl.flock(first := open("lock"), fcntl.LOCK_EX)
        try:
            fcntl.flock(open("lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("excluded")
    """
    assert run(program)[1] == "excluded\n"


def test_a_true_fault_still_ends_the_program(python, large):
    program = """
        import ctypes, os
        file = open("large", "r+b")
        print(os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else ctypes.memset(8, 0, 1))
    """
    assert python(program)[1] == f"{-signal.SIGSEGV}\n"


@pytest.mark.parametrize("write", ["open('large', 'a')", "mmap.mmap(file.fileno(), 0)[0] = 1"])
def test_ctrl_c_ends_a_copy(folder, tmp_path, write):
    (folder / "large").write_bytes(bytes(512 * MiB))
    program = (
        f"import mmap; file = open('large', 'r+b'); print(flush=True); {write}; print('copied')"
    )
    command = [
        sys.executable,
        "-m",
        "allocsim",
        "run",
        "--gpu",
        "t4",
        sys.executable,
        "-c",
        program,
    ]
    (scratch := tmp_path / "scratch").mkdir()
    options = {"env": os.environ | {"TMPDIR": str(scratch)}, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as launcher:
        launcher.stdout.readline()
        copy = next(scratch.glob("*/f")).joinpath(*folder.parts[1:], "large")
        while not (copy.exists() and copy.stat().st_size):
            assert launcher.poll() is None
        os.killpg(launcher.pid, signal.SIGINT)
        printed = launcher.stdout.read()
    (folder / "large").unlink()
    if b"copied" in printed:
        pytest.skip("this file system made the copy before the signal came")
    assert launcher.returncode == 128 + signal.SIGINT


@pytest.mark.parametrize(
    "read",
    ["source.readinto(view)", "os.preadv(source.fileno(), [view], 0)", "peer.recv_into(view)"],
)
def test_the_kernel_writes_into_a_large_files_mapping(python, folder, read):
    (folder / "large").write_bytes(bytes(5 << 20))
    (folder / "small").write_bytes(b"new")
    program = f"""
        import mmap, os, socket
        own, peer = socket.socketpair()
        own.send(b"new")
        with open("large", "r+b") as file, open("small", "rb", buffering=0) as source:
            view = mmap.mmap(file.fileno(), 0)
            {read}
        print(open("large", "rb").read(3).decode())
    """
    assert (python(program)[1], (folder / "large").read_bytes()[:3]) == ("new\n", bytes(3))
