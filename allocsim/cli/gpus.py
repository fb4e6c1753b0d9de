from typing import Annotated

import typer

from allocsim.cli import common
from allocsim.gpus import find_gpu, known_gpus
from allocsim.reports.gpus import details, overview


def gpus(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME|FILE]", help="One card, to show in full.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """List the known cards, or show one card's figures and their sources.

    \b
    Examples:
      allocsim gpus
      allocsim gpus h100
    """
    cards = known_gpus() if name is None else (find_gpu(name),)
    if as_json:
        common.print_json({"gpus": [card.to_dict() for card in cards]})
    else:
        common.print_lines(overview(cards) if name is None else details(cards[0]))
