"""By default a run reaches the job's worst moment, and says what it didn't reach."""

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
import torch
from torch.utils.data import DataLoader
new = lambda mebibytes: torch.empty(int(mebibytes * 2**20), dtype=torch.uint8, device="cuda")
model = torch.nn.Linear(256, 256).cuda()
def step(optimizer, rows=8):
    model(torch.ones(rows, 256, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
ADAM = "optimizer = torch.optim.Adam(model.parameters())\n"
FIRST = START.count("\n") + 1


@pytest.fixture
def job(run_script):
    def run(text, trains=True, **options):
        return run_script(START + ADAM * trains + textwrap.dedent(text), gpu="t4", **options)

    return run


def lines(*numbers):
    """Of a job's own text, counted from 1."""
    return tuple(f"program.py:{FIRST + number}" for number in numbers)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_largest_batch_the_next_epoch_and_the_end_are_reached(job, workers):
    done, printed = job(f"""
        data = [torch.zeros(4000 if index == 2345 else 8 + index % 5) for index in range(3000)]
        loader = DataLoader(data, num_workers={workers}, persistent_workers={workers > 0})
        for epoch in range(2):
            for batch in loader:
                scratch = new(batch.numel() * (epoch + 1))
                del scratch
                step(optimizer)
        print("end")
    """)
    assert (printed, done.is_complete, done.result.worst.verdict.coverage) == (
        ["end"],
        True,
        "whole",
    )
    assert done.result.worst.peak.allocated == pytest.approx(8000 * MiB, rel=0.01)
    (loop,) = done.virtual_run.shortened
    assert (loop.length, loop.seen, loop.is_uneven, done.virtual_run.steps < 80) == (
        3000,
        3000,
        True,
        True,
    )


def test_a_loop_on_the_host_or_one_that_only_copies_is_left_whole(job):
    _, printed = job("""
        print(sum(1 for _ in DataLoader(range(2000))))
        print(len([batch.cuda() for batch in DataLoader(range(2000))]))
    """)
    assert printed == ["2000", "2000"]


@pytest.mark.parametrize(
    ("keep", "copies"),
    [("kept.append(y)", 2), ("kept = [torch.cat([*kept, y])]", 2)],
    ids=["in a list", "in one tensor"],
)
def test_what_skipped_batches_would_leave_is_carried_and_freed(job, keep, copies):
    done, printed = job(
        f"""
        kept, before = [], torch.cuda.memory_allocated()
        for batch in DataLoader(torch.zeros(40_000, 2)):
            y = torch.ones(512, device="cuda") * 2
            {keep}
        whole = torch.cat(kept)
        print(len(whole) < 512 * 1000)
        del whole, kept, y
        print(torch.cuda.memory_allocated() - before)
    """,
        trains=False,
    )
    assert printed == ["True", "0"]
    assert done.result.worst.trace.peak_requested == pytest.approx(copies * 40_000 * 2048, rel=0.02)


def test_a_result_that_goes_back_to_the_gpu_has_its_whole_size(job):
    done, _ = job("""
        with torch.no_grad():
            found = [model(x.cuda()).cpu() for x in DataLoader(torch.zeros(8000, 256), 8)]
        features = torch.cat(found).cuda()
        features @ features.T
    """)
    assert done.result.worst.peak.allocated > 8000 * 8000 * 4


def test_a_script_that_needs_every_batch_runs_again_with_them(job):
    done, _ = job("""
        for batch in DataLoader(torch.zeros(5000, 2)):
            step(optimizer)
        x = torch.ones(256, device="cuda")
        assert len([model(x).sum().item() for _ in DataLoader(torch.zeros(900, 2))]) == 900
    """)
    assert (done.fits, done.is_complete) == (True, True)
    assert [loop.trains for loop in done.virtual_run.shortened] == [True]


def test_lines_that_a_later_step_may_run_are_named_but_not_those_an_option_settles(job):
    done, _ = job("""
        def evaluate():
            new(20_000)
        half = False
        for index, batch in enumerate(DataLoader(torch.zeros(5000, 2))):
            step(optimizer)
            if half:
                model.half()
            if index == 4000:
                evaluate()
            if index % 3000 == 2999:
                print(index)
            if index % 500 == 499:
                new(1000)
    """)
    assert done.result.worst.peak.allocated > 1000 * MiB
    assert (done.fits, done.is_complete, done.not_reached) == (True, True, lines(3, 10))
    assert codes(done.summary) == ["verdict.fits", "verdict.not_reached"]


def test_an_endless_loop_with_no_optimizer_gets_a_verdict(job):
    done, _ = job(
        """
        x = torch.ones(256, device="cuda")
        for _ in range(10**9):
            model(x).sum().item()
        print("end")
    """,
        trains=False,
    )
    assert (done.fits, done.status, done.is_complete, done.not_reached) == (True, 0, False, ())
    assert codes(done.summary) == ["verdict.fits", "verdict.stopped_by_repeats"]


def test_the_time_limit(job):
    done, _ = job("import time\ntime.sleep(600)\nnew(20_000)", time_limit=1)
    assert (done.fits, done.status, done.not_reached) == (True, 124, lines(3))
    assert done.virtual_run.stop_reason == "time_limit"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_gets_a_verdict_on_what_ran(folder, number):
    waits = "step(optimizer); print(flush=True); import time; time.sleep(600)\nnew(20_000)"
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
    assert [
        each[0].site.split()[0] for each in (holders["activations"], holders["temporaries"])
    ] == [*lines(4, 5)]
    assert "advice.try_setting" not in codes(done.advice)
    device = done.to_dict()["devices"][0]
    assert sum(device["parts"].values()) == device["peak"]["reserved"]


def test_only_a_made_up_value_that_decides_something_is_a_caveat(job):
    done, _ = job("""
        loss = model(torch.ones(256, device="cuda")).sum()
        print(f"loss {loss.item()}")
        count = int(loss.item())
        torch.zeros(count * 100, device="cuda")
        if loss.item() < 0.5:
            new(20_000)
    """)
    assert done.virtual_run.invented["guessed"] == lines(4, 6)
    assert (done.not_reached, codes(done.result.worst.notes)) == (lines(7), ["virtual.guessed"])


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (
            "torch.arange(900.0).view(-1, 1)",
            "100 + int(batch) % 7 * 50 + (int(batch) == 800) * 9000",
        ),
        ("torch.zeros(900, 1)", "9000 if index == 800 else 100"),
        ("[f'{n}.png' for n in range(100, 1000)]", "9000 if batch[0] == '900.png' else 100"),
    ],
    ids=["by the batch's content", "by the step", "by a file"],
)
def test_a_loop_whose_sizes_the_batches_do_not_show_is_not_shortened(job, data, rows):
    done, _ = job(f"""
        for index, batch in enumerate(DataLoader({data})):
            rows = {rows}
            torch.empty(rows, 1 << 20, dtype=torch.uint8, device="cuda")
            step(optimizer)
    """)
    assert (done.virtual_run.steps, done.result.worst.peak.allocated > 9000 * MiB) == (900, True)


def test_growth_at_every_tenth_step_is_seen(job):
    done, _ = job(
        """
        kept = []
        for epoch in range(3):
            for index, batch in enumerate(DataLoader(torch.zeros(600, 2))):
                kept += [new(100)] if index % 10 == 0 else []
                step(optimizer)
    """,
        finds_need=False,
    )
    assert done.fits is False


def test_early_stopping_and_the_clock_leave_gaps(job):
    done, _ = job("""
        import time
        best, bad, start = 9, 0, time.time()
        for epoch in range(12):
            step(optimizer)
            loss = model(torch.ones(256, device="cuda")).sum().item()
            if time.time() - start > 1800:
                new(20_000)
            if loss < best:
                best = loss
            else:
                bad += 1
            if bad >= 3:
                break
    """)
    assert (done.virtual_run.invented_exits, done.not_reached) == (lines(13), lines(8))
    assert done.result.worst.verdict.coverage == "partial"
