"""Fetch a text from the web, or a file from the Hugging Face Hub, once."""

import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from tqdm import tqdm

from ..support.errors import UserError, first_line
from ..support.storage import atomic_write, cache_folder

Fetch = Callable[[str], Path | None]  # a model's file by name, from a folder or from the Hub

TIMEOUT_SECONDS = 20.0  # of silence, not of the whole download


def download(url: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path).rpartition("/")[2])[-60:]
    path = cache_folder("downloads") / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{name}"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            _fetch(url, path)
    return path


def _fetch(url: str, path: Path) -> None:
    import requests

    try:
        with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
            response.raise_for_status()
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise UserError(f"{url} is a web page, not a text. Use the link to the raw file.")
            size = int(response.headers.get("Content-Length", 0)) or None
            bar = tqdm(desc="Downloading", total=size, unit="B", unit_scale=True, disable=None)
            with bar, atomic_write(path) as file:
                for block in response.iter_content(2**16):  # raises if the body is cut short
                    file.write(block)
                    bar.update(response.raw.tell() - bar.n)
    except requests.RequestException as error:
        if isinstance(error, requests.HTTPError):
            cause = first_line(error).partition(" for url")[0]
        elif "timed out" in str(error):
            cause = f"timed out after {TIMEOUT_SECONDS:g} s of silence"
        elif isinstance(error, requests.exceptions.ChunkedEncodingError):
            cause = "the connection broke before the end"
        else:
            cause = f"no connection ({type(error).__name__})"
        raise UserError(
            f"Could not download {url}: {cause}. Check the address and try again, "
            "or fetch the file another way and pass its path to --data."
        ) from None


def file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def hub_file(repo: str, name: str, remedy: str) -> Path | None:
    """The file from the Hub's cache, else from the Hub. None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    hub_log = logging.getLogger("huggingface_hub")
    level = hub_log.level
    hub_log.setLevel(logging.ERROR)  # one message from us, not one for each retry
    try:
        cached = try_to_load_from_cache(repo, name)
        if cached is not None:  # a path, or a marker for "known not to exist"
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # the client's transport errors share no base class
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unreachable:
            return None
        cause = "it cannot be reached" if unreachable else first_line(error)
        raise UserError(
            f"Could not fetch {name} of {repo} from the Hugging Face Hub: {cause}. {remedy}"
        ) from None
    finally:
        hub_log.setLevel(level)
