"""The hosts from which a job may still read once it holds made-up results.

Any address can carry a result, so from then on only those pass that serve files and logins.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from urllib.parse import urlsplit

# Each stands for its subdomains too. Those on which people run their own apps don't belong here.
_HUBS = (
    *("huggingface.co", "hf.co", "download.pytorch.org", "dl.fbaipublicfiles.com"),
    *("github.com", "raw.githubusercontent.com", "objects.githubusercontent.com"),
    *("release-assets.githubusercontent.com", "modelscope.cn", "kaggle.com", "zenodo.org"),
)
_OBJECT_STORES = (
    *("storage.googleapis.com", "blob.core.windows.net", "dfs.core.windows.net"),
    "r2.cloudflarestorage.com",
)
_LOGINS = (
    *("oauth2.googleapis.com", "sts.googleapis.com", "login.microsoftonline.com"),
    *("metadata.google.internal", "169.254.169.254", "169.254.170.2", "169.254.170.23"),
)
_S3_OR_STS = re.compile(
    r"((.+\.)?s3(-accelerate|-accesspoint)?|sts)(-fips)?(\.dualstack)?"
    r"([.-][a-z]{2}(-gov)?-[a-z]+-\d)?\.amazonaws\.com(\.cn)?"
)
_MIRRORS = ("HF_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_PORTS = {"http": 80, "https": 443}


def host_and_port(text: str) -> tuple[str, int | None]:
    """From a host, a host with its port, or a URL. Raises ValueError for anything else."""
    url = urlsplit(text.strip() if "//" in text else f"//{text.strip()}")
    if not (url.hostname and re.fullmatch(r"[\w.:-]+", url.hostname)):
        raise ValueError(text)
    return url.hostname.rstrip("."), url.port or _PORTS.get(url.scheme)


def serves_files(host: str, port: int | None, allowed: list[str]) -> bool:
    """``allowed`` are the hosts that the user named."""
    host = host.lower().rstrip(".")

    def is_under(domain: str) -> bool:
        return f".{host}".endswith(f".{domain}")

    return (
        any(map(is_under, (*_HUBS, *_OBJECT_STORES, *_LOGINS)))
        or _S3_OR_STS.fullmatch(host) is not None
        or any(is_under(name) and only in (None, port) for name, only in _mirrors())
        or any(name == host and only in (None, port) for name, only in map(host_and_port, allowed))
    )


def _mirrors() -> list[tuple[str, int | None]]:
    """They are read for each request, as a script may set them itself."""
    found = []
    for variable in _MIRRORS:
        with suppress(ValueError):
            found.append(host_and_port(os.environ.get(variable, "")))
    return found
