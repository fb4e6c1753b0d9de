"""The allocator models, by the name that ``--allocator`` takes."""

from collections.abc import Callable

from allocsim.allocators.direct import DirectModel
from allocsim.allocators.model import Model
from allocsim.allocators.torch_model import TorchModel
from allocsim.errors import InputError
from allocsim.text import quote

__all__ = ["MODELS", "Model", "TorchModel", "choose_model"]

# Each takes the text of the settings and the PyTorch release, either of which may be None.
MODELS: dict[str, Callable[[str | None, str | None], Model]] = {
    "torch": TorchModel.configure,
    "none": DirectModel.configure,
}


def choose_model(name: str, conf: str | None, torch: str | None) -> Model:
    configure = MODELS.get(name.lower())
    if configure is None:
        raise InputError(
            f"no allocator model is named {quote(name)}; there are {', '.join(MODELS)}"
        )
    return configure(conf, torch)
