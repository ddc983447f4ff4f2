"""Which files of a folder or a data set are the data."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..support.errors import UserError
from ..support.storage import cache_root
from .readers.textfile import format_suffix
from .wording import printable

PROSE = (".txt", ".text", ".md", ".rst")
RECORDS = (".jsonl", ".ndjson", ".parquet", ".arrow", ".feather")
MAYBE_RECORDS = (".json", ".csv", ".tsv")  # these also hold settings and figures
TOKENS = (".bin", ".npy")
ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE
)
TRAINING_SPLIT = re.compile(r"(?<![a-z])train(?![a-z])", re.IGNORECASE)
VALIDATION_SPLIT = re.compile(r"(?<![a-z])(val|valid|validation|dev)(?![a-z])", re.IGNORECASE)
HELD_OUT_SPLIT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])", re.IGNORECASE)
# Of prose, wiki.train.txt and train/1.txt belong to a split, but "The Night Train.txt" does not.
PROSE_SPLIT = re.compile(r"(^|[/._-])(train|val|valid|validation|dev|test)[/.]")

# What we write, by the kind of folder that it lies in. A user's own files may lie beside it.
IN_A_RUN = r"metrics\.jsonl|(summary|trace|wandb)\.json|wandb|tensorboard"
IN_A_MODEL = r"merges\.txt|pytorch_model.*|.*(config|vocab|token|index)\w*\.json"
IN_THE_CACHE = r"[\w-]+-v\d+|downloads|hashes"
ANYWHERE = r".*gptspeed-partial|(models|datasets)--.+--.+"  # the last is the Hub's cache


def visible_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        name = printable(error.filename)
        raise UserError(f"Cannot read {name}: {error.strerror}. Check its permissions.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())  # a link may lead back up
        visible = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in visible if Path(parent, name).resolve() not in seen]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files, key=lambda file: file.relative_to(folder).parts)


def without_own_output(paths: Iterable[Path], top: Path, notes: list[str]) -> list[Path]:
    """`paths` lie below `top`. Our output is known by what it holds, as --out may be anywhere."""
    own_names = cache(_own_names)
    kept: list[Path] = []
    skipped: list[Path] = []
    for path in paths:
        steps = [path, *path.parents][: len(path.parts) - len(top.parts)]
        is_ours = any(re.fullmatch(own_names(step.parent), step.name) for step in steps)
        (skipped if is_ours else kept).append(path)
    if skipped:
        notes.append(
            f"skipped {len(skipped):,} file(s) that belong to a run, a model or the cache, such as "
            f"{printable(skipped[0])}"
        )
    return kept


def _own_names(folder: Path) -> str:
    patterns = [ANYWHERE]
    with suppress(OSError), (folder / "metrics.jsonl").open("rb") as log:
        if log.read(8) in (b"", b'{"step":'):
            patterns.append(IN_A_RUN)
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*"))
    if has_weights and (folder / "config.json").is_file():
        patterns.append(IN_A_MODEL)
    if folder.resolve() == cache_root().resolve() or any(folder.glob("tokens-v[0-9]/*.lock")):
        patterns.append(IN_THE_CACHE)
    return "|".join(patterns)


def choose_files(
    files: list[Path], place: str, notes: list[str], reader: int, for_validation: bool
) -> list[Path]:
    def without(unwanted: list[Path], reason: str) -> list[Path]:
        if unwanted:
            notes.append(
                f"skipped {len(unwanted):,} file(s) in {place} {reason}, such as "
                f"{printable(unwanted[0])}; name a file itself to include it"
            )
        gone = set(unwanted)
        return [file for file in files if file not in gone]

    suffix = {file: format_suffix(file.name) for file in files}
    known = (*PROSE, *RECORDS, *MAYBE_RECORDS, *TOKENS)
    files = without([file for file in files if suffix[file] not in known], "by their ending")
    if not files:
        raise UserError(
            f"{place} has no file ending in {', '.join(known)} (compressed or not). "
            "To use other files, name them: --data FILE FILE ..."
        )
    about = [file for file in files if ABOUT_THE_DATA.fullmatch(file.name)]
    if any(suffix[file] not in PROSE for file in set(files) - set(about)):
        files = without(about, "that describe the data")
    if any(suffix[file] in (*PROSE, *RECORDS) for file in files):  # or it would be read twice
        files = without([f for f in files if suffix[f] in TOKENS], "that may be tokens of its text")
    splits = [
        file
        for file in files
        if suffix[file] not in PROSE or (reader > 2 and PROSE_SPLIT.search(file.as_posix()))
    ]
    training = {file for file in splits if TRAINING_SPLIT.search(str(file))}
    held_out = [f for f in splits if f not in training and HELD_OUT_SPLIT.search(str(f))]
    if not training or not held_out:
        return files
    if not for_validation:
        return without(held_out, "that are held out from training (see --val-data)")
    chosen = {file for file in held_out if VALIDATION_SPLIT.search(str(file))} or set(held_out)
    return without([f for f in files if f not in chosen], "that are not its validation split")
