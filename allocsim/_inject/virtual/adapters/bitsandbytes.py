"""bitsandbytes: its paged optimizers, and the outliers of its 8-bit layers."""

from __future__ import annotations

from typing import Any

import torch

from ..patching import apply, optional, patch
from ..weights import placeholders

# A guess on the safe side. The LLM.int8() paper finds about a tenth of it.
_SHARE_OF_OUTLIERS = 0.01


def adapt(functional: Any) -> None:
    apply(_mark_paged_state, functional)
    apply(_assume_outliers, functional)


@optional("a checkpoint holds a paged optimizer's whole state")
def _mark_paged_state(functional: Any) -> None:
    """It looks like a tensor on the host, but is made up."""

    @patch(functional, "get_paged")
    def get_paged(original: Any, *args: Any, **options: Any) -> Any:
        placeholders.mark(state := original(*args, **options))
        return state


@optional("8-bit layers find no outliers, and so take less memory than on a card")
def _assume_outliers(functional: Any) -> None:
    """Real activations have some, which cost a second product and a copy of the output."""

    @patch(functional, "int8_vectorwise_quant")
    def quantize(original: Any, *args: Any, **options: Any) -> Any:
        rows, scales, outliers = original(*args, **options)
        if outliers is not None:
            count = max(int(_SHARE_OF_OUTLIERS * rows.shape[-1]), 1)
            outliers = torch.arange(count, device=rows.device)
        return rows, scales, outliers
