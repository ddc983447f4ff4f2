"""Group the runs that differ only in their seed, tell the groups apart, and say which did best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev

from ..flags.parser import flags_in
from ..formats.metrics import placed_lines, read_summary
from ..measure.verdict import judge, leak_verdict
from ..support.errors import UserError, printable
from ..support.storage import checksum
from ..support.table import table

MOST_IN_A_LABEL = 4
FIRST = ("edits", "recipe", "preset", "optimizer", "lr", "precision")  # others follow from these
NO_EFFECT = {"eval_every", "save_every", "keep_every", "dry_run", "reader", "computed_order"}
NO_EFFECT |= {"pace"}
WHAT_IS_SCORED = {"data", "val_data", "val_tokens", "max_tokens", "eval_tokens", "text_field"}
WHAT_IS_SCORED |= {"instructions", "prompt_field", "answer_field"}


@dataclass
class Group:
    settings: dict
    runs: dict[int | None, Path]  # by seed
    label: str = ""


def group_runs(folders: Sequence[Path]) -> list[Group]:
    groups: list[Group] = []
    for folder in dict.fromkeys(folders):
        own = _settings(folder)
        alike = [g for g in groups if "edits" in own and _but_seed(g.settings) == _but_seed(own)]
        # The same seed again would repeat a result, and make the spread look smaller.
        if group := next((g for g in alike if own["seed"] not in g.runs), None):
            group.runs[own["seed"]] = folder
        else:
            groups.append(Group(own, {own.get("seed"): folder}))
    return [replace(group, label=_label(group, groups)) for group in groups]


def _but_seed(settings: dict) -> dict:
    timed = ("steps", "warmup_steps") if settings.get("minutes") else ()
    return {k: v for k, v in settings.items() if k not in ("seed", *NO_EFFECT, *timed)}


def _label(group: Group, groups: list[Group]) -> str:
    known = [other.settings for other in groups if other.settings]
    ignored = (*NO_EFFECT, "seed") if any(len(g.runs) > 1 for g in groups) else NO_EFFECT
    own = [
        f"{name.replace('_', '-')} {group.settings[name]}"
        for name in dict.fromkeys([*FIRST, *group.settings])
        if group.settings and name not in ignored and all(name in other for other in known)
        if any(other[name] != group.settings[name] for other in known)
    ]
    first, *others = group.runs.values()
    name = f"{first} and {len(others)} more" if others else str(first)
    more = f" and {len(own) - MOST_IN_A_LABEL} more" if len(own) > MOST_IN_A_LABEL else ""
    return f"{name}: {', '.join(own[:MOST_IN_A_LABEL])}{more}" if own else name


def results_table(folders: Sequence[Path], in_bits: bool = False) -> str:
    groups = group_runs(folders)
    rows = [
        [group.label if len(group.runs) == 1 else folder, *_cells(folder)]
        for group in groups
        for folder in group.runs.values()
    ]
    header = "Run", "Step", "Validation loss", "Bits a byte", "Best", "Seconds", "Tokens/s"
    with_seeds = len(rows) > len(groups)
    return table(header, rows) + (f"\n\n{_over_the_seeds(groups, in_bits)}" if with_seeds else "")


def _cells(folder: Path) -> list[str]:
    lines = placed_lines(folder, "tokens")
    if not (scores := [line for line in lines if "val_loss" in line]):
        return [f"{lines[-1]['step']:,}", *[""] * 5]
    last, best = scores[-1], min(scores, key=lambda line: line["val_loss"])
    seconds = last.get("train_seconds", 0)
    return [
        f"{last['step']:,}",
        f"{last['val_loss']:.4f}",
        f"{last['bits_per_byte']:.3f}" if "bits_per_byte" in last else "",
        f"{best['val_loss']:.4f} at step {best['step']:,}",
        f"{seconds:,.1f}",
        f"{last['x'] / seconds:,.0f}" if seconds else "",
    ]


def _over_the_seeds(groups: list[Group], in_bits: bool) -> str:
    """Each finished group's last result, against that of the first group."""
    groups = [group for group in groups if "edits" in group.settings]
    summaries = [[*map(read_summary, group.runs.values())] for group in groups]
    tokenizers = {(g.settings["tokenizer"], g.settings["vocab_size"]) for g in groups}
    has_bits = all("bits_per_byte" in summary for group in summaries for summary in group)
    key = "bits_per_byte" if (in_bits or len(tokenizers) > 1) and has_bits else "val_loss"
    results = [{s["settings"]["seed"]: s[key] for s in group} for group in summaries]
    leaks = [max(summary.get("leak", "") for summary in group) for group in summaries]
    rows, verdicts = [], []
    for group, by_seed, leak in zip(groups, results, leaks, strict=True):
        values = list(by_seed.values())
        spread = f"{stdev(values):.4f}" if values[1:] else ""
        rows.append([group.label, len(values), f"{fmean(values):.4f}", spread])
        if any(group.settings.get(n) != groups[0].settings.get(n) for n in WHAT_IS_SCORED):
            verdicts.append(f"{group.label} was scored on other text, so it does not compare.")
        elif group is not groups[0]:
            pairs = _paired(by_seed, results[0])
            verdict = leak_verdict(leak, leaks[0]) or judge(*pairs, len(groups) - 1)
            against = f"against the first in {len(pairs[0])} pair(s)"
            verdicts.append(f"{group.label}, {against}, {verdict}")
    what = "Mean bits a byte" if key == "bits_per_byte" else "Mean validation loss"
    header = "Runs that differ only in their seed", "Seeds", what, "Spread (standard deviation)"
    return "\n".join([table(header, rows), "", *map(printable, verdicts)]).rstrip()


def _paired(ours: dict, theirs: dict) -> tuple[list[float], list[float]]:
    """Results by seed. Runs of one seed share some luck, so they pair up first; then any others."""
    shared, count = [seed for seed in ours if seed in theirs], min(len(ours), len(theirs))
    first, second = ([side[s] for s in dict.fromkeys([*shared, *side])] for side in (ours, theirs))
    return first[:count], second[:count]


def _settings(folder: Path) -> dict:
    """From the summary of a finished run, else from the config of one that is under way."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = read_summary(folder)
        settings = dict(summary["settings"])
        model, speedups = settings.pop("model"), settings.pop("speedups")
        machine = {"precision": summary["precision"]["name"], "ranks": summary["hardware"]["ranks"]}
        model["dropout"] = model.pop("drop_rate")
        edits = summary.get("edits")
        mark = checksum(repr(edits))[:6] if edits else "none"
        code = {"edits": mark, "script": summary.get("script")}
        return model | settings | {"vocab_size": model["vocab_size"]} | machine | speedups | code
    with suppress(UserError):
        return flags_in(folder / "config.toml")
    return {}
