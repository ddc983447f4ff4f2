"""No command replaces weights that another run needs, unless it names that run and is forced."""

import shutil
from pathlib import Path

import pytest
import torch

import gptspeed
from common.distributed import World
from common.formats.runfolder import RunFolder
from common.formats.weights import checksum_of, load_pretrained, merged
from common.planning import start
from helpers import BRIEF, CPU, DDP, SCRIPTS, SLIGHT, TUNED, call, saved, spawn, write_story

RESUME = [TUNED, *BRIEF, "--resume", "--out"]


def tune(base, out, *flags, lora=4):
    flags = ["--data", "story.txt", "--steps", 2, "--lr", 0.01, "--batch-size", 4, *flags]
    flags += ["--lora", lora] if lora else []
    return call(TUNED, *BRIEF, "--init-from", base, "--out", out, *flags)


def tune_on_top(base, out):
    """As release 0.4 did: merge a run's adapters, and keep that run as the base of new ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "load_pretrained", lambda *how: merged(load_pretrained(*how)))
        tune(base, out).ok()


def convert(model, to, out, *flags):
    return call(SCRIPTS / "convert.py", "--model", model, "--to", to, "--out", out, *flags)


def weights_of(model):
    return checksum_of(load_pretrained(model).weights)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture(autouse=True)
def first_and_hf():
    call(TUNED, *SLIGHT, "--data", write_story(), "--steps", 2, "--out", "first").ok()
    convert("first", "hf", "hf").ok()


def test_a_lora_run_is_never_written_into_its_own_base():
    tune("hf", "j").ok()
    before = contents("hf")
    Path("link").symlink_to("hf")
    for base, out in [("hf", "hf"), ("hf/model.safetensors", "link"), ("j", "hf")]:
        tune(base, out, "--force").refused("its own source")
    assert contents("hf") == before


def test_another_run_is_not_written_into_a_base_either():
    tune("hf", "j").ok()
    before = contents("hf")
    tune("first", "hf", lora=None).refused(str(Path("j").resolve()), "--force")
    assert contents("hf") == before


def test_a_run_that_an_earlier_release_wrote_into_its_base_opens():
    tune("hf", "j").ok()
    expected = weights_of("j")
    shutil.copytree("j", "hf", dirs_exist_ok=True)
    assert weights_of("hf") == expected
    convert("hf", "hf", "hf", "--overwrite").refused("its own source")
    call(*RESUME, "hf", "--steps", 3, "--force").ok()


@pytest.mark.parametrize("target", [".", "checkpoint.pt", "../j2"])
def test_a_base_that_leads_back_to_the_adapters_gets_one_short_message(target):
    tune("hf", "j").ok()
    tune_on_top("j", "j2")
    shutil.rmtree("hf")
    Path("j/base").symlink_to(target)
    result = call(SCRIPTS / "sample.py", "--model", "j")
    result.refused("only LoRA adapters")
    assert len(result.err) < 800


def test_a_base_may_be_a_link_to_another_runs_adapters_or_a_copy_of_them():
    tune("hf", "j").ok()
    tune_on_top("j/best.pt", "j2")
    expected = weights_of("j2")
    Path("j").rename("moved")
    Path("j2/base").symlink_to("../moved/best.pt")
    assert weights_of("j2") == expected
    Path("j2/base").unlink()
    shutil.copy("moved/best.pt", "j2/base")
    assert weights_of("j2") == expected


def test_converting_a_run_spares_its_base_wherever_that_has_moved():
    tune("hf", "j").ok()
    tune_on_top("j", "j2")
    Path("hf").rename("moved")
    Path("j/base").symlink_to("../moved")
    before = contents("moved")
    for model in ("j", "j/best.pt", "j2"):
        for to, out in [("hf", "moved"), ("peft", "moved"), ("book", "moved/model.safetensors")]:
            convert(model, to, out, "--overwrite", "--force").refused("its own source")
    with pytest.raises(gptspeed.UserError, match="its own source"):
        gptspeed.load("j", device="cpu").export("hf", "moved", overwrite=True)
    assert contents("moved") == before


def test_converting_another_model_names_the_runs_that_it_would_break():
    tune("hf", "far/away/j").ok()
    before = contents("hf")
    convert("first", "hf", "hf", "--overwrite").refused("far/away/j", "--force")
    convert("first", "book", "far/away/j/checkpoint.pt", "--overwrite").refused("--force")
    with pytest.raises(gptspeed.UserError, match="far/away/j"):
        gptspeed.load("first", device="cpu").export("hf", "hf", overwrite=True)
    assert contents("hf") == before
    convert("first", "hf", "hf", "--overwrite", "--force").ok()
    shutil.rmtree("far")
    convert("first", "hf", "hf", "--overwrite").ok()


@pytest.mark.parametrize("base", ["j", "j/best.pt", "j/checkpoint.pt"])
def test_extending_a_base_names_the_run_that_needs_it(base):
    tune("hf", "j").ok()
    tune_on_top(base, "j2")
    shutil.rmtree("cache")  # as for the runs of an earlier release
    expected = saved("j").step
    call(*RESUME, "j", "--steps", 4).refused(str(Path("j2").resolve()), "--force")
    assert saved("j").step == expected
    call(*RESUME, "j2", "--steps", 3).ok()
    call(*RESUME, "j", "--steps", 4, "--force").ok()
    assert saved("j").step == 4
    assert "force" not in Path("j/config.toml").read_text()


def test_what_leaves_a_base_as_it_is_needs_no_force():
    call(*RESUME, "first", "--steps", 4, "--keep-every", 4).ok()
    tune("first/step-4.pt", "from-a-snapshot").ok()
    tune("first", "copied").ok()
    tune("first", "whole", lora=None).ok()
    expected = [weights_of(run) for run in ("from-a-snapshot", "copied")]
    call(*RESUME, "first").ok()  # no step is left to take
    assert weights_of("copied") == expected[1]
    shutil.copytree("first", "copied/base")
    call(*RESUME, "first", "--steps", 6).ok()
    assert [weights_of(run) for run in ("from-a-snapshot", "copied")] == expected


def test_a_run_that_is_still_training_is_no_base():
    live = RunFolder(Path("first"), World(CPU))
    live.claim()
    tune("first", "j").refused("still being trained")
    live.release()
    tune("first", "j").ok()


@pytest.mark.slow
def test_all_ranks_refuse_together():
    tune("first", "j").ok()
    spawn(DDP, *RESUME[1:], "first", "--steps", 4, ranks=2).refused("--force")


def test_an_export_leaves_nothing_of_the_other_format_to_be_applied_twice():
    from transformers import AutoModelForCausalLM

    tune("hf", "j").ok()
    convert("j", "peft", "out").ok()
    convert("j", "hf", "out", "--overwrite").ok()
    tokens = torch.arange(9)[None]
    theirs = AutoModelForCausalLM.from_pretrained("out")(tokens).logits
    ours = gptspeed.load("j", device="cpu").module(tokens)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    convert("j", "peft", "out", "--overwrite").refused("holds a whole model")
