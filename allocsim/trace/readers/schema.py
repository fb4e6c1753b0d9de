"""Checking parsed JSON or a pickle's data against a type."""

from typing import Annotated, Any, TypeVar

import msgspec

from allocsim._core import LARGEST_BLOCK
from allocsim.errors import InputError

Shape = TypeVar("Shape")

Amount = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_BLOCK)]
PositiveAmount = Annotated[int, msgspec.Meta(ge=1, le=LARGEST_BLOCK)]
Address = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
LARGEST_FAILED_REQUEST = 1 << 60


def convert(data: Any, shape: type[Shape]) -> Shape:
    """Raises InputError, with the place in the data, for anything of the wrong type or size."""
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None


def check_format(record: Any, newest: int, what: str) -> None:
    if convert(record, dict[str, Any]).get("format") != newest:
        raise InputError(f"the format of {what} is not {newest}; a newer allocsim may read it")
