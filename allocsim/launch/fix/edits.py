"""For each kind of change, the edits that make it in a script.

A function yields none where it finds no place for the change, and raises ``Needless`` where the
job has no use for it.
"""

import ast
from collections.abc import Callable, Iterator

from allocsim.launch.fix import training_step
from allocsim.launch.fix.source import Edit, Replace, Source, end_of
from allocsim.launch.fix.survey import Survey
from allocsim.launch.search.changes import Change

Edits = Iterator[Edit]

_CHECKPOINT = "from torch.utils.checkpoint import checkpoint"
_PARTIAL = "from functools import partial"
_CHUNKED_LOSS = """
def chunked_cross_entropy(logits, target, ignore_index=-100, **options):
    def total(x, y):
        return torch.nn.functional.cross_entropy(
            x.float(), y, ignore_index=ignore_index, reduction="sum", **options)
    chunks = zip(logits.chunk(16), target.chunk(16))
    sums = [checkpoint(total, x, y, use_reentrant=False) for x, y in chunks]
    return sum(sums) / (target != ignore_index).sum()
"""
_CHUNKED_LANGUAGE_LOSS = """
def chunked_language_loss(logits, labels, num_items_in_batch=None, **_):
    target = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    loss = chunked_cross_entropy(logits.flatten(0, 1), target)
    if num_items_in_batch is None:
        return loss
    return loss * (target != -100).sum() / num_items_in_batch
"""
_EVALUATION_PARTS = 16
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


class Needless(Exception):  # noqa: N818
    pass


def _only_if(condition: object) -> None:
    if not condition:
        raise Needless


def _no_grad(survey: Survey, _: Change) -> Edits:
    calls = [each for each in survey.of_kind("call") if each.facts["has_graph"]]
    untrained = [each for each in calls if each not in survey.training_calls]
    _only_if(untrained)
    for each in untrained:
        site = next((site for site in each.stack if site not in survey.trained), None)
        if (call := site and survey.call_at(site, {})) and survey.trained_nodes.isdisjoint(
            ast.walk(call.statement)
        ):
            yield from call.source.define(call.node, "import torch")
            yield call.source.wrap(call.statement, call.statement, "with torch.no_grad():")


def _gradients(survey: Survey, _: Change) -> Edits:
    late, steps = survey.calls("late_zero_grad", "zero_grad"), survey.calls("step", "step")
    _only_if(late and steps)
    for step in steps:
        optimizer = ast.unparse(step.node.args[0]) if step.node.args else step.owner  # A scaler's.
        if len(steps) == 1 or optimizer in (each.owner for each in late):
            yield from _after_the_rest(step.source, step.statement, f"{optimizer}.zero_grad()")


def _after_the_rest(source: Source, step: ast.stmt, code: str) -> Edits:
    """What follows the step may read the gradients. Outside its block, no place is safe from it."""
    fields = (value for _, value in ast.iter_fields(source.parents[step]))
    *_, last = next(each for each in fields if isinstance(each, list) and step in each)
    reads = (n for n in source.parents if isinstance(n, ast.Attribute) and n.attr == "grad")
    leaves = isinstance(last, ast.Return | ast.Break | ast.Continue)
    end = last.lineno - 1 if leaves else end_of(last)[0]
    if all(each.lineno <= end for each in reads) and not (leaves and last is step):
        yield (source.before if leaves else source.after)(last, code)


def _step(survey: Survey, _: Change) -> Edits:
    for call in survey.calls("optimizer"):
        if call.facts["is_direct"] and "foreach" in (options := call.facts["options"]):
            is_fused = "fused" in options and call.facts["name"] != "Adagrad"  # Only on the CPU.
            setting = {"fused": True} if is_fused else {"foreach": False}
            yield from call.source.set_keywords(call.node, **setting)


def _outputs(survey: Survey, _: Change) -> Edits:
    edits = list(training_step.drop_results(survey))
    for call in survey.transformers * bool(_evaluations(survey)):
        edits += call.source.set_keywords(call.node, eval_accumulation_steps=1)
    _only_if(edits)
    return iter(edits)


def _attention(survey: Survey, _: Change) -> Edits:
    for call, name in survey.models():
        if call.facts.get("is_eager"):
            yield call.source.after(call.statement, f'{name}.set_attn_implementation("sdpa")')
    for call in survey.calls("attention"):
        match call.source.parents[call.node]:
            case (
                ast.Subscript(slice=ast.Constant(0))
                | ast.Assign(targets=[ast.Tuple(elts=[_, ast.Name("_")])])
            ):
                yield from call.source.set_keywords(call.node, need_weights=False)


def _evaluations(survey: Survey) -> list[int]:
    """The batch of each."""
    facts = (each.facts for each in survey.of_kind("call") if each not in survey.training_calls)
    return [each["batch"] or 1 for each in facts if not each["is_training"]]


def _evaluation(survey: Survey, _: Change) -> Edits:
    _only_if(max(_evaluations(survey), default=1) > 1)
    for call in survey.transformers:
        batch = max(call.facts["evaluation_batch"] // _EVALUATION_PARTS, 1)
        yield from call.source.set_keywords(call.node, per_device_eval_batch_size=batch)
    for call in survey.calls("call"):
        facts, node = call.facts, call.node
        is_simple = len(node.args) == 1 and not node.keywords
        if is_simple and facts["is_per_sample"] and node not in survey.trained_nodes:
            model, parts = ast.unparse(node.func), min(facts["batch"] or 1, _EVALUATION_PARTS)
            chunks = f"torch.chunk({ast.unparse(node.args[0])}, {parts})"
            yield from call.source.define(node, "import torch")
            yield call.source.replace(node, f"torch.cat([{model}(part) for part in {chunks}])")


def _loss(survey: Survey, _: Change) -> Edits:
    _only_if(survey.training_calls)
    for call in survey.calls("loss"):
        if len((node := call.node).args) == 2:
            yield from call.source.define(node, "import torch", _CHECKPOINT, _CHUNKED_LOSS)
            yield call.source.replace(node.func, "chunked_cross_entropy")
            options = call.facts["options"]
            unwanted = (each for each in node.keywords if each.arg not in options)
            yield from (call.source.remove_keyword(node, each) for each in unwanted)
            yield from call.source.set_keywords(node, **({} if node.keywords else options))
    for call, name in survey.models(only_trained=True):
        if "architecture" in call.facts and survey.of_kind("language_loss"):
            codes = "import torch", _CHECKPOINT, _CHUNKED_LOSS, _CHUNKED_LANGUAGE_LOSS
            yield from call.source.define(call.node, *codes)
            yield call.source.after(call.statement, f"{name}.loss_function = chunked_language_loss")


def _checkpointing(survey: Survey, _: Change) -> Edits:
    _only_if(survey.training_calls)
    for call, name in survey.models(only_trained=True):
        source, facts, statement = call.source, call.facts, call.statement
        _only_if(not facts.get("is_checkpointed"))
        if facts.get("can_checkpoint"):
            code = f'{name}.gradient_checkpointing_enable({{"use_reentrant": False}})'
            yield source.after(statement, code)
        elif facts["blocks"]:
            yield from source.define(statement, _PARTIAL, _CHECKPOINT)
            if "architecture" in facts:
                yield source.after(statement, f"{name}.config.use_cache = False")
            kinds = ", ".join(f'"{kind}"' for kind in facts["blocks"])
            yield source.after(
                statement,
                f"for block in {name}.modules():\n"
                f"    if type(block).__name__ in [{kinds}]:\n"
                "        block.forward = partial(checkpoint, block.forward, use_reentrant=False)",
            )
        else:
            for path, segments in facts["sequences"].items():
                layers = f'{name}.get_submodule("{path}")' if path else name
                yield from source.define(statement, _PARTIAL, f"{_CHECKPOINT}_sequential")
                yield source.after(
                    statement,
                    f"{layers}.forward = partial(\n"
                    f"    checkpoint_sequential, {layers}, {segments}, use_reentrant=False)",
                )


def _batch(survey: Survey, change: Change) -> Edits:
    _only_if(survey.training_calls)
    if not survey.can_split_batch:
        return
    parts, batch = change.parts, survey.batch // change.parts
    for call in survey.transformers:
        yield from call.source.set_keywords(
            call.node,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=call.facts["accumulate"] * parts,
        )
    for call in survey.lightning:
        accumulate = call.facts["accumulate"] * parts
        for loader in (
            each for each in survey.calls("loader") if each.facts["batch"] == survey.batch
        ):
            yield from call.source.set_keywords(call.node, accumulate_grad_batches=accumulate)
            if loader.node.args[1:]:
                yield loader.source.replace(loader.node.args[1], str(batch))
            else:
                yield from loader.source.set_keywords(loader.node, batch_size=batch)
    if not (survey.of_kind("transformers") or survey.of_kind("lightning")):
        yield from training_step.accumulate(survey, parts)


def _mixed(survey: Survey, _: Change) -> Edits:
    calls = survey.training_calls or survey.of_kind("call")
    _only_if(not all(each.facts["is_half"] for each in calls))
    short, dtype = ("fp16", "float16") if survey.needs_scaler else ("bf16", "bfloat16")
    header = f'with torch.autocast("cuda", dtype=torch.{dtype}):'
    for call in survey.transformers:
        yield from call.source.set_keywords(call.node, **{short: True})
    for call in survey.lightning:
        precision = "16-mixed" if survey.needs_scaler else "bf16-mixed"
        yield from call.source.set_keywords(call.node, precision=precision)
    if survey.of_kind("transformers") or survey.of_kind("lightning"):
        return
    if survey.training_calls:
        yield from training_step.autocast(survey, header)
        return
    for call in survey.calls("call"):
        yield from call.source.define(call.node, "import torch")
        yield call.source.wrap(call.statement, call.statement, header)


def _optimizer(survey: Survey, _: Change) -> Edits:
    adams = [each for each in survey.calls("optimizer") if each.facts["name"] in ("Adam", "AdamW")]
    for call in adams:
        source, node, is_8bit = call.source, call.node, call.facts["has_bitsandbytes"]
        for trainer in survey.transformers:
            optim = "adamw_bnb_8bit" if is_8bit else "adafactor"
            yield from trainer.source.set_keywords(trainer.node, optim=optim)
        if call.facts["is_direct"] and node.args:
            name = (
                f"bitsandbytes.optim.{call.facts['name']}8bit"
                if is_8bit
                else "torch.optim.Adafactor"
            )
            yield from source.define(node, f"import {name.partition('.')[0]}")
            yield source.replace(node.func, name)
            known = (None, "lr", "weight_decay", *("betas", "eps") * is_8bit)
            yield from (source.remove_keyword(node, k) for k in node.keywords if k.arg not in known)


def _weights(survey: Survey, _: Change) -> Edits:
    _only_if(not (survey.training_calls or all(e.facts["is_half"] for e in survey.of_kind("call"))))
    for call, _name in survey.models():
        if "architecture" in call.facts:
            dtype = "bfloat16" if survey.has_bfloat16 else "float16"
            if call.name == "from_pretrained":
                yield from call.source.set_keywords(call.node, dtype=dtype)
            else:
                yield from call.source.define(call.node, "import torch")
                yield Replace(
                    call.source, end_of(call.node), end_of(call.node), f".to(torch.{dtype})"
                )


def _lora(survey: Survey, _: Change) -> Edits:
    """Adapters only make sense on weights that have been trained before."""
    models = [
        each for each in survey.models(only_trained=True) if each[0].name == "from_pretrained"
    ]
    _only_if(models)
    for call, name in models:
        if call.facts.get("can_adapt"):
            tasks = (
                task for end, task in _TASKS.items() if call.facts["architecture"].endswith(end)
            )
            task = "".join(f', task_type="{each}"' for each in tasks)
            yield from call.source.define(call.node, "import peft")
            yield call.source.after(
                call.statement,
                f"{name} = peft.get_peft_model(\n"
                f'    {name}, peft.LoraConfig(r=16, target_modules="all-linear"{task}))',
            )


EDITS: dict[str, Callable[[Survey, Change], Edits]] = {
    "no_grad": _no_grad,
    "gradients": _gradients,
    "step": _step,
    "outputs": _outputs,
    "attention": _attention,
    "evaluation": _evaluation,
    "loss": _loss,
    "checkpointing": _checkpointing,
    "batch": _batch,
    "mixed": _mixed,
    "optimizer": _optimizer,
    "weights": _weights,
    "lora": _lora,
}
