"""The real job has another clock and other random draws than the run that stood for it."""

import pytest

import allocsim
from tests.support.notes import codes
from tests.support.torch_python import needs_torch

pytestmark = needs_torch

START = """
        import random, signal, threading, time, torch
        grow = lambda: torch.empty(1 << 40, device=0)
        model, rows = torch.nn.Linear(1024, 1024).cuda(), lambda n: torch.ones(n, 1024, device=0)"""


def decided(done):
    return [int(each.rpartition(":")[2]) - 4 for each in done.virtual_run.invented_choices]


def test_what_waits_for_a_timer_or_for_chance_leaves_a_gap(run_script):
    program = """
        def evaluate(*_):
            grow()
        def flag_later():
            global is_due
            time.sleep(600)
            is_due = True
        def evaluate_often():
            while not done.wait(600):
                grow()
        def report_later():
            time.sleep(600)
            print("still running")
        done, timer = threading.Event(), threading.Timer(600, evaluate)
        signal.signal(signal.SIGALRM, evaluate)
        for each in (flag_later, evaluate_often, report_later):
            threading.Thread(target=each, daemon=True).start()
        start = torch.cuda.Event(enable_timing=True)
        start.record()
        start.synchronize()
        if start.elapsed_time(start) > 60_000:
            grow()
        if random.random() < 1e-9:
            grow()
        if torch.rand(1) < 0:
            grow()
        time.sleep(0.1)
    """
    done, _ = run_script(START + program)
    assert (done.status, decided(done)) == (3, [5, 8, 13, 14, 20, 22, 24])


def test_a_seed_settles_a_branch_and_a_timer_that_logs_changes_nothing(run_script):
    program = """
        def report():
            print("still running")
        threading.Timer(600, report).cancel()
        random.seed(0)
        if random.random() < 1e-9:
            grow()
        data = torch.randn(4)
        if data.dim() > 1:
            grow()
    """
    done, _ = run_script(START + program)
    assert (done.status, decided(done)) == (0, [])


@pytest.mark.parametrize(
    ("use", "sizes", "varies"),
    [
        (".sum().backward()", "[*range(10_000, 20_000, 1000)]", True),
        (".sum().item()", "[*range(10_000, 20_000, 1000)]", True),
        (".sum().backward()", "[*range(10_000, 20_000, 1000), 19_000, 19_000]", False),
    ],
)
def test_batches_that_differ_need_room_for_a_larger_one(run_script, use, sizes, varies):
    done, _ = run_script(f"{START}\n        for count in {sizes}: model(rows(count)){use}")
    peak, trace = done.result.worst.peak, done.result.trace
    assert (done.status, done.result.worst.is_tight) == (0, False)
    near = allocsim.replay(trace, capacity=peak.committed + (40 << 20)).worst
    assert (near.is_tight, "virtual.variation" in codes(near.notes)) == (varies, varies)
