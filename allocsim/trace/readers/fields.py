"""Checked access to parsed JSON. A message names the field, and ``within`` adds the place."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, get_args

from allocsim._core import LARGEST_BLOCK
from allocsim.errors import InputError

Kind = TypeVar("Kind")
_WORDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a dict"}
HIGHEST_ADDRESS = 2**63 - 1


@contextmanager
def within(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def checked(value: Any, kind: type[Kind], name: str) -> Kind:
    if type(value) is not kind:
        raise InputError(f"{name} is {'missing' if value is None else f'not {_WORDS[kind]}'}")
    return value


def field(record: Mapping[str, Any], name: str, kind: type[Kind]) -> Kind:
    return checked(record.get(name), kind, f"'{name}'")


def optional(record: Mapping[str, Any], name: str, kind: type[Kind]) -> Kind | None:
    return None if record.get(name) is None else field(record, name, kind)


def bounded(value: Any, name: str, least: int = 0, most: int = LARGEST_BLOCK) -> int:
    if type(value) is int and least <= value <= most:
        return value
    checked(value, int, name)
    raise InputError(f"{name} is {'negative' if value < 0 <= least else 'absurd'}")


def amount(record: Mapping[str, Any], name: str, least: int = 0, most: int = LARGEST_BLOCK) -> int:
    return bounded(record.get(name), f"'{name}'", least, most)


def optional_amount(record: Mapping[str, Any], name: str, most: int = LARGEST_BLOCK) -> int | None:
    return None if record.get(name) is None else amount(record, name, most=most)


def check_format(record: Mapping[str, Any], newest: int, what: str) -> None:
    if amount(record, "format") != newest:
        raise InputError(f"the format of {what} is not {newest}; a newer allocsim may read it")


def each(
    record: Mapping[str, Any], name: str, read: Callable[[dict[str, Any]], Kind]
) -> list[Kind]:
    """Read a list of dicts."""
    items = []
    for index, item in enumerate(field(record, name, list)):
        with within(f"{name}[{index}]"):
            items.append(read(checked(item, dict, "it")))
    return items


def flat(kind: type[Kind], record: Any, name: str = "it") -> Kind:
    """Fill a dataclass whose fields are text, amounts or dicts. Those with defaults may be null."""
    record = checked(record, dict, name)
    values: dict[str, Any] = {}
    for spec in dataclasses.fields(kind):  # type: ignore[arg-type]
        if record.get(spec.name) is None and spec.default is not dataclasses.MISSING:
            continue
        wanted = (get_args(spec.type) or (spec.type,))[0]
        if wanted is int:
            values[spec.name] = amount(record, spec.name)
        else:
            values[spec.name] = field(record, spec.name, str if wanted is str else dict)
    return kind(**values)
