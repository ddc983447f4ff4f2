"""The diagnosis, as one screen of text or as JSON."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..support.errors import printable
from .findings import Finding, Remedy, megabytes
from .places import Place
from .timings import PHASES

WIDTH = 110
# Each name's heading in the chapter, ch05_training_speed/README.md.
FAULTS = {
    "dead_tf32": "TF32",
    "missing_tf32": "TF32",
    "dead_autocast": "See what really ran",
    "emulated_precision": "bf16",
    "lost_updates": "bf16",
    "unscaled_fp16": "fp16 and loss scaling",
    "inexact_count": "bf16",
}
HEADINGS = FAULTS | {
    "stored_attention": "Fused attention",
    "large_logits": "The chunked loss",
    "unfused_layer": "Fused layers",
    "unfused_optimizer": "The fused optimizer",
    "waits": "Never wait",
    "slow_data": "Never wait",
    "slow_evaluation": "Where the time goes",
    "allocator": "Reuse freed memory",
    "threads": "Where the time goes",
    "bf16": "bf16",
    "compile": "The compiler",
}
OVERLAPPING = ({"compile", "unfused_layer"}, {"bf16", "missing_tf32"})  # the same work, saved twice


@dataclass(frozen=True)
class Report:
    device: str
    steps: int
    findings: list[Finding]
    remedies: list[Remedy]  # the best first
    seconds: dict[str, float]  # of a step, by phase; empty if no step was timed
    limit: dict
    memory: Counter[str | Place]  # bytes at the peak, by what holds them
    notes: list[str]
    skipped_saves: list[Path]

    @property
    def shares(self) -> dict[str, float]:
        total = sum(self.seconds.values()) or 1.0
        return {phase: self.seconds.get(phase, 0.0) / total for phase in PHASES}

    def best_together(self) -> tuple[list[str], float]:
        """The three best. Those that act on the model each shrink what the others left of it."""
        model = self.shares["forward"] + self.shares["backward"]
        model /= 1 - self.shares["evaluation"]
        names: list[str] = []
        factor, model_left, rest = 1.0, model, 1 - model
        for remedy in self.remedies:
            name, saved = remedy.name, 1 - 1 / remedy.ratio.gain
            overlaps = any(pair <= {name, *names} for pair in OVERLAPPING)
            if remedy.ratio.low <= 1 or len(names) == 3 or overlaps:
                continue
            names.append(name)
            if name in ("allocator", "threads", "slow_evaluation"):
                factor *= remedy.ratio.gain
            elif name in ("unfused_optimizer", "slow_data", "waits"):
                rest -= saved
            else:
                model_left *= 1 - saved / max(model, saved)
        return names, factor / max(model_left + rest, 0.02)

    def as_json(self) -> dict:
        def at(place: Place | None) -> dict:
            return {"file": place and place.file, "line": place and place.line}

        names, gain = self.best_together()
        return {
            "device": self.device,
            "steps": self.steps,
            "findings": [
                {"kind": f.kind, **at(f.place), "evidence": f.evidence, "fix": f.fix}
                for f in self.findings
            ],
            "remedies": [
                {"name": r.name, **vars(r.ratio), "measured": r.measured, "effect": r.effect}
                | {"edits": [at(place) | {"code": code} for place, code in r.edits]}
                | {"chapter": HEADINGS[r.name]}
                for r in self.remedies
            ],
            "together": {"names": names, "gain": gain},
            "shares": self.shares,
            "step_seconds": sum(self.seconds.values()) or None,
            **self.limit,
            "peak_bytes": {str(holder): size for holder, size in self.memory.most_common() if size},
            "notes": self.notes,
            "skipped_saves": list(map(str, self.skipped_saves)),
        }

    def __str__(self) -> str:
        lines = [f"The doctor watched {self.steps} steps on {self.device}.", ""]
        lines += ["WHAT IS WRONG", *self._faults(), "", "WHERE THE TIME GOES", *self._time()]
        lines += ["", "WHAT TO DO", *self._remedies(), "", *self.notes]
        skipped = ", ".join(path.name for path in self.skipped_saves[:3]) or "none came up"
        lines += [
            f"Saves through torch and safetensors were skipped ({skipped}). "
            "The script may have written other files."
        ]
        return "\n".join(map(wrapped, lines))

    def _faults(self) -> list[str]:
        lines = []
        for fault in (finding for finding in self.findings if finding.kind in FAULTS):
            lines += [f"  {fault.place}  {fault.kind}: {fault.evidence}"]
            lines += [f'      {fault.fix}  See "{HEADINGS[fault.kind]}".']
        return lines or ["  No fault found." if self.seconds else "  Too few steps ran to tell."]

    def _time(self) -> list[str]:
        lines = ["  Too few steps ran to time them."]
        if self.seconds:
            shares = ", ".join(f"{phase} {share:.0%}" for phase, share in self.shares.items())
            lines = [f"  {sum(self.seconds.values()) * 1e3:,.1f} ms a step: {shares}."]
        if self.limit:
            rate, best = self.limit["flops_per_second"], self.limit["matmul_flops_per_second"]
            lines += [
                f"  {rate / 1e9:,.1f} GFLOP/s, {rate / best:.0%} of a large matmul's rate. "
                f"The limit is {self.limit['limit']}."
            ]
        if self.memory:
            by_line = Counter({k: size for k, size in self.memory.items() if isinstance(k, tuple)})
            parts = Counter({k: size for k, size in self.memory.items() if isinstance(k, str)})
            parts["activations"] = by_line.total()
            held = ", ".join(f"{k} {n / parts.total():.0%}" for k, n in (+parts).most_common())
            lines += [f"  Tensors peak at {megabytes(parts.total())}: {held}."]
            for place, size in by_line.most_common(1):
                lines += [f"  The line that holds the most then is {place}, {megabytes(size)}."]
        return lines + [f"  {f.place}  {f.evidence}" for f in self.findings if f.kind not in FAULTS]

    def _remedies(self) -> list[str]:
        lines = []
        gaining = [remedy for remedy in self.remedies if remedy.ratio.low > 1]
        for remedy in gaining:
            how = "measured" if remedy.measured else "an estimate"
            heading = HEADINGS[remedy.name]
            lines += [f'  {remedy.ratio}  {remedy.name}: {how}; {remedy.effect}. See "{heading}".']
            lines += [
                f"      {f'{place}  ' if place else ''}{code}" for place, code in remedy.edits
            ]
        names, gain = self.best_together()
        if len(names) > 1:
            lines += [f"  Together, {', '.join(names[:-1])} and {names[-1]}: about {gain:.2f}x."]
        if unclear := [f"{r.name} {r.ratio}" for r in self.remedies if r not in gaining]:
            lines += [f"  No clear gain: {', '.join(unclear)}."]
        timed = {*FAULTS, *(remedy.name for remedy in self.remedies)}
        untimed = [f for f in self.findings if f.fix and f.kind not in timed]
        lines += [f'  Not timed: {f.place}  {f.fix}  See "{HEADINGS[f.kind]}".' for f in untimed]
        if any(remedy.name == "allocator" for remedy in self.remedies) and len(self.remedies) > 1:
            lines += ["  The other gains are on top of the allocator's."]
        if gaining or untimed:
            lines += ["  The parts in quotes are in the chapter, ch05_training_speed/README.md."]
        return lines or ["  Nothing that the doctor could time."]


def wrapped(line: str) -> str:
    indent = " " * 6 if line.startswith(" ") else ""
    keep_words = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(printable(line), WIDTH, subsequent_indent=indent, **keep_words)  # type: ignore[arg-type]
