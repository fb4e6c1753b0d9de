"""--max, --gpu any, --fix and notebooks."""

import json
import subprocess
import textwrap

import pytest

import allocsim
from allocsim.launch.fix.batch_size import BatchSize
from allocsim.launch.fix.edits import EDITS
from allocsim.launch.fix.survey import Survey
from allocsim.launch.search.changes import Change
from allocsim.launch.virtual import runner
from allocsim.launch.virtual.notebook import notebook_of
from tests.support.torch_python import PYTHON, needs_torch

TRAINING = """
    import sys
    import torch
    from torch import nn

    device, batch = sys.argv[1], int(sys.argv[2])
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
            self.mix = nn.Sequential(nn.Linear(32, 1024), nn.GELU(), nn.Linear(1024, 32))
        def forward(self, x):
            y, _ = self.attention(x, x, x)
            return x + self.mix(y)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 32), *(Block() for _ in range(6)), nn.Linear(32, 2048))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1, momentum=0.9)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    fixed = torch.randint(9, (batch, 128)).to(device)
    for step in range(3):
        data = {"targets": torch.randint(9, (batch, 128)).to(device)}
        logits = model(fixed); optimizer.zero_grad()
        loss = criterion(logits.flatten(0, 1), data["targets"].flatten())
        loss.backward()
        optimizer.step()
    model.eval()
    print(model(fixed).abs().mean().item())
"""


def notebook(folder, *cells):
    found = [{"cell_type": "code", "source": textwrap.dedent(each)} for each in cells]
    found.insert(1, {"cell_type": "markdown", "source": ["# Title"]})
    (path := folder / "job.ipynb").write_text(json.dumps({"cells": found}))
    return str(path)


@needs_torch
def test_the_largest_value_fits_and_the_next_does_not(run_script):
    program = """
        import sys, torch
        torch.empty(int(sys.argv[1][2:]) << 30, dtype=torch.uint8, device="cuda")
    """
    done, printed = run_script(program, "n={n}", gpu="t4", maximize="n")
    assert (done.status, done.largest[:2], done.largest.fails_at) == (0, ("n", 14), 15)
    assert (done.result.worst.peak.reserved, printed) == (14 << 30, [])


@needs_torch
def test_the_cheapest_card_is_not_one_that_is_too_old(run_script, folder):
    program = """
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        x = torch.empty(3 << 11, 16, 1024, 32, dtype=torch.bfloat16, device="cuda")
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            torch.nn.functional.scaled_dot_product_attention(x, x, x)
    """
    (folder / "prices.csv").write_text("card,price\nh100,3\nrtx-4060,0.1\nt4,0.2\na10g,0.6\n")
    done, _ = run_script(program, gpu="any", prices="prices.csv")
    answer = done.to_dict()
    assert (answer["gpu"], answer["status"]) == ("A10G", 0)
    cards = [(each["card"], each["fits"], each["is_too_old"]) for each in answer["cards"]]
    assert cards == [
        *(("RTX 4060", False, False), ("T4", False, True)),
        *(("A10G", True, False), ("H100", True, False)),
    ]
    assert "too old for this job" in done.to_html()
    assert run_script(program, gpu="t4")[0].too_old[0] == "T4"


@needs_torch
def test_the_script_with_its_fix_takes_what_was_promised(run_script, folder):
    program = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(9)), torch.nn.Linear(1024, 1))
        x = torch.empty(1 << 19, 1024, device="cuda", requires_grad=True)
        model.cuda()(x[:9]).mean().backward(); scores = model(x)
    """
    done, _ = run_script(program, gpu="t4", fix=True)
    assert (folder / "program.py").read_text() == textwrap.dedent(program)
    chosen = done.to_dict()["alternatives"][0]
    assert (done.fits, done.status, chosen["fits"]) == (False, 0, True)
    assert not any(each["alters_numbers"] for each in chosen["changes"])
    subprocess.run(["git", "apply", "-p0"], input=chosen["patch"], text=True, check=True)
    edited = allocsim.run([PYTHON, "program.py"], gpu="t4", conf=chosen["conf"])
    assert (edited.fits, edited.result.worst.peak.reserved) == (True, chosen["reserved"])
    assert "Changes that were tried" in done.to_html()


@needs_torch
def test_checkpointing_batch_norm_does_not_keep_the_results(run_script):
    program = """
        import torch
        from torch import nn
        block = lambda: nn.Sequential(nn.Linear(8, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 8))
        model = nn.Sequential(*(block() for _ in range(8))).cuda()
        model(torch.empty(80_000, 8, device="cuda")).mean().backward()
    """
    done, _ = run_script(program, gpu="t4", fix=True)
    changes = done.to_dict()["alternatives"][0]["changes"]
    assert [(each["kind"], each["alters_numbers"]) for each in changes] == [("checkpointing", True)]


@pytest.fixture
def survey_of(run_script, monkeypatch):
    run_job = runner.run_job
    monkeypatch.setattr(
        runner, "run_job", lambda o, *rest: run_job(runner.replace(o, surveys=True), *rest)
    )
    return lambda *command: Survey(run_script(*command)[0].sightings, {}, has_bfloat16=True)


@needs_torch
def test_only_a_mean_over_samples_is_split_and_a_recurrent_net_gets_a_scaler(survey_of):
    program = """
        import torch, torch.nn.functional as F
        BATCH = 8
        net = torch.nn.LSTM(8, 8, batch_first=True).cuda()
        x, y = torch.ones(BATCH, 5, 8).cuda(), torch.arange(BATCH).cuda()
        run = lambda: net(x)[0][:, 0]
        (F.cross_entropy(run(), y) + 2 * run().mean() + net.weight_hh_l0.norm()).backward()
        (F.cross_entropy(run(), y) + run().pow(2).sum()).backward()
        F.cross_entropy(run(), y, weight=y.float()).backward()
        F.cross_entropy(run() @ run().T, y).backward()
    """
    survey = survey_of(program)
    losses = [(each.facts["is_mean"], each.facts["squares"]) for each in survey.of_kind("backward")]
    assert losses == [(True, []), (False, []), (False, []), (True, [8])]
    assert (survey.can_split_batch, survey.needs_scaler) == (False, True)
    (edit,) = BatchSize(survey, ["python", "program.py"]).edits(2)
    assert "BATCH = 4\n" in edit.source.edited([edit])
    words = ["--eval-batch", "80", "--steps", "80", "--batch_size=80"]
    assert BatchSize(survey, words).command(3) == [*words[:4], "--batch_size=26"]


@needs_torch
def test_an_evaluation_is_split_only_where_no_sample_sees_another(survey_of):
    program = """
        import torch
        from torch import nn
        class Then(nn.Linear):
            def forward(self, x):
                return self.then(super().forward(x))
        def evaluate(then, *shape):
            model = Then(8, 8)
            model.then = then
            model.cuda().eval()(torch.ones(*shape, 8, device=0))
        attend = lambda: nn.TransformerEncoderLayer(8, 2, batch_first=True)
        evaluate(attend(), 4, 5)
        evaluate(nn.Sequential(nn.Conv1d(5, 5, 3), nn.BatchNorm1d(5), nn.Softmax(1)), 4, 5)
        evaluate(attend(), 4)
        evaluate(lambda x: x - x.amax(0), 4)
        evaluate(lambda x: x.softmax(0), 4)
        evaluate(lambda x: x @ x.T @ x, 4)
        evaluate(nn.BatchNorm1d(8, track_running_stats=False), 4)
    """
    calls = survey_of(program).of_kind("call")
    assert [each.facts["is_per_sample"] for each in calls] == [True] * 2 + [False] * 5


@needs_torch
def test_a_model_that_changes_itself_is_known(survey_of):
    program = """
        import torch
        from torch import nn
        class Averaged(nn.Linear):
            def forward(self, x):
                self.mean.data.mul_(0.9)
                return x
        class Counted(nn.Linear):
            def forward(self, x):
                self.in_features += 1
                return x
        averaged, masked, x = Averaged(8, 8), nn.Linear(8, 8), torch.ones(4, 8, device=0)
        averaged.register_buffer("mean", x[0]), masked.register_buffer("mask", x[0])
        masked.cuda()(x)
        averaged.cuda()(x)
        Counted(8, 8).cuda()(x)
        nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)).cuda()(x)
        import random
        class Shaken(nn.Linear):
            def forward(self, x):
                return x * random.random()
        Shaken(8, 8).cuda()(x)
    """
    found = survey_of(program).of_kind("changes_itself")
    assert [each.stack[0].line for each in found] == [15, 16, 17, 22]


@needs_torch
def test_gradients_are_not_dropped_before_the_script_has_read_them(survey_of):
    program = """
        import torch
        net = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(net.parameters())
        for _ in range(3):
            loss = net(torch.ones(8).cuda()).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            importance = net.weight.grad.square()
    """
    (edit,) = EDITS["gradients"](survey_of(program), Change("gradients"))
    assert edit.source.edited([edit]).endswith("square()\n    optimizer.zero_grad()\n")


@needs_torch
def test_the_edits_keep_the_results(survey_of, folder):
    survey = survey_of(TRAINING, "cuda", "16")
    kinds = ("no_grad", "gradients", "step", "outputs", "attention", "evaluation", "loss")
    edits = []
    for kind in (*kinds, "checkpointing", "batch"):
        made = list(EDITS[kind](survey, Change(kind, 4)))
        assert made, kind
        edits += made
    (folder / "edited.py").write_text(edits[0].source.edited(edits))
    before, after = (
        float(subprocess.check_output([PYTHON, name, "cpu", "16"]))
        for name in ("program.py", "edited.py")
    )
    assert after == pytest.approx(before, rel=1e-4)


@needs_torch
def test_a_notebook_is_named_by_its_cells_and_keeps_their_results(folder):
    path = notebook(
        folder,
        "%matplotlib inline\n!pip install nothing\nimport torch\n%env SIZE=6",
        "%%time\nimport os\nsize = (int(os.environ['SIZE'])\n  % 7 << 30)",
        " ",
        "torch.empty(size, dtype=torch.uint8, device='cuda')",
        "torch.empty(size, dtype=torch.uint8, device='cuda');",
        "\nx = torch.empty(2 * size, dtype=torch.uint8, device='cuda')",
    )
    done = allocsim.run([path], gpu="t4")
    assert (done.status, done.need.tensors) == (1, 18 << 30)
    (place,) = (each for each in done.summary if each.code == "verdict.oom_place")
    assert place.figures["site"] == "job.ipynb cell 5:2"


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("%%sql\nselect 1", "cell 2: .*%%sql"),
        ("x = 1\nif x", "cell 2: line 2"),
        ("%store x", "store"),
    ],
)
def test_a_cell_that_cannot_run_is_named(folder, cell, cause):
    with pytest.raises(allocsim.InputError, match=cause):
        notebook_of([notebook(folder, "import torch", cell)])
