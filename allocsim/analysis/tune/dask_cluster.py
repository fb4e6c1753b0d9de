"""A Dask cluster as an executor."""

import importlib
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from allocsim._util.text import quote
from allocsim.errors import InputError

_SECONDS_TO_CONNECT = 5
_SECONDS_FOR_A_WORKER = 60


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """An executor on a Dask cluster, whose workers all need this release of allocsim."""
    try:
        distributed = importlib.import_module("distributed")
    except ImportError:
        raise InputError(
            "a cluster needs allocsim's extra 'dask'; run: pip install distributed"
        ) from None
    try:
        client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {quote(address)}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
        except TimeoutError:
            raise InputError(f"the cluster at {quote(address)} has no workers") from None
        try:
            client.run(importlib.import_module("importlib.metadata").version, "allocsim")
        except ImportError:
            raise InputError("allocsim is not installed on the cluster's workers") from None
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker:
            raise InputError(
                "the cluster's workers keep dying; do they have enough memory?"
            ) from None
