"""What NCCL takes outside any allocator."""

from dataclasses import replace

from allocsim.models.gpus.profile import Figure, Gpu
from allocsim.models.ledger import Range

# For each group, from public readings on A100s. Other cards and transports differ.
COMMUNICATOR = Range(544 * 10**6, 616 * 10**6, 688 * 10**6)


def with_communicators(gpu: Gpu, count: int) -> Gpu:
    """The card, with their memory counted in its context."""
    context = {
        name: Figure(figure.value + count * getattr(COMMUNICATOR, name), "inferred", "with NCCL")
        for name, figure in gpu.figures["context"].items()
    }
    return replace(gpu, figures={**gpu.figures, "context": context}) if count else gpu
