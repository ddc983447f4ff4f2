"""--help shows the everyday flags, and --help-all every one."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from common.flags.options import Options
from common.flags.parser import build_parser, help_texts
from helpers import DDP, ORIG, SCRIPTS, TUNED, call


def listed(script, flag):
    out = call(script, flag).ok().out
    return set(re.findall(r"^  (--[a-z0-9-]+)", out, re.MULTILINE)) - {"--help-all"}


def test_help_shows_twenty_flags_and_says_how_to_see_the_rest():
    few, every = listed(TUNED, "--help"), listed(TUNED, "--help-all")
    assert len(few) == 20 and {"--data", "--minutes", "--lora", "--resume"} < few < every
    ending = " ".join(call(TUNED, "--help").out.split())
    assert ending.endswith(f"--help-all shows {len(every - few)} more.")


@pytest.mark.parametrize(("script", "name"), [(ORIG, "orig"), (TUNED, "train"), (DDP, "ddp")])
def test_the_full_help_explains_every_flag(script, name):
    flags = {action.option_strings[0] for action in build_parser(name)._actions}
    assert listed(script, "--help-all") == flags - {"-h", "--help-all"}
    assert "--seed SEED the seed of the first" in " ".join(call(script, "--help-all").out.split())
    assert {f.name for f in fields(Options) if f.metadata} == help_texts().keys()


def test_a_command_that_takes_the_training_flags_shows_its_own_too():
    assert {"--try", "--seeds", "--data"} < listed(SCRIPTS / "experiment.py", "--help")
    assert {"--simulate", "--ranks", "--data"} < listed(SCRIPTS / "plan.py", "--help")


def test_help_is_no_setting_and_flags_cannot_be_abbreviated():
    Path("my.toml").write_text("help-all = true")
    call(TUNED, "--config", "my.toml").refused("help-all is not a setting")
    call(TUNED, "--step", 3).refused("unrecognized")
