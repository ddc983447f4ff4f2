"""What a run records about edits, and what happens when it is opened without them."""

import cProfile
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gptspeed
from common import config, model
from common.formats.metrics import read_summary
from helpers import BRIEF, ROOT, SCRIPTS, SLIGHT, TUNED, call, saved, spawn, write_story

ALLOW = "--allow-missing-edits"
SAMPLE = [SCRIPTS / "sample.py", "--model", "run", "--max-new-tokens", 2]
CONVERT = [SCRIPTS / "convert.py", "--model", "run", "--to", "hf", "--out"]
GATE = """
import torch
def edit(model):
    model.gate = torch.nn.Parameter(torch.ones(1))
    model.final_norm.register_forward_hook(lambda layer, x, y: y * model.gate)
"""


@pytest.fixture
def flags():
    return [*SLIGHT, "--data", write_story(), "--steps", 2, "--out", "run"]


@pytest.mark.slow
def test_a_debugging_assert_does_not_lock_a_run(flags):
    for folder in ("common", "ch05_training_speed", "scripts"):
        shutil.copytree(ROOT / folder, folder)
    line = "        return x + self.drop_shortcut(self.ff(self.norm2(x)))\n"
    source = Path("common/model.py").read_text()
    Path("common/model.py").write_text(source.replace(line, f"        assert x.ndim == 3\n{line}"))
    spawn(Path("ch05_training_speed", TUNED.name), *flags).ok()
    with_it = spawn(Path("scripts/convert.py"), *CONVERT[1:], "with", ALLOW).ok()
    assert "TransformerBlock.forward" in with_it.err

    evaluate = [SCRIPTS / "evaluate.py", "--model", "run", "--data", "story.txt"]
    resume = [TUNED, *flags, "--resume", "--steps", 3]
    for command in (SAMPLE, evaluate, [*CONVERT, "without"], resume):  # the assert is gone
        call(*command).refused("TransformerBlock.forward", ALLOW)
        result = call(*command, ALLOW).ok()
        assert "TransformerBlock.forward" in result.out + result.err
    torch.testing.assert_close(*(load_file(f"{f}/model.safetensors") for f in ("with", "without")))
    assert "Warning" not in call(*SAMPLE).ok().err  # the resumed run is stock again


def test_weights_that_a_missing_edit_had_added_are_left_out_only_on_request(flags):
    Path("idea.py").write_text(GATE)
    call(TUNED, *flags, "--edit", "idea.py").ok()
    call(*CONVERT, "hf", "--edit", "idea.py", ALLOW).refused("gate")
    with pytest.raises(gptspeed.UserError, match="missing"):
        gptspeed.load("run", device="cpu")
    plain = gptspeed.load("run", device="cpu", allow_missing_edits=True).module.weights()
    torch.testing.assert_close(plain | {"gate": saved("run").weights["gate"]}, saved("run").weights)
    tuning = [TUNED, *BRIEF, "--data", "story.txt", "--steps", 1, "--init-from", "run"]
    call(*tuning).refused("unknown gate")
    assert "edits that this run does not have" in call(*tuning, ALLOW).ok().out


def test_a_changed_recipe_is_recorded(flags, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(config.RECIPES, "tuned", replace(config.RECIPES["tuned"], beta2=0.5))
        assert "RECIPES in config.py" in call(TUNED, *flags).ok().out
    assert "RECIPES in config.py" in read_summary(Path("run"))["edits"]
    assert Path("run/edits/config.py").is_file()
    call(*SAMPLE).ok()  # the weights do not need it
    out = call(TUNED, *flags, "--resume", "--steps", 3).ok().out
    assert "since the run last saved, RECIPES in config.py" in out


def test_an_edited_cache_is_recorded(flags, monkeypatch):
    monkeypatch.setattr(model.KVCache, "extend", lambda cache, keys, values: (keys, values))
    call(TUNED, *flags).ok()
    assert "KVCache.extend in model.py" in read_summary(Path("run"))["edits"]


def test_lora_trains_what_an_edit_unfreezes_and_nothing_else_of_the_base(flags):
    call(TUNED, *flags).ok()
    Path("idea.py").write_text(
        "def edit(model):\n"
        "    model.tok_emb.requires_grad_(True)\n"
        "    model.final_norm.bias.requires_grad = True\n"
    )
    tuning = [*BRIEF, "--data", "story.txt", "--init-from", "run", "--lora", 2, "--out", "lora"]
    call(TUNED, *tuning, "--edit", "idea.py", "--steps", 1).ok()
    call(TUNED, *tuning, "--edit", "idea.py", "--steps", 2, "--resume").ok()
    before, after = saved("run").weights, saved("lora")
    changed = {name for name in before if not before[name].equal(after.weights[name])}
    assert changed == {"tok_emb.weight", "final_norm.bias"}
    assert after.optimizer["tok_emb.weight"]["step"] == 2


@pytest.mark.parametrize("tuned", [True, False])
def test_the_report_names_the_files_that_a_step_runs(flags, tuned):

    words = [*flags, "--fused-attention", *([] if tuned else ["--no-tuned-kernels"])]
    with cProfile.Profile() as profile:
        out = call(TUNED, *words).ok().out
    ran = {
        (e.code.co_name, e.code.co_filename)
        for e in profile.getstats()
        if hasattr(e.code, "co_name")
    }
    rows = re.findall(r"^Runs +[\w-]+: (\w+) in (\S+)$", out, re.MULTILINE)
    assert len(rows) > 3 and (("chunked_cross_entropy", "loss.py") in rows) != tuned
    unused = {"fresh_mask", "native_gelu"}  # the fused forms pass these over
    assert {(n, str(ROOT / "common" / file)) for n, file in rows if n not in unused} <= ran
