"""The files of models and data sets on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..support.errors import UserError, first_line, quoted, some_of
from ..support.storage import cache_folder, cache_lock, checksum, write_text
from .download import TIMEOUT_SECONDS

Fetch = Callable[[str], Path | None]  # a model's file by name, from a folder or from the Hub

DATA_SET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
LOG_IN = "If it is private or gated, accept its terms at huggingface.co and run `hf auth login`. "


def file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def hub_file(repo: str, name: str, remedy: str, **where: Any) -> Path | None:
    """The file from the Hub's cache, else from the Hub. None if the repository has no such file."""
    import huggingface_hub as hub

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
    with _asking_the_hub(f"the list of {repo}'s files", "Try again, or give a local copy."):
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
        cause = first_line(error.__cause__ or error)
        remedy = LOG_IN + remedy if re.search(r"\b40[13]\b", cause) else remedy
        raise UserError(f"Could not fetch {what} from Hugging Face ({cause}). {remedy}") from None
