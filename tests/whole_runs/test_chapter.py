"""The project's shape: the scripts' diffs, the reading path, the layers of common, and the docs."""

import ast
import difflib
import doctest
import graphlib
import importlib.util
import inspect
import re
import runpy
import shlex
from argparse import Namespace

import pytest
import torch
from torch.distributed.run import get_args_parser

import interface
from bench import ladder, roofline
from ch05_training_speed import plain_loop
from common.config import PRESETS
from common.flags.parser import build_parser
from common.measure.cards import described_cards
from helpers import DDP, FSDP, ORIG, ROOT, SLIGHT, TUNED, call

PAGES = [ROOT / "README.md", *sorted(TUNED.parent.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
LAYERS = ["support", "config", "text", "flags", "lesson", "kernels", "building", "formats"]
LAYERS += ["measure", "planning", "display", "run", "session", "commands", "doctor", "compat"]


def text_of(path):
    return path.read_text(encoding="utf-8")


def stripped(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


def code_lines(path):
    return stripped(text_of(path).split('"""', 2)[2])


# What a script for several ranks may replace in 01. All else of 01 must be there, in order.
FOR_ONE_PROCESS = (
    r"one_process|parse_options|CudaGraphs|^forward =|^for inputs|zero_grad|^model\.to"
)


def names_in(lines):
    return {name for line in lines for name in re.findall(r"\w+", line.partition("#")[0])}


def stray_lines(single, multi, mark):
    """The differences that the script's one idea does not explain. A new line of code must be in a
    hunk that has the mark, and must itself have the mark or a name that 01 has no use for."""
    stray, changes = [], difflib.SequenceMatcher(None, single, multi, autojunk=False).get_opcodes()
    for _, start, end, new_start, new_end in (change for change in changes if change[0] != "equal"):
        gone, new = single[start:end], multi[new_start:new_end]
        stray += [line for line in gone if line[0] != "#" and not re.search(FOR_ONE_PROCESS, line)]
        for line in new:
            is_its_own = mark in line or line[0] == "#" or names_in([line]) - names_in(single)
            stray += [] if is_its_own and mark in "".join(new) else [line]
    return stray


@pytest.mark.parametrize(("script", "mark"), [(DDP, "# DDP"), (FSDP, "# FSDP")], ids=["02", "03"])
def test_every_difference_from_01_is_about_the_scripts_one_idea(script, mark):
    single, multi = code_lines(TUNED), code_lines(script)
    assert not stray_lines(single, multi, mark) and 0 < len(multi) - len(single) < 20

    marked = next(n for n, line in enumerate(multi) if line.startswith("share_out_muon"))
    smuggled = [*multi[:marked], "torch.manual_seed(0)", *multi[marked:]]
    assert stray_lines(single, smuggled, mark) == ["torch.manual_seed(0)"]
    assert stray_lines(single, [line for line in multi if "scaler.update" not in line], mark)


def test_01_imports_few_of_our_modules_and_its_plumbing_only_through_session():
    modules = set()
    for node in ast.walk(ast.parse(text_of(TUNED))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module == "common":
            modules |= {f"common.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    ours = {module for module in modules if module.startswith("common.")}
    assert len(ours) <= 10
    assert {LAYERS[layer_of(module)] for module in ours} == {"lesson", "kernels", "session"}


def test_01_shows_every_transform_and_its_update_fits_a_screen():
    transforms = {
        f.name
        for f in ast.parse(text_of(ROOT / "common" / "faster.py")).body
        if isinstance(f, ast.FunctionDef) and f.name[0] != "_" and ast.unparse(f.returns) == "None"
    }
    assert set(re.findall(r"faster\.(\w+)\(model", text_of(TUNED))) == transforms != set()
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


def written_in(code, owner):
    """Each function and method that this source defines, and what now goes by its name."""
    for inner in filter(inspect.iscode, code.co_consts):
        if inner.co_name.startswith("<"):  # a lambda or a comprehension
            continue
        live = inspect.getattr_static(owner, inner.co_name)
        if inner.co_flags & inspect.CO_NEWLOCALS:
            yield inner, inspect.unwrap(getattr(live, "fget", live))
        else:  # a class's body
            yield from written_in(inner, live)


def test_after_a_run_each_function_of_the_lesson_is_still_the_code_on_its_page():
    call(TUNED, *SLIGHT, "--dry-run").ok()
    for path in ROOT.glob("common/[!_]*.py"):
        module = importlib.import_module(f"common.{path.stem}")
        for written, live in written_in(compile(text_of(path), path, "exec"), module):
            assert getattr(live, "__code__", None) == written, (path.name, written.co_name)


def training_flags():
    return [flag for flag in build_parser("ddp")._option_string_actions if "--help" not in flag][1:]


def test_no_flag_collides_with_torchruns():
    flags = training_flags()
    assert get_args_parser().parse_args(["script.py", *flags]).training_script_args == flags


def test_the_flags_on_every_page_exist():
    scripts = {path.stem for path in ROOT.glob("scripts/*.py")} - {"bootstrap", "cli"}
    flags = interface.flags(ROOT, scripts)
    for script, command in zip((ORIG, TUNED, DDP, FSDP), interface.TRAINING, strict=True):
        flags[script.stem] = flags[command]
    del flags["doctor"]  # what follows it belongs to the reader's script
    in_prose = {"--cpu", "--shutdown-timeout"}  # pytest's, and a newer torchrun's
    in_prose = in_prose.union(get_args_parser()._option_string_actions, *flags.values())
    a_command = rf"(?:/|^gptspeed )({'|'.join(flags)})(?:\.py)? ([^`\n]*)"
    for page in PAGES:
        text = text_of(page).replace("\\\n", "")
        assert not set(re.findall(r"`(--[\w-]*\w)[ `]", text)) - in_prose, page
        for command, words in re.findall(a_command, text, re.MULTILINE):
            given = {w for w in shlex.split(words, comments=True) if re.fullmatch(r"--\S+", w)}
            assert not given - flags[command].keys(), (page, words)


def test_only_hardware_code_names_cuda():
    sources = [*(ROOT / "common").rglob("*.py"), *TUNED.parent.glob("*.py")]
    naming = {path.name for path in sources if re.search(r"torch\.cuda|\.cuda\(", text_of(path))}
    assert naming == {"precision.py"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_quoted_code_and_links_are_current(page):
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
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", text_of(linked), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ], anchor


def test_the_line_numbers_in_the_doctors_quoted_reports_are_current():
    code_before = {  # the words that follow a line number: what that line must hold
        "  The loss takes": "F.cross_entropy(",
        ".": "self.out_head(x)",  # the logits are "from" there
        "  Attention stores": "queries @ keys",
        "  F.scaled_dot_product_attention": "queries @ keys",
        "  AdamW is not fused": "torch.optim.AdamW(",
        "  LayerNorm is written": "x - x.mean(",
        "  GELU is written": "torch.tanh(",
    }
    pages = text_of(ROOT / "README.md") + text_of(TUNED.with_name("README.md"))
    quoted = re.findall(r"(\S+\.py):(\d+)(?=(.*))", pages)
    assert len(quoted) >= len(code_before)
    for file, number, said in quoted:
        [code] = [code for words, code in code_before.items() if said.startswith(words)]
        assert code in text_of(ROOT / file).splitlines()[int(number) - 1], (file, number, said)


@pytest.mark.parametrize("name", [str(p.relative_to(ROOT)) for p in PAGES if ">>>" in text_of(p)])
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

    def losses_with(ideas):
        return list(example["each_step"](config, batches, ideas, cpu))

    same = losses_with(["fused attention", "chunked loss"])
    assert same == pytest.approx(expected, abs=1e-5)
    rounded = losses_with(example["IDEAS"][:3])
    assert rounded == pytest.approx(expected, abs=0.03)
    muon = losses_with(example["IDEAS"])
    assert muon[-1] < muon[0] == rounded[0] and muon != rounded


def test_the_plain_loop_learns_and_has_the_ladders_shape(monkeypatch, capsys):
    args = Namespace(preset=None, tokenizer=None, batch_size=None)
    shape, batch = ladder.choose_shape(described_cards()["CPU"], torch.device("cpu"), args)
    size = vars(PRESETS[shape["preset"]]) | shape
    names = "context_length", "emb_dim", "n_heads", "n_layers"
    assert batch == 1 and all(plain_loop.GPT_CONFIG[name] == size[name] for name in names)

    monkeypatch.setitem(plain_loop.GPT_CONFIG, "context_length", 8)
    monkeypatch.setitem(plain_loop.GPT_CONFIG, "emb_dim", 16)
    monkeypatch.setattr(plain_loop, "builtin_text", lambda: "Every effort moves you. " * 6)
    plain_loop.main()
    first, second, third = map(float, re.findall(r"loss (.*)", capsys.readouterr().out))
    assert first > second > third


def test_the_roofline_turns_times_into_rates(monkeypatch, capsys, tmp_path):
    seconds = iter([3e-6, 0.06, 1, 1, 1, 0.5])  # a tiny addition, a large one, and four matmuls
    monkeypatch.setattr(roofline, "least_seconds", lambda *_, **__: next(seconds))
    roofline.draw_roofline(tmp_path / "roofline.png")
    assert "69 GFLOP/s, 10 GB/s\nand 3.0 microseconds" in capsys.readouterr().out
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")
