"""`pytest -m device`: what only a real accelerator can show. It needs no network.

GPTSPEED_TEST_DEVICE=cpu rehearses those that can run there.
"""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from bench.finetuning.speed import random_records
from bench.throughput import stand_in_tokenizer
from common.commands.launcher import local_launch
from common.formats.metrics import read_summary
from common.measure.memory import RUNTIME_BYTES
from common.precision import PrecisionError, choose_precision, detect_hardware, select_device
from helpers import DDP, FSDP, ORIG, QUICK, TUNED, call, crash_after, finish, losses, saved, start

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
    flags = ["--recipe", recipe, "--preset", "tiny", "--dropout", 0, "--lr", 0.001]
    train("cpu", "cpu", *flags)
    out = train(device, "there", *flags, "--precision", name).out
    if name == "fp8":
        assert ("by emulation" in out) != precision.hardware.fp8
    if not read_summary(Path("there"))["skipped_steps"]:
        assert losses("there") == pytest.approx(losses("cpu"), abs=TOLERANCE[name])
    assert losses("there")[-1] < losses("there")[0]


@pytest.mark.parametrize(
    "words",
    [
        [TUNED, "--chunked-loss", "--precision", "fp16"],
        [TUNED, "--no-chunked-loss", "--arch", "qwen3", "--optimizer", "muon"],
        [DDP, "--micro-batch-size", 2],
        [FSDP, "--arch", "qwen3", "--optimizer", "muon"],
        [FSDP, "--precision", "fp16"],
    ],
    ids=["01 fp16", "01 qwen3", "02", "03 qwen3", "03 fp16"],
)
def test_compiled_follows_eager(device, words):
    if device.type == "mps" or (detect_hardware(device).capability or (8, 0)) < (7, 0):
        pytest.skip("torch compiles from NVIDIA capability 7.0, and on MPS only as a prototype")
    flags = ["--precision", "auto", "--n-layers", 2, *words[1:]]
    train(device, "eager", *flags, "--no-cuda-graphs")
    out = train(device, "compiled", *flags, "--compile", script=words[0]).out
    assert "on: requested" in out and " is off" not in out
    assert losses("compiled") == pytest.approx(losses("eager"), abs=TOLERANCE["bf16"])


@pytest.mark.parametrize("name", ["fp32", "auto", "fp16"])
def test_cuda_graphs_change_no_loss(device, name):
    if detect_hardware(device).backend != "nvidia":
        pytest.skip("CUDA graphs need an NVIDIA GPU")
    flags = ["--precision", name, "--dropout", 0.1, "--eval-every", 2]
    train(device, "launched", *flags, "--no-cuda-graphs")
    train(device, "replayed", *flags)
    assert saved("replayed").cfg.speedups.cuda_graphs
    assert losses("replayed") == pytest.approx(losses("launched"), abs=TOLERANCE["fp32"])


def test_lora_replays_a_graph_for_each_length_of_record(device):
    if detect_hardware(device).backend != "nvidia":
        pytest.skip("CUDA graphs need an NVIDIA GPU")
    Path("records.json").write_text(json.dumps(random_records(60)))
    train(device, "base", "--arch", "qwen3", "--context-length", 256)
    flags = ["--init-from", "base", "--lora", 4, "--instructions", "records.json", "--steps", 20]
    flags += ["--device", device, "--batch-size", 4, "--eval-every", 7, "--sample-tokens", 0]
    call(TUNED, *flags, "--no-cuda-graphs", "--out", "launched").ok()
    assert "without its CUDA graph" not in call(TUNED, *flags, "--out", "replayed").ok().err
    assert saved("replayed").cfg.speedups.cuda_graphs
    assert losses("replayed") == pytest.approx(losses("launched"), abs=TOLERANCE["tf32"])


@pytest.mark.parametrize(("vocab", "spread"), [(50257, 1), (50257, 100), (257, 1), (16384, 1)])
def test_the_triton_loss_against_fp64(device, vocab, spread):
    hardware = detect_hardware(device)
    if hardware.backend != "nvidia" or not hardware.bf16:
        pytest.skip("this kernel is for NVIDIA's GPUs with bf16")
    kernel = pytest.importorskip("common.kernels.loss_triton")
    logits = (spread * torch.randn(300, vocab + -vocab % 64, device=device)).bfloat16()
    targets = torch.randint(vocab, (300,), device=device)
    targets[:100] = logits[:100, :vocab].argmax(1)
    exact = logits.double().requires_grad_()
    wanted = F.cross_entropy(exact[:, :vocab], targets, reduction="none")
    wanted.sum().backward()
    loss, gradient = kernel._in_place(logits, targets[:, None], vocab)
    torch.testing.assert_close(loss.flatten().double(), wanted, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradient.double(), exact.grad, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("script", [DDP, FSDP], ids=["02", "03"])
def test_one_rank_over_the_devices_own_back_end(device, script):
    if device.type == "mps":
        pytest.skip("MPS has no collectives")
    train(device, "alone", "--micro-batch-size", 2)
    launch = [sys.executable, "-m", "torch.distributed.run", *local_launch(1), script, *QUICK]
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
    [
        [ORIG],
        [TUNED],
        [TUNED, "--dropout", 0.1, "--optimizer", "muon"],
        [TUNED, "--arch", "qwen3"],
        [TUNED, "--compile"],
    ],
    ids=["00", "01", "dropout and muon", "qwen3", "compiled"],
)
def test_the_estimate_against_the_allocators_peak(device, words):
    if device.type in ("cpu", "mps"):
        pytest.skip(f"torch reports no peak of the tensors on {device.type}")
    flags = ["--preset", "124m", "--context-length", 1024, "--no-save", "--batch-size", 16]
    flags += ["--micro-batch-size", 8, "--tokenizer", stand_in_tokenizer()]  # for the logits
    train(device, "run", *flags, "--precision", "auto", "--steps", 3, *words[1:], script=words[0])
    summary = read_summary(Path("run"))
    estimate = summary["estimated_bytes"] - RUNTIME_BYTES
    assert estimate == pytest.approx(summary["peak_memory_bytes"], rel=0.15)
