"""When .ci/run also runs the tests that are marked `release`."""

import shutil
import subprocess
from pathlib import Path

from helpers import ROOT, posix_only


def git(*words):
    settings = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *settings, *words], check=True, capture_output=True)


def are_due():
    return subprocess.call(["bash", ".ci/release-tests-are-due"]) == 0


@posix_only
def test_the_release_tests_are_left_out_only_for_a_change_that_is_known_to_spare_them():
    shutil.copytree(ROOT / ".ci", ".ci")
    Path("common").mkdir()
    Path("common/__init__.py").write_text('__version__ = "1"')
    assert are_due()  # with no repository
    git("init", "-b", "main")
    git("add", ".")
    git("commit", "-m", "First")
    assert are_due()  # on main itself
    git("switch", "-c", "change")
    Path("common/model.py").touch()
    assert not are_due()
    Path("requirements-more.txt").touch()
    assert are_due()
    Path("requirements-more.txt").unlink()
    Path("common/__init__.py").write_text('__version__ = "2"')
    git("commit", "-am", "Second")
    assert are_due()
    git("checkout", "main", "--", "common/__init__.py")
    assert not are_due()
    git("branch", "-D", "main")
    assert are_due()  # with nothing to compare with
