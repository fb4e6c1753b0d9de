"""From all the messages in a log to its distinct failures."""

import re
from collections import Counter
from dataclasses import replace

from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.explain.parsers.oom_messages import messages_in

MOST_KEPT = 1000
_ROUNDING = 256

_ON_XLA = ("tensorflow", "jax")
_JAX = re.compile(r"jaxlib|XlaRuntimeError|JaxRuntimeError|\bjax[./]")


def failures_in(text: str) -> dict[MemoryFigures, int]:
    """A log's distinct failures, each with its count. Errors come before warnings."""
    errors: Counter[MemoryFigures] = Counter()
    warnings: Counter[MemoryFigures] = Counter()
    states: list[tuple[MemoryFigures | None, MemoryFigures]] = []
    latest = None
    for message in messages_in(text):
        if message.wording == "stats":
            states = [*states[-MOST_KEPT:], (latest, message)]
            continue
        latest = message
        kept = warnings if message.is_warning else errors
        if len(kept) < MOST_KEPT or message in kept:
            kept[message] += 1

    # Most failures also print a line with no figures, which adds nothing to one that has them.
    found = {m: n for m, n in errors.items() if m.wording != "bare"}
    if not any(message.requested is not None for message in found) and warnings:
        found |= {m: n for m, n in errors.items() if m.framework not in (None, "cuda")}
    found = (found | dict(warnings)) or dict(errors.most_common(1))
    found = _with_allocators_state(found, states)
    # The two share XLA, and so its messages.
    if not any(message.framework in _ON_XLA for message in found):
        return found
    name = "jax" if _JAX.search(text) else "tensorflow" if "tensorflow.python" in text else None
    return {
        replace(m, framework=name) if name and m.framework in _ON_XLA else m: n
        for m, n in found.items()
    }


def _with_allocators_state(
    found: dict[MemoryFigures, int], states: list[tuple[MemoryFigures | None, MemoryFigures]]
) -> dict[MemoryFigures, int]:
    """Adds the allocator's state, which TensorFlow and JAX often print far above the error."""
    if not states:
        return found
    owner = next((m for m in found if m.framework in _ON_XLA), None)
    # Each block follows a warning about its own request.
    own = (
        s
        for m, s in states
        if m and owner and abs((m.requested or 0) - (owner.requested or 0)) <= _ROUNDING
    )
    stats = next(own, states[-1][1])
    if owner is None:
        return found | {stats: 1}
    whole = replace(owner, allocated=stats.allocated, limit=stats.limit, is_warning=False)
    return {whole if message is owner else message: count for message, count in found.items()}
