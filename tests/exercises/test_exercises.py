"""Each exercise's check passes on a solution, and fails on the starting file and on near misses."""

import inspect
from types import SimpleNamespace

import checks
import pytest
import solutions

from ch05_training_speed import exercises

NAMES = [name for name, _ in inspect.getmembers(exercises, inspect.isfunction)]
NEAR_MISSES = [
    ("roofline", " + tokens * d_out)", ")", "memory traffic"),
    ("attention", "triu(start + 1)", "triu(1)", "have changed"),
    ("attention", "[:end]", "[:]", "masked keys"),
    ("shorten", "(limit / x.norm()).clamp(max=1)", "min(limit / x.norm(), 1)", "still asks"),
    ("accumulate", "len(x) / len(inputs)", "1 / 3", "gradients differ"),
]


@pytest.mark.parametrize("name", NAMES)
def test_a_check_passes_on_the_solution_and_fails_on_the_starting_file(name):
    check = getattr(checks, f"test_{name}")
    check(solutions)
    if "# Your turn" not in inspect.getsource(getattr(exercises, name)):
        pytest.skip("the reader has rewritten this function")
    with pytest.raises(AssertionError):
        check(exercises)


@pytest.mark.parametrize(("name", "right", "wrong", "hint"), NEAR_MISSES)
def test_a_near_miss_gets_its_hint(name, right, wrong, hint):
    functions = {}
    exec(inspect.getsource(solutions).replace(right, wrong), functions)
    with pytest.raises(AssertionError, match=hint):
        getattr(checks, f"test_{name}")(SimpleNamespace(**functions))
