"""`pytest -m device`: what only a real accelerator can show. It needs no network.

GPTSPEED_TEST_DEVICE=cpu rehearses those that can run there.
"""

import os
from pathlib import Path

import pytest
from test_resume import TORCHRUN

from common.formats.metrics import read_summary
from common.measure.memory import RUNTIME_BYTES
from common.precision import PrecisionError, choose_precision, detect_hardware, select_device
from common.run.diagnosis import check_step
from helpers import DDP, FSDP, ORIG, QUICK, TUNED, call, crash_after, finish, losses, start

pytestmark = [pytest.mark.device, pytest.mark.slow, pytest.mark.unabridged]
TOLERANCE = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 2e-2, "bf16": 3e-2, "fp8": 0.15}


@pytest.fixture
def device():
    request = os.environ.get("GPTSPEED_TEST_DEVICE", "auto")
    found, note = select_device(request)
    if found.type == "cpu" and request == "auto":
        pytest.skip(f"no accelerator. {note}".strip())
    return found


def train(device, out, *flags, script=TUNED):
    return call(script, *QUICK, "--steps", 8, "--device", device, *flags, "--out", out).ok()


@pytest.mark.parametrize("recipe", ["tuned", "modern"])
@pytest.mark.parametrize("name", TOLERANCE)
def test_each_precision_follows_fp32_on_the_cpu(device, name, recipe):
    try:
        precision = choose_precision(detect_hardware(device), name)
    except PrecisionError as error:
        pytest.skip(str(error))
    assert check_step(precision, device)["ok"]
    flags = ["--recipe", recipe, "--preset", "tiny", "--dropout", 0, "--lr", 0.001]
    train("cpu", "cpu", *flags)
    out = train(device, "there", *flags, "--precision", name).out
    if name == "fp8":
        assert ("by emulation" in out) != precision.hardware.fp8
    if not read_summary(Path("there"))["skipped_steps"]:
        assert losses("there") == pytest.approx(losses("cpu"), abs=TOLERANCE[name])
    assert losses("there")[-1] < losses("there")[0]


@pytest.mark.parametrize("loss", ["--chunked-loss", "--no-chunked-loss"])
def test_compiled_follows_eager(device, loss):
    if device.type == "mps" or (detect_hardware(device).capability or (8, 0)) < (8, 0):
        pytest.skip("Triton needs NVIDIA capability 8.0, and MPS's compiler is a prototype")
    flags = ["--precision", "auto", "--n-layers", 2, loss]
    train(device, "eager", *flags)
    assert "on: requested" in train(device, "compiled", *flags, "--compile").out
    assert losses("compiled") == pytest.approx(losses("eager"), abs=TOLERANCE["bf16"])


@pytest.mark.parametrize("script", [DDP, FSDP], ids=["02", "03"])
def test_one_rank_over_the_devices_own_back_end(device, script):
    if device.type == "mps":
        pytest.skip("MPS has no collectives")
    train(device, "alone", "--micro-batch-size", 2)
    launch = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", script, *QUICK]
    flags = ["--steps", 8, "--micro-batch-size", 2, "--device", device.type, "--out", "rank"]
    finish(start([*launch, *flags])).ok()
    assert losses("rank") == pytest.approx(losses("alone"), abs=TOLERANCE["fp32"])


def test_resume(device):
    flags = ["--precision", "auto", "--optimizer", "muon", "--dropout", 0.1, "--save-every", 3]
    train(device, "unbroken", *flags)
    crash_after(5, TUNED, *QUICK, "--steps", 8, "--device", device, *flags, "--out", "run")
    assert "Resuming after step 3" in train(device, "run", *flags, "--resume").out
    assert losses("run") == pytest.approx(losses("unbroken"), abs=TOLERANCE["bf16"])


@pytest.mark.parametrize(
    "words",
    [[ORIG], [TUNED], [TUNED, "--dropout", 0.1, "--optimizer", "muon"], [TUNED, "--arch", "qwen3"]],
    ids=["00", "01", "dropout and muon", "qwen3"],
)
def test_the_estimate_against_the_allocators_peak(device, words):
    if device.type in ("cpu", "mps"):
        pytest.skip(f"torch reports no peak of the tensors on {device.type}")
    flags = ["--preset", "124m", "--context-length", 1024, "--micro-batch-size", 2, "--no-save"]
    train(device, "run", *flags, "--precision", "auto", "--steps", 3, *words[1:], script=words[0])
    summary = read_summary(Path("run"))
    estimate = summary["estimated_bytes"] - RUNTIME_BYTES
    assert estimate == pytest.approx(summary["peak_memory_bytes"], rel=0.15)
