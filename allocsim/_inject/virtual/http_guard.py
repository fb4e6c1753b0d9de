"""Checks each HTTP request before it is sent, and refuses those that could store something.

The sandbox refuses every connection to a server that isn't the job's own. The clients that are
patched here ask it to exempt their sockets, since all their requests are checked.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from ...run_record import Journal
from .hosts import serves_files
from .journal import SANDBOX, has_made_up_results, refused_requests, run_config, write_journal
from .patching import patch

_READING = ("GET", "HEAD", "OPTIONS")
_HUB_QUERY = re.compile(r"/api/(models|datasets|spaces)/.+/paths-info/")
_STS_HOST = re.compile(r"sts(-fips)?\.([a-z0-9-]+\.)?amazonaws\.com(\.cn)?$")
_STS_ACTION = re.compile(r"AssumeRole\w*|GetCallerIdentity|GetSessionToken")
# These leave the stored credentials valid. A refresh can replace them, except at Google.
_OAUTH_GRANT = re.compile(r"client_credentials|urn:.*:(jwt-bearer|token-exchange)")
_GOOGLE = "oauth2.googleapis.com"
_LONGEST_LOGIN = 1 << 16

_is_checked: ContextVar[bool] = ContextVar("is_checked", default=False)
_body: ContextVar[object] = ContextVar("body", default=None)


class _Request(NamedTuple):
    method: str
    host: str
    port: int | None
    path: str
    body: object
    headers: Mapping[str, str]
    """By their names in lower case."""


def refuse_unless_online(what: str) -> None:
    """Fails as a connection to a server that is down would, which scripts are ready for."""
    if not run_config().online:
        write_journal(Journal(blocked=[what]))
        refused_requests.add(what)
        raise ConnectionRefusedError(errno.ECONNREFUSED, f"allocsim run refused {what}")


def _check(request: _Request) -> None:
    if run_config().online:
        return
    headers, host = request.headers, request.host
    has_body = bool(request.body) or "transfer-encoding" in headers
    has_body |= headers.get("content-length", "0").strip() != "0"
    only_reads = request.method in _READING and not (has_body or "upgrade" in headers)
    is_harmless = only_reads or _is_query_or_login(request)
    name = f"[{host}]" if ":" in host else host
    name += "" if request.port in (80, 443) else f":{request.port}"
    if (is_harmless and serves_files(host, request.port, run_config().allowed)) or _is_own(request):
        return
    if is_harmless and not has_made_up_results():
        write_journal(Journal(contacted=[name]))
        return
    if is_harmless:
        write_journal(Journal(unlisted_hosts=[name]))
    what = "a WebSocket" if "upgrade" in headers else f"a {request.method} request"
    with_body = " with a body" * (has_body and request.method in _READING)
    refuse_unless_online(f"{what}{with_body} to {host}")


def _is_query_or_login(request: _Request) -> bool:
    if request.method != "POST":
        return (request.method, request.path) == ("PUT", "/latest/api/token")  # EC2's IMDSv2.
    body = request.body.decode("latin-1") if isinstance(request.body, bytes) else request.body
    form = parse_qs(body) if isinstance(body, str) and len(body) < _LONGEST_LOGIN else {}
    action, grant = (form.get(key, [""])[0] for key in ("Action", "grant_type"))
    if grant == "refresh_token":
        return request.host == _GOOGLE or _note_hubs_refresh(request)
    return bool(
        _HUB_QUERY.search(request.path)
        or _STS_HOST.match(request.host)
        or _STS_ACTION.fullmatch(action)
        or _OAUTH_GRANT.fullmatch(grant)
    )


def _note_hubs_refresh(request: _Request) -> bool:
    """Whether this refreshes the hub's token. If so, the run keeps the new token's files."""
    hub = sys.modules.get("huggingface_hub.constants")
    url = urlsplit(f"{hub.ENDPOINT}/oauth/token") if hub else None
    if not (hub and url and (url.hostname, url.path) == (request.host, request.path)):
        return False
    for path in (hub.HF_TOKEN_PATH, hub.HF_STORED_TOKENS_PATH):
        write_journal(Journal(kept=[os.path.realpath(path)]))
    return True


def _is_own(request: _Request) -> bool:
    """Whether a process of the job itself is the server."""
    with suppress(OSError, UnicodeError):
        peers = socket.getaddrinfo(request.host, request.port, type=socket.SOCK_STREAM)
        return any(os.access(f"{SANDBOX}own {p[4][0]!s} {p[4][1]!s}", os.F_OK) for p in peers)
    return False


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@cache
def _exempt_checked_sockets() -> None:
    connect = socket.socket.connect

    def connect_if_checked(self: socket.socket, address: Any) -> None:
        if _is_checked.get() or _is_in_http_client():
            os.access(f"{SANDBOX}vet {self.fileno()}", os.F_OK)
        connect(self, address)

    socket.socket.connect = connect_if_checked  # type: ignore[assignment, method-assign]


def _is_in_http_client() -> bool:
    """Whether a method of ``HTTPConnection``, or of a subclass such as urllib3's, is running."""
    kind = getattr(sys.modules.get("http.client"), "HTTPConnection", ())
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    methods = (frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
    return any(issubclass(type(frame.f_locals.get("self")), kind) for frame in methods)


def guard_http_client(client: Any) -> None:
    """Patches ``http.client``, through which requests, urllib and boto all send."""

    # By now the request's lines are in a buffer, and none has been sent.
    @patch(client.HTTPConnection, "endheaders", "message_body")
    def checked(send: Any, self: Any, message_body: Any = None, **options: Any) -> Any:
        first, *lines = (line.decode("latin-1") for line in self._buffer or [b"GET /"])
        method, url, *_ = first.split(" ")
        headers = dict(line.lower().partition(":")[::2] for line in lines)
        # Through a proxy, the URL or the tunnel names the server.
        parts = urlsplit(url)
        host, port = self._tunnel_host or self.host, self._tunnel_port or self.port
        if parts.scheme:
            host, port = parts.hostname, parts.port or 80
        body = _body.get() or message_body
        try:
            _check(_Request(method.upper(), host, port, parts.path, body, headers))
        except ConnectionRefusedError as error:
            self._buffer.clear()
            self.close()
            urllib3 = sys.modules.get("urllib3.connection")
            if urllib3 and isinstance(self, urllib3.HTTPConnection):
                raise urllib3.NewConnectionError(self, error.strerror) from error
            raise
        return send(self, message_body, **options)

    note_bodies(client)
    _exempt_checked_sockets()


def note_bodies(client: Any) -> None:
    """Remembers each request's body, which tells a login apart and which urllib3 sends later."""

    @patch(client.HTTPConnection, "request", "method", "url", "body")
    def noted(
        send: Any, self: Any, method: str, url: str, body: Any = None, *args: Any, **more: Any
    ) -> Any:
        with _setting(_body, body):
            return send(self, method, url, body, *args, **more)


def guard_httpx(httpx: Any) -> None:
    def sending(request: Any) -> AbstractContextManager[None]:
        body = getattr(request, "_content", None)
        return _sending(
            request, body, lambda error: httpx.ConnectError(str(error), request=request)
        )

    @patch(httpx.HTTPTransport, "handle_request")
    def checked(handle: Any, self: Any, request: Any) -> Any:
        with sending(request):
            return handle(self, request)

    @patch(httpx.AsyncHTTPTransport, "handle_async_request")
    async def checked_async(handle_async: Any, self: Any, request: Any) -> Any:
        with sending(request):
            return await handle_async(self, request)

    _exempt_checked_sockets()


def guard_aiohttp(aiohttp: Any) -> None:
    # It is called for each request, also where a connection is used again.
    @patch(aiohttp.BaseConnector, "connect", "req")
    async def checked(connect: Any, self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        failure = partial(aiohttp.ClientConnectorError, req.connection_key)
        with _sending(req, getattr(req.body, "_value", req.body), failure):
            return await connect(self, req, *args, **kwargs)

    _exempt_checked_sockets()


@contextmanager
def _sending(sent: Any, body: object, failure: Callable[[OSError], Exception]) -> Iterator[None]:
    """Checks a request of httpx or aiohttp, and exempts its socket while it is sent."""
    url = sent.url
    port = url.port or (443 if url.scheme == "https" else 80)
    try:
        _check(_Request(sent.method.upper(), url.host, port, url.path, body, sent.headers))
    except ConnectionRefusedError as error:
        raise failure(error) from error
    with _setting(_is_checked, True):
        yield
