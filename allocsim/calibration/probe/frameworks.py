"""The smallest program for each framework: start it, and multiply two tiny matrices on the GPU."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_SHAPE = (32, 32)


def _torch(torch: Any, device: int) -> None:
    matrix = torch.ones(_SHAPE, device=f"cuda:{device}")
    (matrix @ matrix).cpu()


def _cupy(cupy: Any, device: int) -> None:
    with cupy.cuda.Device(device):
        matrix = cupy.ones(_SHAPE, "float32")
        (matrix @ matrix).get()


def _tensorflow(tensorflow: Any, device: int) -> None:
    # Or it would take a context on every card, and fall back on the CPU in silence.
    tensorflow.config.set_visible_devices(
        tensorflow.config.list_physical_devices("GPU")[device], "GPU"
    )
    with tensorflow.device("/GPU:0"):
        matrix = tensorflow.ones(_SHAPE)
        tensorflow.matmul(matrix, matrix).numpy()


def _jax(jax: Any, device: int) -> None:
    jax.config.update("jax_cuda_visible_devices", str(device))
    with jax.default_device(jax.devices("gpu")[0]):
        matrix = jax.numpy.ones(_SHAPE)
        (matrix @ matrix).block_until_ready()


class Framework(NamedTuple):
    title: str
    multiply: Callable[[Any, int], None]
    environment: Mapping[str, str] = {}
    """Keeps it from taking most of the card at once."""


FRAMEWORKS = {
    "torch": Framework("PyTorch", _torch),
    "cupy": Framework("CuPy", _cupy),
    "tensorflow": Framework("TensorFlow", _tensorflow, {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}),
    "jax": Framework("JAX", _jax, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
}
