"""Reads the batches that a loader gives to the other ranks."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from itertools import chain
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from ..journal import run_config

_DISTRIBUTED = {"num_replicas", "rank"}


def is_sharded(iterator: Any) -> bool:
    """Whether a rank that doesn't run may get other samples. The first and the last do run."""
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    is_plain = type(sampler) in (RandomSampler, SequentialSampler)
    return (
        run_config().steps is None
        and run_config().ranks > 2
        and (not is_plain or hasattr(iterator._index_sampler, "process_index"))
    )


def all_shards(iterator: Any) -> tuple[Callable[[], Any], int] | None:
    """A function that fetches the next batch of any rank, and their number.

    None for a way of sharding that is neither DistributedSampler's nor accelerate's.
    """
    batches, data = iterator._index_sampler, iterator._dataset
    if isinstance(data, IterableDataset):
        return None
    if hasattr(batches, "process_index") and not getattr(batches, "split_batches", True):
        shards = [batches.batch_sampler]
    elif type(batches) is BatchSampler and _DISTRIBUTED.issubset(dir(batches.sampler)):
        shards = [_of_rank(batches, rank) for rank in range(batches.sampler.num_replicas)]
    else:
        return None
    fetcher, indices = _MapDatasetFetcher(data, True, iterator._collate_fn, False), chain(*shards)
    return lambda: fetcher.fetch(next(indices)), sum(map(len, shards))


def _of_rank(batches: Any, rank: int) -> Any:
    """Its very batches, since a batch of graphs or of packed texts is as large as their sum."""
    sampler = copy(batches.sampler)
    sampler.rank = rank
    return BatchSampler(sampler, batches.batch_size, batches.drop_last)
