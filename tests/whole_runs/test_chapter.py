"""The project's shape: the scripts' diffs, the reading path, the layers of common, and the docs."""

import ast
import difflib
import doctest
import graphlib
import importlib.util
import re
import runpy
import shlex

import pytest
import torch
from torch.distributed.run import get_args_parser

import interface
from common.edits.fingerprints import members
from common.flags.parser import build_parser
from helpers import DDP, FSDP, ORIG, ROOT, TUNED

PAGES = [ROOT / "README.md", TUNED.with_name("README.md"), *sorted(ROOT.glob("docs/*.md"))]
LAYERS = ["support", "config", "text", "flags", "lesson", "kernels", "building", "formats"]
LAYERS += ["measure", "planning", "display", "run", "session", "commands", "doctor", "compat"]


def text_of(path):
    return path.read_text(encoding="utf-8")


def stripped(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


def code_lines(path):
    return stripped(text_of(path).split('"""', 2)[2])


@pytest.mark.parametrize(("script", "mark"), [(DDP, "# DDP"), (FSDP, "# FSDP")], ids=["02", "03"])
def test_every_hunk_against_01_is_about_the_scripts_one_idea(script, mark):
    single, multi = code_lines(TUNED), code_lines(script)
    changes = difflib.SequenceMatcher(None, single, multi, autojunk=False).get_opcodes()
    hunks = ["\n".join(multi[start:end]) for kind, _, _, start, end in changes if kind != "equal"]
    assert hunks and all(mark in hunk for hunk in hunks), hunks
    assert len(multi) - len(single) < 20


def test_01_shows_every_transform_and_its_update_fits_a_screen():
    source = ast.parse(text_of(ROOT / "common" / "faster.py")).body
    transforms = [
        f.name
        for f in source
        if isinstance(f, ast.FunctionDef) and ast.unparse(f.returns) == "None"
    ]
    assert transforms and all(f"faster.{n}(model" in text_of(TUNED) for n in transforms)
    assert "faster" not in text_of(ORIG)
    loop = text_of(TUNED).partition("run.steps():")[2].partition("run.end_step")[0]
    assert len(loop.splitlines()) < 24


def test_no_folder_shows_more_than_about_15_modules():
    for package in (ROOT / "common").rglob("__init__.py"):
        assert len(list(package.parent.glob("[!_]*.py"))) <= 17, package


def layer_of(module):
    folder = module.split(".")[1] if "." in module else ""
    return LAYERS.index(folder if folder in LAYERS else "lesson")


def test_imports_point_one_way_and_make_no_circle():
    paths = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts): p
        for p in ROOT.glob("common/**/[!_]*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(text_of(path))):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(name, module.rpartition(".")[0])
                imports[module] |= {
                    source,
                    *(f"{source}.{a.name}" for a in node.names),
                } & paths.keys()
        assert all(layer_of(other) <= layer_of(module) for other in imports[module]), module
    graphlib.TopologicalSorter(imports).prepare()  # raises if there is a circle


def test_what_runs_is_what_the_lesson_files_say():
    for stem in ("model", "qwen3", "faster", "loss", "optim", "data"):
        module = importlib.import_module(f"common.{stem}")
        files = {f.__code__.co_filename for f in members(module).values() if callable(f)}
        assert files == {module.__file__}


def training_flags():
    return [flag for action in build_parser("ddp")._actions for flag in action.option_strings][2:]


def test_no_flag_collides_with_torchruns():
    flags = training_flags()
    assert get_args_parser().parse_args(["script.py", *flags]).training_script_args == flags


def test_every_flag_is_in_the_manual():
    manual = text_of(ROOT / "docs" / "options.md")
    assert not [
        f for f in training_flags() if f.replace("--no-", "--") not in manual and f not in manual
    ]


def test_only_hardware_code_names_cuda():
    sources = [*(ROOT / "common").rglob("*.py"), *TUNED.parent.glob("*.py")]
    naming = {path.name for path in sources if re.search(r"torch\.cuda|\.cuda\(", text_of(path))}
    assert naming == {"precision.py"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_quoted_code_commands_and_links_are_current(page):
    text = text_of(page)
    for kind, block in re.findall(r"^```(python|diff)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if kind == "diff":
            for sign, scripts in (("-", [TUNED]), ("+", [DDP, FSDP])):
                quoted = {line[1:].strip() for line in block.splitlines() if line[:1] == sign}
                assert any(quoted <= set(code_lines(script)) for script in scripts), block
        for source, quoted in re.findall(
            r"^# [^\n]*?(\S+\.py)\n(.*?)(?:\n\n|\Z)", block, re.S | re.M
        ):
            assert "\n".join(stripped(quoted)) in "\n".join(stripped(text_of(ROOT / source))), (
                quoted
            )
    flags = interface.flags(ROOT, ())
    for words in re.findall(r"^gptspeed (?:train|orig) (.*)", text, re.MULTILINE):
        assert {w for w in shlex.split(words, comments=True) if w[:2] == "--"} <= flags[
            "train"
        ].keys()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", text_of(linked), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ], anchor


@pytest.mark.parametrize("name", ["docs/precision.md", "ch05_training_speed/README.md"])
def test_the_experiments_print_what_the_page_says(name):
    page = text_of(ROOT / name).replace("```", "")
    experiments = doctest.DocTestParser().get_doctest(page, {}, name, None, 0)
    result = doctest.DocTestRunner().run(experiments)
    assert result.attempted > 3 and not result.failed


def test_the_books_own_model_keeps_its_losses_where_the_mathematics_is_the_same():
    from llms_from_scratch import ch04, ch05

    example = runpy.run_path(str(TUNED.with_name("your_own_model.py")))
    config = example["CONFIG"] | {"vocab_size": 99, "emb_dim": 32, "context_length": 16}
    batches, cpu, expected = torch.randint(99, (1, 2, 17)).repeat(6, 1, 1), torch.device("cpu"), []
    torch.manual_seed(123)
    model = ch04.GPTModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1)
    for batch in batches:
        optimizer.zero_grad()
        expected.append(loss := ch05.calc_loss_batch(batch[:, :-1], batch[:, 1:], model, cpu))
        loss.backward()
        optimizer.step()
    expected = [loss.item() for loss in expected]
    same = example["train"](config, batches, ["fused attention", "chunked loss"], cpu)
    assert same == pytest.approx(expected, abs=1e-5)
    rounded = example["train"](config, batches, example["IDEAS"][:3], cpu)
    assert rounded == pytest.approx(expected, abs=0.03)
    muon = example["train"](config, batches, example["IDEAS"], cpu)
    assert muon[-1] < muon[0] == rounded[0] and muon != rounded
