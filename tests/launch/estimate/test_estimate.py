import json
import pickle
import textwrap

import pytest

import allocsim
from allocsim.reports.estimate import report
from tests.support.browser import check_interactions
from tests.support.cards import card_with
from tests.support.notes import codes
from tests.support.programs import MiB
from tests.support.torch_python import PYTHON, needs_torch

pytestmark = needs_torch

SIZES = {
    "vocab_size": 5000,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
}


@pytest.fixture
def model(tmp_path):
    def save(kind="llama", **more):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **SIZES, **more}))
        return tmp_path

    return save


def estimate(model, gpu="a100-40gb", **options):
    return allocsim.estimate(model, gpu=gpu, python=PYTHON, **options)


LANGUAGE = """
    import sys, torch, transformers
    config = transformers.AutoConfig.from_pretrained(sys.argv[1])
    model = transformers.{}.from_config(config).cuda().train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    def loss_of_a_batch():
        tokens = torch.randint(5000, (4, 256)).cuda()
        return model(input_ids=tokens, labels=tokens).loss
"""
VISION = """
    import torch, torchvision
    model = torchvision.models.resnet18().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    def loss_of_a_batch():
        images, labels = torch.randn(4, 3, 224, 224).cuda(), torch.randint(1000, (4,)).cuda()
        return torch.nn.functional.cross_entropy(model(images), labels)
"""
LOOP = """
    while True:
        loss = loss_of_a_batch()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize("kind", ["llama", "bert", "mixtral", "resnet18"])
def test_it_equals_an_ordinary_script_and_its_parts_add_up(model, kind):
    if kind == "resnet18":
        script, found = VISION, estimate(kind, batch=4)
    else:
        script = LANGUAGE.format(
            "AutoModelForMaskedLM" if kind == "bert" else "AutoModelForCausalLM"
        )
        found = estimate(model(kind), batch=4, seq=256)
    command = [PYTHON, "-c", textwrap.dedent(script + LOOP), str(model(kind))]
    assert found.device.peak == allocsim.run(command, gpu="a100-40gb", steps=3).result.worst.peak

    parts, weights = found.parts, 4 * found.whole.parameters
    assert sum(parts.values()) == found.device.peak.reserved
    assert parts["weights"] == pytest.approx(weights, rel=0.01)
    assert parts["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)
    assert parts["gradients"] <= weights
    assert parts["gradients"] + parts["activations"] > 0
    assert parts["communication"] == parts["kv_cache"] == 0


def test_it_only_just_fits_where_a_loop_that_keeps_its_outputs_would_not(model):
    folder, logits = model(vocab_size=100_000), 8 * 512 * 100_000 * 4
    roomy = estimate(folder, batch=8, seq=512)
    assert (roomy.device.is_tight, "virtual.kept_outputs" in codes(roomy.device.notes)) == (0, 0)
    for spare, is_tight in ((1.5, True), (2.1, False)):
        capacity = roomy.device.peak.committed + int(spare * logits)
        device = allocsim.replay(roomy.result.trace, capacity=capacity).worst
        assert (device.verdict.fits, device.is_tight) == (True, is_tight)
        assert ("virtual.kept_outputs" in codes(device.notes)) == is_tight
        assert ("virtual.padding" in codes(device.notes)) == is_tight


def test_memory_rises_with_length_and_falls_with_checkpointing_and_zero3(model):
    job = {"gpus": 8, "shard": "zero2", "lora": 16, "seq": 1024, "precision": "bf16"}
    changes = (
        {"seq": 2048},
        {},
        {"checkpointing": True},
        {"checkpointing": True, "shard": "zero3"},
    )
    found = [estimate(model(num_hidden_layers=8), **(job | change)) for change in changes]
    peaks = [each.device.peak.allocated for each in found]
    assert peaks == sorted(set(peaks), reverse=True)
    assert found[1].parts["communication"] >= 2 * found[1].whole.parameters


def test_generating_fills_the_cache_of_keys_and_values(model):
    found = estimate(model(), generate=1000, seq=16, batch=8, precision="fp16")
    assert found.parts["kv_cache"] == pytest.approx(3 * 2 * 8 * 1015 * 512 * 2, rel=0.2)
    assert found.parts["gradients"] == found.parts["optimizer_state"] == 0


def test_qlora_with_an_eight_bit_optimizer_and_changing_lengths(model):
    found = estimate(model(), quantize="4bit", lora=64, optimizer="adamw8bit", shortest=8, seq=64)
    tables, adapters = 2 * 5000 * 512, 3 * 64 * (4 * 1024 + 3 * 2560)
    packed = (found.whole.parameters - tables) / 2
    assert found.parts["weights"] == pytest.approx(4 * (tables + adapters) + packed, rel=0.02)
    assert found.parts["optimizer_state"] == pytest.approx(2 * adapters, rel=0.05)
    nearly_full = allocsim.replay(found.result.trace, capacity=found.device.peak.committed).worst
    packing = nearly_full.peak.allocated / nearly_full.peak.committed
    assert (found.device.is_tight, nearly_full.is_tight, packing > 0.75) == (False, True, True)


def test_gpt2s_transposed_layers_are_packed_too(model):
    sizes = {"n_embd": 512, "n_layer": 3, "n_head": 4, "n_positions": 2048}
    found = estimate(model("gpt2", **sizes), quantize="4bit", generate=2, seq=8)
    tables = (5000 + 2048) * 512
    packed = (found.whole.parameters - tables) / 2
    assert found.parts["weights"] == pytest.approx(4 * tables + packed, rel=0.02)


def test_the_largest_batch_fits_and_the_next_does_not():
    card = card_with(cuda_total=600 * MiB)
    trials = []
    found = estimate("resnet18", card, maximize="batch", batch=4, progress=trials.append)
    assert f"batch {found.job.batch + 1}" in trials
    assert len(trials) == len(set(trials))  # The forks' traces served, and none ran again.
    assert (found.fits, found.job.batch) == (True, found.largest.value)
    assert not estimate("resnet18", card, batch=found.job.batch + 1, alternatives=False).fits


def test_a_job_that_does_not_fit_gets_changes_that_were_tried(model, tmp_path, request):
    card = card_with(cuda_total=1200 * MiB)
    found = estimate(model(), card, batch=8, output=tmp_path / "trace")
    chosen, *others, larger = found.alternatives
    assert (found.fits, chosen.fits, larger.options[:5], larger.fits) == (
        False,
        True,
        "--gpu",
        True,
    )
    assert all(each.tensors > chosen.tensors for each in others if not each.fits)
    assert allocsim.replay(tmp_path / "trace", gpu="t4").worst.peak == found.device.peak
    assert not allocsim.replay(tmp_path / "trace").fits
    holders = allocsim.explain(tmp_path / "trace").findings[0].inspection.holders
    assert holders[0].site.startswith("modeling_llama.py")
    assert "cache" in found.to_dict()["devices"][0]["parts"]
    assert any(line.startswith("+  idle") for line in report(found))
    assert pickle.loads(pickle.dumps(found)).to_dict() == found.to_dict()
    assert "optimizer_state" in found.to_html()
    check_interactions(request.getfixturevalue("show")(found.to_html()))  # It may skip.


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        (
            {"model_type": "theirs", "auto_map": {"AutoConfig": "x.Y"}},
            {},
            "remote code is never run",
        ),
        ({"model_type": "bert"}, {"seq": 4096}, "at most 2,048 tokens"),
        ({"dtype": "float16"}, {"mixed": "fp16"}, "unscale 16-bit gradients"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "already quantized"),
    ],
)
def test_models_that_cannot_be_run(model, more, options, message):
    with pytest.raises(allocsim.InputError, match=message):
        estimate(model(**more), **options)


@pytest.mark.parametrize(
    ("code", "message"),
    [("GatedRepo", "is gated"), ("RepoNotFound", "no public model"), (None, "the network")],
)
def test_models_that_cannot_be_fetched(serve, monkeypatch, tmp_path, code, message):
    monkeypatch.setenv("HF_ENDPOINT", serve(401, {"X-Error-Code": code})[0])
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "0" if code else "1")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with pytest.raises(allocsim.InputError, match=message):
        estimate("someone/something")


def test_the_readmes_llama(model):
    """Against a separate script's figures, from PyTorch's allocator with no GPU."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    llama = model(vocab_size=128256, dtype="bfloat16", **sizes, **heads)
    job = {"gpus": 8, "shard": "zero2", "lora": 16, "seq": 8192, "checkpointing": True}
    peak = estimate(llama, "a100-80gb", **job).device.peak
    assert (peak.allocated / 2**30, peak.reserved / 2**30) == pytest.approx((30.9, 36.5), rel=0.05)


def test_a_model_that_would_be_fed_only_in_part_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_audio"}))
    with pytest.raises(allocsim.InputError, match="qwen2_audio takes audio and text"):
        estimate(tmp_path)


def test_whisper_runs_its_encoder_on_thirty_seconds(model):
    sizes = {"d_model": 256, "encoder_layers": 2, "decoder_layers": 1, "pad_token_id": 1}
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    found = estimate(
        model("whisper", **sizes, **heads, num_hidden_layers=2, hidden_size=256), batch=4, seq=8
    )
    assert (found.job.audio, found.job.seq) == (30, 8)
    assert found.parts["activations"] > 2 * 4 * 1500 * 1536 * 4  # Its feed-forward layers' alone.


def test_a_vision_language_model_gets_an_image(tmp_path):
    vision = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    vision.update(model_type="clip_vision_model", image_size=112, patch_size=14)
    config = {"vision_config": vision, "text_config": {"model_type": "llama", **SIZES}}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llava", "image_token_index": 99, **config})
    )
    found = estimate(tmp_path, seq=16)
    assert (found.fits, found.job.image_size, found.whole.image_tokens) == (True, 112, 8 * 8)


def test_a_pipeline_trains_its_denoiser_beside_its_frozen_encoder(tmp_path):
    pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D"],
    }
    parts = {
        "unet": (
            "diffusers",
            "UNet2DConditionModel",
            {"block_out_channels": [64], "sample_size": 16, **blocks},
        ),
        "vae": ("diffusers", "AutoencoderKL", {}),
        "text_encoder": ("transformers", "CLIPTextModel", {"num_hidden_layers": 1}),
    }
    (tmp_path / "model_index.json").write_text(json.dumps({n: p[:2] for n, p in parts.items()}))
    for name, (_, _, config) in parts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    found = estimate(tmp_path)
    assert found.parts["weights"] == pytest.approx(4 * found.whole.parameters, rel=0.02)
    assert 0 < found.parts["optimizer_state"] < found.parts["weights"] / 2


def test_deepspeed_keeps_the_weights_whole_and_offloads_the_optimizer(model):
    pytest.importorskip("deepspeed")
    found = estimate(model(), gpus=2, offload="optimizer", precision="bf16", seq=8)
    assert (found.job.deepspeed, found.job.shard, found.parts["optimizer_state"]) == (
        True,
        "zero2",
        0,
    )
    assert found.to_dict()["devices"][0]["host"]["peak"] > 12 * found.whole.parameters / 2
    assert "(DeepSpeed)" in " ".join(report(found))
