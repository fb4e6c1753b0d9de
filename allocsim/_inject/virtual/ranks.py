"""Letting one rank of a job start without the others."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from ...run_record import Journal
from . import cuda_stubs, rank_clock
from .journal import run_config, write_journal
from .patching import optional, override, patch
from .stopping import abort_run

_STORE_METHODS = ("set", "add", "check", "compare_set", "delete_key", "num_keys")
_NCCL_ID_SIZE = 128


_joined: list[int] = []
"""The size of each job that this process has joined."""


def run_one_rank(own: int, gpus: int) -> None:
    spawn: Any = importlib.import_module("torch.multiprocessing.spawn")

    @patch(spawn, "start_processes", "fn", "args", "nprocs")
    def start_one(
        original: Any, fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any
    ) -> Any:
        if nprocs == gpus:
            write_journal(Journal(launchers=[os.getpid()] * (gpus > 1)))
            fn, nprocs = partial(_call_as, own, fn), 1
        return original(fn, args, nprocs, *more, **options)

    override(torch.multiprocessing, start_processes=start_one)
    if not torch.distributed.is_available():
        return

    def fake_rendezvous(url: str, rank: int, size: int, **_: Any) -> Iterator[Any]:
        named = re.search(r"[?&]rank=([0-9]+)", url)
        if (int(named[1]) if named else rank) not in (own, -1):
            write_journal(Journal(launchers=[os.getppid()]))
            os._exit(0)
        in_url = url.partition("world_size=")[2].partition("&")[0]
        size = size if size > 0 else int(in_url or os.environ.get("WORLD_SIZE") or gpus)
        if size not in (1, gpus):
            abort_run(
                f"the job has {size} ranks; to run one of them, add --gpus {size}"
                + " and leave out --one-process" * (gpus < run_config().gpus)
            )
        _joined.append(size)
        write_journal(Journal(joined=[os.getpid()]))
        rank_clock.ends_with_the_process()
        yield (_store_for_later_ranks() if own else torch.distributed.HashStore()), own, size

    groups = torch.distributed.distributed_c10d
    override(groups, rendezvous=fake_rendezvous)
    # A large group would otherwise wait for an id from each of several ranks.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(1 << 20)
    _tell_split_sizes(groups, own)
    if gpus > 1 and hasattr(groups, "ProcessGroupGloo"):
        groups.ProcessGroupGloo = _GlooWithNoPeers


def has_joined() -> bool:
    """Whether this process has, or has had, a process group."""
    is_available = torch.distributed.is_available()
    return bool(_joined or (is_available and torch.distributed.is_initialized()))


def check_own_gpu(used: set[int]) -> None:
    """The other ranks' memory is on no card here, so a rank must keep to its own."""
    if len(used) > 1 and max(_joined, default=1) > 1:
        listed = " and ".join(map(str, sorted(used)))
        write_journal(
            Journal(
                problems=[
                    f"rank {run_config().rank} allocated on GPUs {listed}, where other ranks' "
                    "memory would lie too. Give each rank one GPU, and torch.load a map_location. "
                    "If the job is one process, add --one-process"
                ]
            )
        )


def _tell_split_sizes(groups: Any, own: int) -> None:
    """NCCL learns the size of a group that is split off from the other ranks, which aren't here."""

    @patch(groups, "_new_process_group_helper", "group_size")
    def make_of_size(make: Any, group_size: int, *args: Any, **options: Any) -> Any:
        cuda_stubs.set_split_size(group_size)
        return make(group_size, *args, **options)

    def split_of_size(
        split: Any, parent_pg: Any = None, split_ranks: Any = None, *args: Any, **options: Any
    ) -> Any:
        place = own if parent_pg is None else parent_pg.rank()
        cuda_stubs.set_split_size(sum(len(part) for part in split_ranks or () if place in part))
        return split(parent_pg, split_ranks, *args, **options)

    if hasattr(groups, "split_group"):  # From torch 2.5 on.
        split = patch(groups, "split_group", "parent_pg", "split_ranks")(split_of_size)
        torch.distributed.split_group = torch.distributed.device_mesh.split_group = split


@cache
def _store_for_later_ranks() -> Any:
    """They wait for NCCL's id from the first of their group, which this answers at once."""
    # These threads of PyTorch's would call the store while Python shuts down.
    for name in ("ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "PROPAGATE_ERROR"):
        os.environ[f"TORCH_NCCL_{name}"] = "0"
    real = torch.distributed.HashStore()

    def passed_on(name: str) -> Any:
        return lambda _, *args: getattr(real, name)(*args)

    methods = {name: passed_on(name) for name in _STORE_METHODS}
    return type(
        "Store",
        (torch.distributed.Store,),
        {
            **methods,
            "get": lambda _, key: real.get(key) if real.check([key]) else bytes(_NCCL_ID_SIZE),
            "wait": lambda *_: None,
            "clone": lambda self: self,
        },
    )()


def _call_as(rank: int, function: Any, _index: int, *args: Any) -> Any:
    result = function(rank, *args)
    rank_clock.end()
    return result


@optional("a distributed checkpoint can't be saved")
def accept_any_plan(planner: Any) -> None:
    """Lets a distributed checkpoint be saved, although only this rank's shards are in its plan."""
    lists_faults = planner._validate_global_plan.__annotations__["return"] not in (bool, "bool")
    override(planner, _validate_global_plan=lambda *_: [] if lists_faults else True)


@optional("only rank 0 can save or load a distributed checkpoint")
def coordinate_alone(utilities: Any) -> None:
    """Each rank saves and loads its own part of a distributed checkpoint, as if it were alone."""

    @patch(utilities._DistWrapper, "__init__", "group", "use_dist", "coordinator_rank")
    def start(original: Any, self: Any, group: Any, use_dist: bool, coordinator_rank: int) -> None:
        original(self, group, False, coordinator_rank)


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
