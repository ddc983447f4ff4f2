"""What the first release offered still works: its names, its flags and its three scripts."""

import json
import shutil
from pathlib import Path

import pytest

import interface
from helpers import QUICK, ROOT, call, losses, spawn, write_story

RELEASED = ROOT / "tests" / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_bytes())
LOSSES = json.loads((RELEASED / "losses.json").read_bytes())  # as that release computed them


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


@pytest.mark.parametrize("module", INTERFACE["names"])
def test_every_name_keeps_its_signature(module):
    for name, old in INTERFACE["names"][module].items():
        new = interface.describe(module, name)
        assert old is None or accepts_old_calls(old, new), (name, old, new)


def test_every_flag_keeps_its_choices():
    today = interface.flags(ROOT)
    for command, flags in INTERFACE["flags"].items():
        for flag, choices in flags.items():
            assert set(choices.split()) <= set(today[command][flag].split()), (command, flag)


@pytest.mark.parametrize("scripts", [RELEASED, ROOT / "ch05_training_speed"], ids=["old", "new"])
@pytest.mark.parametrize("case", LOSSES)
def test_the_released_flags_give_the_released_losses(case, scripts):
    script, *flags = case.split()
    flags += ["--data", write_story(), "--steps", 5, "--out", "run"]
    call(scripts / script, *QUICK, *flags).ok()
    assert losses("run") == pytest.approx(LOSSES[case], abs=1e-4)


@pytest.mark.slow
def test_a_readers_copy_of_the_released_02_runs_on_two_ranks():
    shutil.copytree(ROOT / "common", "common")
    shutil.copytree(RELEASED, "mine")
    flags = [*QUICK, "--data", write_story(), "--steps", 5, "--micro-batch-size", 1]
    spawn(Path("mine/02_opt_multi_gpu_ddp.py"), *flags, "--out", "run", ranks=2).ok()
    assert losses("run") == pytest.approx(LOSSES["01_opt_single_gpu.py"], abs=1e-4)
