"""A LoRA run stores only adapters, so it needs the files of its base model to stay as they are.

No command replaces such a file, unless it has named the run and the user insists. A base does not
know its runs, so the cache lists each one that was trained or opened here.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ..support.errors import UserError
from ..support.storage import cache_folder, cache_root
from .checkpoint import BEST, FILE_NAME, PREVIOUS, has_checkpoint
from .hf_format import TOKENIZER_FILES, WEIGHT_FILES
from .torch_file import peek

BASE_FOLDER = "base"  # in a LoRA run's folder, for a base model that has moved
CHECKPOINTS = (FILE_NAME, PREVIOUS, BEST)
KNOWN_RUNS = "lora-runs-v1"  # in the cache: a file for each, which holds its path
HF_FILES = ("*.safetensors", "pytorch_model*", "*.json", *TOKENIZER_FILES)


def model_path(model: str) -> Path:
    """A file of weights beside a config.json stands for its folder."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises for ~nobody)
    is_in_a_folder = path.name in WEIGHT_FILES and path.with_name("config.json").is_file()
    return path.parent if is_in_a_folder else path


def run_folder_of(model: Path) -> Path:
    if model.is_dir():
        return model
    return model.resolve().parent if model.name == BASE_FOLDER else model.parent


def locate_base(named: str, run: Path, needed_by: Sequence[Path]) -> str:
    """`needed_by` are the models that led here, none of which can be the base as well."""
    moved = run / BASE_FOLDER
    return str(moved) if moved.exists() and moved.resolve() not in needed_by else named


def remember_run(run: Path) -> None:
    path = os.fsencode(run.resolve())
    with suppress(UserError, OSError):  # a model must open where the cache is read-only
        (cache_folder(KNOWN_RUNS) / hashlib.sha256(path).hexdigest()[:16]).write_bytes(path)


def _files_of(model: Path, needed_by: Sequence[Path] = ()) -> list[Path]:
    """Those on which its weights depend, and a checkpoint.pt that would be read in their place."""
    hf_files = [file for pattern in HF_FILES for file in model.glob(pattern)]
    if model.resolve() in needed_by:  # a run that was written into its base's own folder
        return hf_files
    files = [model, model / FILE_NAME, model / PREVIOUS]
    files += [] if has_checkpoint(model) else hf_files
    return files + _files_of_its_base(model, (*needed_by, model.resolve()))


def _files_of_its_base(model: Path, needed_by: Sequence[Path] = ()) -> list[Path]:
    base = peek(model, *(model / name for name in CHECKPOINTS)).get("base")
    if not isinstance(base, dict) or "name" not in base:  # it may be another program's file
        return []
    found = locate_base(base["name"], run_folder_of(model), needed_by)
    return _files_of(model_path(found), needed_by)


def _overlap(some: Iterable[Path], others: Sequence[Path]) -> bool:
    return any(
        a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()
        for a in some
        for b in others
    )


def refuse_own_source(out: Path, changed: Sequence[Path], sources: list[str | None]) -> None:
    """`changed` are the files that a command may write or remove, and `sources` what it reads."""
    for source in map(model_path, filter(None, sources)):
        if _overlap([source / BEST, *_files_of(source)], changed):
            raise UserError(
                f"--out {out} would replace its own source, {source}, or that model's base. "
                "Choose another."
            )


def refuse_what_runs_need(out: Path, changed: Sequence[Path], own_run: Path | None = None) -> None:
    """Besides the runs that the cache lists, it looks at those beside `out` and in runs/."""
    listed = [Path(os.fsdecode(file.read_bytes())) for file in cache_root().glob(f"{KNOWN_RUNS}/*")]
    near = Path("runs"), *run_folder_of(out.resolve()).parents[:1], run_folder_of(out)
    runs = {run.resolve() for run in (*listed, *(run for path in near for run in path.glob("*/")))}
    runs -= {own_run and own_run.resolve()}
    if users := [str(run) for run in sorted(runs) if _needs(run, changed)]:
        raise UserError(
            f"Writing to {out} would replace weights that another run needs: {', '.join(users)}. "
            f"Choose another --out, or first copy a LoRA run's base model into its folder, under "
            f"the name {BASE_FOLDER}. To go on and lose that run, add --force."
        )


def _needs(run: Path, changed: Sequence[Path]) -> bool:
    with suppress(OSError):  # someone else's folder
        if own := [run / name for name in CHECKPOINTS if (run / name).is_file()]:
            return _overlap(own + _files_of_its_base(run), changed)
    return False
