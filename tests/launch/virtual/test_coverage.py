""" "The whole job fits" is earned, and any other answer says what it left out."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

import allocsim
from tests.support.notes import codes
from tests.support.programs import MiB
from tests.support.torch_python import PYTHON, needs_torch

pytestmark = needs_torch

START = """\
import time, torch
from torch.utils.data import DataLoader
new = lambda mebibytes: torch.empty(int(mebibytes * 2**20), dtype=torch.uint8, device="cuda")
model = torch.nn.Linear(256, 256).cuda()
loss = lambda: model(torch.ones(8, 256, device="cuda")).sum()
def step(optimizer):
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()
from _allocsim._inject.virtual.length import batches, stop_policy
stop_policy._FEWEST_SECONDS = batches._SECONDS_IF_ALIKE = 1
"""
ADAM = "optimizer = torch.optim.Adam(model.parameters())\n"
FIRST = START.count("\n") + 1


@pytest.fixture
def job(run_script):
    def run(text, **options):
        return run_script(START + ADAM + textwrap.dedent(text), gpu="t4", **options)

    return run


def lines(*numbers):
    """Of a job's own text, counted from 1."""
    return tuple(f"program.py:{FIRST + number}" for number in numbers)


def test_a_job_that_is_too_long_says_how_far_it_ran_and_passes_no_diff(job, folder):
    done, _ = job(
        """
        def log_validation():
            new(20_000)
        half, points = False, new(1)
        for epoch in range(1, 5):
            for index in range(250_000):
                step(optimizer)
                if half:
                    model.half()
                if index == 200_000:
                    log_validation()
                    points[:, None] - points
        print("end")
        """,
        output="trace",
    )
    verdict = done.result.worst.verdict
    assert (done.fits, done.status, verdict.planned_steps) == (True, 3, 1_000_000)
    assert done.not_reached == lines(3, 11, 12, 13)
    assert f"{verdict.steps:,} of its 1,000,000 steps" in str(done.summary[0])
    found = allocsim.diff(folder / "trace", folder / "trace", fail_above="5%")
    assert (found.passes, found.status) == (False, 3)


@pytest.mark.parametrize(
    "loop",
    [
        "while count < 70_000:",
        "for _ in __import__('itertools').count():\n    if count >= 70_000: break",
        "for _, batch in enumerate(DataLoader(range(70_000))):",
    ],
    ids=["a test", "a break", "a loader"],
)
def test_a_leak_is_projected_over_the_loops_length(job, loop):
    body = "\n    count += 1; kept.append(new(0.5)); step(optimizer)"
    done, _ = job(f"count, kept = 0, []\n{loop}{body}", steps=8)
    assert (done.status, done.result.worst.verdict.leak.planned_steps) == (1, 70_000)


def test_the_largest_batch_the_next_epoch_and_the_end_are_brought_forward(job):
    done, printed = job("""
        data = [torch.zeros(4000 if index == 2345 else 8 + index % 5) for index in range(3000)]
        for epoch in range(2):
            for batch in DataLoader(data):
                scratch = new(batch.numel() * (epoch + 1))
                del scratch
                step(optimizer), time.sleep(0.1)
        print("end")
    """)
    assert (printed, done.status, done.result.worst.verdict.planned_steps) == (["end"], 3, 6000)
    assert done.result.worst.peak.allocated == pytest.approx(8000 * MiB, rel=0.01)
    assert codes(done.summary) == ["verdict.fits", "verdict.shortened"]


def test_a_loop_is_not_shortened_before_its_first_steps(job):
    done, _ = job(
        """
        for index, batch in enumerate(DataLoader(range(10**6)), 1):
            loss().backward(), time.sleep(0.02)
            if index % 100 == 0:
                optimizer.step(), new(900 * (index == 200))
    """,
        time_limit=20,
    )
    assert (done.status, done.result.worst.peak.allocated > 900 * MiB) == (3, True)


def test_a_slow_loader_hands_out_a_known_batch(job):
    done, _ = job("""
        slowly = lambda samples: time.sleep(0.1) or torch.zeros(4)
        for index, batch in enumerate(DataLoader(range(3000), collate_fn=slowly)):
            step(optimizer)
            new(900 * (index == 2900))
    """)
    assert (done.status, done.virtual_run.steps) == (3, 3000)
    assert done.result.worst.peak.allocated > 900 * MiB
    assert "verdict.unseen_data" in codes(done.summary)


def test_a_script_that_needs_every_batch_is_stopped_instead(job):
    done, _ = job("assert len([step(optimizer) for _ in DataLoader(range(10**7))]) == 10**7")
    assert (done.status, done.virtual_run.stop_reason) == (3, "too_long")


def test_a_long_loop_with_no_optimizer_gets_a_verdict(job):
    done, _ = job("for _ in range(10**9):\n    loss().item()\nprint('end')")
    assert (done.fits, done.status, done.not_reached) == (True, 3, lines(3))
    assert codes(done.summary) == ["verdict.fits", "verdict.too_long", "verdict.not_reached"]


@pytest.mark.parametrize(("first", "status"), [("pass", 124), ("step(optimizer)", 3)])
def test_the_time_limit(job, first, status):
    done, _ = job(f"{first}; time.sleep(600)\nnew(20_000)", time_limit=6)
    assert (done.fits, done.status, done.not_reached) == (True, status, lines(2))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_gets_a_verdict_on_what_ran(folder, number):
    waits = "step(optimizer); print(flush=True); time.sleep(600)\nnew(20_000)"
    (folder / "program.py").write_text(START + ADAM + waits)
    command = [sys.executable, "-m", "allocsim", "run", "--gpu", "t4", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, PYTHON, "program.py"], **pipes) as run:
        run.stderr.readline()
        run.send_signal(number)
        answer = json.loads(run.communicate()[0])
    assert (run.returncode, answer["fits"], answer["complete"]) == (128 + number, True, False)
    assert tuple(answer["not_reached"]) == lines(2)


def test_a_job_that_does_not_fit_is_told_its_need_and_where_its_memory_is(job):
    done, _ = job("""
        class Wide(torch.nn.Module):
            def forward(self, x):
                return model(x).repeat(1, 1024).relu()
        Wide()(torch.ones(8192, 256, device="cuda")).square().sum().backward()
    """)
    need = done.need
    assert (done.fits, need.is_lower_bound, need.setting) == (False, False, None)
    assert need.tensors > 3 * 8192 * MiB
    assert all(allocsim.replay(need.result.trace, gpu=card).fits for card in need.cards)
    assert len(need.cards) == 3
    # The backward pass's own memory is tied to the line whose operator it is for.
    holders = need.result.parts.holders
    sites = [each[0].site.split()[0] for each in (holders["activations"], holders["temporaries"])]
    assert sites == [*lines(4, 5)]
    assert "advice.try_setting" not in codes(done.advice)
    device = done.to_dict()["devices"][0]
    assert sum(device["parts"].values()) == device["peak"]["reserved"]


def test_threads_that_only_a_sleep_keeps_apart_leave_a_gap(run_script):
    program = """
        import threading, time, torch
        model, x = torch.nn.Linear(4, 4).cuda(), torch.ones(4).cuda()
        for _ in range(2):
            threading.Thread(target=model, args=[x]).start()
            time.sleep(0.5)
    """
    done, _ = run_script(program)
    assert (done.status, done.virtual_run.invented_choices[0][:12]) == (3, "program.py:6")


def test_logging_and_saving_the_best_model_leave_it_whole(job):
    done, _ = job("""
        import logging, math
        class Meter:
            total = 0
            def update(self, value, count):
                self.total += value * count
        def evaluate():
            scores = model(torch.ones(8, 256, device="cuda"))
            picks = scores.argmax(1).cpu()
            return (picks == 3).sum().item() / 8
        meter, best, history, start, resumes, epochs = Meter(), 0, [], time.time(), False, 3
        if resumes:
            epochs = saved["epochs"]
        for epoch in range(epochs):
            picks = model(torch.ones(8, 256, device="cuda"))
            picks.sum().backward(), optimizer.step()
            meter.update(value := loss().item(), 8)
            history.append(value)
            right = (picks.argmax(1) == 3).sum().item(); rows = picks.size(0)
            if math.isnan(value):
                raise ValueError(value)
            if (accuracy := evaluate()) > best:
                best, best_epoch = accuracy, epoch + 1
                logging.info(f"{accuracy:.1%}")
                saved = {"model": model.state_dict(), "best": best, "epochs": epochs}
                torch.save(saved, "best.pt")
            if time.time() - start > 60:
                print(meter.total)
    """)
    assert (done.status, codes(done.summary)) == (0, ["verdict.whole_job_fits"])


def test_what_a_made_up_value_or_the_clock_decides_leaves_a_gap(job):
    done, _ = job("""
        count, start, points = int(loss().item()), time.time(), new(1)
        torch.zeros(count * 100, device="cuda")
        if loss().item() < 0.5:
            points[:, None] - points
        if time.time() - start > 1800:
            new(20_000)
        best, bad = 9, 0
        for epoch in range(12):
            step(optimizer)
            if (now := loss().item()) < best:
                best = now
            else:
                bad += 1
            if bad >= 3:
                break
    """)
    run = done.virtual_run
    assert (run.invented_choices, run.invented_exits) == (lines(3, 4, 6), lines(15))
    assert (done.status, done.not_reached) == (3, lines(5, 7))
    assert "4 of its 12 steps" in str(done.summary[0])


def test_an_exit_in_an_else_and_what_a_branch_keeps_leave_gaps(job):
    done, _ = job("""
        best, kept, spikes = 9, [], []
        for epoch in range(12):
            step(optimizer)
            if (now := loss().item()) > 100:
                spikes.append(now)
                new(20_000)
            if now < best:
                best = now
                kept.append(new(4000))
            else:
                break
    """)
    run = done.virtual_run
    assert (done.status, run.invented_choices, run.invented_exits) == (3, lines(5, 8), lines(8))


def test_another_tracer_is_named_and_switches_nothing_off(job):
    done, printed = job("""
        import sys
        print(sys.version_info < (3, 12))
        sys.settrace(lambda *_: None)
        for index in range(10**9):
            step(optimizer)
    """)
    assert (done.status, done.virtual_run.planned_steps) == (3, 10**9)
    assert [str("change.other_tracer" in codes(done.changes))] == printed


def test_a_library_that_has_moved_on_is_named(job, folder):
    (folder / "peft").mkdir()
    (folder / "peft/__init__.py").write_text("__version__ = '99.0'")
    (folder / "peft/peft_model.py").write_text("class PeftModel:\n    def load_adapter(self): ...")
    done, _ = job("import peft.peft_model\nstep(optimizer)")
    assert [str(each)[:44] for each in done.changes] == [
        "peft 99.0 is not built as allocsim expects, "
    ]
