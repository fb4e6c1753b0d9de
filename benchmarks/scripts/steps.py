"""Times training steps of a Llama. Prints the seconds, and the host's peak memory.

Arguments: "8b" or "small", and then "virtual" or "tracker".
"""

import contextlib
import resource
import sys
import time

import peft
import torch
import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM  # noqa: F401

size, way = sys.argv[1:]
is_large, is_peer = size == "8b", way == "tracker"
width, layers, length = (4096, 32, 8192) if is_large else (512, 8, 512)
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=width,
    intermediate_size=width * 7 // 2,
    num_hidden_layers=layers,
    num_attention_heads=width // 128,
    num_key_value_heads=width // 512,
)

began = time.perf_counter()
with FakeTensorMode() if is_peer else contextlib.nullcontext():
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        if is_large:
            model.gradient_checkpointing_enable()
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    tracker = MemTracker()
    tracker.track_external(model, optimizer)
    with tracker if is_peer else contextlib.nullcontext():
        began = began if is_large else time.perf_counter()
        for _ in range(3 if is_large else 10):
            tokens = torch.randint(128256, (1, length), device="cuda")
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            tracker.reset_mod_stats()
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
