"""Shared spelling, averaged weights and softened logits."""

import shutil

import pytest
import torch

from common.short_text import SharedSpelling, ShortTextTricks, groups_of
from common.text.learn import learn_tokenizer
from common.text.request import DataRequest
from helpers import (
    BRIEF,
    CPU,
    DDP,
    FSDP,
    QWEN,
    ROOT,
    TUNED,
    assert_same_run,
    call,
    crash_after,
    fork_all,
    losses,
    random_weights,
    run_settings,
    saved,
    sped_up,
    write_story,
)

MODERN = [*BRIEF, "--recipe", "modern", "--data", "story.txt", "--context-length", 16]
MODERN += ["--vocab-size", 275, "--steps", 14, "--soften", 0.9, "--dropout", 0]


def test_the_groups_steps_are_those_of_a_dense_matrix_in_fp64():
    tokenizer = learn_tokenizer(DataRequest([write_story()]), 275)
    groups = [set(enumerate(groups_of(tokenizer.token_bytes(t)))) for t in range(275)]
    every_group = list(set().union(*groups))
    member = torch.tensor([[g in own for g in every_group] for own in groups]).double()
    weight = torch.zeros(320, 4)  # with rows of padding
    optimizer, spelling = torch.optim.AdamW([weight], lr=0.5), SharedSpelling(tokenizer, CPU)
    expected, squares = 0, []
    for step in (1, 2, 3):
        optimizer.state[weight]["exp_avg"] = momentum = torch.randn(320, 4)
        spelling.step(weight, optimizer, step)
        summed = member.T @ momentum[:275].double()
        squares.append(summed.square())
        expected -= 0.5 * 0.1 * member @ (summed / (sum(squares) / step).sqrt())
    torch.testing.assert_close(weight[:275].double(), expected, atol=1e-4, rtol=0)
    assert not weight[275:].any() and groups_of(b" King")[0] == groups_of(b"king")[0]


def test_the_last_step_leaves_the_average_of_the_late_weights():
    model, cfg = sped_up(QWEN, random_weights(QWEN)), run_settings(average_weights=True, steps=200)
    optimizer, weight = torch.optim.AdamW(model.parameters()), model.tok_emb.weight
    optimizer.state[weight]["step"] = 0
    tricks = ShortTextTricks(model, optimizer, None)
    for step in range(1, 201):
        weight.data.fill_(step)
        tricks.after_step(step, cfg)
        assert step == 200 or weight[0, 0] == step
    # That average weighs step s by s ** 9, so its centre is ten elevenths of the way.
    assert weight[0, 0].item() == pytest.approx(200 * 10 / 11, abs=1)


def test_softening_scales_the_logits_once():
    model, tokens = sped_up(QWEN, random_weights(QWEN)), torch.randint(257, (1, 8))
    before, tricks = model(tokens), ShortTextTricks(model, None, None)
    for step in (9, 10):
        tricks.after_step(step, run_settings(soften=0.9))
    torch.testing.assert_close(model(tokens), 0.9 * before)


@pytest.mark.slow
def test_the_tricks_act_resume_exactly_and_agree_on_two_ranks():
    write_story()
    assert "shared spelling, averaged weights" in call(TUNED, *MODERN, "--out", "run").ok().out
    crash_after(12, TUNED, *MODERN, "--save-every", 4, "--out", "broken")
    shutil.copytree("broken", "fsdp")
    call(TUNED, *BRIEF, "--out", "broken", "--resume").ok()
    assert_same_run("run", "broken")
    resumed = [FSDP, *BRIEF, "--out", "fsdp", "--resume"]
    fork_all([DDP, *MODERN, "--out", "ddp"], resumed, ranks=2).ok()
    for other in ("ddp", "fsdp"):
        assert losses(other, "val_loss") == pytest.approx(losses("run", "val_loss"), abs=2e-4)
    for off in ("--no-share-spelling", "--no-average-weights"):
        call(TUNED, *MODERN, off, "--out", off[2:]).ok()
        assert losses(off[2:], "val_loss")[-1] != losses("run", "val_loss")[-1]


def test_a_run_that_may_stop_at_a_target_announces_no_ending_that_it_would_skip():
    flags = [*BRIEF, "--recipe", "modern", "--data", write_story(), "--context-length", 16]
    flags += ["--epochs", 5, "--target-loss", 99, "--eval-every", 2]
    out = call(TUNED, *flags, "--out", "run").ok().out
    assert saved("run").step == 2 and "averaged" not in out and "softened" not in out
    assert "no weights are averaged" in call(TUNED, *flags, "--average-weights").ok().out


@pytest.mark.parametrize(("width", "factor"), [(64, 1), (128, 0.97)])
def test_a_run_of_a_few_epochs_is_softened_only_if_its_model_is_wide(width, factor):
    flags = ["--recipe", "modern", "--data", write_story(), "--context-length", 16, "--epochs", 3]
    call(TUNED, *BRIEF, *flags, "--emb-dim", width, "--out", "run").ok()
    assert saved("run").cfg.average_weights and saved("run").cfg.soften == factor


def test_an_earlier_modern_run_keeps_its_recipe_when_resumed_or_repeated():
    shutil.copytree(ROOT / "tests" / "formats" / "v2" / "learnt", "v2")
    flags = ["--device", "cpu", "--data", write_story(), "--steps", 4]
    call(TUNED, *flags, "--config", "v2/run/config.toml", "--out", "again").ok()
    call(TUNED, *flags, "--out", "v2/run", "--resume").ok()
    for cfg in (saved("again").cfg, saved("v2/run").cfg):
        assert cfg.recipe == "modern"
        assert (cfg.share_spelling, cfg.average_weights, cfg.soften) == (False, False, 1)


@pytest.mark.parametrize(
    ("flags", "tied", "clip"),
    [
        ([], False, 0),
        (["--emb-dim", 128], False, 0),
        (["--emb-dim", 192], True, 1),
        (["--optimizer", "adamw"], False, 1),
        (["--tie-head", "--clip", 2], True, 2),
        (["--teach-copying", "--emb-dim", 96], True, 1),
    ],
)
def test_a_small_model_goes_without_the_tricks_that_did_not_help_it(flags, tied, clip):
    flags = ["--recipe", "modern", "--data", write_story(), "--epochs", 40, "--dry-run", *flags]
    call(TUNED, *BRIEF, *flags, "--out", "run").ok()
    assert (saved("run").cfg.model.tie_head, saved("run").cfg.clip) == (tied, clip)
