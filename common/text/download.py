"""Fetch a file from the web, once."""

import gzip
import re
import shutil
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tqdm import tqdm

from ..support.errors import UserError, first_line
from ..support.old_names import old_names
from ..support.storage import atomic_write, cache_folder, cache_lock, checksum

TIMEOUT_SECONDS = 20.0  # of silence, not of the whole download
WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)
REMEDY = "Check the address and your connection, or fetch it another way and give its path."


def download(url: str) -> Path:
    address = re.sub(r"^\w+://[^/]*|[?#].*", "", url)  # without its host and its query
    name = re.sub(r"[^\w.-]", "_", unquote(address).rpartition("/")[2])[-60:]
    path = cache_folder("downloads") / f"{checksum(url)[:16]}-{name}"
    if not path.exists() or not path.stat().st_size:  # release 0.1 kept an empty reply
        with cache_lock(path):
            if not path.exists() or not path.stat().st_size:  # or another process just fetched it
                _fetch(url, path)
    return path


def _fetch(url: str, path: Path) -> None:
    import requests
    from urllib3.exceptions import HTTPError

    plain = {"Accept-Encoding": "identity"}  # so that a body cut short shows by its length
    try:
        with requests.get(url, headers=plain, stream=True, timeout=TIMEOUT_SECONDS) as response:
            response.raise_for_status()
            body: Any = response.raw
            size, kind = body.length_remaining, response.headers.get("Content-Type", "")
            if "gzip" in response.headers.get("Content-Encoding", "").lower():
                body = gzip.GzipFile(fileobj=body)  # urllib3 would accept half of such a stream
            else:
                body.decode_content = True
            if not (head := body.read(1024)):
                raise ValueError("it gave an empty reply")
            if "html" in kind.lower() or WEB_PAGE.match(head):
                raise ValueError("it is a web page, and not the raw file")
            bar = tqdm.wrapattr(body, "read", size, desc="Downloading", disable=None)
            with bar as rest, atomic_write(path) as file:
                file.write(head)
                shutil.copyfileobj(rest, file)
    except (OSError, HTTPError, EOFError, ValueError, zlib.error) as error:
        cause = "no connection" if type(error) is requests.ConnectionError else first_line(error)
        raise UserError(f"Could not download {url} ({cause}). {REMEDY}") from None


__getattr__ = old_names("text")
