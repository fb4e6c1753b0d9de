"""Ordinary programs, written with no thought of allocsim. The argument names one."""

import os
import sys

import torch
from torch import distributed, nn
from torch.nn import functional

WIDTH, VOCABULARY = 256, 1000


def mlp():
    return nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(8)))


def train(model, loss, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    while True:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def train_mlp(model):
    train(model, lambda: model(torch.randn(512, 2048, device="cuda")).square().mean())


def language_model(kind="llama", **options):
    import transformers

    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        **options,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def language_loss(model):
    tokens = torch.randint(3, VOCABULARY, (4, 256), device="cuda")
    return model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss


def amp():
    model = mlp().cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    while True:
        with torch.autocast("cuda"):
            loss = model(torch.randn(512, 2048, device="cuda")).square().mean()
        assert torch.isfinite(loss)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"loss {loss.item():.1f}")


def trainer():
    import transformers

    def pad(rows):
        tokens = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        labels = tokens.masked_fill(tokens == 0, -100)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}

    rows = [{"input_ids": torch.randint(3, VOCABULARY, (50 + 7 * i,))} for i in range(40)]
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        save_steps=1,
        save_total_limit=1,
        logging_steps=1,
    )
    transformers.Trainer(language_model(), arguments, pad, train_dataset=rows).train()


def lora():
    import peft

    model = language_model()
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    train(model, lambda: language_loss(model))


def generate():
    model = language_model().eval()
    prompt = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]], device="cuda")
    for options in ({}, {"do_sample": True, "top_p": 0.9, "top_k": 50}, {"num_beams": 4}):
        text = model.generate(prompt, attention_mask=prompt > 0, max_new_tokens=40, **options)
        print(*text.shape)


def experts():
    for way in ("eager", "grouped_mm"):
        model = language_model("mixtral", num_local_experts=8)
        model.set_experts_implementation(way)
        chosen = set()
        layer = model.model.layers[0].mlp.experts
        layer.register_forward_pre_hook(lambda _, a, c=chosen: c.update(a[1].flatten().tolist()))
        language_loss(model).backward()
        print(len(chosen), all(p.grad is not None for p in model.parameters()))
    train(model, lambda: language_loss(model))


def resnet():
    import torchvision

    model = torchvision.models.resnet18().cuda()
    images, labels = torch.randn(32, 3, 224, 224).cuda(), torch.randint(1000, (32,)).cuda()
    train(model, lambda: functional.cross_entropy(model(images), labels))


def lstm():
    model = nn.LSTM(WIDTH, 512, num_layers=2, bidirectional=True, dropout=0.1).cuda()
    assert len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 1
    steps = torch.randn(100, 64, WIDTH).cuda()
    packed = nn.utils.rnn.pack_padded_sequence(steps, range(100, 36, -1))
    train(model, lambda: model(steps)[0].sum() + model(packed)[0].data.sum())


def join():
    distributed.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def ddp():
    join()
    total, names = torch.tensor(5, device="cuda"), [None] * distributed.get_world_size()
    distributed.all_reduce(total)
    distributed.all_gather_object(names, "rank", group=distributed.new_group(backend="gloo"))
    distributed.barrier()
    print(int(total), len(names), set(names))
    train_mlp(nn.parallel.DistributedDataParallel(mlp().cuda(), find_unused_parameters=True))


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    join()
    policy, own = wrap.ModuleWrapPolicy([nn.Linear]), torch.cuda.current_device()
    train_mlp(FullyShardedDataParallel(mlp(), auto_wrap_policy=policy, device_id=own))


def fsdp2():
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    join()
    model = mlp()
    for part in (*model, model):
        fully_shard(part)
    checkpoint.save(model.state_dict(), checkpoint_id="sharded")
    checkpoint.load(model.state_dict(), checkpoint_id="sharded")
    train_mlp(model)


def compiled():
    train_mlp(torch.compile(mlp().cuda()))


def graphs():
    model, batch = mlp().cuda(), torch.randn(512, 2048, device="cuda")
    train_mlp(torch.cuda.make_graphed_callables(model, (batch,)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
