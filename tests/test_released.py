"""What release 0.1.0 (commit 7921efc) stored and showed must work in every later one.

That commit wrote the files in tests/data/released, on the virtual GPU, and gave answers.json for
them. Never write them anew.
"""

import doctest
import gzip
import json

import pytest

import allocsim
from tests.support.recordings import DATA

RELEASED = DATA / "released"
ANSWERS = json.loads((RELEASED / "answers.json").read_text())
TRACES = ["recording.pickle.gz", "run.pickle.gz", "cupy.json", "what-if.pickle.gz"]


def as_json(result):
    return json.loads(json.dumps(result.to_dict()))


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_gives_the_same_answer_and_verifies(name):
    answer = as_json(allocsim.replay(RELEASED / name))
    (device,), expected = answer["devices"], dict(ANSWERS[name])
    assert expected.pop("device").items() <= device.items()
    assert expected.items() <= answer.items()
    assert allocsim.verify(RELEASED / name).exact


def test_a_runs_own_metadata_is_kept():
    run = allocsim.load(RELEASED / "run.pickle.gz").devices[0].virtual_run
    assert (run.steps, run.was_stopped, run.gpus) == (3, True, 1)


def test_readings_are_read_whole_and_give_the_same_profile(tmp_path):
    path = RELEASED / "readings.json.gz"
    stored = json.loads(gzip.decompress(path.read_bytes()))
    assert as_json(allocsim.Readings.from_dict(stored)) == stored
    fitted = allocsim.fit(path)
    assert ANSWERS[path.name].items() <= as_json(fitted).items()
    assert fitted.profile == allocsim.find_gpu(RELEASED / "profile.toml")
    fitted.save(tmp_path / "profile.toml")
    assert (tmp_path / "profile.toml").read_text() == (RELEASED / "profile.toml").read_text()


def test_the_python_examples_of_its_manual(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    outcome = doctest.testfile(str(RELEASED / "python-examples.txt"), module_relative=False)
    assert (outcome.failed, outcome.attempted > 20) == (0, True)
