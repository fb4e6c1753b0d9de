"""A regression of one line, as diff and the pytest plugin see it."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

import allocsim
from tests.support.browser import check_figures, check_interactions
from tests.support.torch_python import PYTHON, needs_torch

MODEL = """
import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.mix = nn.Linear(512, 3 * 512), nn.Linear(512, 512)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 8, 64)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v)
        return x + self.mix(heads.transpose(1, 2).flatten(2))


def train(steps=2):
    model = nn.Sequential(*(Attention() for _ in range(4))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.empty(8, 1024, 512, device="cuda")).sum().backward()
        optimizer.step()
"""
REGRESSED = "# Lines have moved.\n\n" + MODEL.replace(
    "nn.functional.scaled_dot_product_attention(q, k, v)", "(q @ k.mT).softmax(-1) @ v"
)
PLANTED_LINE = 1 + next(n for n, line in enumerate(REGRESSED.split("\n")) if "softmax" in line)
TESTS = """
import pathlib, pytest, torch
import branch.models.attention, main.models.attention

@pytest.mark.limit_gpu_memory("1 GiB")
def test_regressed():
    branch.models.attention.train()

@pytest.mark.limit_gpu_memory("1 GiB")
def test_after_a_failure():
    main.models.attention.train()

@pytest.mark.limit_gpu_memory(1 << 30)
def test_that_resets_the_peak():
    torch.empty(2 << 30, dtype=torch.uint8, device=0)
    torch.cuda.reset_peak_memory_stats()

@pytest.mark.limit_gpu_memory("9 GiB")
@pytest.mark.parametrize("again", [pytest.param(1, marks=pytest.mark.limit_gpu_memory("1 GiB"))])
def test_that_repeats_and_skips(again):
    torch.empty(2 << 30, dtype=torch.uint8, device=0)
    pytest.skip()

@pytest.mark.limit_gpu_memory("20")
def test_with_no_unit():
    pass

@pytest.mark.limit_gpu_memory("1 GiB")
def test_in_a_child():
    import subprocess, sys
    subprocess.run([sys.executable, "-c", "sum(range(10**7))"])

@pytest.mark.limit_gpu_memory("1 GiB")
def test_many_processes():
    import subprocess, sys
    torch.ones(1, device=0)
    subprocess.run([sys.executable, "-c", "import torch; torch.ones(1, device=0)"])

def test_many_steps_and_batches():
    weight = torch.zeros(4, device=0, requires_grad=True)
    optimizer, steps = torch.optim.SGD([weight]), 0
    for batch in torch.utils.data.DataLoader(torch.zeros(150, 4)):
        (weight * batch.cuda()).sum().backward()
        optimizer.step()
        steps += 1
    pathlib.Path("made-up.txt").write_text("1")
    assert steps == 150
"""


@pytest.fixture
def checkouts(folder):
    for name, text in (("main", MODEL), ("branch", REGRESSED)):
        (folder / name / "models").mkdir(parents=True)
        (folder / name / "models/attention.py").write_text(text)
        (folder / name / "train.py").write_text("from models.attention import train\ntrain()")
    (folder / "test_memory.py").write_text(TESTS)


def outcomes(report):
    cases = ElementTree.parse(report).iter("testcase")
    return {case.get("name"): next(((e.tag, e.text) for e in case), None) for case in cases}


@needs_torch
@pytest.mark.usefixtures("checkouts")
def test_diff_names_the_planted_line_first(show):
    runs = [allocsim.run([PYTHON, f"{name}/train.py"], gpu="l4") for name in ("main", "branch")]
    found = allocsim.diff(*(done.result.trace for done in runs), fail_above="5%")
    assert (found.sites[0].site, found.passes) == (f"models/attention.py:{PLANTED_LINE}", False)
    assert all(site.site_before and not site.is_gone for site in found.sites)

    page = show(found.to_html())
    page.locator(".scroll .link").first.click()
    assert page.inner_text("#selection .about").startswith(f"attention.py:{PLANTED_LINE} ")
    page = show(runs[1].to_html())
    check_interactions(page)
    check_figures(page, runs[1].result.worst)


def check_limits(found):
    kind, text = found["test_regressed"]
    assert (kind, "over the limit of 1.00 GiB" in text) == ("failure", True)
    assert found["test_after_a_failure"] is None
    assert "2.00 GiB in 1 block: test_memory.py:15" in found["test_that_resets_the_peak"][1]
    assert "peaked at 2.00 GiB" in found["test_that_resets_the_peak"][1]
    assert "1 block: test_memory.py:21" in found["test_that_repeats_and_skips[1]"][1]
    assert found["test_in_a_child"][0] == "skipped"
    assert "write its unit" in found["test_with_no_unit"][1]
    assert f"attention.py:{PLANTED_LINE} in forward" in text.partition("\n- ")[2].split("\n")[0]


@needs_torch
@pytest.mark.usefixtures("checkouts")
def test_a_few_steps_cannot_judge_a_limit():
    with pytest.raises(allocsim.InputError, match="Leave --steps out"):
        allocsim.run([sys.executable, "-m", "pytest"], gpu="h100", steps=2)


@needs_torch
@pytest.mark.usefixtures("checkouts")
def test_under_run_every_test_ends_and_the_reports_stay(folder):
    reports = ("--junitxml=out/junit.xml", "--cov=main", "--cov-report=html")
    # With no entry point, as in a Python that lacks allocsim.
    command = [sys.executable, "-m", "pytest", "-p", "no:allocsim", "--strict-markers", *reports]
    done = allocsim.run(command, gpu="h100")
    found = outcomes(folder / "out/junit.xml")
    check_limits(found)
    assert (done.status, found["test_many_steps_and_batches"]) == (1, None)
    assert found["test_many_processes"][0] == "failure"
    assert (folder / "htmlcov/index.html").exists()
    assert str(folder / "made-up.txt") in [change.path for change in done.diverted]
    assert not (folder / "made-up.txt").exists()
    assert {str(folder / "out/junit.xml"), str(folder / "htmlcov/index.html")} < set(done.kept)


def test_only_what_a_known_plugin_writes_is_kept(folder, guarded):
    (folder / "out").mkdir()
    for name in ("results.csv", "out/losses.html", "tests.log"):
        (folder / name).write_text("real")
    (folder / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--csv-path', default='results.csv')"
    )
    (folder / "test_it.py").write_text(
        "import pathlib\ndef test_it():\n for name in 'results.csv', 'out/losses.html':\n"
        "  pathlib.Path(name).write_text('made up')"
    )
    reports = ("--cov=.", "--cov-report=html:out", "--log-file=tests.log")
    done, _ = guarded(sys.executable, "-m", "pytest", *reports)
    assert (folder / "tests.log").read_text() == ""
    assert {(folder / name).read_text() for name in ("results.csv", "out/losses.html")} == {"real"}
    assert str(folder / "out/index.html") in done.kept
    assert ("changed", str(folder / "results.csv")) in done.diverted


@needs_torch
@pytest.mark.usefixtures("checkouts")
def test_the_plugin_alone_on_a_card_that_pytorch_takes_for_real(folder, plug_in):
    plug_in(allocsim.find_gpu("h100"), preloaded=True)
    subprocess.run([sys.executable, "-m", "pytest", "--junitxml=junit.xml", "-k", "not many"])
    check_limits(outcomes(folder / "junit.xml"))


def test_with_no_gpu_a_test_is_skipped_and_an_unmarked_run_imports_nothing(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (folder / "test_marked.py").write_text(
        "import pytest\n@pytest.mark.limit_gpu_memory('1 GiB')\ndef test_it(): assert False"
    )
    (folder / "test_plain.py").write_text(
        "import sys\ndef test_it(): assert not {'allocsim', 'torch'} & set(sys.modules)"
    )
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=junit.xml"]
    subprocess.run([*command, "test_plain.py"], check=True)
    subprocess.run([*command, "test_marked.py"], check=True)
    kind, reason = outcomes(folder / "junit.xml")["test_it"]
    assert (kind, "limit_gpu_memory" in reason) == ("skipped", True)
    monkeypatch.setenv("ALLOCSIM_REQUIRE_LIMITS", "1")
    assert subprocess.run([*command, "test_marked.py"]).returncode == 1
    assert "ALLOCSIM_REQUIRE_LIMITS" in outcomes(folder / "junit.xml")["test_it"][1]
