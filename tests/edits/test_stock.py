"""The fingerprints by which stock code is known."""

import json
import runpy
from pathlib import Path

import pytest

from common import faster
from common.edits import fingerprints, stock
from common.model import GPTModel
from helpers import SMALL

SOURCE = "SCALE = 2\ndef helper(x):\n    return x + 1\ndef edit(x):\n    return helper(x) * SCALE\n"


def test_the_fingerprints_are_current():
    """If you have edited a lesson file to try an idea, this is meant to fail: leave it so.

    Only to ship a change as the new stock code, run `python -m common.edits.stock`.
    """
    assert stock.current_table() == json.loads(fingerprints.TABLE.read_bytes())


def fingerprint(source):
    path = Path(f"{fingerprints.digest(source)}.py").resolve()
    path.write_text(source)
    scope = {"__name__": "mine"}
    exec(compile(source, str(path), "exec"), scope)
    return fingerprints.edit_fingerprint(scope["edit"])


def test_comments_and_layout_do_not_count_and_all_else_does():
    plain = fingerprint(SOURCE)
    tidied = SOURCE.replace("edit(x):", 'edit(\n  x: int,\n):  # why\n    """Doc."""')
    assert fingerprint(f"\n\n{tidied}") == plain
    changes = [("* SCALE", "/ SCALE"), ("x + 1", "x + 1.0"), ("= 2", "= 3")]
    assert len({plain, *(fingerprint(SOURCE.replace(*change)) for change in changes)}) == 4


def test_a_file_that_was_changed_back_cannot_vouch_for_the_code_that_is_running():
    Path("mine.py").write_text(SOURCE)
    plain = fingerprints.source_fingerprint(
        runpy.run_path(str(Path("mine.py").resolve()))["helper"]
    )
    Path("mine.py").write_text(SOURCE.replace("x + 1", "x + 2"))
    running = runpy.run_path(str(Path("mine.py").resolve()))["helper"]
    Path("mine.py").write_text(SOURCE)
    assert fingerprints.source_fingerprint(running) != plain


@pytest.mark.parametrize(
    "source",
    [
        "SETTINGS = {'scale': [1]}\ndef edit(x):\n    return x * SETTINGS['scale'][0]",
        "class Layer:\n    power = 1\ndef edit(x):\n    return x ** Layer.power",
        "class Edit:\n    def __call__(self, x): pass\nedit = Edit()\nedit.scale = 1",
    ],
)
def test_a_setting_counts_wherever_it_is_kept(source):
    assert fingerprint(source) != fingerprint(source.replace("1", "2"))


def test_what_an_edit_counts_or_logs_is_not_a_setting():
    source = "n, seen = 0, []\ndef edit(x):\n    global n\n    n += 1\n    seen.append(x)\n"
    assert fingerprint(source) == fingerprint(f"{source}edit(3)")


def test_a_hook_that_names_the_model_is_the_same_edit_whatever_the_models_mode_and_speed_ups():
    model = GPTModel(SMALL)
    model.final_norm.register_forward_hook(lambda layer, x, y: y * model.cfg.n_layers)
    before = stock.own_edits(model.final_norm)
    faster.chunk_loss(model.eval())
    assert stock.own_edits(model.final_norm) == before
