import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest

import allocsim
from allocsim.analysis.tune.tasks import TraceFile
from allocsim.reports.tune import report
from tests.support.training import as_csv, training_steps


@pytest.fixture
def ranks(tmp_path):
    folder = tmp_path / "job [1]"
    folder.mkdir()
    for rank in (0, 2, 10):
        program = training_steps(rank, layers=9 if rank == 2 else 4)
        (folder / f"rank{rank}.csv").write_text(as_csv(program))
    return folder


def test_one_setting_is_best_for_all_and_the_worst_rank_comes_first(ranks):
    tuning = allocsim.tune(ranks)
    names = [os.path.basename(device.trace) for device in tuning.devices]  # noqa: PTH119
    assert names == ["rank2.csv", "rank0.csv", "rank10.csv"]

    def job_needs(conf):
        return max(device.under(conf).needs for device in tuning.devices)

    common = set.intersection(*({c.conf for c in device.candidates} for device in tuning.devices))
    assert {device.candidates[0].conf for device in tuning.devices} <= common
    assert job_needs(tuning.conf) <= 1.01 * min(map(job_needs, common))
    for device in tuning.devices:
        assert allocsim.replay(
            device.trace, conf=tuning.conf, capacity=device.under(tuning.conf).needs
        ).fits
    (worst,) = (line for line in report(tuning) if line.endswith("worst"))
    assert worst.startswith("rank2.csv")


def test_a_folder_a_glob_and_a_list_are_the_same(ranks, monkeypatch):
    monkeypatch.chdir(ranks)
    expected = allocsim.tune("*.csv").to_dict()
    assert allocsim.tune([f"rank{rank}.csv" for rank in (0, 2, 10, 2)]).to_dict() == expected
    assert allocsim.tune(".").conf == expected["conf"]


def test_an_unreadable_file_is_reported_and_withholds_the_verdict(ranks):
    (ranks / "rank1.csv").write_bytes(b"\x80\x04cut")
    command = [sys.executable, "-m", "allocsim", "tune", ranks, ranks / "absent"]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["conf"], answer["fits"], answer["cards"]) == (2, None, None, [])
    assert (len(answer["devices"]), len(answer["unreadable"])) == (3, 2)
    assert "No such file" in answer["unreadable"][1]["error"]
    text = subprocess.run(command, capture_output=True, text=True).stdout
    assert text.startswith("No verdict for the whole job, as 2 files could not be read.")
    assert "export" not in text


def test_any_executor_gives_the_same_answer(ranks):
    with ProcessPoolExecutor(2, get_context("spawn")) as processes:
        for traces in (ranks, allocsim.load(ranks / "rank0.csv")):
            assert (
                allocsim.tune(traces, executor=processes).to_dict()
                == allocsim.tune(traces).to_dict()
            )


def test_workers_that_lack_the_files_are_sent_the_traces(ranks):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, method, task, *rest):
            if isinstance(task.source, TraceFile):
                task = replace(task, source=task.source._replace(path="absent"))
            return super().submit(method, task, *rest)

    with Elsewhere(2) as executor:
        assert allocsim.tune(ranks, executor=executor).to_dict() == allocsim.tune(ranks).to_dict()


def test_an_interrupt_ends_the_work_at_the_next_replay(load):
    trace, calls = load(as_csv(training_steps(0, steps=200))), []

    def interrupt(*stage):
        calls.append(stage)
        if len(calls) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        allocsim.tune(trace, progress=interrupt)
    assert threading.active_count() == threads
    interrupted = len(calls)
    allocsim.tune(trace, progress=interrupt)
    assert interrupted < (len(calls) - interrupted) / 2
