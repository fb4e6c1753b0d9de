"""Trains under DeepSpeed: zero.py engine|accelerate|trainer STAGE [offload]."""

import sys

import torch
import transformers

way, stage, *more = (word for word in sys.argv[1:] if not word.startswith("--"))
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto" if way == "trainer" else 1e-5}},
    "zero_optimization": {"stage": int(stage)},
}
for what in ["optimizer"] * bool(more) + ["param"] * (bool(more) and stage == "3"):
    config["zero_optimization"][f"offload_{what}"] = {"device": "cpu", "pin_memory": True}
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50000, (32, 512))]

if way == "trainer":
    options = {"per_device_train_batch_size": 1, "bf16": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("out", deepspeed=config, max_steps=3, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained("llama-8b")
    transformers.Trainer(model, arguments, train_dataset=texts).train()
    sys.exit()

model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train()
if way == "engine":
    import deepspeed

    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=texts, config=config
    )
    for batch in loader:
        engine.backward(engine(**{key: ids.cuda() for key, ids in batch.items()}).loss)
        engine.step()
else:
    import accelerate

    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    optimizer = accelerate.utils.DummyOptim(model.parameters())
    model, _, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(texts))
    for batch in loader:
        accelerator.backward(model(**batch).loss)
