"""Fetch files once: from the web, and from models and data sets on the Hugging Face Hub."""

import gzip
import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tqdm import tqdm

from ..support.errors import UserError, first_line
from ..support.storage import atomic_write, cache_folder, cache_lock, write_text
from .tokens import checksum
from .wording import printable, quoted, some_of

Fetch = Callable[[str], Path | None]  # a model's file by name, from a folder or from the Hub

TIMEOUT_SECONDS = 20.0  # of silence, not of the whole download
WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)
DATA_SET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
REFUSALS = {
    "GatedRepo": "it is gated, which means that its owner must first allow you in. Accept the "
    "terms on its page at huggingface.co, and then run `hf auth login`",
    401: "it is private, gated or misspelt (401); check the name, or run `hf auth login`",
    403: "access is refused (403); accept its terms on the Hub, and run `hf auth login`",
    404: "there is nothing of that name (404)",
    429: "too many requests (429); wait a few minutes, or run `hf auth login`",
}


def file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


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
        cause = "no connection" if type(error) is requests.ConnectionError else error.args[0]
        raise UserError(
            f"Could not download {printable(url)}: {printable(cause).rstrip('.')}. Check the "
            "address and try again, or fetch the file another way and pass its path to --data."
        ) from None


def hub_file(
    repo: str, name: str, remedy: str, repo_type: str | None = None, revision: str | None = None
) -> Path | None:
    """The file from the Hub's cache, else from the Hub. None if the repository has no such file."""
    import huggingface_hub as hub

    where: dict = {"repo_type": repo_type, "revision": revision}
    with _asking_the_hub(f"{name} of {repo}", remedy):
        cached = hub.try_to_load_from_cache(repo, name, **where)
        if cached is not None:  # a path, or a marker for "known not to exist"
            return Path(cached) if isinstance(cached, str) else None
        # A download retries for minutes, so first see whether the Hub gives any answer at all.
        with suppress(hub.errors.HfHubHTTPError):
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, **where), timeout=TIMEOUT_SECONDS)
        try:
            return Path(hub.hf_hub_download(repo, name, **where))
        except hub.errors.LocalEntryNotFoundError:  # the Hub did not say that it is absent
            raise
        except hub.errors.EntryNotFoundError:
            return None


def data_set_files(address: str) -> tuple[str, str | None, dict[str, int]]:
    """The repository, the revision, and the size of each file that the address matches."""
    import huggingface_hub as hub

    if not (parsed := DATA_SET.fullmatch(address)):
        raise UserError(f"{quoted(address)} must have the form hf://datasets/OWNER/NAME/GLOB.")
    repo, revision, pattern = parsed[1], parsed[2], (parsed[3] or "").strip("/") or "**"
    # The list is kept, so that a rerun reads the same files and needs no network.
    path = cache_folder("hub-lists-v1") / checksum(ascii(address))
    with suppress(OSError, ValueError):
        return repo, revision, json.loads(path.read_bytes())
    where: dict = {"repo_type": "dataset", "revision": revision}
    api, folder = hub.HfApi(), re.split(r"[*?\[]", pattern)[0].rpartition("/")[0] or None
    with _asking_the_hub(f"the list of {repo}'s files", "Or download them, and give their folder."):
        with suppress(hub.errors.HfHubHTTPError):  # listing has no time limit, and this has
            api.dataset_info(repo, revision=revision, timeout=TIMEOUT_SECONDS, expand=["sha"])
        tree = api.list_repo_tree(repo, folder, recursive=True, **where)
        listed = {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
    sizes = {n: size for n, size in listed.items() if _matches(n.split("/"), pattern.split("/"))}
    if not sizes:
        there = some_of(sorted(listed), 5) or "no files"
        raise UserError(f"No file matches {quoted(address)}. Change it: there are {there}.")
    with cache_lock(path):
        write_text(path, json.dumps(sizes))
    return repo, revision, sizes


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """As in a shell: * stays inside a folder, and ** does not. A folder stands for its files."""
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return _matches(path, pattern[1:]) or _matches(path[1:], pattern)
    return fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


@contextmanager
def _asking_the_hub(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's transport errors share no base class
        message = f"Could not fetch {what} from the Hugging Face Hub: {_cause(error)}. {remedy}"
        raise UserError(printable(message)) from None


def _cause(error: BaseException) -> str:
    reply = getattr(error, "response", getattr(error.__cause__, "response", None))
    if reply is not None:
        known = REFUSALS.get(reply.headers.get("X-Error-Code")) or REFUSALS.get(reply.status_code)
        return known or f"it answered with status {reply.status_code}"
    if "Timeout" in (kind := type(error).__name__):
        return f"no answer in {TIMEOUT_SECONDS:g} s"
    if "Offline" in kind:
        return "HF_HUB_OFFLINE is set, and it is not in the cache"
    return "it cannot be reached" if re.search("Connect|LocalEntry", kind) else first_line(error)
