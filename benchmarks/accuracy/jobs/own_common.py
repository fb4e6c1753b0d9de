"""What the jobs of own.py share."""

import tempfile
from itertools import pairwise

import torch

STEPS = 3


def train(model, loss_of, optimizer=None, amp=None, steps=STEPS):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-5)
    scaler = torch.amp.GradScaler(enabled=amp == torch.float16, init_scale=1.0)
    model.train()
    for _ in range(steps):
        with torch.autocast("cuda", amp, enabled=amp is not None):
            loss = loss_of()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def randn(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def randint(limit, *shape):
    return torch.randint(limit, shape, device="cuda")


def built(auto, kind, dtype=torch.float32, attention=None, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("cuda"):
        return getattr(transformers, auto).from_config(
            config, dtype=dtype, attn_implementation=attention
        )


def decoder(kind, dtype=torch.bfloat16, **settings):
    usual = {
        "vocab_size": 32000,
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return built("AutoModelForCausalLM", kind, dtype, **usual | settings)


def text(batch, length, padded=False):
    tokens = torch.randint(5, 20000, (batch, length))
    lengths = torch.linspace(length, length // 3 if padded else length, batch)
    mask = torch.arange(length) < lengths[:, None]
    return {
        "input_ids": tokens.cuda(),
        "attention_mask": mask.long().cuda(),
        "labels": tokens.masked_fill(~mask, -100).cuda(),
    }


def train_text(model, batch=4, length=1024, padded=False, **options):
    train(model, lambda: model(**text(batch, length, padded)).loss, **options)


def train_images(model, batch=32, side=224, layout=torch.contiguous_format, **options):
    model = model.to("cuda", memory_format=layout)

    def images():
        return randn(batch, 3, side, side).contiguous(memory_format=layout)

    train(
        model,
        lambda: torch.nn.functional.cross_entropy(model(images()), randint(1000, batch)),
        **options,
    )


def vision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, **options)


def train_detector(name, batch=2, masks=False):
    model = vision(name, weights_backbone=None).cuda()

    def target():
        corners = torch.rand(12, 2) * 300
        boxes = torch.cat([corners, corners + 30 + torch.rand(12, 2) * 140], 1)
        found = {"boxes": boxes, "labels": torch.randint(1, 90, (12,))}
        found |= {"masks": (torch.rand(12, 480, 640) > 0.5).byte()} if masks else {}
        return {key: value.cuda() for key, value in found.items()}

    def loss():
        images = [torch.rand(3, 480, 640).cuda() for _ in range(batch)]
        return sum(model(images, [target() for _ in range(batch)]).values())

    train(model, loss, torch.optim.SGD(model.parameters(), 1e-5, 0.9))


def perceptron(*widths, activation=torch.nn.ReLU):
    layers = [part for pair in pairwise(widths) for part in (torch.nn.Linear(*pair), activation())]
    return torch.nn.Sequential(*layers[:-1]).cuda()


def join_group():
    address = f"file://{tempfile.mkdtemp()}/group"
    torch.distributed.init_process_group(
        "nccl", address, rank=0, world_size=1, device_id=torch.device("cuda:0")
    )
