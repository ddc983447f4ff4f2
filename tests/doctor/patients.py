"""Small training scripts for the doctor. A line that should be named ends in `# here`."""

import json
from pathlib import Path

from forked import run_ranks
from helpers import SCRIPTS, Result

DOCTOR = SCRIPTS / "doctor.py"
FAULTS = {"dead_tf32", "missing_tf32", "dead_autocast", "emulated_precision", "lost_updates"}
FAULTS |= {"unscaled_fp16", "inexact_count"}
TEMPLATE = """\
import contextlib, os, sys, time
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
device = "{device}"
{top}
model = {model}.to(device)
{setup}
optimizer = {optimizer}
inputs, targets = torch.randn(300, 32).to(device), torch.randint(8, (300,)).to(device)
for step in range({steps}):
    {batch}
    with {context}
        loss = {loss}
    {update}
    optimizer.zero_grad()
    {after}
{end}
"""
HEALTHY = {
    "device": "cpu",
    "model": "nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8))",
    "optimizer": "torch.optim.AdamW(model.parameters(), 1e-3, fused=True)",
    "steps": 4,  # enough for the faults and the costly lines
    "batch": "x = inputs",
    "context": "contextlib.nullcontext():",
    "loss": "F.cross_entropy(model(x), targets)",
    "update": "loss.backward(); optimizer.step()",
} | dict.fromkeys(("top", "setup", "after", "end"), "")
SCALED = {
    "setup": "scaler = torch.amp.GradScaler(device)",
    "update": "scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()",
}


def autocast(dtype, device="device", mark=""):
    return {"context": f"torch.autocast({device}, torch.{dtype}):{mark}"}


def write(**parts):
    Path("patient.py").write_text(TEMPLATE.format(**HEALTHY | parts), encoding="utf-8")
    return "patient.py"


def marked_lines():
    lines = Path("patient.py").read_text(encoding="utf-8").splitlines()
    return [number for number, line in enumerate(lines, 1) if line.endswith("# here")]


def lines_of(report, *kinds):
    """The kind and line of each finding of these kinds. All must be in the patient's file."""
    found = [finding for finding in report["findings"] if finding["kind"] in kinds]
    assert all(Path(finding["file"]).name == "patient.py" for finding in found), found
    return [(finding["kind"], finding["line"]) for finding in found]


def remedies(report):
    return {remedy["name"]: remedy for remedy in report["remedies"]}


def command(*words, seconds=30, ranks=1):
    """Runs scripts/doctor.py in a process of its own. Below 40 seconds it does not compile."""
    words = DOCTOR, "--json", "report.json", "--seconds", seconds, *words
    return Result(*run_ranks(list(map(str, words)), ranks, {}))


def read_report():
    return json.loads(Path("report.json").read_text(encoding="utf-8"))
