"""Every iteration runs, and only work that is known to repeat is skipped."""

import json
import textwrap

import pytest

from tests.support.notes import codes
from tests.support.torch_python import needs_torch

pytestmark = needs_torch

# One process runs each case twice, with skipping and without, and prints both peaks.
HARNESS = """
import collections, gc, json, random, threading, types, torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint
from _allocsim._inject.virtual import journal
from _allocsim._inject.virtual.skipping import calls, skipped_work
calls._SHORT_JOB = 0
redone, work = [], skipped_work.skipped_work()
skipped_work.write_journal = redone.append
new = lambda mebibytes: torch.empty(int(mebibytes * 2**20), dtype=torch.uint8, device="cuda")
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(*(f for _ in range(16) for f in (nn.Linear(768, 768), nn.GELU())))
def batch(rows=512):
    return torch.empty(rows, 768, device="cuda")
def train(model, before=None, between=None, after=None, clears_first=True):
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for step in range(120):
        before and before(step)
        loss = model(batch()).square().mean()
        held = between and between(step)
        clears_first and optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        clears_first or optimizer.zero_grad()
        after and after(step)
    return optimizer
{cases}
found = {{}}
for name, case in [(k, v) for k, v in globals().items() if k.startswith("case_")]:
    peaks = []
    for calls._FEWEST_KERNELS in (24, 10**9):
        work.__init__(), redone.clear(), gc.collect(), torch.cuda.empty_cache(), random.seed(0)
        torch.cuda.reset_peak_memory_stats()
        before = journal.record.repeated_steps
        case()
        work.finish(False)
        peaks.insert(0, torch.cuda.memory_stats()["requested_bytes.all.peak"])
        found.setdefault(name[5:], (peaks, journal.record.repeated_steps - before, bool(redone)))
print(json.dumps(found))
"""
SKIPPED = """
def case_plain():
    assert int(next(iter(train(Net()).state.values()))["step"]) == 120
def case_unfrozen():
    model = Net()
    train(model, before=lambda step: [m.requires_grad_(step >= 90) for m in list(model)[:24]])
def case_attribute():
    class Wider(Net):
        times = 1
        def forward(self, x):
            return super().forward(x.repeat(self.times, 1))
    model = Wider()
    train(model, before=lambda step: setattr(model, "times", 1 + 5 * (step == 100)))
def case_global():
    class Wider(Net):
        def forward(self, x):
            return super().forward(x.repeat(options.times, 1))
    global options
    options = types.SimpleNamespace(times=1)
    train(Wider(), before=lambda step: vars(options).update(times=1 + 5 * (step == 100)))
def case_read_in_the_call():
    class Masked(Net):
        def forward(self, x):
            return super().forward(x if self.mask.all() else x.repeat(6, 1))
    model = Masked()
    model.register_buffer("mask", torch.ones(4, dtype=torch.bool))
    train(model, before=lambda step: model.mask.fill_(step != 100))
def case_late_hook():
    model, kept = Net(), []
    keep = lambda module, inputs, output: kept.append(output.detach())
    train(model, before=lambda step: step == 90 and model[0].register_forward_hook(keep))
def case_gradients_on_a_new_line():
    def flatten():
        torch.cat([each.grad.flatten() for each in model.parameters()] * 9)
    model = Net()
    train(model, after=lambda step: step == 100 and flatten())
def case_larger_evaluation():
    @torch.no_grad()
    def evaluate():
        model(batch(90_000))
    model = Net()
    train(model, after=lambda step: step % 50 == 49 and evaluate())
def case_more_is_live_at_the_step():
    model, kept = Net(), []
    def copy(optimizer, *_):
        kept.append(new(20 * (len(kept) == 100)))
    hook = register_optimizer_step_pre_hook(copy)
    train(model, after=lambda step: kept.__setitem__(-1, None))
    hook.remove()
def case_small_leak():
    kept = []
    train(Net(), after=lambda step: kept.append(new(0.05)))
def case_bounded_buffer():
    kept = collections.deque(maxlen=30)
    train(Net(), after=lambda step: kept.append(new(4)), clears_first=False)
def case_on_a_thread():
    (thread := threading.Thread(target=train, args=[Net()])).start()
    thread.join()
def case_scaler_and_accumulation():
    model, scaler = Net().cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(240):
        with torch.autocast("cuda"):
            loss = model(batch()).sum()
        scaler.scale(loss).backward()
        if step % 3 == 2:
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
def case_two_models():
    maker, critic = Net().cuda(), Net().cuda()
    of_maker, of_critic = (torch.optim.Adam(each.parameters()) for each in (maker, critic))
    for step in range(120):
        made = maker(batch())
        critic.zero_grad(), critic(batch()).sum().backward()
        critic(made.detach()).sum().backward(), of_critic.step()
        maker.zero_grad(), critic(made).sum().backward(), of_maker.step()
def case_model_is_freed():
    for _ in range(2):
        train(Net())
"""
RUN = """
def case_counts_its_calls():
    class Counting(Net):
        count = 0
        def forward(self, x):
            self.count += 1
            return super().forward(x.repeat(1 + 5 * (self.count == 100), 1))
    train(Counting())
def case_counts_on_the_gpu():
    class Counting(Net):
        def forward(self, x):
            x = super().forward(x)
            self.count += 1
            return x
    model = Counting()
    model.register_buffer("count", torch.zeros((), dtype=torch.int64))
    train(model, after=lambda step: model.count == 100 and new(900) is None)
def case_draws_its_depth():
    class Drawing(Net):
        def forward(self, x):
            return super().forward(x.repeat(1 + 5 * (random.random() < 0.02), 1))
    train(Drawing())
def case_keeps_what_it_sees():
    class Keeping(Net):
        def forward(self, x):
            seen.append(x[:1].clone())
            return super().forward(x)
    seen = []
    train(Keeping(), after=lambda step: step == 119 and torch.cat(seen * 900) is None)
def case_has_a_backward_hook():
    model = Net()
    model[2].register_full_backward_hook(lambda *_: None)
    train(model)
def case_is_checkpointed():
    model = Net().cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(60):
        checkpoint(lambda x: model(x).sin(), batch(), use_reentrant=False).sum().backward()
        optimizer.step()
def case_takes_from_an_iterator():
    class Scheduled(Net):
        def forward(self, x):
            return super().forward(x.repeat(1 + 5 * (next(steps) == 100), 1))
    steps = iter(range(999))
    train(Scheduled())
"""
REDONE = """
def case_beside_the_activations():
    train(Net(), between=lambda step: new(40 * (step == 100)))
def case_keeps_the_gradients():
    model, kept = Net(), []
    keep = lambda step: kept.extend(p.grad.detach() for p in model.parameters() if step == 100)
    train(model, after=keep)
def case_beside_the_gradients():
    train(Net(), after=lambda step: new(900 * (step == 100)))
"""


@pytest.fixture
def compare(run_script):
    return lambda cases: json.loads(run_script(HARNESS.format(cases=cases), time_limit=0)[1][-1])


def test_a_call_that_repeats_is_skipped_and_the_peak_stays(compare):
    for name, ((real, skipping), skipped, is_redone) in compare(SKIPPED).items():
        assert (name, skipping, is_redone) == (name, pytest.approx(real, abs=2 << 20), False)
        assert skipped >= 40, name


def test_a_call_that_changes_something_runs(compare):
    for name, ((real, skipping), skipped, _) in compare(RUN).items():
        assert (name, skipping, skipped) == (name, real, 0)


def test_new_memory_on_a_known_line_is_noticed(compare):
    assert [is_redone for *_, is_redone in compare(REDONE).values()] == [True] * 3


JOB = """
    import torch
    from torch import nn
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(60)))
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(300):
        optimizer.zero_grad()
        model(torch.empty(8, 4096, device="cuda")).sum().backward()
        optimizer.step()
"""


def test_such_a_step_runs_again_with_its_gradients(run_script):
    late = "        torch.empty((step == 250) * 9 << 30, dtype=torch.uint8, device='cuda')\n"
    done, _ = run_script(JOB + late, gpu="t4", finds_need=False)
    assert (done.fits, done.virtual_run.steps) == (False, 251)


def test_a_gradient_through_a_skipped_call_is_taken_again(run_script):
    late = """
        if step == 250:
            loss = model(torch.empty(8, 4096, device="cuda")).sum()
        loss = model(torch.empty(8, 4096, device="cuda")).sum()
        torch.autograd.grad(loss, model[0].weight) if step == 200 else loss.backward()
    """
    done, _ = run_script(JOB + textwrap.indent(textwrap.dedent(late), " " * 8), gpu="t4")
    assert (done.status, done.virtual_run.steps) == (0, 300)
    assert codes(done.summary) == ["verdict.whole_job_fits"]
    assert "change.repeated" in codes(done.changes)


@pytest.mark.parametrize("peak_at", [10, 2990], ids=["early", "late"])
def test_a_long_history_keeps_its_peak(run_script, peak_at):
    program = f"""
        import time, torch
        for step in range(3000):
            time.sleep(0.001)
            torch.empty((1 << 30) if step == {peak_at} else 99, dtype=torch.uint8, device="cuda")
    """
    done, _ = run_script(program, max_events=5000)
    assert (done.status, done.result.worst.peak.allocated) == (0, 1 << 30)
    assert len(done.result.worst.trace.requests) <= 5000
