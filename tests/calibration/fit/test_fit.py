"""The search, on cards with hidden rules. This tests the method, and says nothing of hardware."""

import json
import random

import pytest

import allocsim
from allocsim.calibration.fit.series import Rules
from tests.support.cards import as_csv, calls_on, card_with, hidden_card, simulated_readings
from tests.support.commands import assert_one_screen, flowing
from tests.support.programs import MiB

K10 = "traces/k10.csv"


def values(gpu):
    return {name: gpu.figures["driver"][name].value for name in Rules._fields}


@pytest.mark.parametrize("seed", range(10, 16))
def test_the_probes_sequences_give_rules_that_predict_a_fresh_program(seed):
    hidden = hidden_card(seed)
    result = allocsim.fit(simulated_readings(hidden))
    assert (result.fitted.is_exact, result.holdout.is_exact) == (True, True)
    assert calls_on(result.profile, seed) == calls_on(hidden, seed)
    wrong = {
        name for name, value in values(hidden).items() if values(result.profile)[name] != value
    }
    assert wrong <= set(result.undetermined)


@pytest.mark.parametrize("seed", [0, 1, 26, 31])
def test_a_programs_own_log_never_settles_a_parameter_wrongly(seed, save):
    hidden = hidden_card(seed)
    result = allocsim.fit(save(as_csv(calls_on(hidden, seed, calls=600))))
    assert result.fitted.is_exact
    assert result.holdout.readings == 150
    for name, value in values(hidden).items():
        assert name in result.undetermined or values(result.profile)[name] == value


def test_limits_need_not_be_powers_of_two():
    hidden = card_with(chunk=3 * MiB, small_limit=768 << 10, class_limits=(3072,))
    result = allocsim.fit(simulated_readings(hidden))
    assert (result.fitted.is_exact, values(result.profile)["chunk"]) == (True, 3 * MiB)
    (limit,) = values(result.profile)["class_limits"]
    assert 2048 < limit < 4096


def test_disturbed_rows_in_a_log_are_outvoted_and_reported(save):
    hidden, rng = hidden_card(2), random.Random(0)
    rows = [
        (*row[:3], row[3] + 14 * MiB * (rng.random() < 0.02)) for row in calls_on(hidden, 5, 600)
    ]
    result = allocsim.fit(save(as_csv(rows)))
    assert 0 < result.fitted.readings - result.fitted.matched < 20
    assert calls_on(result.profile, 5, 600) == calls_on(hidden, 5, 600)
    assert {f.provenance for f in result.profile.figures["driver"].values()} == {"inferred"}


def test_held_out_readings_are_scored_before_they_are_used(save):
    """Only the last rows show that chunks go back."""
    hidden = card_with(release_empty_chunks=False)
    card = allocsim.Simulator(hidden, "none")
    rows = [("alloc", name, MiB, card.alloc(MiB).cost) for name in range(40)]
    result = allocsim.fit(save(as_csv([*rows, *(("free", name, "", 0) for name in range(4))])))
    assert (result.holdout.readings, result.holdout.matched, result.was_refitted) == (11, 9, True)
    assert values(result.profile)["release_empty_chunks"] is False


def test_the_k10(command_line, tmp_path):
    profile = tmp_path / "k10.toml"
    answer = json.loads(command_line("fit", K10, "-o", profile, "--json"))
    assert (answer["fitted"]["readings"], answer["fitted"]["matched"]) == (10, 10)
    assert answer["holdout"] is None
    assert "class_limits" in answer["undetermined"]
    assert "chunk" not in answer["undetermined"]
    events = command_line("replay", K10, "--gpu", profile, "--allocator", "none", "--events")
    assert events.count("  same\n") == 10
    assert "chunk: 1 MiB (measured)" in command_line("gpus", profile)

    text = command_line("fit", K10, "-o", profile)
    assert "class_limits, " in flowing(text).partition("Undetermined")[2]
    assert_one_screen(text.replace(str(tmp_path), ""))


def test_a_known_card_supplies_only_what_is_open(pytestconfig):
    result = allocsim.fit(pytestconfig.rootpath / K10, gpu="h100")
    assert result.profile.capacity == allocsim.find_gpu("h100").capacity
    assert values(result.profile)["chunk"] == MiB
    ladder = values(allocsim.find_gpu("k10"))["class_limits"]
    result = allocsim.fit(pytestconfig.rootpath / K10, gpu="k10")
    assert set(values(result.profile)["class_limits"]) <= set(ladder)


def test_a_name_stays_text_in_the_profile(pytestconfig, save, tmp_path):
    name = 'a"\\ \U0001f600\n[card]'
    allocsim.fit(save((pytestconfig.rootpath / K10).read_bytes(), name)).save(tmp_path / "p")
    assert allocsim.find_gpu(tmp_path / "p").name == name.replace("\n", "\\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("op,id,size\nalloc,a,5", "with a column 'delta'"),
        ("op,id,size,delta\nalloc,a,5,", "no undisturbed reading"),
        ("op,id,size,delta\nalloc,a,5,-2097152", "wrong sign"),
        ("op,id,size,delta\nalloc,a,5,2", "too small to be in bytes"),
        ('{"segments": []}', "not what 'allocsim probe' writes"),
        ('{"format": 2, "experiments": []}', "a newer allocsim"),
    ],
)
def test_what_is_not_readings_gets_a_message_and_no_file(command_line, save, content, cause):
    path = save(content)
    assert cause in command_line("fit", path, "-o", path.with_name("out"), status=2)
    assert list(path.parent.iterdir()) == [path]


def test_the_input_is_never_overwritten(command_line, save):
    path = save("op,id,size,delta\nalloc,a,5,2097152")
    assert "overwrite the input" in command_line("fit", path, "-o", path, status=2)
