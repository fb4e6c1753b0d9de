"""The virtual GPU: stand-ins for NVIDIA's libraries, which serve memory from the driver model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from allocsim import _core
from allocsim.errors import InputError
from allocsim.gpus import Gpu

LIBRARY = Path(_core.__file__).with_name("libvirtual_gpu.so")
_STANDS_FOR = (
    "libcuda.so.1",
    "libnvidia-ml.so.1",
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcudnn.so.9",
)


@contextmanager
def virtual_card(gpu: Gpu) -> Iterator[dict[str, str]]:
    """The environment variables under which processes find this card, and share it."""
    if not LIBRARY.exists():
        raise InputError("the virtual GPU runs on Linux only")
    with TemporaryDirectory(prefix="allocsim-card-") as folder:
        for name in _STANDS_FOR:
            Path(folder, name).symlink_to(LIBRARY)
        settings = _settings(gpu) | {"board": Path(folder, "board")}
        search_path = filter(None, (folder, os.environ.get("LD_LIBRARY_PATH")))
        yield {
            "LD_LIBRARY_PATH": os.pathsep.join(search_path),
            **{f"ALLOCSIM_VIRTUAL_{key.upper()}": _text(value) for key, value in settings.items()},
        }


def _settings(gpu: Gpu) -> dict[str, object]:
    card = {name: figure.value for name, figure in gpu.figures["card"].items()}
    needed = ("cuda_total", "compute_capability", "multiprocessors", "threads_per_multiprocessor")
    missing = [f"card.{name}" for name in needed if name not in card]
    if missing or gpu.context is None:
        lacks = ", ".join(missing) or "the context"
        raise InputError(f"the virtual GPU needs more than this profile holds: {lacks}")
    major, _, minor = card["compute_capability"].partition(".")
    return {
        **{name: figure.value for name, figure in gpu.figures["driver"].items()},
        **card,
        "name": gpu.name,
        "driver_reserve": card.get("driver_reserve", 0),
        "capability_major": major,
        "capability_minor": minor,
        "bare_context": gpu.context.low,
        "libraries": gpu.context.expected - gpu.context.low,
    }


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value)
