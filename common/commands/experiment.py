"""Train a baseline and its variants, the arms, over seeds and learning rates, and judge them.

One half of the validation text chooses each arm's rate. The other half gives the verdict, so that
it does not profit from that choice.
"""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean

from ..display.plot import plot_experiment
from ..edits.fingerprints import digest
from ..flags.parser import Flags
from ..formats.metrics import SUMMARY, read_summary
from ..measure.memory import gigabytes
from ..measure.verdict import Verdict, judge, leak_verdict
from ..support.errors import printable
from ..support.storage import write_text
from ..support.table import table
from .forecast import duration
from .launcher import ROOT
from .many_runs import START_SECONDS, TRAINER, has_ended, plan_of, share_machine, train_all

MOST_EXTENSIONS = 5  # of an arm's grid of rates
AVERAGED = {"steps": "steps", "seconds": "train_seconds", "peak_memory_bytes": "peak_memory_bytes"}


@dataclass
class Arm:
    name: str
    flags: Flags
    rates: list[float] = field(default_factory=list)  # none means three around that of its flags
    against: int | None = 0  # the place of the arm that it is compared with

    def prepare(self, seeds: range, out: Path) -> None:
        self.seeds, self.plan = seeds, plan_of(self.flags)
        self.rates = sorted(set(self.rates or [self.plan["lr"] * factor for factor in (0.5, 1, 2)]))
        words = "-".join(re.findall("[a-z0-9]+", self.name.lower()))[:40]
        self.folder = out / f"{words}-{_fingerprint(self.flags, self.plan)[:8]}"

    def runs(self, *rates: float) -> dict[Path, Flags]:
        own, pairs = self.flags | {"score_halves": True}, product(rates, self.seeds)
        return {self.folder / f"lr-{lr}-seed-{n}": own | {"lr": lr, "seed": n} for lr, n in pairs}

    def summaries(self, *rates: float) -> list[dict]:
        """That of a run that diverged is empty."""
        return [read_summary(f) if (f / SUMMARY).exists() else {} for f in self.runs(*rates)]

    def tuning_loss(self, rate: float) -> tuple[int, float]:
        """How many runs diverged, which counts first, and the others' loss on the first half."""
        losses = [summary["halves"][0] for summary in self.summaries(rate) if summary]
        return len(self.seeds) - len(losses), fmean(losses or [math.inf])

    def leak(self) -> str:
        return max(summary.get("leak", "") for summary in self.summaries(*self.rates))

    def rate_past_the_edge(self) -> float | None:
        """If the best rate is the lowest or the highest, the next one beyond it."""
        best = min(self.rates, key=self.tuning_loss)
        if len(self.rates) == 1 or best in self.rates[1:-1] or self.leak():
            return None
        neighbour = self.rates[1 if best == self.rates[0] else -2]
        return float(f"{best * best / neighbour:.6g}")

    def result(self) -> dict:
        rate = min(self.rates, key=self.tuning_loss)
        summaries = self.summaries(rate)
        finished = [summary for summary in summaries if summary]
        result = {"name": self.name, "lr": rate, "rates": self.rates, "leak": self.leak()}
        result["losses"] = [summary["halves"][1] if summary else None for summary in summaries]
        result["parameters"] = finished[0]["parameters"] if finished else None
        for name, key in AVERAGED.items():
            result[name] = fmean(summary[key] for summary in finished) if finished else None
        return result | {"runs": [str(folder) for folder in self.runs(rate)]}


def run_experiment(arms: list[Arm], seeds: range, out: Path, name: str = "experiment") -> dict:
    """Prints the result, writes it to `out` as NAME.json and NAME.png, and returns it."""
    for arm in arms:
        arm.prepare(seeds, out)
    slots = share_machine(arms[0].flags.get("device", "auto"), [arm.plan for arm in arms])
    _announce(arms, len(slots))
    for extensions in range(MOST_EXTENSIONS + 1):
        runs = [run for arm in arms for run in arm.runs(*arm.rates).items()]
        train_all(dict(sorted(runs, key=lambda run: run[1]["seed"])), slots)  # all arms in turn
        for arm in arms if extensions < MOST_EXTENSIONS else ():
            if rate := arm.rate_past_the_edge():
                print(printable(f"{arm.name}: the best rate is at the edge, so {rate:g} is added."))
                arm.rates = sorted([*arm.rates, rate])

    results = [arm.result() for arm in arms]
    comparisons, verdicts = sum(arm.against is not None for arm in arms), []
    for arm, result in zip(arms, results, strict=True):
        if arm.against is not None:
            verdict = _verdict(result, results[arm.against], comparisons)
            result |= asdict(verdict) | {"against": arms[arm.against].name}
            verdicts.append(printable(f"Against {result['against']}, {arm.name} {verdict}"))
    record = {"seeds": list(seeds), "arms": results}
    write_text(out / f"{name}.json", json.dumps(record, indent=1))
    plot_experiment(results, out / f"{name}.png")
    print("", _tables(arms, results), "", *verdicts, sep="\n")
    print(printable(f"\nWritten: {out}: {name}.json, {name}.png, and a folder for each run"))
    return record


def _fingerprint(flags: Flags, plan: dict) -> str:
    """Part of an arm's folder name, so that it reuses no run of other flags, text or code."""
    files = [TRAINER, *sorted(ROOT.glob("common/*.py"))]
    if edit := flags.get("edit"):  # and the files beside it that it may import
        names = set(re.findall(r"\w+", edit.read_text("utf-8", "replace")))
        files += [edit, *sorted(file for file in edit.parent.glob("*.py") if file.stem in names)]
    given = sorted((name, str(value)) for name, value in flags.items() if name != "lr")
    return digest([given, plan["data_fingerprint"], [file.read_bytes() for file in files]])


def _announce(arms: list[Arm], at_once: int) -> None:
    plans = {folder: arm.plan for arm in arms for folder in arm.runs(*arm.rates)}
    left = [plan for folder, plan in plans.items() if not has_ended(folder)]
    hours = sum(max(plan["hours"], default=0) + START_SECONDS / 3600 for plan in left)
    disk = gigabytes(sum(plan["disk_bytes"] for plan in left))
    print(
        f"{len(plans)} runs: {len(arms)} arm(s), with {len(arms[0].seeds)} seed(s) at each rate.\n"
        f"{len(plans) - len(left)} are done. The others take roughly {duration(hours / at_once)}, "
        f"{at_once} at a time, and up to {disk} of disk. A best rate at the edge adds more.",
        flush=True,
    )


def _verdict(ours: dict, theirs: dict, comparisons: int) -> Verdict:
    if invalid := leak_verdict(ours["leak"], theirs["leak"]):
        return invalid
    failed = ours["losses"].count(None), theirs["losses"].count(None)
    if not any(failed):
        return judge(ours["losses"], theirs["losses"], comparisons)
    seeds = len(ours["losses"])
    outcome = {(seeds, 0): "worse", (0, seeds): "better"}.get(failed, "unclear")
    return Verdict(outcome, "{} of its runs diverged, and {} of the other's.".format(*failed))


def _tables(arms: list[Arm], results: list[dict]) -> str:
    tuning, rows = [], []
    for arm, result in zip(arms, results, strict=True):
        for rate in arm.rates:
            diverged, loss = arm.tuning_loss(rate)
            best = "best, but still at the edge" if arm.rate_past_the_edge() else "best"
            score = f"{diverged} diverged" if diverged else f"{loss:.4f}"
            tuning.append([arm.name, f"{rate:g}", score, best if rate == result["lr"] else ""])
        cells = ["diverged", *[""] * 4]
        if None not in result["losses"]:
            cells = [f"{fmean(result['losses']):.4f}", f"{result['parameters']:,}"]
            cells += [f"{result['steps']:,.0f}", f"{result['seconds']:,.1f}"]
            cells += [gigabytes(result["peak_memory_bytes"])]
        rows.append([arm.name, f"{result['lr']:g}", *cells])
    header = "Arm", "Rate", "Bits a byte, second half", "Parameters", "Steps", "Seconds", "Memory"
    rates = table(("Arm", "Rate", "Bits a byte, first half", ""), tuning)
    return f"{rates}\n\n{table(header, rows)}"
