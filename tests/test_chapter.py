"""The project's shape: the diff of 01 and 02, the layers of common, and the docs."""

import ast
import difflib
import doctest
import re
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from common.run.options import build_parser
from helpers import DDP, ROOT, TUNED

PAGES = [ROOT / "README.md", TUNED.with_name("README.md"), *sorted(ROOT.glob("docs/*.md"))]


def text_of(path):
    return path.read_text(encoding="utf-8")


def stripped(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


def code_lines(path):
    return stripped(text_of(path).split('"""', 2)[2])


def test_every_hunk_between_01_and_02_is_about_ddp():
    single, multi = code_lines(TUNED), code_lines(DDP)
    changes = difflib.SequenceMatcher(None, single, multi, autojunk=False).get_opcodes()
    hunks = ["\n".join(multi[start:end]) for kind, _, _, start, end in changes if kind != "equal"]
    assert hunks and all("# DDP" in hunk for hunk in hunks), hunks
    assert len(multi) - len(single) < 15 and len(text_of(TUNED).splitlines()) <= 120


def test_common_imports_only_down_the_list_in_the_docs():
    rows = text_of(ROOT / "docs" / "development.md").splitlines()
    order = [name for row in rows for name in re.findall(r"^\| `(\w+)\.py`", row)]
    modules = sorted(path.stem for path in (ROOT / "common").glob("[!_]*.py"))
    assert sorted(order) == modules
    for position, name in enumerate(order):
        for node in ast.walk(ast.parse(text_of(ROOT / "common" / f"{name}.py"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                imported = {node.module} if node.module else {alias.name for alias in node.names}
                assert imported <= {*order[position + 1 :], "__version__"}, name


def training_flags():
    return [flag for action in build_parser("ddp")._actions for flag in action.option_strings][2:]


def test_no_flag_collides_with_torchruns():
    flags = training_flags()
    assert get_args_parser().parse_args(["script.py", *flags]).training_script_args == flags


def test_every_flag_is_in_the_manual():
    manual = text_of(ROOT / "docs" / "options.md")
    assert not [
        flag
        for flag in training_flags()
        if flag.replace("--no-", "--") not in manual and flag not in manual
    ]


def test_only_hardware_code_names_cuda():
    sources = [*(ROOT / "common").glob("*.py"), *TUNED.parent.glob("*.py")]
    naming = {path.name for path in sources if re.search(r"torch\.cuda|\.cuda\(", text_of(path))}
    assert naming == {"precision.py"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_quoted_code_and_links_are_current(page):
    text = text_of(page)
    for kind, block in re.findall(r"^```(python|diff)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if kind == "diff":
            for sign, script in (("-", TUNED), ("+", DDP)):
                quoted = [line[1:].strip() for line in block.splitlines() if line[:1] == sign]
                assert set(quoted) <= set(code_lines(script))
        else:
            source, *quoted = stripped(block)
            assert "\n".join(quoted) in "\n".join(stripped(text_of(ROOT / source[2:]))), block
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_precision_experiments_print_what_the_page_says():
    page = text_of(ROOT / "docs" / "precision.md").replace("```", "")
    experiments = doctest.DocTestParser().get_doctest(page, {}, "precision.md", None, 0)
    result = doctest.DocTestRunner().run(experiments)
    assert result.attempted > 10 and not result.failed


def test_the_notebook_runs(monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("GPTSPEED_REPOSITORY", str(ROOT))
    monkeypatch.setenv("GPTSPEED_STEPS", "1")
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=400).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert Path("runs/book/summary.json").exists()
