"""Tell runs apart by the settings in which they differ, and tabulate their results."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..formats.metrics import read_metrics, read_summary
from ..support.errors import UserError
from ..support.table import table
from .options import flags_in

MOST_IN_A_LABEL = 4
FIRST = ("recipe", "preset", "optimizer", "lr", "precision")  # what the others tend to follow from
NO_EFFECT = ("eval_every", "save_every", "keep_every", "dry_run", "reader", "computed_order")


def run_labels(folders: Sequence[Path]) -> list[str]:
    labels = []
    for folder, own in zip(folders, differences(folders), strict=True):
        more = f" and {len(own) - MOST_IN_A_LABEL} more" if len(own) > MOST_IN_A_LABEL else ""
        labels.append(f"{folder}: {', '.join(own[:MOST_IN_A_LABEL])}{more}" if own else str(folder))
    return labels


def differences(folders: Sequence[Path]) -> list[list[str]]:
    runs = [_settings(folder) for folder in folders]
    known = [run for run in runs if run]
    shared = [
        n
        for n in dict.fromkeys([*FIRST, *(known[0] if known else ())])
        if all(n in run for run in known)
    ]
    names = [
        n for n in shared if n not in NO_EFFECT and any(run[n] != known[0][n] for run in known)
    ]
    return [[f"{n.replace('_', '-')} {run[n]}" for n in names if run] for run in runs]


def results_table(folders: Sequence[Path]) -> str:
    rows = []
    for label, folder in zip(run_labels(folders), folders, strict=True):
        lines = read_metrics(folder)
        scores = [line for line in lines if "val_loss" in line]
        if not scores:
            rows.append([label, f"{lines[-1]['step']:,}" if lines else "0", *[""] * 5])
            continue
        last, best = scores[-1], min(scores, key=lambda line: line["val_loss"])
        tokens = max(line.get("tokens", 0) for line in lines if line["step"] <= last["step"])
        seconds = last.get("train_seconds", 0)
        rows.append(
            [
                label,
                f"{last['step']:,}",
                f"{last['val_loss']:.4f}",
                f"{last['bits_per_byte']:.3f}" if "bits_per_byte" in last else "",
                f"{best['val_loss']:.4f} at step {best['step']:,}",
                f"{seconds:,.1f}",
                f"{tokens / seconds:,.0f}" if seconds else "",
            ]
        )
    return table(
        ("Run", "Step", "Validation loss", "Bits a byte", "Best", "Seconds", "Tokens/s"), rows
    )


def _settings(folder: Path) -> dict:
    """From the summary of a finished run, else from the config of one that is under way."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = read_summary(folder)
        settings = dict(summary["settings"])
        model, speedups = settings.pop("model"), settings.pop("speedups")
        machine = {"precision": summary["precision"]["name"], "ranks": summary["hardware"]["ranks"]}
        model["dropout"] = model.pop("drop_rate")
        return model | settings | {"vocab_size": model["vocab_size"]} | machine | speedups
    with suppress(UserError):
        return flags_in(folder / "config.toml")
    return {}
