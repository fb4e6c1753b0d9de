"""Running a program on the virtual GPU."""

from allocsim.launch.virtual.run_result import Run
from allocsim.launch.virtual.runner import run
from allocsim.launch.virtual.sandbox import FileChange
from allocsim.launch.virtual.virtual_gpu import LIBRARY, virtual_card

__all__ = ["LIBRARY", "FileChange", "Run", "run", "virtual_card"]
