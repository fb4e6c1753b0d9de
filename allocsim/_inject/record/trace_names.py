"""A file name for each trace of a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def rank() -> int | None:
    """This process's rank, if its launcher started several."""
    for own, count in _RANK_VARIABLES:
        if os.environ.get(own, "").isdecimal() and os.environ.get(count, "1") != "1":
            return int(os.environ[own])
    return None


def labelled(path: Path, labels: Iterable[str]) -> Path:
    """The path with the labels before its suffix, such as ``trace.rank3.pickle.gz``."""
    suffix = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
    return path.with_name(".".join([path.name.removesuffix(suffix), *labels]) + suffix)
