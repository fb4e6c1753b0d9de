"""The releases to install, and a job for each thing that the manual says works."""

from collections.abc import Callable
from typing import NamedTuple

GiB = 1 << 30
_TORCH = ["torch==2.14.1", "torchvision==0.29.1"]
PINS = {
    "training": [
        *_TORCH,
        *("accelerate==1.16.0", "bitsandbytes==0.51.0", "datasets==5.2.0", "deepspeed==0.20.4"),
        *("diffusers==0.44.0", "galore-torch==1.0", "lightning==2.6.6", "peft==0.22.0"),
        *("pytorch-optimizer==4.1.2", "timm==1.0.32", "transformers==5.27.1", "trl==1.21.0"),
    ],
    "torchtitan": [*_TORCH, "tokenizers==0.23.3", "torchtitan==0.3.0"],
    "vllm": ["vllm==0.33.0"],
    "vllm-current": ["vllm==0.36.0"],
}
NEWEST = {name: [pin.partition("==")[0] for pin in pins] for name, pins in PINS.items()}
FOR_EACH_ADAPTER = (
    *("vllm-default", "deepspeed-zero2", "pipelining", "device-map", "pissa", "lightning"),
    *("paged", "qlora", "pixart"),
)


class Case(NamedTuple):
    name: str
    library: str
    job: str
    command: str
    check: Callable[[dict], str]
    """Asserts what must hold of the JSON, and words the answer."""
    environment: str = "training"


def fits(answer):
    assert answer["fits"] is True
    return f"Fits, in {answer['devices'][0]['peak']['reserved'] / GiB:.2f} GiB"


def trains(answer):
    assert answer["steps"] >= 3
    return fits(answer)


def offloads(answer):
    host = answer["devices"][0]["host"]
    assert host["offloads"]
    return f"{fits(answer)} and {host['peak'] / GiB:.1f} GiB of the host's"


def each_gpu(count):
    def check(answer):
        sizes = [device["peak"]["reserved"] / GiB for device in answer["devices"]]
        assert (answer["fits"], len(sizes)) == (True, count)
        return f"Fits, in {min(sizes):.2f} to {max(sizes):.2f} GiB"

    return check


def serves(logged):
    """``logged`` is the KV cache's tokens in a public log of a real card."""

    def check(answer):
        tokens = answer["serving"]["kv_cache_tokens"]
        assert answer["fits"] is True
        assert abs(tokens / logged - 1) < 0.03
        return f"{tokens:,} tokens; a real start logged {logged:,} ({tokens / logged - 1:+.1%})"

    return check


def starts(answer):
    assert answer["fits"] is True
    return f"{answer['serving']['kv_cache_tokens']:,} tokens"


def pages(answer):
    managed = answer["devices"][0]["host"]["managed"]
    assert managed > 0
    return f"{trains(answer)} and {managed / GiB:.2f} GiB that can be paged out"


def advises(code, option, figure):
    def check(answer):
        assert (answer["fits"], answer["status"]) == (False, 1)
        (note,) = (note for note in answer["notes"] if note["code"] == code)
        return f"Does not start; advises `{option} {note['figures'][figure]}`"

    return check


_VLLM = "vllm serve llama-8b --max-model-len 4096 --max-num-batched-tokens 8192"
_AS_LOGGED = f"{_VLLM} --gpu-memory-utilization 0.9"
_LORA_8K = "--lora 16 --seq 8192 --checkpointing"
CASES = [
    Case(
        "vllm-h100",
        "vLLM",
        "Llama 3.1 8B on an H100",
        f"run --gpu h100 -- {_VLLM}",
        serves(451_056),
        "vllm",
    ),
    Case(
        "vllm-a6000",
        "vLLM",
        "Llama 3.1 8B on an RTX A6000",
        f"run --gpu rtx-a6000 -- {_AS_LOGGED}",
        serves(212_240),
        "vllm",
    ),
    Case(
        "vllm-eager",
        "vLLM",
        "Llama 3.1 8B on an RTX A5000, eager",
        f"run --gpu rtx-a5000 -- {_AS_LOGGED} --enforce-eager",
        serves(42_016),
        "vllm",
    ),
    Case(
        "vllm-parallel",
        "vLLM",
        "Llama 3.1 8B on two RTX A5000, eager",
        f"run --gpu rtx-a5000 --gpus 2 -- {_AS_LOGGED} --enforce-eager -tp 2",
        serves(212_672),
        "vllm",
    ),
    Case(
        "vllm-too-long",
        "vLLM",
        "Llama 3.1 8B on an L4, with 131,072 tokens",
        "run --gpu l4 -- vllm serve llama-8b --enforce-eager",
        advises("serving.length", "--max-model-len", "length"),
        "vllm",
    ),
    Case(
        "vllm-too-big",
        "vLLM",
        "Llama 3.1 8B on an RTX 3060",
        f"run --gpu rtx-3060 -- {_VLLM} --enforce-eager",
        advises("serving.tensor_parallel", "--tensor-parallel-size", "size"),
        "vllm",
    ),
    Case(
        "vllm-default",
        "vLLM",
        "Llama 3.1 8B on an H100, with the extensible cache",
        f"run --gpu h100 -- {_VLLM}",
        starts,
        "vllm-current",
    ),
    Case(
        "vllm-current-parallel",
        "vLLM",
        "Llama 3.1 8B on two RTX A5000, eager",
        f"run --gpu rtx-a5000 --gpus 2 -- {_AS_LOGGED} --enforce-eager -tp 2",
        starts,
        "vllm-current",
    ),
    Case(
        "vllm-current-too-long",
        "vLLM",
        "Llama 3.1 8B on an L4, with 131,072 tokens",
        "run --gpu l4 -- vllm serve llama-8b --enforce-eager",
        advises("serving.length", "--max-model-len", "length"),
        "vllm-current",
    ),
    Case(
        "paged",
        "bitsandbytes",
        "`PagedAdamW8bit`",
        "run --gpu a10g -- python one_gpu_or_two.py paged",
        pages,
    ),
    Case(
        "torchtitan",
        "torchtitan",
        "Its small Llama, with data, tensor and pipeline parallelism on 8 A100s",
        "run --gpu a100-80gb --gpus 8 -- torchrun --nproc_per_node 8 -m torchtitan.train "
        "--module titan_recipe --config on_a_mesh",
        trains,
        "torchtitan",
    ),
    Case(
        "deepspeed-zero1",
        "DeepSpeed",
        "ZeRO-1 and its fused Adam, through its launcher",
        "run --gpu a10g --gpus 4 -- deepspeed --num_gpus 4 zero.py engine 1",
        trains,
    ),
    Case(
        "deepspeed-zero2",
        "DeepSpeed",
        "ZeRO-2 with offload, through accelerate",
        "run --gpu a10g --gpus 4 -- accelerate launch --num_processes 4 --use_deepspeed "
        "zero.py accelerate 2 offload",
        offloads,
    ),
    Case(
        "deepspeed-zero3",
        "DeepSpeed",
        "ZeRO-3 with `zero.Init` and offload, through `Trainer`: all of Llama 8B on two A100s",
        "run --gpu a100-40gb --gpus 2 -- deepspeed --num_gpus 2 zero.py trainer 3 offload",
        offloads,
    ),
    Case(
        "deepspeed-estimate",
        "DeepSpeed",
        "`estimate`: Llama 8B, LoRA, ZeRO-2 and 8,192 tokens on 8 A100s",
        f"estimate llama-8b --gpu a100-80gb --gpus 8 --deepspeed {_LORA_8K}",
        fits,
    ),
    Case(
        "pipelining",
        "torch",
        "`pipelining` with FSDP and tensor parallelism, interleaved",
        "run --gpu a10g --gpus 8 -- torchrun --nproc_per_node 8 mesh.py interleaved",
        each_gpu(8),
    ),
    Case(
        "data-parallel",
        "torch",
        "`DataParallel` with ResNet-50",
        "run --gpu t4 --gpus 2 --one-process -- python one_gpu_or_two.py data_parallel",
        each_gpu(2),
    ),
    Case(
        "device-map",
        "accelerate",
        '`device_map="auto"`: Llama 8B generates on two T4s',
        "run --gpu t4 --gpus 2 --one-process -- python one_gpu_or_two.py device_map",
        each_gpu(2),
    ),
    Case(
        "grpo",
        "TRL",
        "GRPO with LoRA on SmolLM2-135M",
        "run --gpu a10g -- python one_gpu_or_two.py grpo",
        trains,
    ),
    Case("pissa", "peft", "PiSSA", "run --gpu a10g -- python one_gpu_or_two.py pissa", trains),
    Case(
        "galore",
        "galore-torch",
        "GaLore",
        "run --gpu a10g -- python one_gpu_or_two.py galore",
        trains,
    ),
    Case(
        "soap",
        "pytorch-optimizer",
        "SOAP",
        "run --gpu a10g -- python one_gpu_or_two.py soap",
        trains,
    ),
    Case(
        "lightning",
        "Lightning",
        "`Trainer.fit` with a model of timm's",
        "run --gpu t4 -- python one_gpu_or_two.py lightning",
        trains,
    ),
    Case(
        "qlora",
        "bitsandbytes",
        "`estimate`: QLoRA on Llama 8B",
        "estimate llama-8b --gpu l4 --quantize 4bit --lora 16 --checkpointing",
        fits,
    ),
    Case(
        "whisper",
        "transformers",
        "`estimate`: Whisper small, batch 16",
        "estimate openai/whisper-small --gpu a100-40gb --batch 16",
        fits,
    ),
    Case(
        "llava",
        "transformers",
        "`estimate`: LLaVA 7B with LoRA",
        "estimate llava --gpu a100-40gb --lora 16 --checkpointing",
        fits,
    ),
    *(
        Case(name, "diffusers", f"`estimate`: {job}", f"estimate {name} --gpu h100 {options}", fits)
        for name, job, options in (
            ("sdxl", "SDXL with LoRA", "--lora 8 --precision bf16 --checkpointing"),
            ("flux", "FLUX.1 generates an image", "--precision bf16 --generate 28"),
            ("sd3", "A pipeline of SD3's kind trains", "--mixed bf16"),
            ("pixart", "PixArt generates an image", "--precision bf16 --generate 20"),
        )
    ),
]
