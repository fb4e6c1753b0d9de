"""Small PyTorch jobs with made-up weights, to run on a real GPU and on the virtual one.

python workloads.py NAME [ARGUMENT...]
"""

import itertools
import json
import random
import sys

import torch

STEPS = 4


def gpt2():
    import transformers

    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))


def train(model, losses):
    optimizer = torch.optim.AdamW(model.parameters())
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def language_losses(model, shapes):
    for shape in shapes:
        tokens = torch.randint(50_000, shape, device="cuda")
        yield model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss


def changing_lengths():
    model, rng = gpt2(), random.Random(1)
    train(model, language_losses(model, [(4, rng.randint(128, 1024)) for _ in range(3 * STEPS)]))


def compiled():
    model = gpt2()
    train(model, language_losses(torch.compile(model), [(4, 512)] * STEPS))


def generate():
    tokens = torch.randint(50_000, (8, 64), device="cuda")
    mask = torch.ones_like(tokens)
    gpt2().eval().generate(tokens, attention_mask=mask, min_new_tokens=64, max_new_tokens=64)


def out_of_memory():
    model = gpt2()
    train(model, language_losses(model, ((2**power, 1024) for power in itertools.count())))


def vision(name, benchmark):
    import torchvision

    torch.backends.cudnn.benchmark = benchmark == "benchmark"
    model = torchvision.models.get_model(name).cuda()
    images, labels = torch.randn(32, 3, 224, 224).cuda(), torch.randint(1000, (32,)).cuda()
    train(model, (torch.nn.functional.cross_entropy(model(images), labels) for _ in range(STEPS)))


def workspaces(mode, path):
    """What each convolution allocates beyond its results, which is mostly cuDNN's workspace.

    Each mode takes its own process, as PyTorch would reuse the other's cached plans.
    """
    torch.backends.cudnn.benchmark = mode == "benchmark"

    def temporaries(function, *arguments):
        torch.cuda.reset_peak_memory_stats()
        result = function(*arguments)
        return result, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    rows = []
    for channels, side, kernel, stride, is_depthwise, dtype in itertools.product(
        (64, 512), (14, 56), (1, 3, 7), (1, 2), (False, True), ("float32", "float16")
    ):
        groups = channels if is_depthwise else 1
        where = {"device": "cuda", "dtype": getattr(torch, dtype)}
        layer = torch.nn.Conv2d(channels, channels, kernel, stride, kernel // 2, 1, groups, **where)
        images = torch.randn(16, channels, side, side, requires_grad=True, **where)
        row = {"input": list(images.shape), "kernel": kernel, "stride": stride, "groups": groups}
        for call in ("first", "later"):
            output, row[f"{call}_forward"] = temporaries(layer, images)
            inputs = (output, (images, layer.weight), torch.ones_like(output))
            row[f"{call}_backward"] = temporaries(torch.autograd.grad, *inputs)[1]
        rows.append(row | {"dtype": dtype, "mode": mode})
    versions = {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    with open(path, "w") as file:  # noqa: PTH123
        json.dump({"card": torch.cuda.get_device_name(), **versions, "rows": rows}, file)


if __name__ == "__main__":
    jobs = (changing_lengths, compiled, generate, out_of_memory, vision, workspaces)
    {job.__name__: job for job in jobs}[sys.argv[1]](*sys.argv[2:])
