"""Letting the first rank of a job start without the others."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterator
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

from .stopping import abort_run


def run_first_rank_only(gpus: int) -> None:
    spawn: Any = importlib.import_module("torch.multiprocessing.spawn")
    start_processes = spawn.start_processes

    @wraps(start_processes)
    def start_the_first(
        fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any
    ) -> Any:
        return start_processes(fn, args, 1 if nprocs == gpus else nprocs, *more, **options)

    spawn.start_processes = torch.multiprocessing.start_processes = start_the_first
    if not torch.distributed.is_available():
        return

    def fake_rendezvous(url: str, rank: int, size: int, **_: Any) -> Iterator[Any]:
        if rank > 0 or re.search(r"[?&]rank=[1-9]", url):
            os._exit(0)
        in_url = url.partition("world_size=")[2].partition("&")[0]
        size = size if size > 0 else int(in_url or os.environ.get("WORLD_SIZE") or gpus)
        if size != gpus:
            abort_run(f"the job has {size} ranks; to run one of them, add --gpus {size}")
        yield torch.distributed.HashStore(), 0, size

    groups = torch.distributed.distributed_c10d
    groups.rendezvous = fake_rendezvous
    if gpus > 1 and hasattr(groups, "ProcessGroupGloo"):
        groups.ProcessGroupGloo = _GlooWithNoPeers


def accept_any_plan(planner: Any) -> None:
    """Lets a distributed checkpoint be saved, although only this rank's shards are in its plan."""
    lists_faults = planner._validate_global_plan.__annotations__["return"] not in (bool, "bool")
    planner._validate_global_plan = lambda *_: [] if lists_faults else True


class _FakeGroupMaker(type):
    def __call__(cls, _store: Any, rank: int, size: int, *_: Any, **__: Any) -> Any:
        fake = torch._C._distributed_c10d.FakeProcessGroup
        fake._set_sequence_number_for_group = lambda _: None
        if hasattr(fake, "_create_internal"):
            return fake._create_internal(rank, size, fake.Options())
        fake.options = SimpleNamespace()
        return fake(rank, size)

    def __instancecheck__(cls, group: object) -> bool:
        return isinstance(group, torch._C._distributed_c10d.FakeProcessGroup)


class _GlooWithNoPeers(metaclass=_FakeGroupMaker):
    """Gloo connects to every rank as it starts, so PyTorch's fake group takes its place."""
