"""The cards that ship with allocsim, found by the names that people give them."""

import difflib
import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from allocsim._util.encodings import decode
from allocsim._util.sizes import MiB, parse_size
from allocsim._util.text import quote
from allocsim.errors import InputError, UnknownGpuError
from allocsim.models.gpus.figure import Figure
from allocsim.models.gpus.profile import Gpu, driver_family, parse_profile

GpuOrName = Gpu | str | os.PathLike[str]

_CARDS = Path(__file__).with_name("cards")
_BRANDING = re.compile(r"nvidia|tesla|geforce|rtx|[^a-z0-9]")
_SIZE_IN_NAME = re.compile(
    r"(?<![\w.])([0-9]{1,6}(?:\.[0-9]{1,3})?) ?([gm])(?:i?b)?\b", re.IGNORECASE
)
_LARGEST_PROFILE = MiB
SAME_SIZE = 0.08  # Error correction and the driver's reserve move a card's total by some per cent.


@cache
def _files() -> dict[str, Path]:
    return {path.stem: path for path in _CARDS.glob("*.toml")}


@cache
def _shipped(stem: str) -> Gpu:
    return parse_profile(_files()[stem].read_text("utf-8"))


@cache
def known_gpus() -> tuple[Gpu, ...]:
    """Every shipped profile, smallest card first."""
    return tuple(sorted(map(_shipped, _files()), key=lambda gpu: (gpu.total or 0, gpu.name)))


def find_gpu(gpu: GpuOrName) -> Gpu:
    """A profile, by a card's name (``t4``, ``RTX 4090``, as nvidia-smi prints it) or by path."""
    if isinstance(gpu, Gpu):
        return gpu
    name = os.fspath(gpu)
    if isinstance(gpu, str) and name in _files():  # It spares reading all the others.
        return _shipped(name)
    matches = [card for card in known_gpus() if _key(name) in _keys(card)]
    is_path = not isinstance(gpu, str) or name.endswith(".toml")
    if is_path or (not matches and os.path.isfile(name)):  # noqa: PTH113 (Path raises on odd names)
        return _load(Path(name))
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(card.name for card in matches)
        raise UnknownGpuError(f"the card {quote(name)} is ambiguous: it may be {choices}")

    names = {key: card.name for card in known_gpus() for key in _keys(card)}
    near = dict.fromkeys(names[key] for key in difflib.get_close_matches(_key(name), names))
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    raise UnknownGpuError(
        f"no profile for the card {quote(name)}.{hint} 'allocsim gpus' lists the known cards; "
        "for another, give its capacity or a profile of your own"
    )


def find_or_guess_gpu(gpu: GpuOrName, size: int | None) -> Gpu:
    """A card with no profile has ``size``, or the size in its name, and the context of the shipped
    card that is nearest to it in size."""
    try:
        return find_gpu(gpu)
    except UnknownGpuError:
        named = _SIZE_IN_NAME.search(gpu := str(gpu))
        total = parse_size(f"{named[1]}{named[2].upper()}iB") if named else size
        if not total:
            raise
    nearest = min(known_gpus(), key=lambda card: abs(total - (card.total or 0)))
    context = {
        part: Figure(figure.value, "inferred", f"the {nearest.name}")
        for part, figure in nearest.figures["context"].items()
    }
    card = profile_of(f"{gpu} card" if named and named.start() == 0 else gpu, total)
    return replace(card, figures={**card.figures, "context": context})


def shipped_profile(name: str, total: int) -> Gpu | None:
    """The profile with that name and about that size. nvidia-smi may cut the name with dots."""
    key, is_cut = _key(name), name.endswith("...")
    named = [
        card
        for card in known_gpus()
        if any(known == key or (is_cut and key and known.startswith(key)) for known in _keys(card))
        and abs(total - (card.total or 0)) < SAME_SIZE * total
    ]
    return min(named, key=lambda card: abs(total - (card.total or 0)), default=None)


def profile_of(name: str, total: int) -> Gpu:
    """For a card that a trace names: the shipped profile with the trace's own total, if there is
    one of about that size. A MIG slice or another make gets only what the trace gives."""
    size = {"cuda_total": Figure(total, "measured", "the trace")}
    if card := shipped_profile(name, total):
        return replace(card, figures={**card.figures, "card": {**card.figures["card"], **size}})
    return Gpu(name, (), {"card": size, "context": {}, "driver": driver_family("modern")})


def _key(name: str) -> str:
    # "80g", "80gb" and "80gib" all name the same card.
    return _BRANDING.sub("", re.sub(r"(?<=[^a]\d\d) ?gi?b?\b", "gb", name.lower()))


def _keys(gpu: Gpu) -> set[str]:
    return set(map(_key, (gpu.name, *gpu.aliases)))


def _load(path: Path) -> Gpu:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_PROFILE + 1)
        if len(data) > _LARGEST_PROFILE:
            raise InputError("this is not a Gpu profile: it is over 1 MiB long")
        return parse_profile(decode(data))
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
