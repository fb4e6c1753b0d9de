"""A CSV of what each card costs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from allocsim._util.encodings import decode
from allocsim._util.sizes import MiB
from allocsim._util.text import quote
from allocsim.errors import InputError, within
from allocsim.models.gpus import Gpu, find_gpu
from allocsim.trace.readers.csv_table import CsvTable, read_table

Prices = list[tuple[Gpu, float]]

_PRICE = re.compile(r"[^\d.,\-\u2212]{0,4}(\d*)([.,]?)(\d*) ?(?:[^\d.,]{1,12})?")


class _PriceTable(CsvTable[Prices]):
    required = ("card", "price")
    is_not, hint = "this is not", ""

    def __init__(self, header: list[str], delimiter: str) -> None:
        super().__init__(header, delimiter)
        self._offers: Prices = []

    def add(self, cells: Sequence[str], line: int) -> None:
        card, price = cells
        if not (found := _PRICE.fullmatch(price)) or not (found[1] or found[3]):
            raise InputError(f"{quote(price)} is no price, such as 0.60")
        if found[2] == "," and len(found[3]) == len("000") and int(found[1] or 0):
            raise InputError(f"the comma in {quote(price)} may mark decimals or thousands")
        self._offers.append((find_gpu(card), float(f"0{found[1]}.{found[3]}")))

    def is_data(self, cells: Sequence[str]) -> bool:
        return False

    def result(self) -> Prices:
        cheapest: dict[str, tuple[Gpu, float]] = {}
        for card, price in sorted(self._offers, key=lambda o: (o[1], -(o[0].capacity or 0))):
            cheapest.setdefault(card.name, (card, price))
        return list(cheapest.values())


def read_prices(path: str | os.PathLike[str]) -> Prices:
    """The cheapest first. A card that is listed twice has its lower price."""
    with within(os.fspath(path)):
        try:
            with Path(path).open("rb") as file:
                data = file.read(MiB + 1)
        except OSError as error:
            raise InputError(f"can't be read: {error.strerror}") from None
        if len(data) > MiB:
            raise InputError("this is no list of prices: it is over 1 MiB long")
        return read_table(decode(data), [_PriceTable])
