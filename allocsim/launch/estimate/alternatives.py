"""The nearest changes that might make a job fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from allocsim._inject.estimate.job import Job
from allocsim.launch.estimate.job_run import JobRun
from allocsim.models.gpus import Gpu, known_gpus

_USABLE_SHARE = 0.88  # Of the capacity, as the allocator wastes some.
_MOST_GPUS = 1024
_OLDEST_CAPABILITY = 7.5  # That torch's wheels for CUDA 13 run on.


class Proposal(NamedTuple):
    options: str
    """What to add to the command."""
    job: Job
    gpu: Gpu


def proposals(whole: JobRun, parts: dict[str, int], gpu: Gpu, capacity: int) -> Iterator[Proposal]:
    """Changes to the job that might make it fit. ``whole`` is its run with no memory limit."""
    job, usable = whole.job, capacity * _USABLE_SHARE
    needed = whole.result.worst.trace.peak_requested
    state = parts["weights"] + parts["optimizer_state"] + parts["communication"]
    if (job.attention or job.seq) and not (job.checkpointing or job.generate) and state < capacity:
        yield Proposal("--checkpointing", replace(job, checkpointing=True), gpu)
    if job.batch > 1 and state < capacity:
        share = (usable - state) / max(needed - state, 1)
        batch = min(max(int(job.batch * share), 1), job.batch - 1)
        yield Proposal(f"--batch {batch}", replace(job, batch=batch), gpu)
    if needed < capacity and (setting := whole.result.model.setting_against_fragmentation):
        conf = ",".join(filter(None, (job.conf, setting)))
        yield Proposal(f"--conf {conf}", replace(job, conf=conf), gpu)
    if not (job.generate or job.quantize or job.optimizer in ("adamw8bit", "adafactor")):
        yield from _more_shards(whole, parts, gpu, usable)
    context = capacity - _capacity(gpu)
    larger = [card for card in known_gpus() if _capacity(card) > _capacity(gpu)]
    larger = [card for card in larger if (card.compute_capability or 0) >= _OLDEST_CAPABILITY]
    ample = [card for card in larger if (_capacity(card) + context) * _USABLE_SHARE > needed]
    if card := min(ample, key=_capacity, default=max(larger, key=_capacity, default=None)):
        yield Proposal(f"--gpu {card.name.lower().replace(' ', '-')}", job, card)


def _capacity(card: Gpu) -> int:
    return card.capacity or 0


def _more_shards(
    whole: JobRun, parts: dict[str, int], gpu: Gpu, usable: float
) -> Iterator[Proposal]:
    job = whole.job
    shards = job.gpus if job.shard not in (None, "ddp") else 1
    # The gradients may not all be there at the peak. They come to half of Adam's state.
    gradients = max(parts["gradients"], parts["optimizer_state"] // 2)
    divisible = (parts["weights"] + parts["optimizer_state"] + gradients) * shards
    rest = parts["activations"] + parts["temporaries"] * bool(parts["activations"])
    gpus = max(job.gpus * (2 if job.shard == "zero3" else 1), 2)
    while divisible / gpus + rest > usable and gpus <= _MOST_GPUS:
        gpus *= 2
    if gpus <= _MOST_GPUS:
        yield Proposal(f"--shard zero3 --gpus {gpus}", replace(job, shard="zero3", gpus=gpus), gpu)
