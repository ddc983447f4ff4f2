"""The findings that need a GPU: on the stand-in device, and on a real card if there is one."""

import json
from pathlib import Path

import pytest
import torch

from common.precision import detect_hardware
from helpers import QUICK, TUNED, on_stand_in
from patients import (
    FAULTS,
    SCALED,
    autocast,
    command,
    lines_of,
    marked_lines,
    read_report,
    remedies,
    write,
)

pytestmark = pytest.mark.slow
HERE, TF32 = "  # here", 'torch.set_float32_matmul_precision("high")'
UNFUSED = {"optimizer": "torch.optim.AdamW(model.parameters())"}
IN_A_BLOCK = """import json, pathlib, runpy
from common.doctor.front import doctor
with doctor(30) as report:
    runpy.run_path("patient.py")
pathlib.Path("report.json").write_text(json.dumps(report))
"""


@pytest.fixture(params=["standin", pytest.param("cuda", marks=pytest.mark.device)])
def device(request):
    if request.param == "cuda" and not (torch.cuda.is_available() and detect_hardware("cuda").tf32):
        pytest.skip("no CUDA card with TF32")
    return request.param


def diagnose(device, card="A100", seconds=30, **parts):
    script = write(device=device, **parts)
    if device == "cuda":
        print(command(script, seconds=seconds).ok().out)
    else:
        Path("block.py").write_text(IN_A_BLOCK)
        on_stand_in(card, ["block.py"]).ok()
    return read_report()


CASES = {
    "missing_tf32": {"loss": "F.cross_entropy(model(x), targets)" + HERE},
    "dead_tf32": {
        "top": TF32 + HERE,
        "setup": "model.bfloat16(); nn.init.zeros_(model[1].weight)",
        "batch": "x = inputs.bfloat16()",
    },
    "dead_autocast": autocast("bfloat16", '"cpu"', HERE) | {"top": TF32},
    "unscaled_fp16": autocast("float16") | {"update": "loss.backward(); optimizer.step()" + HERE},
    "waits": autocast("bfloat16") | {"after": "loss.item()" + HERE},
}


@pytest.mark.parametrize("kind", CASES)
def test_each_is_found_at_its_line(device, kind):
    report = diagnose(device, **CASES[kind])
    kinds = FAULTS - {"lost_updates"} | {"waits"}
    assert lines_of(report, *kinds) == [(kind, *marked_lines())]


def test_a_healthy_loop_with_a_scaler_has_no_finding(device):
    logs = {"top": TF32, "after": "if step % 5 == 1: print(loss.item())", "steps": 8}
    assert diagnose(device, **autocast("float16"), **SCALED, **logs)["findings"] == []


def test_bf16_is_emulated_on_a_t4():
    report = diagnose("standin", "T4", **autocast("bfloat16", mark=HERE))
    assert lines_of(report, *FAULTS) == [("emulated_precision", *marked_lines())]
    assert "GradScaler" in report["findings"][0]["fix"]


def test_a_copy_that_waits_is_told_from_one_that_does_not(device):
    batch = "x = torch.ones(300, 32).pin_memory().to(device, non_blocking=True)\n"
    batch += "    x = x + torch.ones(32).to(device)" + HERE
    report = diagnose(device, top=TF32, batch=batch)
    assert lines_of(report, "waits") == [("waits", *marked_lines())]
    assert "non_blocking=True" in json.dumps(report["findings"])


def test_the_switches_are_timed(device):
    report = diagnose(device, seconds=90, after="loss.item()", steps=999, **UNFUSED)
    measured = {name for name, remedy in remedies(report).items() if remedy["measured"]}
    assert measured >= {"missing_tf32", "bf16", "unfused_optimizer"}
    assert ("compile" in measured) == (device == "cuda")
    assert not remedies(report)["waits"]["measured"]


@pytest.mark.device
@pytest.mark.parametrize("flags", ["bf16 --no-cuda-graphs", "fp16 --cuda-graphs", "bf16 --compile"])
def test_our_own_script_has_no_fault_on_a_card(flags):
    if not torch.cuda.is_available():
        pytest.skip("no CUDA card")
    words = *QUICK, "--device", "cuda", "--steps", 200, "--precision", *flags.split()
    print(command(TUNED, *words, "--out", "run", seconds=120).ok().out)
    assert lines_of(read_report(), *FAULTS) == [] and read_report()["steps"] > 10
