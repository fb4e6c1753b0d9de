"""A run disturbs no process outside the job. Each of those here is the test's own."""

import ctypes
import os
import signal
import subprocess
from pathlib import Path

import pytest

from allocsim.launch.virtual import sandbox

pytestmark = pytest.mark.skipif(not sandbox.BINARY.exists(), reason="it takes Linux on x86-64")
LIBC = ctypes.CDLL(None)
CREATE = 0o1600


@pytest.fixture
def neighbour():
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(
    "stop",
    [
        "os.kill(pid, 15)",
        "os.killpg(pid, 9)",
        "ctypes.CDLL(None).sigqueue(pid, 15, 0)",
        "ctypes.CDLL(None).tgkill(pid, pid, 15)",
        "subprocess.run(f'kill {pid}', shell=True, check=True)",
    ],
)
def test_a_script_that_stops_another_process_only_believes_so(python, neighbour, stop):
    program = f"""
        import ctypes, os, subprocess
        os.kill(pid := {neighbour.pid}, 0)
        {stop}
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            os.path.exists(f"/proc/{{pid}}/stat") or print("gone")
    """
    done, printed = python(program)
    assert (printed, neighbour.poll()) == ("gone\n", None)
    (listed,) = done.spared
    assert str(neighbour.pid) in listed


def test_the_job_signals_its_own_processes(python):
    program = """
        import os, signal, subprocess
        one, other = (subprocess.Popen(["sleep", "9"], start_new_session=new) for new in (0, 1))
        one.terminate(), os.killpg(other.pid, signal.SIGKILL)
        print(one.wait(), other.wait())
        last = subprocess.Popen(["sleep", "9"])
        signal.signal(signal.SIGWINCH, lambda *_: print("mine"))
        os.kill(0, signal.SIGWINCH)
        last.kill(), last.wait()
    """
    heard = []
    before = signal.signal(signal.SIGWINCH, lambda *_: heard.append(True))
    done, printed = python(program)
    signal.signal(signal.SIGWINCH, before)
    assert (printed.split(), done.spared, heard) == (["-15", "-9", "mine"], (), [])


def test_its_priority_and_its_limits_stay(python, neighbour):
    def state():
        limits = Path(f"/proc/{neighbour.pid}/limits")
        return os.getpriority(0, neighbour.pid), limits.exists() and limits.read_text()

    before = state()
    program = f"""
        import os, resource
        os.setpriority(os.PRIO_PROCESS, {neighbour.pid}, 19), os.nice(1)
        resource.prlimit({neighbour.pid}, resource.RLIMIT_NOFILE, (9, 9))
    """
    done, _ = python(program)
    assert (state(), done.spared) == (before, (f"a change to process {neighbour.pid} (sleep)",))


def test_anothers_fifo_and_terminal_get_nothing(guarded, folder):
    os.mkfifo(fifo := folder / "metrics")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    screen, terminal = os.openpty()
    os.set_blocking(screen, False)
    name = os.ttyname(terminal)
    own = "mkfifo own; cat own & echo mine > own; wait; echo >/dev/null; echo also >/dev/stdout"
    done, printed = guarded("sh", "-c", f"echo 1 > metrics; echo 1 > {name}; ({own}) | cat")
    assert (os.read(reader, 9), printed) == (b"", "mine\nalso\n")
    with pytest.raises(BlockingIOError):
        os.read(screen, 9)
    assert set(done.spared) == {f"a write to the FIFO {fifo}", f"a write to {name}"}
    for descriptor in (reader, screen, terminal):
        os.close(descriptor)


def test_the_job_has_system_v_objects_of_its_own(python):
    key = os.getpid()
    real = LIBC.shmget(key, 4096, CREATE)
    program = f"""
        import ctypes, os
        libc = ctypes.CDLL(None)
        libc.shmat.restype = ctypes.c_ssize_t
        print(libc.shmget({key}, 0, 0), libc.shmat({real}, None, 0), libc.shmctl({real}, 0, None))
        own = libc.shmget({key}, 4096, {CREATE})
        if os.fork() == 0:
            ctypes.memmove(libc.shmat(libc.shmget({key}, 0, 0), None, 0), b"loss", 4)
            os._exit(0)
        os.wait()
        print(ctypes.string_at(libc.shmat(own, None, 0)).decode(), own)
    """
    try:
        done, printed = python(program)
    finally:
        was_there = LIBC.shmctl(real, 0, None) == 0
    *answers, own = printed.split()
    assert (answers, was_there, len(done.spared)) == (["-1", "-1", "-1", "loss"], True, 1)
    assert LIBC.shmctl(int(own), 0, None) == -1


def test_and_its_own_message_queues(python):
    name = f"/allocsim-test-{os.getpid()}".encode()
    librt = ctypes.CDLL("librt.so.1")
    if (real := librt.mq_open(name, os.O_CREAT | os.O_RDONLY | os.O_NONBLOCK, 0o600, None)) < 0:
        pytest.skip("this kernel has no POSIX message queues")
    program = f"""
        import ctypes, os
        librt = ctypes.CDLL("librt.so.1")
        print(librt.mq_send(librt.mq_open({name}, os.O_CREAT | os.O_RDWR, 0o600, None), b"1", 1, 0))
        librt.mq_unlink({name})
    """
    done, printed = python(program)
    received = librt.mq_receive(real, ctypes.create_string_buffer(1 << 16), 1 << 16, None)
    os.close(real)
    assert (printed, received, librt.mq_unlink(name), len(done.spared)) == ("0\n", -1, 0, 1)
