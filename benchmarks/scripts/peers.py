"""What other tools say of a job that was measured on a T4. Prints JSON, in bytes.

Arguments: the model, the batch, and for GPT-2 the tokens.
"""

import json
import sys

import torch
import torchvision
import transformers
from accelerate.commands.estimate import estimate_training_usage
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

name, batch, *tokens = sys.argv[1:]
with FakeTensorMode():
    with torch.device("cuda"):
        if name == "gpt2":
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
            inputs = torch.randint(50257, (int(batch), int(tokens[0])))
        else:
            model = torchvision.models.get_model(name)
            inputs, labels = (
                torch.randn(int(batch), 3, 224, 224),
                torch.randint(1000, (int(batch),)),
            )
    optimizer, tracker = torch.optim.AdamW(model.parameters(), foreach=True), MemTracker()
    tracker.track_external(model, optimizer, inputs)
    with tracker:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                outputs = model(inputs, labels=inputs) if tokens else model(inputs)
                loss = (
                    outputs.loss if tokens else torch.nn.functional.cross_entropy(outputs, labels)
                )
            loss.backward()
            optimizer.step()
            del outputs, loss
            tracker.reset_mod_stats()

weights = 4 * sum(parameter.numel() for parameter in model.parameters())
answers = {
    # The figure that the command prints as "Training using Adam".
    "accelerate estimate-memory": max(estimate_training_usage(weights, "float32").values()),
    "MemTracker": max(device["Total"] for device in tracker.get_tracker_snapshot("peak").values()),
}
print(json.dumps(answers))
