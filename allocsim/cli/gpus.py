"""List the known cards, or show one card's figures and their sources.

Examples:
  allocsim gpus
  allocsim gpus h100
"""

from argparse import ArgumentParser, Namespace

from allocsim.cli import common
from allocsim.models.gpus import find_gpu, known_gpus
from allocsim.reports.gpus import details, overview


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME|FILE", nargs="?", help="one card, to show in full")


def run(arguments: Namespace) -> int:
    cards = known_gpus() if arguments.name is None else (find_gpu(arguments.name),)
    if arguments.json:
        common.print_json({"gpus": [card.to_dict() for card in cards]})
    else:
        common.print_lines(overview(cards) if arguments.name is None else details(cards[0]))
    return 0
