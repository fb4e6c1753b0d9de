"""vLLM's budget, and what to change if it refuses. scripts/try-libraries starts vLLM itself."""

from dataclasses import asdict, replace

import pytest

from allocsim.launch.virtual import serving
from allocsim.reports.run import report
from allocsim.run_record import ServingInfo
from tests.support.notes import codes
from tests.support.torch_python import needs_torch

GiB = 1 << 30
UNPROFILED = ServingInfo(24 * GiB, 0.75, 32768, 1, 32, free_at_start=23 * GiB, is_refused=True)
SHORT = replace(
    UNPROFILED,
    weights=15 * GiB,
    activations=GiB,
    kv_cache_bytes=2 * GiB,
    request_bytes=4 * GiB,
    longest_request=16384,
)
STARTED = replace(
    SHORT, is_refused=False, request_bytes=GiB // 4, kv_cache_tokens=16384, concurrency=8.5
)


def noting(info, reason):
    return f"""
        import os, torch
        from _allocsim._inject.virtual import journal, stopping
        assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
        torch.ones(1, device="cuda")
        from _allocsim.run_record import ServingInfo
        journal.record.serving = {info!r}
        stopping.stop({reason!r})
    """


@pytest.mark.parametrize(
    ("info", "overrun", "advice"),
    [
        (replace(UNPROFILED, utilization=0.99), 0, {"utilization": 0.93}),
        (SHORT, 0, {"length": 12288, "utilization": 0.86}),
        (replace(SHORT, request_bytes=16 * GiB), 0, {"length": 12288, "tensor_parallel": 2}),
        (
            replace(SHORT, weights=130 * GiB, kv_cache_bytes=-113 * GiB, longest_request=None),
            0,
            {"tensor_parallel": 16},
        ),
        (
            replace(SHORT, kv_cache_bytes=-9 * GiB, attention_heads=9, longest_request=None),
            0,
            {"smaller": None},
        ),
        (STARTED, GiB // 2, {"utilization": 0.70}),
    ],
)
def test_the_advice_names_an_option_and_its_value(info, overrun, advice):
    notes = serving.remedies(info, 23 * GiB, overrun)
    given = {
        note.code.removeprefix("serving."): next(iter(note.figures.values()), None)
        for note in notes
    }
    assert given == advice


@needs_torch
@pytest.mark.parametrize(("cache", "is_tight"), [(2 * GiB, True), (3 * GiB, False)])
def test_a_start_that_a_real_card_could_refuse_is_called_tight(run_script, cache, is_tight):
    done, _ = run_script(noting(replace(STARTED, kv_cache_bytes=cache), "ready"))
    assert done.result.worst.verdict.is_tight == done.summary[0].figures["is_tight"] == is_tight


@needs_torch
@pytest.mark.parametrize(
    ("info", "reason", "status", "code"),
    [(STARTED, "ready", 0, "serving.starts"), (SHORT, "refused", 1, "serving.short_cache")],
)
def test_what_the_adapter_notes_becomes_the_answer(run_script, info, reason, status, code):
    done, _ = run_script(noting(info, reason))
    assert (done.status, done.fits, codes(done.summary)) == (status, not status, [code])
    assert done.to_dict()["serving"] == asdict(info)
    assert any(line.startswith("=  budget") and "18,432.0" in line for line in report(done))
    assert "kv_cache" in done.to_html()


@needs_torch
def test_a_script_that_goes_on_after_its_first_request_is_not_known_to_fit(run_script):
    done, _ = run_script(noting(STARTED, "ready") + "    torch.ones(1 << 40, device=0)")
    assert (done.status, codes(done.summary)) == (3, ["serving.starts", "serving.script_stopped"])


@needs_torch
def test_an_unknown_release_can_be_imported_and_is_refused_when_it_starts(run_script, folder):
    (package := folder / "vllm/v1/engine").mkdir(parents=True)
    (package / "core.py").write_text("class EngineCore:\n    def __init__(self): pass")
    program = """
        import torch
        from vllm.v1.engine.core import EngineCore
        print(torch.ones(1, device="cuda").item(), flush=True)
        EngineCore()
    """
    done, printed = run_script(program)
    assert (printed, done.status, done.fits) == (["1.0"], 2, None)
    assert "release of vLLM" in done.problem


@needs_torch
def test_a_cache_outside_the_allocator_is_in_nvidia_smi(run_script):
    done, _ = run_script(noting(replace(STARTED, mapped_cache=2 * GiB), "ready"))
    device = done.result.worst
    assert (
        device.nvidia_smi.expected
        == 2 * GiB + device.peak.committed + done.result.gpu.context.expected
    )
    assert sum("kv_cache" in line for line in report(done)) == 2
