"""Runs of PyTorch's real allocator over a stand-in runtime. tests/oracle/record.py saved them."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"


@dataclass(frozen=True)
class Case:
    name: str
    torch: str
    conf: str
    capacity: int
    lag: int
    steps: list
    addresses: list
    stats: dict
    snapshot: dict
    what_ifs: list
    """Each holds another `conf` and `capacity`, and the `stats` up to the first OOM there."""

    def __repr__(self):
        return f"{self.torch}-{self.name}"


CASES = [
    Case(**fields)
    for path in sorted(DATA.glob("torch-*.json.gz"))
    for fields in json.loads(gzip.decompress(path.read_bytes()))
]


def case(name, torch="2.14"):
    return next(case for case in CASES if (case.name, case.torch) == (name, torch))
