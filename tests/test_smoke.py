"""Does training work on this machine? `python scripts/bootstrap.py smoke` runs these.

Each test runs once for each device. They need no network, and no package but pytest.
"""

from pathlib import Path

import pytest

from common.commands.diagnosis import check_step
from common.formats.metrics import read_summary
from common.measure.probe import MANTISSA_BITS, check_long_matmuls, mantissa_bits, matmul_in
from common.precision import PrecisionError, choose_precision, detect_hardware
from helpers import (
    DDP,
    ORIG,
    SCRIPTS,
    TUNED,
    assert_same_run,
    call,
    crash_after,
    fork,
    losses,
    working_device,
    write_story,
)

pytestmark = pytest.mark.real_cpu
GPUS = [pytest.param(name, marks=pytest.mark.device) for name in ("mps", "cuda", "xpu")]
SHAPE = ["--n-layers", 1, "--emb-dim", 32, "--n-heads", 2, "--tokenizer", "bytes"]
each_device = pytest.mark.parametrize("device", ["cpu", *GPUS], indirect=True)
each_precision = pytest.mark.parametrize("name", MANTISSA_BITS)
each_architecture = pytest.mark.parametrize("arch", ["gpt2", "qwen3"])


@pytest.fixture
def device(request, record_property):
    found = working_device(request.param)
    record_property("name", detect_hardware(found).name)
    return found


def offered(device, name):
    try:
        return choose_precision(detect_hardware(device), name)
    except PrecisionError as error:
        pytest.skip(str(error))


def flags_for(device, steps):
    flags = ["--device", device, "--data", write_story(), "--context-length", 16, "--batch-size", 4]
    return [*flags, "--steps", steps, "--lr", 0.01, "--sample-tokens", 0]


def assert_learnt(folder):
    before, *_, after = losses(folder, "val_loss")
    assert before > 5 and after < 3  # guessing among the 257 tokens gives 5.5


@each_architecture
@each_device
def test_00_learns(device, arch):
    start = SHAPE
    if arch == "qwen3":  # 00 builds only the book's model, but it trains any that it is given
        untrained = ["--arch", arch, "--lr", 1e-9, "--out", "start"]
        call(TUNED, *flags_for("cpu", 1), *SHAPE, *untrained).ok()
        start = ["--init-from", "start"]
    call(ORIG, *flags_for(device, 25), *start, "--out", "run").ok()
    assert_learnt("run")


@each_precision
@each_architecture
@each_device
def test_01_learns(device, arch, name):
    offered(device, name)
    recipe = ["--arch", arch, "--optimizer", "muon" if arch == "qwen3" else "adamw"]
    call(TUNED, *flags_for(device, 25), *SHAPE, *recipe, "--precision", name, "--out", "run").ok()
    assert_learnt("run")


@each_precision
@each_device
def test_the_precision_report_is_true(device, name):
    precision = offered(device, name)
    out = call(TUNED, *flags_for(device, 1), *SHAPE, "--precision", name, "--out", "run").ok().out
    shares = read_summary(Path("run"))["precision"]["measured_flop_shares"]
    assert f"Compute dtype  {name}" in out and "WARNING" not in out and "mantissa" not in out
    if name == "fp8":  # only the blocks' linear layers, and on a CPU only by emulation
        assert ("fp8" in shares) != ("by emulation" in out)
    else:
        assert shares == {"fp32" if name == "tf32" else name: 1.0}
    precision.apply()
    assert mantissa_bits(matmul_in(precision), device) == MANTISSA_BITS[name]


@each_precision
@each_architecture
@each_device
def test_gradients_agree_with_fp64(device, arch, name):
    precision = offered(device, name)
    result = check_step(precision, device, arch)  # at GPT-2's vocabulary of 50,257
    assert result["ok"], result
    check_long_matmuls(precision, device)


@each_device
def test_save_resume_and_sample(device):
    flags = [TUNED, *flags_for(device, 8), *SHAPE, "--dropout", 0.1, "--save-every", 3, "--resume"]
    call(*flags, "--out", "unbroken").ok()
    crash_after(5, *flags, "--out", "run")
    assert "Resuming after step 3" in call(*flags, "--out", "run").ok().out
    assert losses("run") == pytest.approx(losses("unbroken"), abs=0.01)
    if device.type == "cpu":  # a GPU's kernels may add in another order each time
        assert_same_run("run", "unbroken")
    sample = [SCRIPTS / "sample.py", "--model", "run", "--prompt", "the ", "--max-new-tokens", 9]
    there, on_cpu = (call(*sample, "--device", d).ok().out for d in (device, "cpu"))
    assert there == on_cpu and len(there) > len("the \n")


@each_device
def test_02_on_two_ranks(device):
    if device.type != "cpu":
        pytest.skip("two ranks need two devices, or a CPU")
    flags = [*flags_for(device, 25), *SHAPE, "--precision", "fp32", "--optimizer", "muon"]
    call(TUNED, *flags, "--out", "one").ok()
    fork(DDP, *flags, "--steps", 25, "--out", "two", ranks=2).ok()
    assert_learnt("two")
    assert losses("two") == pytest.approx(losses("one"), abs=1e-3)
    fork(DDP, *flags, "--steps", 27, "--out", "two", "--resume", ranks=2).ok()
    assert len(losses("two")) == 27
    assert call(SCRIPTS / "sample.py", "--model", "two", "--prompt", "the").ok().out[:3] == "the"
