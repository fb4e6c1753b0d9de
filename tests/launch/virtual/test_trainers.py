"""The libraries' own training loops evaluate and save, however late that is due."""

import pytest

from tests.support.notes import codes, figures
from tests.support.programs import MiB
from tests.support.torch_python import needs_torch

pytestmark = needs_torch

TRAINER = """
import torch, transformers
from _allocsim._inject.virtual.length import batches, stop_policy
stop_policy._FEWEST_SECONDS, batches._SECONDS_IF_ALIKE, batches._SECONDS = 2, 1, 1
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {{"loss": logits.sum(), "logits": logits}}
options = transformers.TrainingArguments(
    "out", num_train_epochs=1, eval_strategy="steps", eval_steps=40_000, save_steps=40_000,
    report_to=[],
    gradient_accumulation_steps=2, disable_tqdm=True, eval_accumulation_steps={}
)
data = [{{"x": torch.ones({}, 4), "labels": 0}}] * 800_000
sets = {{"train_dataset": data, "eval_dataset": data[:{}]}}
transformers.Trainer(Model(4, 4096), options, compute_metrics=lambda _: {{}}, **sets).train()
"""


def test_the_trainers_gathered_logits_and_their_remedy(run_script):
    done, _ = run_script(TRAINER.format(None, 128, 2400), gpu="rtx-4060")
    assert (done.fits, codes(done.advice)[0]) == (False, "remedy.gathered_logits")
    assert done.need.tensors == pytest.approx(2 * 2400 * 2 * MiB, rel=0.01)
    done, _ = run_script(TRAINER.format(4, 128, 80), gpu="t4")
    assert (done.status, done.is_complete, done.result.worst.notes) == (3, True, ())
    assert done.result.worst.verdict.planned_steps == 50_000
    assert "change.trainer" in codes(done.changes)


def test_lightning(run_script):
    pytest.importorskip("lightning")
    program = """
        import lightning, torch
        from torch.utils.data import DataLoader
        from _allocsim._inject.virtual.length import batches, stop_policy
        stop_policy._FEWEST_SECONDS, batches._SECONDS_IF_ALIKE = 2, 1
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 4)
            def training_step(self, batch):
                return self.layer(batch).sum()
            def validation_step(self, batch):
                torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        saver = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=5000)
        loader = DataLoader(torch.ones(20_000, 4))
        lightning.Trainer(
            max_epochs=500, val_check_interval=5000, num_sanity_val_steps=0, callbacks=[saver],
            enable_progress_bar=False, logger=False, enable_model_summary=False,
        ).fit(Model(), loader, DataLoader(torch.ones(9, 4)))
        Model.load_from_checkpoint(saver.best_model_path)
    """
    done, _ = run_script(program)
    assert (done.is_complete, done.virtual_run.left_loop) == (True, True)
    assert done.result.worst.peak.allocated > 1024 * MiB


def test_lightning_validates_although_the_time_for_that_has_not_come(run_script):
    pytest.importorskip("lightning", "2.5.5")
    program = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                return self.layer(batch).sum()
            def validation_step(self, batch):
                torch.empty(1 << 28, device="cuda")
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        model, loader = Model(), torch.utils.data.DataLoader(torch.ones(4, 4))
        model.layer = torch.nn.Linear(4, 4)
        lightning.Trainer(
            max_epochs=1, val_check_interval={"hours": 1}, num_sanity_val_steps=0, barebones=True
        ).fit(model, loader, loader)
    """
    done, _ = run_script(program)
    assert (done.status, done.result.worst.peak.allocated > 1024 * MiB) == (0, True)


def test_deepspeeds_sub_groups_are_one_step(run_script):
    pytest.importorskip("deepspeed")
    program = """
        import deepspeed, torch
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
        config["zero_optimization"] = {"stage": 3, "sub_group_size": 10**6}
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6)))
            assert (torch.ones(3) * 2).sum() == 6
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for step in range(9):
            print("step", step)
            engine.backward(engine(torch.ones(1, 1024, device="cuda").bfloat16()).sum())
            engine.step()
    """
    done, printed = run_script(program, gpus=2, rank=0, steps=2)
    assert [line for line in printed if line.startswith("step")] == ["step 0", "step 1"]
    # Each rank has half of an fp32 copy and of two moments.
    assert done.result.parts.sizes["optimizer_state"] == pytest.approx(36 * MiB, rel=0.01)


def test_deepspeed_offloads_more_than_the_host_has_and_compiles_nothing(run_script):
    pytest.importorskip("deepspeed")
    program = """
        import resource, torch, torch.utils.cpp_extension
        torch.utils.cpp_extension.load = torch.utils.cpp_extension.CUDA_HOME = None
        import deepspeed
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
        config["optimizer"] = {"type": "AdamW", "params": {}}
        config["zero_optimization"] = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, device=0) for _ in range(4)))
        engine, *_ = deepspeed.initialize(None, model, None, model.parameters(), config=config)
        for step in range(2):
            engine.backward(engine(torch.ones(1, 8192, device="cuda").bfloat16()).sum())
            engine.step()
        torch.empty(1 << 40, dtype=torch.uint8)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    """
    done, printed = run_script(program, gpus=2, rank=0)
    host, halves = done.virtual_run.host, 4 * 4 * 8192**2 // 2
    assert (done.fits, "verdict.host" in codes(done.summary)) == (True, True)
    # An fp32 copy, its gradients and two moments, and buffers through which they pass.
    assert 4 * halves <= host.peak - (1 << 40) < 8 * halves
    assert int(printed[-1]) < 4 * halves


def test_skipped_tokens_leave_the_tensors_peak_as_it_is(run_script):
    program = """
        import torch, transformers
        from _allocsim._inject.virtual.adapters import generation
        skips, grow = [], generation._grow
        generation._grow = lambda layers: skips.append(grow(layers))
        sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes.update(num_key_value_heads=1, intermediate_size=512, vocab_size=999)
        for config in (
            transformers.LlamaConfig(**sizes),
            transformers.MistralConfig(sliding_window=40, **sizes)
        ):
            model = transformers.AutoModelForCausalLM.from_config(config).cuda()
            for generation.SHORT_TEXT in (999, 32):
                torch.cuda.reset_peak_memory_stats(), skips.clear()
                text = torch.ones(8, 4, dtype=torch.int64).cuda()
                length = model.generate(text, min_new_tokens=90, max_new_tokens=90).shape[1]
                print(length, torch.cuda.memory_stats()["requested_bytes.all.peak"], len(skips))

        # Neither a hook nor a patched function may miss a token.
        kept = []
        hook = model.lm_head.register_forward_hook(lambda *about: kept.append(about[2]))
        model.generate(text, min_new_tokens=40, max_new_tokens=40)
        hook.remove()
        layers, seen = transformers.models.mistral.modeling_mistral, torch.ones(0, device=0)
        def rotate(x, original=layers.rotate_half):
            global seen
            seen = torch.cat([seen, x[..., -1, :].flatten()])
            return original(x)
        layers.rotate_half = rotate
        model.generate(text, min_new_tokens=40, max_new_tokens=40)
        print(len(kept), len(seen) // (2 * 8 * 3 * 128))
    """
    done, printed = run_script(program)
    for whole, skipped in (printed[:2], printed[2:4]):
        assert whole.split()[:2] == skipped.split()[:2]
        assert (int(whole.split()[2]), int(skipped.split()[2]) > 80) == (0, True)
    assert printed[4] == "40 40"
    assert "virtual.skipped_tokens" in codes(done.result.worst.notes)


def test_an_oom_in_a_long_generation_is_not_certain_and_has_a_card(run_script):
    program = """
        import torch, transformers
        sizes = {"hidden_size": 1024, "num_hidden_layers": 1, "intermediate_size": 8}
        with torch.device("cuda"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes))
        model.generate(torch.ones(8192, 1, dtype=torch.int64).cuda(), max_new_tokens=240)
    """
    done, _ = run_script(program, gpu="t4")
    assert (done.status, "verdict.unsure_failure" in codes(done.summary)) == (1, True)
    assert done.need.cards


def test_an_eight_bit_layer_pays_for_its_outliers(run_script):
    pytest.importorskip("bitsandbytes")
    program = """
        import bitsandbytes, torch
        layer = bitsandbytes.nn.Linear8bitLt(200, 1024, has_fp16_weights=False, threshold=6).cuda()
        layer(torch.ones(512, 200, device="cuda").half())
        print(layer.state.idx.numel())
    """
    done, printed = run_script(program)
    assert (done.status, printed) == (0, ["2"])


def test_a_paged_optimizers_state_can_be_paged_out(run_script):
    pytest.importorskip("bitsandbytes")
    program = """
        import bitsandbytes, torch
        layers = [torch.nn.Linear(16384, 16384, False, "cuda", torch.half) for _ in range(8)]
        model = torch.nn.Sequential(*layers)
        optimizer = bitsandbytes.optim.PagedAdamW32bit(model.parameters())
        for _ in range(3):
            model(torch.ones(1, 16384, device="cuda").half()).sum().backward()
            optimizer.step()
    """
    done, _ = run_script(program, gpu="t4")
    state, device = 8 * 8 * 16384**2, done.result.worst
    spare = device.capacity - device.peak.committed
    assert (done.status, done.to_dict()["devices"][0]["host"]["managed"]) == (0, state)
    assert figures(done.summary, "verdict.managed") == {"size": state, "paged": state - spare}
