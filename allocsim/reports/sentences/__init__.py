"""The sentence for each note.

The code ``topic.name`` is the key ``name`` in this folder's ``topic.toml``, or in the
``sentences.toml`` of the allocator model in the folder ``topic``. A sentence is a template for
``str.format``, with three additions:

- ``{reserved:size}`` uses one of ``_FORMATS``, and ``{steps:#step}`` gives ``1 step``, ``2 steps``.
- Text in ``[[ ]]`` is left out if a figure in it is None, False or empty.
- ``{flag:if}`` and ``{flag:unless}`` print nothing, and only decide whether such text stays.
"""

import re
import tomllib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

from allocsim._util.notes import Note
from allocsim._util.sizes import GiB, MiB, format_need, format_size, mebibytes, rough_size
from allocsim._util.text import count_of, printable
from allocsim.models import allocators

_MOST_LISTED = 3
_FRAMEWORKS = {
    name.lower().replace(" ", ""): name
    for name in (
        *("PyTorch", "CuPy", "TensorFlow", "vLLM", "SGLang", "llama.cpp", "Ollama"),
        *("ONNX Runtime", "TensorRT", "Paddle", "XGBoost", "CTranslate2", "ggml"),
    )
} | {"program": "The program"}
_LIBRARIES = {
    **dict.fromkeys(("cublas", "eager_cublas"), "cuBLAS"),
    **dict.fromkeys(("cudnn", "eager_cudnn"), "cuDNN"),
    "base": "the CUDA context",
    "other": "an allocation of its own",
    **dict.fromkeys(("printf", "assert", "malloc"), "CUDA's device runtime"),
    **dict.fromkeys(("code", "kernel_code"), "a kernel's code"),
    **dict.fromkeys(("graphs", "graph_nodes"), "a CUDA graph"),
    **dict.fromkeys(
        ("nccl_sends", "nccl_receives", "nccl_far_connections"), "NCCL's buffers for a peer"
    ),
    **dict.fromkeys(("nccl_code", "communicators", "lone_communicators"), "an NCCL group"),
    "stacks": "a kernel's stacks",
    "eager_pytorch": "eager loading",
    "cusolver": "cuSOLVER",
    "cufft": "cuFFT",
    "streams": "a stream",
    "pinned": "the page tables of pinned memory",
}


def _sizes(sizes: Sequence[int]) -> str:
    listed = ", ".join(map(format_size, sizes[:_MOST_LISTED]))
    return listed + ", ..." * (len(sizes) > _MOST_LISTED)


def _few(texts: Sequence[str]) -> str:
    more = f" and {len(texts) - _MOST_LISTED:,} more" * (len(texts) > _MOST_LISTED)
    return printable(", ".join(texts[:_MOST_LISTED])) + more


def _subject(subject: int | str | None) -> str:
    """A GPU's number, a trace's name, or None where there is only one."""
    return f"GPU {subject}" if isinstance(subject, int) else subject or "The job"


_FORMATS: dict[str, Callable[[Any], str]] = {
    "size": format_size,
    "need": format_need,
    "sizes": _sizes,
    "short": lambda size: rough_size(size) if size >= GiB else format_size(size),
    "shortfall": lambda size: format_size(size) if size >= MiB else "under 1 MiB",
    "rough": rough_size,
    "option": lambda size: format_size(size).replace(" ", ""),
    "mib": mebibytes,
    "in_mib": lambda size: f"{size // MiB:,}",
    "list": lambda texts: printable(", ".join(texts)),
    "few": _few,
    "all": lambda texts: " and ".join(filter(None, (", ".join(texts[:-1]), texts[-1]))),
    "subject": _subject,
    "framework": lambda name: _FRAMEWORKS.get(name) or (name or "").upper(),
    "library": _LIBRARIES.__getitem__,
    "if": lambda _: "",
    "unless": lambda _: "",
}


class _Formatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("#"):
            return count_of(value, format_spec[1:])
        write = _FORMATS.get(format_spec)
        return write(value) if write else format(value, format_spec)


@cache
def templates(topic: str) -> dict[str, str]:
    path = Path(__file__).with_name(f"{topic}.toml")
    if not path.exists():
        path = Path(allocators.__file__).parent / topic / "sentences.toml"
    return tomllib.loads(path.read_text("utf-8"))


def sentence(note: Note) -> str:
    topic, name = note.code.split(".")

    def is_given(field: str, spec: str | None) -> bool:
        value = note.figures[field]
        return (value is False or value in (None, "", ())) == (spec == "unless")

    def if_all_given(optional: re.Match[str]) -> str:
        fields = Formatter().parse(optional[1])
        return optional[1] * all(is_given(field, spec) for _, field, spec, _ in fields if field)

    template = " ".join(templates(topic)[name].split())
    return _Formatter().format(re.sub(r"\[\[(.*?)]]", if_all_given, template), **note.figures)
