"""Which files of a folder or a data set are the data."""

import os
import re
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from ..support.errors import UserError, one_line
from ..support.storage import cache_root
from .readers.textfile import format_suffix

PROSE = (".txt", ".text", ".md", ".rst")
RECORDS = (".jsonl", ".ndjson", ".parquet", ".arrow", ".feather")
MAYBE_RECORDS = (".json", ".csv", ".tsv")  # these also hold settings and figures
TOKENS = (".bin", ".npy")
KNOWN = (*PROSE, *RECORDS, *MAYBE_RECORDS, *TOKENS)
READER_1_KNEW = re.compile(r"(?i)\.((txt|text|md|rst|jsonl|ndjson)(\.gz)?|json\.gz)$")
ABOUT = r"(?i)(readme|licen[cs]e|citation)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json"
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


def skip(notes: list[str], files: list[Path], unwanted: list[Path], reason: str) -> list[Path]:
    """The other files. A note counts those that were skipped."""
    if unwanted:
        notes.append(
            f"skipped {len(unwanted):,} file(s) {reason}, such as {one_line(unwanted[0])}; "
            "name a file itself to include it"
        )
    gone = set(unwanted)
    return [file for file in files if file not in gone]


def visible_files(folder: Path, notes: list[str]) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())  # a link may lead back up
        visible = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in visible if Path(parent, name).resolve() not in seen]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    files.sort(key=lambda file: file.parts)
    pipes = [file for file in files if file.exists() and not file.is_file()]  # reading would hang
    return skip(notes, files, pipes, "that are pipes or devices")


def without_own_output(paths: list[Path], top: Path, notes: list[str]) -> list[Path]:
    """`paths` lie below `top`. Our output is known by what it holds, as --out may be anywhere."""
    own_names = cache(_own_names)

    def is_ours(path: Path) -> bool:
        steps = [path, *path.parents][: len(path.parts) - len(top.parts)]
        return any(re.fullmatch(own_names(step.parent), step.name) for step in steps)

    return skip(notes, paths, list(filter(is_ours, paths)), "of a run, a model or the cache")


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
    """`files` are relative to `place`, so that its own name says nothing about their split."""
    without, suffix = partial(skip, notes), {file: format_suffix(file.name) for file in files}
    is_known = READER_1_KNEW.search if reader == 1 else lambda name: format_suffix(name) in KNOWN
    files = without(files, [file for file in files if not is_known(file.name)], "by their ending")
    if not files:
        raise UserError(
            f"{place} has no file ending in {', '.join(KNOWN)} (compressed or not). "
            "To use other files, name them: --data FILE FILE ..."
        )
    if reader == 1:
        return files
    about = [file for file in files if re.fullmatch(ABOUT, file.name)]
    if any(suffix[file] not in PROSE for file in set(files) - set(about)):
        files = without(files, about, "that describe the data")
    if any(suffix[file] in (*PROSE, *RECORDS) for file in files):  # or it would be read twice
        tokens = [file for file in files if suffix[file] in TOKENS]
        files = without(files, tokens, "that may be tokens of the text beside them")
    prose_splits = {file for file in files if reader > 2 and PROSE_SPLIT.search(file.as_posix())}
    splits = [file for file in files if suffix[file] not in PROSE or file in prose_splits]
    training = {file for file in splits if TRAINING_SPLIT.search(str(file))}
    held_out = [f for f in splits if f not in training and HELD_OUT_SPLIT.search(str(f))]
    if not training or not held_out:
        return files
    if not for_validation:
        return without(files, held_out, "that are held out from training (see --val-data)")
    chosen = {file for file in held_out if VALIDATION_SPLIT.search(str(file))} or set(held_out)
    return without(files, [f for f in files if f not in chosen], "outside the validation split")
