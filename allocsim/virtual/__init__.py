"""Running a program on the virtual GPU."""

from allocsim.virtual.card import LIBRARY, virtual_card
from allocsim.virtual.launch import run
from allocsim.virtual.protection import Change
from allocsim.virtual.result import Run

__all__ = ["LIBRARY", "Change", "Run", "run", "virtual_card"]
