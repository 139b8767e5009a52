"""Fetching a published file, whole and unchanged or not at all."""

import hashlib
from collections.abc import Sequence
from http.client import HTTPException
from urllib.request import urlopen

from tqdm.auto import tqdm

from lightning_atlas.errors import InputError

TIMEOUT_SECONDS = 20.0
"""How long a server may stay silent."""


def download(urls: Sequence[str], md5: str, cure: str) -> bytes:
    """The content from the first of the mirrors `urls` that serves it with this checksum."""
    for url in urls:
        try:
            with (
                urlopen(url, timeout=TIMEOUT_SECONDS) as response,
                tqdm.wrapattr(response, "read", response.length, desc=url, disable=None) as stream,
            ):
                content = b"".join(iter(lambda: stream.read(2**16), b""))
            if hashlib.md5(content, usedforsecurity=False).hexdigest() == md5:
                return content
            cause = "it arrived with the wrong checksum"
        except (OSError, HTTPException) as error:
            cause = str(error)
    raise InputError(f"Cannot download {url}: {cause}.\n{cure}")
