"""Fetch a file from the web, once."""

import gzip
import hashlib
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tqdm import tqdm

from ..support.errors import UserError, first_line
from ..support.storage import atomic_write, cache_folder, cache_lock
from .hub import hub_file
from .wording import printable

__all__ = ["Fetch", "download", "file_in", "hub_file"]

Fetch = Callable[[str], Path | None]  # a model's file by name, from a folder or from the Hub

TIMEOUT_SECONDS = 20.0  # of silence, not of the whole download
WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)


def download(url: str) -> Path:
    try:
        name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path).rpartition("/")[2])[-60:]
        key = hashlib.sha256(url.encode()).hexdigest()[:16]
    except ValueError:
        raise UserError(f"{printable(url)} is not a valid URL. Check the address.") from None
    path = cache_folder("downloads") / f"{key}-{name}"
    if not _is_kept(path):
        with cache_lock(path):
            if not _is_kept(path):
                _fetch(url, path)
    return path


def _is_kept(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _fetch(url: str, path: Path) -> None:
    import requests
    from urllib3.exceptions import HTTPError

    plain = {"Accept-Encoding": "identity"}  # so that a body cut short shows by its length
    try:
        with requests.get(url, headers=plain, stream=True, timeout=TIMEOUT_SECONDS) as response:
            response.raise_for_status()
            blocks = _body(response)
            head = next(blocks, b"")
            kind = response.headers.get("Content-Type", "").strip().lower()
            if kind.startswith(("text/html", "application/xhtml")) or WEB_PAGE.match(head):
                raise UserError(
                    f"{printable(url)} is a web page, not a text. Use the link to the raw file."
                )
            if not head:
                raise UserError(f"{printable(url)} gave an empty reply. Check it and try again.")
            size = response.raw.length_remaining and response.raw.length_remaining + len(head)
            bar = tqdm(desc="Downloading", total=size, unit="B", unit_scale=True, disable=None)
            with bar, atomic_write(path) as file:
                for block in chain([head], blocks):
                    file.write(block)
                    bar.update(response.raw.tell() - bar.n)
    except (requests.RequestException, HTTPError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        if isinstance(error, requests.HTTPError):
            cause = first_line(error).partition(" for url")[0]
        elif "timed out" in str(error):
            cause = f"timed out after {TIMEOUT_SECONDS:g} s of silence"
        elif isinstance(error, requests.exceptions.InvalidHeader):
            cause = "the server's headers contradict each other"
        elif isinstance(error, requests.RequestException):
            cause = f"no connection ({type(error).__name__})"
        else:
            cause = "the connection broke before the end"
        raise UserError(
            f"Could not download {printable(url)}: {printable(cause)}. Check the address and try "
            "again, or fetch the file another way and pass its path to --data."
        ) from None


def _body(response: Any) -> Iterator[bytes]:
    """Raises if it is cut short. urllib3 would accept half of a gzip stream, and gzip does not."""
    if "gzip" in response.headers.get("Content-Encoding", "").lower():
        return iter(partial(gzip.GzipFile(fileobj=response.raw).read, 2**16), b"")
    return response.raw.stream(2**16, decode_content=True)


def file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None
