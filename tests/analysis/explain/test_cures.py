"""The cure follows the place of failure. The tracebacks and figures are made up."""

import shlex

import pytest

import allocsim
from allocsim.analysis.places import PLACES
from tests.support.notes import codes, figures

OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity "
    "of 14.74 GiB of which 20.00 MiB is free. Including non-PyTorch memory, this process has 14.72 "
    "GiB memory in use. Of the allocated memory 14.50 GiB is allocated by PyTorch, and 9.00 MiB is "
    "reserved by PyTorch but unallocated."
)
SMALL, LARGE = OOM.format("96.00 MiB"), OOM.format("3.00 GiB")
CALL = "torch/nn/modules/module.py:_call_impl:return forward_call(*args)"
FORWARD = [CALL, "net.py:forward:x = self.block(x)"]
STEP = "torch/optim/optimizer.py:wrapper:out = func()", "torch/optim/adam.py:step:self._init_group("
STACKS = {
    "weights": ["torch/nn/modules/module.py:to:", "torch/nn/modules/module.py:_apply:"],
    "checkpoint": ["torch/serialization.py:load:", "torch/serialization.py:_deserialize:"],
    "wrapping": ["torch/nn/parallel/distributed.py:__init__:"],
    "starting_a_worker": ["multiprocessing/spawn.py:_fixup_main_from_path:", *FORWARD],
    "pinning": ["torch/utils/data/_utils/pin_memory.py:pin_memory:"],
    "optimizer_state": STEP,
    "step": [*STEP, "torch/optim/adam.py:_multi_tensor_adam:torch._foreach_sqrt(v)"],
    "gathered_logits": ["transformers/trainer_pt_utils.py:nested_concat:"],
    "kv_cache": ["transformers/generation/utils.py:generate:", *FORWARD],
    "pipeline": ["diffusers/pipeline_flux.py:__call__:", CALL, "torch/nn/modules/module.py:to:"],
    "decoding": ["diffusers/pipeline_flux.py:__call__:", "diffusers/autoencoder_kl.py:decode:"],
    "tiled_decoding": ["diffusers/autoencoder_kl.py:decode:", "vae.py:spatial_tiled_decode:"],
    "building": ["net.py:__init__:self.table = torch.zeros(n, device=device)"],
    "activations": ["torch/_tensor.py:backward:"],
    "training": ["loop.py:train_one_epoch:", *FORWARD],
    "inference": ["loop.py:train:", "loop.py:validate:", *FORWARD],
    "no_gradients": ["torch/utils/_contextlib.py:decorate_context:", "a.py:predict:", *FORWARD],
    "loss": [*FORWARD, "torch/nn/functional.py:cross_entropy:"],
    "attention": [CALL, "vit.py:forward:attn = (q @ k.transpose(-2, -1)) * self.scale"],
    "fused_attention": [CALL, "vit.py:forward:y = F.scaled_dot_product_attention(q, k, v)"],
    "pairs": ["torch/functional.py:cdist:"],
    "feature_map": [CALL, "torch/nn/modules/conv.py:_conv_forward:return F.conv2d(x, w)"],
    "saving": ["peft/tuners/lora/model.py:merge_and_unload:", "layer.py:merge:w += delta"],
    "quantising": ["gptq.py:fasterquant:h = torch.linalg.cholesky(h)"],
    "gathering": [CALL, "deepspeed/runtime/zero/partition_parameters.py:all_gather_coalesced:"],
    "replicas": [CALL, "torch/nn/parallel/scatter_gather.py:gather:"],
    "splatting": ["scene/gaussian_model.py:densify_and_clone:"],
    "rays": ["nerf.py:render_rays:", *FORWARD],
    "windows": ["monai/utils.py:sliding_window_inference:out.append(torch.zeros(shape))"],
    "kept_graph": ["loop.py:adapt:g = torch.autograd.grad(loss, w, create_graph=True)"],
    "joining": ["loop.py:collect:everything = torch.cat(outputs)"],
    "copying": ["loop.py:train:x = x.to(device)"],
}
FORMS = {
    "python": '  File "/a/{}", line 7, in {}\n    {}\n',
    "ranks": '[rank0]:   File "C:\\new\\{}", line 7, in {}\n[rank0]:     {}\n',
    "quoted": '  File \\"/a/{}\\", line 7, in {}\\n    {}\\n',
    "ipython": "File /a/{}:7, in Some.{}(self, x)\n      6 y = 1\n----> 7 {}\n      8 z = 2\n\n",
    "colab": "/a/{} in {}(self, x)\n      6 y = 1\n----> 7 {}\n\n",
    "rich": "│ /a/{}:7 in {} │\n│   6 │ y = 1 │\n│ ❱ 7 │ {} │\n",
}


def explained(stack, message=LARGE, form="python", script="job.py"):
    frames = [f"{script}:<module>:main()", *stack]
    lines = "".join(FORMS[form].format(*frame.split(":", 2)) for frame in frames)
    return allocsim.explain(f"Traceback (most recent call last):\n{lines}{message}").findings[0]


def cures(finding):
    return [code[7:] for code in codes(finding.notes) if code.startswith("remedy.")]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", PLACES)
def test_each_place_in_each_form_of_traceback(place, form):
    finding = explained(STACKS[place], form=form)
    assert cures(finding) == [place]
    assert codes(finding.notes, "next_step")[-1] == "message.confirm"
    is_by_batch = place not in (
        "weights",
        "checkpoint",
        "optimizer_state",
        "step",
        "wrapping",
        "building",
    )
    assert is_by_batch or "smaller batch" not in " ".join(finding.next_steps)


def test_a_small_request_is_no_fault_of_its_operation():
    stack = ["loop.py:train:", *STACKS["attention"]]
    assert cures(explained(stack, LARGE)) == ["attention", "training"]
    assert cures(explained(stack, SMALL)) == ["training"]


def test_a_forward_pass_inside_the_optimizers_closure_is_training():
    assert cures(explained([*STEP, "module.py:training_step:", *FORWARD])) == ["activations"]


def test_only_the_traceback_that_ran_out_counts():
    other = 'Traceback (most recent call last):\n  File "torch/serialization.py", line 1, in load\n'
    own = 'Traceback (most recent call last):\n  File "torch/_tensor.py", line 1, in backward\n'
    text = f"{other}KeyError: 1\n{own}{LARGE}\n{other}KeyError: 2"
    assert cures(allocsim.explain(text).findings[0]) == ["activations"]


def test_the_command_names_a_card_of_that_size_and_keeps_the_script_one_word():
    finding = explained(FORWARD, script="x; rm y.py")
    words = shlex.split(figures(finding.notes, "message.confirm")["shell_line"])
    assert words == ["allocsim", "run", "--gpu", "T4", "--fix", "--", "python", "x; rm y.py"]


@pytest.mark.parametrize(
    ("text", "options", "says", "never_says"),
    [
        ("grid: cudaMalloc of cells failed: out of memory", {}, "cudaMemGetInfo", "recognised"),
        ("GPUassert: out of memory kernel.cu 12", {}, "CUDA ran out", "recognised"),
        (
            "a.cu:4: cudaMalloc returned 2 (out of memory)\n"
            "a.cu:5: returned 700 (an illegal memory access was encountered)",
            {},
            "null pointer",
            "fault in a kernel",
        ),
        (OOM.format("17179869183.95 GiB"), {}, "overflowed", "nvidia-smi"),
        (
            "Tried to allocate 8.00 MiB (GPU 0; 8.00 GiB total capacity; 7.50 GiB already alloc",
            {},
            "7.50 GiB of the card's",
            "doesn't say",
        ),
        ("CUDA error: out of memory\ncurrent device: 0, whisper.cpp/ggml", {}, "ggml", "llama"),
        (f'File "/ComfyUI tests/a.py", line 1, in f\n{SMALL}', {}, "smaller batch", "--lowvram"),
        (
            "THCudaCheck FAIL file=THCStorage.cu line=5 error=2 : out of memory",
            {},
            "PyTorch",
            "Info",
        ),
        (
            "INTERNAL: Failed to allocate 4096 bytes for new constant",
            {},
            "XLA could not get",
            "PyTorch",
        ),
        (
            "OOM when allocating tensor with shape[1,9,9] and type float",
            {},
            "tile",
            "smaller batch",
        ),
        (f"│ ❱  9 │ p = attn.softmax(-1) │\n│ 10 │ f(p) │\n{LARGE}", {}, "square", "sharding"),
        (
            "Free memory on device (4/80 GiB) on startup is less than desired GPU memory "
            "utilization (0.9, 72 GiB).",
            {},
            "another GPU",
            "smaller batch",
        ),
        (
            SMALL.replace("14.74", "16.74") + " Process 7 has 1.00 GiB memory in use." * 2,
            {},
            "set_device",
            "Stop the other",
        ),
        (
            "OOM when allocating tensor with shape[1,8,8192,8192] and type float",
            {},
            "square",
            "tile",
        ),
        (
            "Tried to allocate 1.00 GiB (GPU 0; 24.00 GiB total capacity; 12.00 GiB already "
            "allocated; 0.50 GiB free; 19.00 GiB reserved in total by PyTorch)",
            {},
            "nvidia-smi",
            "Stop the other",
        ),
        (
            "OOM when allocating tensor with shape[9,9]\n[[Node: training/Adam/mul_3 = Mul]]",
            {},
            "no batch size changes",
            "smaller batch",
        ),
        ("larger than the number that can be stored in KV cache (3984).", {}, "to 3984", "if it g"),
        (
            "by rematerialization; only reduced to 40.00GiB (42949672960 bytes)\n"
            "Out of memory while trying to allocate 9000000000 bytes",
            {},
            "at least 40.00 GiB",
            "doesn't say",
        ),
        *(
            (
                f"Tried to allocate 20.00 MiB (GPU 0; {total} GiB total capacity; {live} GiB "
                f"already allocated; 0 bytes free; {held} GiB reserved in total by PyTorch)",
                {},
                says,
                never_says,
            )
            for total, live, held, says, never_says in (
                (2, 0.5, 0.5, "Close other programs", "don't fit"),
                (80, 77, 78, "idle 1.00 GiB might", "few MiB"),
                (6, 5, 5.14, "84% of the card", "in pieces"),
            )
        ),
        ("Out of memory allocating 90,000,000,000 bytes", {"gpu": "h200"}, "one array", "PyTorch"),
        (SMALL.replace("14.74", "18.74"), {}, "outside this process", "Other processes hold"),
        (SMALL.partition(" MiB")[0], {}, "ran out of memory", "2 times"),
        ("RESOURCE_EXHAUSTED: Failed to allocate request for 1GiB", {}, "75%", "PyTorch"),
        (
            "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; 8.00 "
            "GiB already allocated; 1.00 GiB free; 14.00 GiB reserved in total by PyTorch)",
            {},
            "an upgrade",
            "PYTORCH_CUDA_ALLOC_CONF",
        ),
        (
            "| 0 A100 On | 0000:17:00.0 Off |\n| 3000MiB / 40960MiB |\n| Processes: |\n"
            "| No running processes found |",
            {},
            "fuser",
            "holds most",
        ),
        *(
            (
                "Out of memory allocating 2,400,000,000 bytes (allocated so far: 7,000,000,000 "
                "bytes).",
                options,
                "don't fit the card",
                "Name the card",
            )
            for options in (
                {"gpu": "8GiB"},
                {"gpu": "Quadro M4000 8GB"},
                {"capacity": "8GiB"},
                {"gpu": "Quadro M4000", "capacity": "8GiB"},
            )
        ),
    ],
)
def test_what_is_said_of_a_message(text, options, says, never_says):
    (finding,) = allocsim.explain(text, **options).findings
    said = " ".join((finding.verdict, *finding.next_steps, f"{finding.times_seen} times"))
    assert (says in said, never_says in said) == (True, False)


def test_the_hosts_killer_is_no_failure_of_cudas():
    with pytest.raises(allocsim.InputError):
        allocsim.explain("cuda-node kernel: Out of memory: Killed process 12 (python)")


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (f"  attn_weights = torch.matmul(q, k)\n     ^^^^^\n{LARGE}", "attention"),
        (f" return t.to(device, dtype if t.is_floating_point() else None)\n{SMALL}", "weights"),
        (
            f'{SMALL}\nTraceback (most recent call last):\n File "a.py", line 1, in backward',
            "activations",
        ),
    ],
)
def test_a_traceback_that_is_cut_or_comes_later(text, place):
    assert cures(allocsim.explain(text).findings[0]) == [place]


def test_on_a_card_that_is_nearly_full_using_less_comes_before_a_setting():
    little = SMALL.replace("14.50 GiB", "13.50 GiB").replace("9.00 MiB", "1.00 GiB")
    assert allocsim.explain(little).findings[0].cause == "too_big"
    text = SMALL.replace("14.50 GiB", "13.00 GiB").replace("9.00 MiB", "1.50 GiB")
    finding = allocsim.explain(text).findings[0]
    assert (finding.cause, "88% of the card" in finding.verdict) == ("fragmentation", True)
    assert codes(finding.notes, "next_step")[:2] == ["message.shrink", "message.try_expandable"]


def test_a_dump_belongs_to_the_request_that_was_not_optional():
    ran_out = "Allocator (GPU_0_bfc) ran out of memory trying to allocate"
    first, second = allocsim.explain(
        f"{ran_out} 900.00MiB with freed_by_count=0. The caller indicates that this is not a "
        f"failure\n{ran_out} 1.00GiB (rounded to 1073741824)\n2 Chunks of size 3000000000 totalling"
        " 5.59GiB\nLimit: 7000000000\nInUse: 6500000000"
    ).findings
    assert (first.cause, second.figures.is_warning) == ("too_big", True)
    assert codes(first.notes, "next_step")[0] == "message.large_chunks"


def test_no_phases_cure_is_given_for_a_request_that_passes_the_card():
    assert cures(explained(STACKS["kv_cache"], OOM.format("30.00 GiB"))) == []


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (
            "Limit: 261488640\nInUse: 261488640\nRan out of memory trying to allocate 2.0KiB.\n"
            "Dst tensor is not initialized.",
            "message.tiny_limit",
        ),
        (
            f"bfc.cc:4] {'*' * 98}_x\nOut of memory while trying to allocate 9 bytes",
            "message.pool_is_full",
        ),
        (
            "Created device /job:a/device:GPU:0 with 500 MB memory\n"
            "failed to allocate 128.00M (134217728 bytes) from device",
            "circumstance.small_pool_why",
        ),
        (
            "Ran out of memory trying to allocate 32.00MiB.\n250 Chunks of size 33554432 totalling"
            "\nLimit: 8400000000\nInUse: 8388608000",
            "message.many_chunks",
        ),
        ("Out of memory while trying to allocate 9 bytes\n @ Reactant.XLA", "message.shrink_xla"),
    ],
)
def test_what_a_dump_of_xlas_shows(text, code):
    (finding,) = allocsim.explain(text).findings
    assert code in codes(finding.notes)


@pytest.mark.parametrize("own", ["Including non-PyTorch memory, this process", "Process 207"])
def test_wherever_a_message_is_cut_its_own_memory_is_not_anothers(own):
    text = SMALL.replace("Including non-PyTorch memory, this process", own)
    for end in range(text.index("GPU 0"), len(text)):
        assert allocsim.explain(text[:end]).findings[0].cause in ("unknown", "too_big")


@pytest.mark.parametrize("file", ["_dynamo/eval_frame.py", "testnet.py", "lazy_evaluated.py"])
def test_a_part_of_a_word_is_no_sign_of_inference(file):
    assert cures(explained([f"{file}:run:", *FORWARD])) == []


def test_the_size_in_pytorchs_message_is_the_segments_own():
    text = OOM.format("2.00 MiB").replace("20.00 MiB is free", "1.50 MiB is free")
    assert (
        figures(allocsim.explain(text).findings[0].notes, "message.shortfall")["short"] == 1 << 19
    )


def test_generation_inside_a_training_step_is_no_training():
    stack = ["rl.py:training_step:", "torch/utils/_contextlib.py:decorate_context:", CALL]
    stack += ["lm.py:forward:return self.lm_head(x)", CALL, CALL, "linear.py:forward:"]
    assert cures(explained(stack)) == ["loss", "no_gradients"]


@pytest.mark.parametrize("name", ["GTX 1080", "V100"])
def test_a_card_with_no_single_profile_leaves_a_message_its_own_figures(name):
    (finding,) = allocsim.explain(LARGE, gpu=name).findings
    assert finding.cause == "too_big"
    assert name in finding.assumptions[0]
    with pytest.raises(allocsim.InputError, match=name):
        allocsim.explain(reserved="1GiB", nvidia_smi="2GiB", gpu=name)


def test_a_shortfall_is_no_more_precise_than_the_message():
    (finding,) = allocsim.explain(OOM.format("20.50 MiB")).findings
    assert "under 1 MiB short" in finding.arithmetic[0]


OLD = (
    "CUDA out of memory. Tried to allocate {} (GPU 0; {} total capacity; {} already allocated; "
    "{} free; {} reserved in total by PyTorch)"
)


def test_a_job_that_would_fit_alone_is_first_told_of_the_other_process():
    text = OLD.format("13.00 GiB", "23.70 GiB", "0 bytes", "12.00 GiB", "0 bytes")
    assert allocsim.explain(text).findings[0].next_steps[0].startswith("Stop any other")


@pytest.mark.parametrize(("held", "cause"), [("870", "too_big"), ("600", "non_torch_memory")])
def test_a_little_more_than_a_usual_context_is_not_blamed(held, cause):
    text = OLD.format("28.00 MiB", "1.93 GiB", f"{held}.00 MiB", "13.00 MiB", f"{held}.00 MiB")
    assert allocsim.explain(text).findings[0].cause == cause


def test_the_listed_processes_count_against_a_later_free_figure():
    text = (
        "CUDA out of memory. Tried to allocate 7.90 GiB. GPU 0 has a total capacity of 39.39 GiB "
        "of which 8.20 GiB is free. Process 7 has 500.00 MiB memory in use. Including non-PyTorch "
        "memory, this process has 31.40 GiB memory in use. Of the allocated memory 24.00 GiB is "
        "allocated by PyTorch, and 6.70 GiB is reserved by PyTorch but unallocated."
    )
    assert allocsim.explain(text).findings[0].cause == "fragmentation"
