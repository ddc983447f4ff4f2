"""The diagnosis, as JSON, and from that as one screen of text."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from ..measure.ratio import Ratio
from ..support.errors import printable
from .costs import megabytes
from .findings import Finding
from .remedies import best_together, slow_phases
from .steps import PHASES
from .visit import SWITCHED, Visit
from .watching import Place

WIDTH = 110
# Each name's heading in the chapter, ch05_training_speed/README.md.
FAULTS = dict.fromkeys(("dead_tf32", "missing_tf32"), "TF32")
FAULTS |= dict.fromkeys(("emulated_precision", "lost_updates", "inexact_count"), "bf16")
FAULTS |= {"dead_autocast": "See what really ran", "unscaled_fp16": "fp16 and loss scaling"}
HEADINGS = FAULTS | {
    "stored_attention": "Fused attention",
    "large_logits": "The chunked loss",
    "unfused_layer": "Fused layers",
    "unfused_optimizer": "The fused optimizer",
    "waits": "Never wait",
    "slow_data": "Data and evaluation",
    "slow_evaluation": "Data and evaluation",
    "allocator": "Reuse freed memory",
    "threads": "Where the time goes",
    "bf16": "bf16",
    "compile": "The compiler",
}
EFFECTS = dict.fromkeys(("allocator", "waits", "slow_data", "slow_evaluation"), "same results")
EFFECTS |= dict.fromkeys(("bf16", "missing_tf32"), "rounds to fewer bits")


def as_json(visit: Visit) -> dict:
    visit.estimate()
    timings, notes = visit.timings, [*visit.notes, *_caveats(visit)]
    if not timings.plain and visit.seen.operators:
        timings.add(visit.steps.last)
        notes.append("Only a traced step could be timed, and tracing slows it.")
    for finding, gain in slow_phases(timings) if len(timings.plain) > 1 else ():
        visit.findings.append(finding)
        visit.gains[finding.kind] = gain
    seconds = timings.mean_step() if timings.plain else {}
    shares = {phase: seconds.get(phase, 0.0) / (sum(seconds.values()) or 1) for phase in PHASES}
    gains = dict(sorted(visit.gains.items(), key=lambda pair: -pair[1].gain))
    return {
        "device": visit.seen.hardware.name,
        "steps": visit.steps.count,
        "findings": [_entry(finding) for finding in visit.findings if finding.evidence],
        "remedies": [_remedy(name, gain, visit.findings) for name, gain in gains.items()],
        "together": best_together(gains, shares),
        "shares": shares,
        "step_seconds": sum(seconds.values()) or None,
        **visit.limit,
        "peak_bytes": {str(holder): size for holder, size in (+visit.seen.peak).most_common()},
        "notes": notes,
        "skipped_saves": list(map(str, visit.saves.paths)),
    }


def _caveats(visit: Visit) -> Iterator[str]:
    seen = visit.seen
    if not visit.times_stopped and not visit.trying:
        yield "The script ended before the doctor had finished. More steps tell more."
    if seen.operators and not any(op.flops for op in seen.forward):
        yield "The forward pass showed no matmul. A CUDA graph hides its operators."
    if seen.tf32_is_on and not seen.hardware.tf32:
        yield f"TF32 is switched on, but {seen.hardware.name} has none."
    elif seen.tf32_is_on and seen.settings.autocasts and not seen.matmuls(torch.float32):
        yield "TF32 is on, but can act only outside the autocast."


def _entry(finding: Finding) -> dict:
    kind, place, evidence, fix, *_ = finding
    file, line, _ = place or (None, None, None)
    return {"kind": kind, "file": file, "line": line, "evidence": evidence, "fix": fix}


def _remedy(name: str, gain: Ratio, findings: list[Finding]) -> dict:
    return vars(gain) | {
        "name": name,
        "measured": name in (*SWITCHED, "allocator"),
        "effect": EFFECTS.get(name, "changes the rounding"),
        "edits": [_entry(finding) for finding in findings if finding.kind == name and finding.fix],
        "chapter": HEADINGS[name],
    }


def as_text(report: dict) -> str:
    healthy = "No fault found." if report["step_seconds"] else "Too few steps ran to tell."
    parts = {
        "WHAT IS WRONG": [*_faults(report)] or [healthy],
        "WHERE THE TIME GOES": [*_time(report)],
        "WHAT TO DO": [*_remedies(report)] or ["Nothing that the doctor could time."],
    }
    lines = [f"The doctor watched {report['steps']} steps on {report['device']}.", ""]
    for heading, part in parts.items():
        lines += [heading, *(_wrapped(f"  {line}", indent=6) for line in part), ""]
    skipped = ", ".join(Path(path).name for path in report["skipped_saves"][:3]) or "none came up"
    saves = f"Saves through torch and safetensors were skipped ({skipped})."
    notes = [*report["notes"], f"{saves} The script may have written other files."]
    return "\n".join([*lines, *map(_wrapped, notes)])


def _faults(report: dict) -> Iterator[str]:
    for fault in (finding for finding in report["findings"] if finding["kind"] in FAULTS):
        yield f"{_at(fault)}{fault['kind']}: {fault['evidence']}"
        yield f'    {fault["fix"]}  See "{HEADINGS[fault["kind"]]}".'


def _time(report: dict) -> Iterator[str]:
    if seconds := report["step_seconds"]:
        yield f"{seconds * 1e3:,.1f} ms a step: {_in_percent(report['shares'])}."
    else:
        yield "Too few steps ran to time them."
    if rate := report.get("flops_per_second"):
        share = f"{rate / report['matmul_flops_per_second']:.0%} of a large matmul's rate"
        yield f"{rate / 1e9:,.1f} GFLOP/s, {share}. The limit is {report['limit']}."
    held = Counter(report["peak_bytes"])
    by_line = Counter({place: held.pop(place) for place in list(held) if ":" in place})
    if held := held + Counter(activations=by_line.total()):
        yield f"Tensors peak at {megabytes(held.total())}: {_in_percent(dict(held.most_common()))}."
    for place, size in by_line.most_common(1):
        yield f"The line that holds the most then is {place}, {megabytes(size)}."
    yield from (_at(f) + f["evidence"] for f in report["findings"] if f["kind"] not in FAULTS)


def _remedies(report: dict) -> Iterator[str]:
    remedies, names = report["remedies"], [remedy["name"] for remedy in report["remedies"]]
    gaining, ratio = [r for r in remedies if r["low"] > 1], "{gain:.2f}x ({low:.2f} to {high:.2f})"
    for remedy in gaining:
        how = "measured" if remedy["measured"] else "an estimate"
        yield (ratio + '  {name}: {how}; {effect}. See "{chapter}".').format(how=how, **remedy)
        yield from (f"    {_at(edit)}{edit['fix']}" for edit in remedy["edits"])
    if len(best := report["together"]["names"]) > 1:
        gain = report["together"]["gain"]
        yield f"Together, {', '.join(best[:-1])} and {best[-1]}: about {gain:.2f}x."
    if unclear := [f"{r['name']} {ratio.format(**r)}" for r in remedies if r not in gaining]:
        yield f"No clear gain: {', '.join(unclear)}."
    untimed = [f for f in report["findings"] if f["fix"] and f["kind"] not in (*FAULTS, *names)]
    yield from (f'Not timed: {_at(f)}{f["fix"]}  See "{HEADINGS[f["kind"]]}".' for f in untimed)
    if "allocator" in names and len(names) > 1:
        yield "The other gains are on top of the allocator's."
    if gaining or untimed:
        yield "The parts in quotes are in the chapter, ch05_training_speed/README.md."


def _at(entry: dict) -> str:
    return f"{Place(entry['file'], entry['line'])}  " if entry["file"] else ""


def _in_percent(parts: dict) -> str:
    return ", ".join(f"{name} {size / sum(parts.values()):.0%}" for name, size in parts.items())


def _wrapped(line: str, indent: int = 0) -> str:
    keep_words: dict = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(printable(line), WIDTH, subsequent_indent=" " * indent, **keep_words)
