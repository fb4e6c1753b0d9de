"""The allocator models, by the name that ``--allocator`` takes."""

from collections.abc import Callable

from allocsim import _core
from allocsim.allocators.cupy_pool import CupyModel
from allocsim.allocators.model import Model
from allocsim.allocators.plain import PlainModel
from allocsim.allocators.stream_ordered import StreamOrderedModel
from allocsim.allocators.torch_conf import parse_conf
from allocsim.allocators.torch_model import TorchModel
from allocsim.allocators.torch_release import release_or_newest
from allocsim.errors import InputError
from allocsim.text import quote

__all__ = ["MODELS", "Model", "TorchModel", "choose_model"]


def _torch_backend(conf: str | None, torch: str | None) -> Model:
    is_native = parse_conf(conf or "", release_or_newest(torch)).backend == "native"
    return (TorchModel if is_native else StreamOrderedModel).configure(conf, torch)


# Each takes the text of the settings and the PyTorch release, either of which may be None.
MODELS: dict[str, Callable[[str | None, str | None], Model]] = {
    "torch": _torch_backend,
    "cupy": CupyModel.configure,
    "async": StreamOrderedModel.configure,
    **{name: PlainModel(name).configure for name in _core.plain_models()},
}


def choose_model(name: str, conf: str | None, torch: str | None) -> Model:
    configure = MODELS.get(name.lower())
    if configure is None:
        raise InputError(
            f"no allocator model is named {quote(name)}; there are {', '.join(MODELS)}"
        )
    return configure(conf, torch)
