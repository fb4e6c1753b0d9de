"""The real job has another clock and other random draws than the run that stood for it."""

import pytest

import allocsim
from tests.support.notes import codes
from tests.support.torch_python import needs_torch

pytestmark = needs_torch

START = """
        import random, signal, threading, time, torch
        from torch.utils.data import DataLoader; grow = lambda: torch.empty(1 << 40, device=0)
        model, rows = torch.nn.Linear(1024, 1024).cuda(), lambda n: torch.ones(n, 1024, device=0)"""

DRAWS = [13_000, 19_000, 11_000, 17_000, 10_000, 15_000, 12_000]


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
        import numpy
        own = numpy.random.default_rng()
        if own.random() < 1e-9:
            grow()
        rows(random.choices([1, 1 << 30], [1, 1e-12])[0])
        from torchvision.transforms import CenterCrop, Grayscale, RandomApply, RandomChoice, Resize
        chain = [CenterCrop(8), RandomApply([Resize(4096)], p=0.001)]
        chain = [RandomChoice([Resize(8), Resize(4096)], [999, 1]), Grayscale()]
        chain = [RandomApply([Resize(4096)], p=0.001), CenterCrop(8)]
        chain = [RandomApply([Grayscale()], p=0.001), RandomApply([Resize(4096)], p=0.5)]
        from torch.nn.utils.rnn import pad_sequence
        pad_sequence(random.sample([torch.ones(1), torch.ones(9)], 1))
        def flag_often():
            time.sleep(600); done.set()
        threading.Thread(target=flag_often, daemon=True).start()
    """
    done, _ = run_script(START + program)
    assert (done.status, decided(done)) == (
        3,
        [0, 5, 8, 13, 14, 20, 22, 24, 29, 31, 33, 34, 38, 40],
    )
    assert {"verdict.by_clock", "verdict.by_chance"} < {*codes(done.summary)}
    assert "verdict.invented_choice" not in codes(done.summary)


def test_a_seed_settles_a_branch_and_a_timer_that_logs_changes_nothing(run_script):
    program = """
        def report():
            print("still running")
        threading.Timer(600, report).cancel()
        random.seed(0)
        if random.random() < 1e-9:
            grow()
        def save():
            torch.save(model.state_dict(), "model.pt")
        if time.monotonic() < 0: save()
        if time.monotonic() < 0:
            print(torch.cuda.max_memory_allocated())
        data = torch.randn(4)
        if data.dim() > 1:
            grow()
    """
    done, _ = run_script(START + program)
    assert (done.status, decided(done)) == (0, [])


@pytest.mark.parametrize(
    ("use", "sizes", "varies"),
    [
        (".sum().backward()", DRAWS, True),
        (".sum().item()", DRAWS, True),
        (".sum().backward()", [each for each in DRAWS for _ in range(10)], True),
        (".sum().backward()", [*DRAWS, 19_000, 10_000, 19_000], False),
        (".sum().backward()", sorted(DRAWS), False),
        (".sum().backward()", "map(sum, DataLoader([9] * 99 + [30_000], 2, True))", True),
        (".sum().backward()", "map(sum, DataLoader([9] * 99 + [30_000], 2))", False),
    ],
)
def test_batches_that_differ_need_room_for_a_larger_one(run_script, use, sizes, varies):
    done, _ = run_script(f"{START}\n        for count in {sizes}: model(rows(count)){use}")
    peak, trace = done.result.worst.peak, done.result.trace
    assert (done.status, done.result.worst.is_tight) == (0, False)
    near = allocsim.replay(trace, capacity=peak.committed + (40 << 20)).worst
    assert (near.is_tight, "virtual.variation" in codes(near.notes)) == (varies, varies)


def test_a_large_sample_that_was_not_drawn_withholds_the_verdict(run_script):
    program = """
        from torch.utils.data import Subset, WeightedRandomSampler
        torch.manual_seed(0)
        small, large = torch.ones(1000), torch.ones(1 << 24)
        never = WeightedRandomSampler([0] + [1] * 9, 4)
        for x in DataLoader([large] + [small] * 9, 2, sampler=never, collate_fn=torch.cat):
            model(rows(len(x))).sum().backward()
        for x in DataLoader([large] + [small] * 999, 2, True, collate_fn=torch.cat):
            model(rows(len(x))).sum().backward()
            break
        for x in DataLoader(Subset([large] + [small] * 9, [3, 1]), 2, collate_fn=torch.cat):
            model(rows(len(x))).sum().backward()
        for x in DataLoader([small] * 6 + [large], 2, collate_fn=torch.cat):
            break
        for x in DataLoader([small] * 50, 2, True, collate_fn=torch.cat):
            break
    """
    done, _ = run_script(START + program)
    assert (done.status, decided(done)) == (3, [5, 7, 10])
    assert "verdict.by_sampling" in codes(done.summary)


def test_room_is_kept_for_the_gradients_of_a_larger_batch(run_script):
    program = """
        for count in map(sum, DataLoader([9] * 99 + [30_000], 2, True)):
            model(rows(count)).square().sum().backward()
    """
    done, _ = run_script(START + program)
    assert done.virtual_run.variation > 3 * 30_000 * 1024 * 4


def test_a_guard_against_nan_decides_nothing_but_a_loss_as_a_key_does(run_script):
    program = """
        kept = {}
        for _ in range(3):
            loss = model(rows(8)).sum()
            if not torch.isfinite(loss): raise RuntimeError("diverged")
            kept[f"{loss.item():.4f}"] = model.weight.clone()
    """
    done, _ = run_script(START + program)
    assert (decided(done), done.virtual_run.invented_exits) == ([5], ())
