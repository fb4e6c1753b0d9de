"""A rough figure from the number of parameters alone."""

import re
from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import Any

from allocsim._util.display import Displayed
from allocsim._util.notes import risk
from allocsim._util.text import quote
from allocsim.errors import InputError
from allocsim.launch.estimate.job_checks import choice
from allocsim.models.gpus import Gpu, GpuOrName, find_gpu

CAVEAT = risk("virtual.rough")

_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}
# For each parameter: the values that it keeps, and those that PyTorch's default step adds a while.
_OPTIMIZERS = {"sgd": (0, 0), "momentum": (1, 0), "adam": (2, 1), "adamw": (2, 1)}
_ACTIVATIONS_PER_SAMPLE = 0.1  # Of the weights. It is a rule of thumb, and no more.
_COUNT = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?(?:e[0-9]{1,2})?) ?([kmbgt]?)")
_GROUPED = re.compile(r"[0-9]{1,3}([,_ ][0-9]{3})+ ?[km]?")
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


@dataclass(frozen=True)
class RoughEstimate(Displayed):
    parameters: int
    precision: str
    optimizer: str
    batch: int
    gpu: Gpu | None
    parts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def is_surely_too_big(self) -> bool:
        """The weights, gradients and optimizer state alone are more than the card can hold."""
        certain = self.total - self.parts["activations"] - self.parts["temporaries"]
        return bool(self.gpu and self.gpu.capacity_range and certain > self.gpu.capacity_range.high)

    def to_dict(self) -> dict[str, Any]:
        context = self.gpu.context if self.gpu else None
        device = {
            "device": 0,
            "parts": self.parts,
            "total": self.total,
            "nvidia_smi": asdict(context.plus(self.total)) if context else None,
            "assumptions": [str(CAVEAT)],
            "notes": [CAVEAT.to_dict()],
        }
        job = {"precision": self.precision, "optimizer": self.optimizer, "batch": self.batch}
        gpu = self.gpu.name if self.gpu else None
        return {
            "is_rough": True,
            "gpu": gpu,
            "parameters": self.parameters,
            "job": job,
            "devices": [device],
        }


def rough_estimate(
    parameters: int | str,
    *,
    gpu: GpuOrName | None = None,
    precision: str | None = None,
    optimizer: str | None = None,
    batch: int = 1,
) -> RoughEstimate:
    """``parameters`` is a count, such as ``"384M"``. The defaults are fp32 and Adam."""
    count = _count(str(parameters))
    precision = choice("precision", precision, _BYTES) or "fp32"
    optimizer = choice("optimizer", optimizer, _OPTIMIZERS) or "adam"
    if not 0 < batch < 2**32:
        raise InputError("batch: it must lie from 1 to about 4 billion")
    weights = count * _BYTES[precision]
    state = count * max(_BYTES[precision], 2)  # Eight bits are too few to add up in.
    kept, added = _OPTIMIZERS[optimizer]
    parts = {
        "weights": weights,
        "gradients": weights,
        "optimizer_state": kept * state,
        "temporaries": added * state,
        "activations": round(_ACTIVATIONS_PER_SAMPLE * weights * batch),
    }
    return RoughEstimate(count, precision, optimizer, batch, find_gpu(gpu) if gpu else None, parts)


def _count(text: str) -> int:
    plain = text.strip().lower()
    found = _COUNT.fullmatch(re.sub("[,_ ]", "", plain) if _GROUPED.fullmatch(plain) else plain)
    count = Decimal(found[1]).scaleb(_POWERS[found[2]]) if found else 0
    if not 1 <= count <= 10**15 or count % 1:
        raise InputError(f"params: {quote(text)} is no count, such as 384M, 7B or 384048000")
    return int(count)
