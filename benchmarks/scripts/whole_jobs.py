"""python whole_jobs.py NAME: ordinary jobs that are just short enough to run to their end."""

import random
import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

JOBS = {}
VOCABULARY = 16_000


def job(function):
    JOBS[function.__name__] = function
    return function


def texts(count, longest=768):
    lengths = (min(int(random.lognormvariate(4.2, 0.7)) + 8, longest) for _ in range(count))
    return [torch.randint(1, VOCABULARY, (length,)) for length in lengths]


def padded(samples):
    return pad_sequence(samples, batch_first=True)


def as_inputs(samples):
    tokens = padded(samples)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens}


def llama():
    from transformers import AutoModelForCausalLM, LlamaConfig

    shape = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    return AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **shape)
    )


def trainer(model, train, test, metrics=None, **options):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        bf16=True,
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        **options,
    )
    data = {"train_dataset": train, "eval_dataset": test, "data_collator": as_inputs}
    Trainer(model, arguments, compute_metrics=metrics, **data).train()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
        self.embed, self.head = nn.Embedding(VOCABULARY, 512), nn.Linear(512, VOCABULARY)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        scores = self.head(self.layers(self.embed(tokens)))
        return cross_entropy(scores.flatten(0, 1), tokens.flatten())


def train(model, loader, accumulate=1, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for index, tokens in enumerate(loader, 1):
        model(tokens.cuda()).backward()
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


@job
def images_with_validation():
    from torchvision.models import resnet18

    model = resnet18().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    data = TensorDataset(torch.zeros(1, 3, 96, 96).expand(3210, -1, -1, -1), torch.arange(3210) % 9)
    for _ in range(2):
        model.train()
        for images, labels in DataLoader(data, 32, shuffle=True, num_workers=1):
            optimizer.zero_grad()
            cross_entropy(model(images.cuda()), labels.cuda()).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for images, _ in DataLoader(data, 256):
                model(images.cuda()).argmax(1).cpu()
        torch.save(model.state_dict(), "model.pt")


@job
def uneven_texts():
    train(Transformer().cuda(), DataLoader(texts(6000), 16, shuffle=True, collate_fn=padded))


@job
def sorted_texts():
    train(Transformer().cuda(), DataLoader(sorted(texts(6000), key=len), 16, collate_fn=padded))


@job
def accumulation_over_epochs():
    model, loader = Transformer().cuda(), DataLoader(texts(1600), 8, True, collate_fn=padded)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        train(model, loader, 4, optimizer)


@job
def stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(texts(5000))

    train(Transformer().cuda(), DataLoader(Stream(), 12, collate_fn=padded))


@job
def recurrent_net():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(VOCABULARY, 256), nn.LSTM(256, 512, 2)

        def forward(self, tokens):
            return self.lstm(self.embed(tokens.T))[0].mean()

    train(Recurrent().cuda(), DataLoader(texts(20_000), 32, shuffle=True, collate_fn=padded))


@job
def retrieval():
    model = nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256)).cuda()
    loader = DataLoader(torch.zeros(20_000, 256), 32)
    with torch.no_grad():
        features = torch.cat([model(batch.cuda()).cpu() for batch in loader]).cuda()
        (features @ features.T).amax(1)


@job
def trainer_with_late_evaluation():
    options = {"eval_strategy": "steps", "eval_steps": 100, "save_steps": 100}
    trainer(
        llama(),
        texts(1200),
        texts(640),
        per_device_eval_batch_size=32,
        num_train_epochs=1,
        **options,
    )


@job
def trainer_with_metrics():
    test = [torch.randint(1, VOCABULARY, (32,)) for _ in range(800)]
    options = {"eval_strategy": "epoch", "num_train_epochs": 1, "gradient_accumulation_steps": 2}
    trainer(llama(), texts(1200), test, lambda _: {}, **options)


@job
def lora():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(llama(), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    trainer(model, texts(500), None, num_train_epochs=2, gradient_checkpointing=True)


if __name__ == "__main__":
    random.seed(int(seed := sys.argv[2] if sys.argv[2:] else 0))
    torch.manual_seed(int(seed))
    JOBS[sys.argv[1]]()
