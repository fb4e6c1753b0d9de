"""The jobs that others measured on real cards. Prints the peaks as JSON.

Arguments: the card, the model, the batch, and then the tokens or the optimizer.
"""

import json
import sys

import torch
import torchvision
from torch.nn.functional import cross_entropy


def t4(name, batch, tokens=None):
    # Earlier work in the measured process had made cuBLAS's workspaces, at these sizes.
    torch.ones(256, 256, device="cuda") @ torch.ones(256, 256, device="cuda")
    torch.cuda.empty_cache()
    with torch.autocast("cuda", torch.bfloat16):
        warm_up = torch.nn.Linear(512, 512, bias=False).cuda()(torch.ones(4, 256, 512).cuda()).sum()
    warm_up.backward()
    del warm_up
    torch.cuda.empty_cache()

    if name == "gpt2":
        import transformers

        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).cuda().train()
        inputs = torch.randint(50257, (batch, int(tokens)), device="cuda")
    else:
        model = torchvision.models.get_model(name).cuda()
        inputs = torch.randn(batch, 3, 224, 224, device="cuda")
        labels = torch.randint(1000, (batch,), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            if name == "gpt2":
                outputs = model(inputs, labels=inputs)  # They live until the step ends.
                loss = outputs.loss
            else:
                loss = cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()

    step()
    torch.cuda.reset_peak_memory_stats()
    step()


def rtx_3060(name, batch, optimizer):
    classes = 1000 if name.startswith("convnext") else 10
    model = torchvision.models.get_model(name, num_classes=classes).cuda()
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=0.001)
    for _ in range(4):
        optimizer.zero_grad()
        inputs, labels = torch.empty(batch, 3, 86, 86).cuda(), torch.randint(10, (batch,)).cuda()
        outputs = model(inputs)
        loss = cross_entropy(outputs, labels)
        loss.backward()
        optimizer.step()


card, name, batch, *rest = sys.argv[1:]
globals()[card.replace("-", "_")](name, int(batch), *rest)
print(json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]))
