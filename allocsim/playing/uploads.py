"""Keeping made-up results from trackers, hubs and buckets."""

from __future__ import annotations

import os
import re
from functools import wraps
from pathlib import Path
from typing import Any

from .journal import orders, tell

_READING = ("GET", "HEAD", "OPTIONS")
_HUB_QUERY = "/paths-info/"  # It only reads, but is a POST.
_HUB_WRITERS = ("create_", "delete_", "upload_", "update_", "preupload_", "move_", "super_squash_")
_WANDB_READERS = ("api_id", "auth_", "download_", "features_", "graphql_", "read_")


class UploadRefusedError(RuntimeError):
    """Not a connection's error, which a client would retry for minutes."""


def _check(method: str, host: object, path: object) -> None:
    if method.upper() in _READING or _HUB_QUERY in str(path) or orders().online:
        return
    tell("blocked", f"a {method.upper()} request to {host}")
    raise UploadRefusedError(
        f"allocsim run refused a {method.upper()} request to {host}, as it could store made-up "
        "results there. --online allows such requests."
    )


def guard_http_client(client: Any) -> None:
    """requests, urllib and boto all come through here."""
    begin = client.HTTPConnection.putrequest

    @wraps(begin)
    def checked(connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        _check(method, connection.host, url)
        return begin(connection, method, url, *args, **kwargs)

    client.HTTPConnection.putrequest = checked


def guard_httpx(httpx: Any) -> None:
    def guard(transport: Any, name: str) -> None:
        handle = getattr(transport, name)

        def checked(self: Any, request: Any) -> Any:
            _check(request.method, request.url.host, request.url.path)
            return handle(self, request)

        setattr(transport, name, checked)

    guard(httpx.HTTPTransport, "handle_request")
    guard(httpx.AsyncHTTPTransport, "handle_async_request")


def guard_aiohttp(aiohttp: Any) -> None:
    send = aiohttp.ClientRequest.send

    def checked(request: Any, *args: Any) -> Any:
        _check(request.method, request.url.host, request.url.path)
        return send(request, *args)

    aiohttp.ClientRequest.send = checked


def silence_hub(api: Any) -> None:
    def skipped(*args: Any, repo_id: str = "", **_: Any) -> Any:
        from unittest.mock import MagicMock

        tell("blocked", "changes on the Hugging Face hub")
        return MagicMock(repo_id=repo_id or next((a for a in args if isinstance(a, str)), ""))

    for name in dir(api.HfApi):
        if name.startswith(_HUB_WRITERS):
            setattr(api.HfApi, name, skipped)
            setattr(api, name, skipped)


def silence_mlflow(tracking: Any) -> None:
    """It then writes to the run's own folder."""
    local = Path(orders().journal).with_name("mlruns").as_uri()

    def resolve(tracking_uri: object = None) -> Any:
        if tracking_uri not in (None, local) or "MLFLOW_TRACKING_URI" in os.environ:
            tell("blocked", "MLflow's tracking server")
        return local

    tracking.get_tracking_uri = tracking._resolve_tracking_uri = resolve
    tracking.set_tracking_uri = lambda uri: resolve(uri)


def guard_wandb_service(module: Any) -> None:
    """Its API talks to the server through a program of its own, which no other guard sees."""
    send = module.ServiceApi.send_api_request

    def checked(api: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        parts = (field.name for field, _ in request.ListFields())
        writes = not all(part.startswith(_WANDB_READERS) for part in parts)
        if writes or re.search(r"\bmutation\b", request.graphql_request.query):
            _check("POST", "Weights & Biases", "")
        return send(api, request, *args, **kwargs)

    module.ServiceApi.send_api_request = checked


def silence_wandb(wandb: Any) -> None:
    if not hasattr(wandb, "init"):  # A folder of its logs imports under the same name.
        return
    begin = wandb.init

    @wraps(begin)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        tell("blocked", "logging to Weights & Biases")
        return begin(*args, **{**kwargs, "mode": "disabled"})

    wandb.init = disabled
