"""The allocator models, by the name that ``--allocator`` takes."""

from collections.abc import Callable

from allocsim._util.text import quote
from allocsim.errors import InputError
from allocsim.models.allocators.cuda_async.model import StreamOrderedModel
from allocsim.models.allocators.cuda_malloc.model import PlainModel
from allocsim.models.allocators.cupy.model import CupyModel
from allocsim.models.allocators.interface import Model
from allocsim.models.allocators.torch.conf import parse_conf
from allocsim.models.allocators.torch.model import TorchModel
from allocsim.models.allocators.torch.release import release_or_newest

__all__ = ["MODELS", "Model", "TorchModel", "choose_model"]


def _torch_backend(conf: str | None, torch: str | None) -> Model:
    is_native = parse_conf(conf or "", release_or_newest(torch)).backend == "native"
    return (TorchModel if is_native else StreamOrderedModel).configure(conf, torch)


# Each takes the text of the settings and the PyTorch release, either of which may be None.
MODELS: dict[str, Callable[[str | None, str | None], Model]] = {
    "torch": _torch_backend,
    "cupy": CupyModel.configure,
    "async": StreamOrderedModel.configure,
    "none": PlainModel("none").configure,
}


def choose_model(name: str, conf: str | None, torch: str | None) -> Model:
    configure = MODELS.get(name.lower())
    if configure is None:
        raise InputError(
            f"no allocator model is named {quote(name)}; there are {', '.join(MODELS)}"
        )
    return configure(conf, torch)
