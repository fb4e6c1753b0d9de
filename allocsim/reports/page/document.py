"""Filling the page's template. Users' text is escaped there, and reaches scripts only as data."""

import base64
import gzip
import json
import secrets
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jinja2

from allocsim._util.sizes import format_size, rough_size
from allocsim._util.text import printable
from allocsim.analysis.account import Account, AccountLine
from allocsim.reports.page.content import content_of
from allocsim.reports.page.drawings import drawings


class _Bar(NamedTuple):
    line: AccountLine
    amount: str
    start: float
    width: float
    """Both in per cent."""


def _bars(account: Account) -> Iterator[_Bar]:
    reached, spans = 0, []
    for line in account.lines:
        start = reached if line.sign == "+" else 0
        reached = start + line.size
        spans.append((max(min(start, reached), 0), max(start, reached)))
    scale = max(max(end for _, end in spans), 1)
    for line, (start, end) in zip(account.lines, spans, strict=True):
        size = abs(line.size)
        amount = format_size(size) if size else "0"
        if line.is_estimate:
            amount = f"~{rough_size(size)}"
        amount = "\u2212" * (line.size < 0) + amount
        yield _Bar(line, amount, 100 * start / scale, 100 * (end - start) / scale)


def _packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()


@cache
def _packed_charts() -> str:
    return _packed((files("plotly") / "package_data" / "plotly.min.js").read_bytes())


def render(result: object) -> str:
    content, own = content_of(result), files(__package__)
    data = drawings(content.result.worst, content.result.trace) if content.result else None
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": printable, "bars": _bars}
    return environment.from_string((own / "page.html").read_text("utf-8")).render(
        page=content,
        nonce=secrets.token_hex(16),
        style=(own / "page.css").read_text("utf-8"),
        script="".join(
            (own / name).read_text("utf-8") for name in ("timeline.js", "segments.js", "page.js")
        ),
        data=data,
        packed_data=data and _packed(json.dumps(data, separators=(",", ":")).encode()),
        packed_charts=_packed_charts() if data and data["timeline"] else None,
    )
