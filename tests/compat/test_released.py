"""What the releases offered still works: their names, their flags and their scripts."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import interface
from common.config import Speedups
from common.model import GPTModel
from helpers import (
    QUICK,
    ROOT,
    SCRIPTS,
    SMALL,
    TUNED,
    call,
    fork_all,
    losses,
    run_settings,
    write_story,
)

RELEASES = [ROOT / "tests" / "released" / version for version in ("0.1", "0.2", "0.3", "0.4")]
MARKS = dict.fromkeys(RELEASES[:-1], pytest.mark.release)  # the latest is replayed every time
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
LOSSES = [  # as each release computed them
    pytest.param(release, case, values, id=f"{release.name} {case}", marks=MARKS.get(release, ()))
    for release in RELEASES
    for case, values in json.loads((release / "losses.json").read_bytes()).items()
]
STORED = [  # runs that were killed after step 3 of 4, and the losses of the unbroken ones
    pytest.param(
        release / "stored", run, values, id=f"{release.name} {run}", marks=MARKS.get(release, ())
    )
    for release in RELEASES[2:]
    for run, values in json.loads((release / "stored" / "losses.json").read_bytes()).items()
]
STORED_INPUTS = {
    "modern": ["--data", "boats.csv"],
    "edited": ["--data", "boats.csv", "--edit", "idea.py"],
    "lora": ["--instructions", "records.json"],
}


def accepts_old_calls(old, new):
    """The old parameters come first, in order, and whatever is new has a default."""
    old, new = old.split(), new.split()
    collecting = [name for name in old if name.startswith("*")]
    named = [name for name in old if name not in collecting]
    kept = all(b in (a, f"{a}=") for a, b in zip(named, new, strict=False))
    added = all(name.endswith("=") or name.startswith("*") for name in new[len(named) :])
    return len(new) >= len(named) and kept and added and set(collecting) <= set(new)


def test_the_comparison_of_signatures_can_fail():
    assert accepts_old_calls("a b=", "a b= c=")
    assert not any(accepts_old_calls("a b=", new) for new in ("a", "a b", "a c=", "a b= c", "b= a"))


@each_release
def test_every_name_keeps_its_signature_and_every_flag_its_choices(release):
    released = json.loads((release / "interface.json").read_bytes())
    for module, names in released["names"].items():
        for name, old in names.items():
            new = interface.describe(module, name)
            if name == "chunked_cross_entropy":  # in 0.2, any other keyword raised a TypeError
                old = old.removesuffix(" **others")
            if name == "Options":  # it has a field for each flag, and is built by keyword
                assert set(old.split()) <= set(new.split())
                continue
            assert old is None or accepts_old_calls(old, new), (module, name, old, new)
    today = interface.flags(ROOT, released["flags"])
    for command, flags in released["flags"].items():
        for flag, choices in flags.items():
            assert set(choices.split()) <= set(today[command][flag].split()), (command, flag)


@pytest.mark.parametrize("old_script", [True, False], ids=["old", "new"])
@pytest.mark.parametrize(("release", "case", "expected"), LOSSES)
def test_the_released_flags_give_the_released_losses(release, case, expected, old_script):
    script, *flags = case.split()
    flags += ["--data", write_story(), "--steps", 5, "--out", "run"]
    call((release if old_script else ROOT / "ch05_training_speed") / script, *QUICK, *flags).ok()
    assert losses("run") == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.release
def test_a_readers_copies_of_02_and_03_run_on_two_ranks():
    scripts = [script for release in RELEASES for script in sorted(release.glob("0[23]*.py"))]
    flags = [*QUICK, "--data", write_story(), "--steps", 5, "--micro-batch-size", 1]
    fork_all(*([script, *flags, "--out", n] for n, script in enumerate(scripts)), ranks=2).ok()
    expected = json.loads((RELEASES[0] / "losses.json").read_bytes())["01_opt_single_gpu.py"]
    assert len(scripts) == 7
    for n, script in enumerate(scripts):
        assert losses(str(n)) == pytest.approx(expected, abs=1e-4), script


@pytest.mark.parametrize("cache", ["kept", "lost"])
@pytest.mark.parametrize(("stored", "run", "expected"), STORED)
def test_a_stored_run_opens_and_resumes(stored, run, expected, cache):
    """These releases split some rows of boats.csv in two, and their runs must keep those tokens."""
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    if run == "lora":
        shutil.copytree(ROOT / "tests" / "formats" / "v4" / "run" / "base", "lora/base")
    if cache == "lost":
        shutil.rmtree("cache")
    else:
        edit = ["--edit", "idea.py"] if run == "edited" else []
        sample = ["--model", run, "--device", "cpu", "--prompt", "Boat", "--max-new-tokens", 2]
        assert "Boat" in call(SCRIPTS / "sample.py", *sample, *edit).ok().out
    report = call(TUNED, "--device", "cpu", "--out", run, "--resume", *STORED_INPUTS[run]).ok().out
    assert "Resuming after step 2" in report
    assert ("reused from the cache" in report) == (cache == "kept" and run != "lora")
    assert losses(run) == pytest.approx(expected, abs=1e-4)


def test_the_old_call_forms_still_act():
    from common import faster
    from common.options import parse_options

    model = GPTModel(SMALL, Speedups(pad_vocab=True, fused_attention=True))
    assert len(model.out_head.weight) == 320 and model.speedups.fused_attention
    layer = torch.nn.ReLU()
    faster.swap(layer, "forward", lambda layer, x: x.clamp(min=0), faster.example(8))
    assert "forward" in vars(layer) and parse_options("train", []).precision == "auto"


def test_the_first_releases_functions_still_fill_in_the_flags():
    from common import settings
    from common.options import parse_options

    args = parse_options("train", ["--preset", "tiny", "--optimizer", "muon", "--epochs", "2"])
    settings.fill_defaults(args)
    model = settings.model_shape(args, None, 257)
    settings.fill_length(args, windows=500)
    assert (model.emb_dim, args.context_length, args.batch_size, args.lr) == (128, 128, 8, 6e-3)
    assert (args.steps, args.warmup_steps, args.eval_every, args.clip) == (125, 6, 25, 1)
    args = parse_options("train", ["--lr", "0.5"])
    settings.inherit(args, run_settings(seed=7))
    assert (args.seed, args.steps, args.lr, args.micro_batch_size) == (7, 10, 0.5, None)


def test_a_copy_of_the_old_01_says_that_it_cannot_apply_an_edit():
    Path("idea.py").write_text("def edit(model): pass")
    old = RELEASES[1] / "01_opt_single_gpu.py"
    call(old, *QUICK, "--dry-run", "--edit", "idea.py").refused("does not apply --edit")


def test_a_copy_of_the_old_01_keeps_its_own_modern_recipe_and_says_so():
    old, flags = RELEASES[1] / "01_opt_single_gpu.py", ["--recipe", "modern", "--out", "run"]
    assert "averages no weights" in call(old, *QUICK, *flags, "--steps", 2).ok().out
    assert "average-weights = false" in Path("run/config.toml").read_text()


def test_a_learnt_tokenizer_and_its_token_cache_of_format_2_resume(monkeypatch):
    shutil.copytree(ROOT / "tests" / "formats" / "v2" / "learnt", "v2")
    monkeypatch.setenv("GPTSPEED_CACHE", "v2/cache")
    flags = [
        "--device",
        "cpu",
        "--data",
        write_story(),
        "--out",
        "v2/run",
        "--resume",
        "--steps",
        4,
    ]
    assert "reused from the cache" in call(TUNED, *flags).ok().out
    assert losses("v2/run") == pytest.approx(losses("v2/unbroken"), abs=1e-4)
