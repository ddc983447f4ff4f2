"""LoRA: its sums, its checkpoints, its runs on several ranks, and its exports."""

import io
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import gptspeed
from common.building.architectures import model_with
from common.formats.export import export
from common.formats.weights import load_pretrained
from common.lora import is_adapter
from common.planning.speedups import default_speedups
from helpers import (
    BRIEF,
    DDP,
    FSDP,
    QWEN,
    ROOT,
    SCRIPTS,
    SMALL,
    TUNED,
    assert_same_run,
    call,
    crash_after,
    fork_all,
    losses,
    on_cpu,
    on_stand_in,
    random_weights,
    relative_error,
    saved,
    sped_up,
)
from open_models import as_messages, records, reference, save_model, write_records

LORA = [*BRIEF, "--init-from", "base", "--lora", 4, "--instructions", "records.json", "--lr", 0.01]
QUESTION = [{"role": "user", "content": "the cat sat on"}]


def tuned(family="llama", *flags):
    save_model(family)
    write_records()
    return call(TUNED, *LORA, "--steps", 4, "--out", "run", *flags).ok()


@pytest.mark.every_cpu
@pytest.mark.parametrize(("name", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
@pytest.mark.parametrize("cfg", [SMALL, replace(QWEN, n_kv_heads=1)], ids=["gpt2", "qwen3"])
def test_every_speedup_gives_the_plain_adapters_gradients_in_fp64(cfg, name, tolerance):
    weights = random_weights(cfg)
    cfg, precision = replace(cfg, lora_rank=4), on_cpu(name)
    plain = model_with(cfg, weights)
    for key, parameter in plain.named_parameters():
        if key.endswith("lora_b"):
            parameter.data.normal_(std=0.1)
    weights = {key: tensor.clone() for key, tensor in plain.weights().items()}
    speedups = replace(default_speedups(precision), recompute_gelu=False)
    fast = sped_up(cfg, weights, speedups, precision)
    inputs, targets = torch.randint(257, (2, 12, 16))
    inputs[:, :9], targets[:, :10] = inputs[0, :9].clone(), -100  # an opening that all share
    plain.double()(inputs, targets).backward()
    with precision.autocast():
        loss = fast(inputs, targets)
    loss.backward()
    for (key, ours), theirs in zip(fast.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad is not None) == is_adapter(key)
        assert ours.grad is None or relative_error(ours.grad, theirs.grad) < tolerance, key


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_checkpoint_holds_only_adapters_and_resumes_exactly(precision):
    flags = ["--precision", precision, "--steps", 5, "--save-every", 1]  # into a second epoch
    tuned("llama", *flags)
    kept = saved("run")
    assert all(map(is_adapter, kept.weights))
    assert {name for name, state in kept.optimizer.items() if state} == set(kept.weights)
    crash_after(2, TUNED, *LORA, *flags, "--out", "broken")
    call(TUNED, "--device", "cpu", "--sample-tokens", 0, "--out", "broken", "--resume").ok()
    assert_same_run("run", "broken")


def test_a_missing_or_changed_base_is_named_and_a_moved_one_is_found():
    tuned()
    chat = [SCRIPTS / "chat.py", "--model", "run", "--prompt", "the cat", "--max-new-tokens", 4]
    answer = call(*chat).ok().out
    Path("base").rename("elsewhere")
    call(*chat).refused("only LoRA adapters", "missing")
    save_model()
    call(*chat).refused("have changed")
    call(TUNED, "--out", "run", "--resume", "--steps", 5).refused("have changed")
    Path("elsewhere").rename("run/base")
    assert call(*chat).ok().out == answer


def test_a_lora_run_of_format_4_still_resumes():
    shutil.copytree(ROOT / "tests" / "formats" / "v4", "v4")
    flags = ["--device", "cpu", "--instructions", write_records(), "--resume"]
    call(TUNED, *flags, "--out", "v4/run", "--steps", 4).ok()
    assert losses("v4/run") == pytest.approx(losses("v4/unbroken"), abs=1e-4)


@pytest.mark.slow
def test_any_micro_batch_and_number_of_ranks_give_the_same_losses():
    tuned()  # its third batch is short
    flags = [*LORA, "--steps", 4]
    call(TUNED, *flags, "--micro-batch-size", 1, "--out", "passes").ok()
    ddp, fsdp = [DDP, *flags, "--micro-batch-size", 2], [FSDP, *flags]
    fork_all([*ddp, "--out", "ddp"], [*fsdp, "--out", "fsdp"], ranks=2).ok()
    for other in ("passes", "ddp", "fsdp"):
        assert losses(other) == pytest.approx(losses("run"), abs=1e-4)
        assert losses(other, "val_loss") == pytest.approx(losses("run", "val_loss"), abs=1e-4)
    ours, sharded = load_pretrained("run").weights, load_pretrained("fsdp").weights
    torch.testing.assert_close(sharded, ours, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_t4_would_tune_resume_and_chat_as_the_cpu_does():
    tuned()
    there = [TUNED, *LORA, "--device", "auto", "--precision", "auto", "--out", "gpu", "--resume"]
    there += ["--schedule", "constant", "--warmup-steps", 0]
    call(*there, "--device", "cpu", "--precision", "fp32", "--steps", 4, "--out", "cpu").ok()
    chat = [SCRIPTS / "chat.py", "--model", "gpu", "--prompt", "the cat", "--max-new-tokens", 3]
    steps = [*there, "--steps", 2], [*there, "--steps", 4, "--sample-tokens", 2]
    out = on_stand_in("T4", *steps, chat).ok().out
    assert "100.0% fp16" in out and "Resuming after step 2" in out
    assert losses("gpu") == pytest.approx(losses("cpu"), abs=0.05)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3"])
def test_transformers_peft_and_llama_cpp_answer_as_we_do(family):
    from peft import PeftModel

    tuned(family)
    ours = gptspeed.load("run", device="cpu", precision="fp32")
    export("run", "hf", Path("hf"))
    export("run", "peft", Path("peft"))
    tokenizer = AutoTokenizer.from_pretrained("peft")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    tokens = torch.tensor([prompt])
    logits = ours.module(tokens)
    assert not torch.allclose(logits, reference("base")(tokens).logits, atol=0.1)
    for theirs in (reference("hf"), PeftModel.from_pretrained(reference("base"), "peft")):
        torch.testing.assert_close(theirs(tokens).logits, logits, atol=1e-4, rtol=0)
    greedy = reference("hf").generate(tokens, max_new_tokens=6)[0].tolist()

    export("run", "gguf", Path("a.gguf"))
    if not shutil.which("llama-simple"):
        pytest.skip("llama.cpp is not on the PATH. All before it has passed.")
    command = ["llama-simple", "-m", "a.gguf", "-n", "6", tokenizer.decode(prompt)]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert printed.startswith(b"".join(map(ours.tokenizer.token_bytes, greedy)).split(b"\0")[0])


def test_a_model_learns_its_answers_and_stops_after_them(monkeypatch):
    save_model("qwen3")
    rows = [
        {"instruction": q, "input": "", "output": a} for q, a in (("cat", "a mat"), ("two", "dogs"))
    ]
    flags = ["--init-from", "base", "--instructions", write_records(rows=rows * 3), "--out", "run"]
    out = call(TUNED, *BRIEF, *flags, "--steps", 60, "--lr", 0.01, "--sample-tokens", 9).ok().out
    assert "the record   a mat\n  the model    a mat\n" in out
    assert gptspeed.load("run").chat(as_messages(rows[0])[:1]) == "a mat"
    monkeypatch.setattr("sys.stdin", io.StringIO("cat\n\n" + "two " * 300))
    chat = call(SCRIPTS / "chat.py", "--model", "run").refused("Shorten it")
    assert chat.out == "a mat\n"


def test_lora_needs_a_model_and_peft_needs_lora():
    save_model()
    call(TUNED, "--lora", 4, "--instructions", write_records(rows=records(3))).refused(
        "--init-from"
    )
    call(SCRIPTS / "convert.py", "--model", "base", "--to", "peft", "--out", "o").refused("--lora")
