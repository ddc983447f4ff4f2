"""A reader tries an idea with --edit, and compares it with the stock model over several seeds."""

import json
import math
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import gptspeed
from common import faster
from common.data import TrainingData
from common.formats.metrics import read_summary
from helpers import (
    BRIEF,
    DDP,
    FSDP,
    ORIG,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    assert_same_run,
    call,
    crash_after,
    fork_all,
    losses,
    saved,
    spawn,
    write_story,
)

pytestmark = pytest.mark.slow
IDEA = """
import torch
from torch import nn
from common.model import FeedForward

class WithBranch(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.branch = inner, nn.Parameter(torch.zeros(32, 32))
        self.unused = nn.Parameter(torch.full((2,), 7.0))

    def forward(self, x):
        return self.inner(x) + 5 * x.cumsum(1) @ self.branch

def edit(model):
    for block in model.trf_blocks:
        if isinstance(block.ff, FeedForward):
            block.ff = WithBranch(block.ff)
"""
EDIT = ["--edit", "idea.py"]
KEYWORDS = {"device": "cpu", "precision": "fp32", "tokenizer": "bytes", "context_length": 16}
KEYWORDS |= {"batch_size": 4, "n_layers": 2, "emb_dim": 32, "n_heads": 2, "sample_tokens": 0}


@pytest.fixture
def flags():
    Path("idea.py").write_text(IDEA)
    return [*SLIGHT, "--data", write_story(), "--steps", 4, "--save-every", 2, "--eval-tokens", 0]


def test_an_edited_run_resumes_scores_and_samples_only_with_its_edit(flags):
    out = call(TUNED, *flags, *EDIT, "--out", "unbroken").ok().out
    assert "2,052 parameters: trf_blocks.{0,1}.ff.branch" in out and "WithBranch.forward" in out
    assert saved("unbroken").weights["trf_blocks.0.ff.unused"].tolist() == [7, 7]
    assert Path("unbroken/edits/idea.py").read_text() == IDEA
    crash_after(3, TUNED, *flags, *EDIT, "--out", "run")
    again = [TUNED, "--device", "cpu", "--out", "run", "--resume"]
    call(*again).refused("missing", "edit(model)", "--edit")
    Path("other.py").write_text(IDEA.replace("5 *", "6 *"))
    call(*again, "--edit", "other.py").refused("different")
    Path("tidy.py").write_text(f"# My idea.{IDEA}")
    call(*again, "--edit", "tidy.py").ok()
    assert_same_run("run", "unbroken")

    story = Path("story.txt").read_bytes()
    Path("end.txt").write_bytes(story[len(story) * 9 // 10 :])
    score = [SCRIPTS / "evaluate.py", "--model", "run/best.pt", "--data", "end.txt", "--json"]
    loss = json.loads(call(*score, *EDIT).ok().out)["loss"]
    assert loss == pytest.approx(read_summary(Path("run"))["best_val_loss"], abs=1e-5)
    assert "other versions" in call(*score, "--edit", "other.py").ok().err
    call(*score).refused("missing")
    call(SCRIPTS / "sample.py", "--model", "run").refused("missing")
    call(SCRIPTS / "sample.py", "--model", "run", "--edit", "run/edits/idea.py").ok()
    for edit in ([], EDIT):
        convert = [SCRIPTS / "convert.py", "--model", "run", "--to", "hf", "--out", "hf", *edit]
        call(*convert).refused("not a stock")


def test_code_that_a_folder_names_runs_only_if_the_command_does(flags):
    crash_after(1, TUNED, *flags, *EDIT, "--out", "run")
    Path("idea.py").write_text("open('code-ran', 'w')")
    call(TUNED, "--out", "run", "--resume").refused("Add --edit")
    call(TUNED, "--config", "run/config.toml").refused("Add --edit")
    assert not Path("code-ran").exists()


def test_an_edit_wraps_pretrained_weights_and_then_starts_from_its_own(flags):
    call(TUNED, *flags, "--out", "stock").ok()
    tuning = [*BRIEF, "--data", "story.txt", "--steps", 2, "--eval-tokens", 0, *EDIT]
    for base, out in (("stock", "first"), ("first", "second")):
        call(TUNED, *tuning, "--init-from", base, "--out", out).ok()
        assert losses(out, "val_loss")[0] == pytest.approx(losses(base, "val_loss")[-1], abs=1e-5)


def test_a_new_edit_acts_on_the_weights_of_an_edited_run(flags):
    Path("idea.py").write_text("def edit(model):\n    model.pos_emb.requires_grad_(False)\n")
    call(TUNED, *flags, *EDIT, "--out", "first").ok()
    Path("zeroing.py").write_text("def zero(layer):\n    layer.weight.data.zero_()\n")
    Path("idea.py").write_text("from zeroing import zero\ndef edit(model): zero(model.out_head)")
    tuning = [*BRIEF, "--data", "story.txt", "--steps", 1, *EDIT, "--init-from", "first"]
    call(TUNED, *tuning, "--out", "second").ok()
    assert losses("second")[0] == pytest.approx(math.log(257))


def test_a_weight_that_an_edit_skips_is_not_stepped_under_02_either(flags):
    Path("idea.py").write_text("""
import torch
def edit(model):
    block = model.trf_blocks[1]
    block.register_buffer("passes", torch.zeros(()))
    def forward(x, cache=None):
        block.passes += block.training
        return x if block.training and block.passes % 2 else type(block).forward(block, x, cache)
    block.forward = forward
""")
    for script in (TUNED, DDP):
        call(script, *flags, *EDIT, "--out", script.stem).ok()
    assert losses(DDP.stem, "val_loss") == pytest.approx(losses(TUNED.stem, "val_loss"), abs=1e-6)


def test_a_layer_that_an_edit_has_put_in_evaluation_mode_stays_there(flags):
    Path("idea.py").write_text(
        "def edit(model):\n    model.trf_blocks.eval(), model.drop_emb.eval()"
    )
    call(TUNED, *flags, *EDIT, "--dropout", 0.5, "--out", "edited").ok()
    call(TUNED, *flags, "--dropout", 0, "--out", "without").ok()
    assert losses("edited") == pytest.approx(losses("without"), abs=1e-5)


def test_an_edit_after_the_speed_ups_or_after_loading_takes_them_off(flags):
    def only_itself(n, device):
        return ~torch.eye(n, dtype=torch.bool)

    def edit(model):
        model.trf_blocks[0].att.causal_mask = only_itself

    moved = "    model.to(device)\n"
    line = "    model.trf_blocks[0].att.causal_mask = lambda n, device: torch.eye(n) < 1\n"
    Path("mine.py").write_text(TUNED.read_text().replace(moved, line + moved))
    assert "its causal_mask was edited" in call("mine.py", *flags, "--out", "fused").ok().out
    call("mine.py", *flags, "--no-fused-attention", "--out", "plain").ok()
    assert losses("fused") == pytest.approx(losses("plain"), abs=1e-5)
    assert "causal_mask" in str(read_summary(Path("fused"))["edits"])

    call(TUNED, *flags, "--out", "stock").ok()
    early, late = (gptspeed.load("stock", device="cpu", edit=e) for e in (edit, None))
    edit(late.module)
    assert late.evaluate("story.txt").loss == pytest.approx(early.evaluate("story.txt").loss)


def test_an_edit_to_a_faster_form_is_an_edit_of_the_model(flags, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(faster, "native_gelu", lambda gelu, x: x.relu())
        call(TUNED, *flags, "--out", "run").ok()
    call(SCRIPTS / "convert.py", "--model", "run", "--to", "hf", "--out", "hf").refused("faster.py")


def test_a_run_is_not_judged_on_the_targets_that_it_masks(flags, monkeypatch):
    plain = TrainingData.micro_batches

    def only_spaces(data, step):
        return [(x, y.masked_fill(y != ord(" "), -100)) for x, y in plain(data, step)]

    monkeypatch.setattr(TrainingData, "micro_batches", only_spaces)
    call(TUNED, *flags, "--steps", 40, "--save-every", 40, "--lr", 0.03, "--out", "run").ok()
    assert saved("run").step == 40 and losses("run", "val_loss")[-1] > math.log(257) + 1


def test_every_script_trains_the_same_edited_model(flags):
    flags += [*EDIT, "--dropout", 0]
    call(ORIG, *flags, "--out", "00").ok()
    book = [*flags, "--recipe", "book"]
    call(TUNED, *book, "--out", "01").ok()
    call(TUNED, *book, "--steps", 2, "--out", "03").ok()
    fork_all([DDP, *book, "--out", "02"], [FSDP, *book, "--out", "03", "--resume"], ranks=2).ok()
    for name in ("01", "02", "03"):
        assert losses(name) == pytest.approx(losses("00"), abs=1e-4)
        assert losses(name, "val_loss")[-1] == pytest.approx(losses("00", "val_loss")[-1], abs=1e-4)


def test_an_edit_in_the_file_is_recorded_and_missed_when_it_is_gone(flags):
    for folder in ("common", "ch05_training_speed"):
        shutil.copytree(ROOT / folder, folder)
    source = Path("common/model.py").read_text()
    edited = source.replace(
        "return self.layers(x)", "return F.dropout(self.layers(x), 0.5, self.training)"
    )
    Path("common/model.py").write_text(edited.replace("# The mean over", "# A mean over"))
    out = spawn(Path("ch05_training_speed", TUNED.name), *flags, "--out", "run").ok().out
    assert "recompute-gelu in trf_blocks.{0,1}.ff, as its forward was edited" in out
    assert list(read_summary(Path("run"))["edits"]) == ["FeedForward.forward"]
    assert "F.dropout" in Path("run/edits/model.py").read_text()
    call(SCRIPTS / "sample.py", "--model", "run").refused("missing", "FeedForward.forward")
    out = call(TUNED, *BRIEF, "--init-from", "run", "--dry-run").ok().out
    assert "edits that this run does not have" in out


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, ["no such file"]),
        ("def edit(model)", ["not valid Python", "line 1"]),
        ("def change(model): pass", ["def edit(model)"]),
        ("import torch\ndef edit(model): return torch.nn.Sequential(model)", ["in place"]),
    ],
)
def test_a_mistake_in_the_edit_is_named(text, words):
    if text:
        Path("idea.py").write_text(text)
    call(TUNED, *SLIGHT, "--dry-run", *EDIT).refused(*words)


def test_03_names_the_remedy_for_a_parameter_without_rows():
    Path("idea.py").write_text(
        "import torch\ndef edit(m): m.gate = torch.nn.Parameter(torch.ones(()))"
    )
    call(FSDP, *SLIGHT, "--dry-run", *EDIT).refused("torch.zeros(1)")


def test_masked_targets_give_the_same_update_on_any_ranks_and_micro_batches(flags, monkeypatch):
    Path("masking.py").write_text(f"""
import runpy, sys
sys.path.insert(0, {str(ROOT)!r})
from common.data import TrainingData
plain = TrainingData.micro_batches
def masked(data, step):
    batches = plain(data, step)
    return [(x, y.masked_fill((x[:, :1] == 32) | (x > x[:, :1]), -100)) for x, y in batches]
TrainingData.micro_batches = masked
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
TrainingData.micro_batches = plain
""")
    monkeypatch.setattr(TrainingData, "micro_batches", TrainingData.micro_batches)
    call("masking.py", TUNED, *flags, "--out", "whole").ok()
    cut = [*flags, "--micro-batch-size", 1, "--out"]
    fork_all(["masking.py", DDP, *cut, "02"], ["masking.py", FSDP, *cut, "03"], ranks=2).ok()
    for name in ("02", "03"):
        for kind in ("train_loss", "grad_norm"):
            assert losses(name, kind) == pytest.approx(losses("whole", kind), abs=1e-4)


def test_runs_are_grouped_by_all_but_their_seed(flags):
    runs = {"stock": [], "idea": EDIT, "slow": ["--lr", 1e-5]}
    for name, own in runs.items():
        for seed in (1, 2, 3):
            call(
                TUNED,
                *flags,
                *own,
                "--seed",
                seed,
                "--no-save",
                "--save-every",
                0,
                "--out",
                f"{name}{seed}",
            ).ok()
    folders = [f"{name}{seed}" for name in runs for seed in (1, 2, 3)]
    out = call(SCRIPTS / "plot_runs.py", *folders).ok().out
    finals = torch.tensor([losses(f"idea{seed}", "val_loss")[-1] for seed in (1, 2, 3)])
    [row] = [line for line in out.splitlines() if line.startswith("| idea1 and 2 more: edits")]
    assert [cell.strip() for cell in row.split("|")[2:5]] == [
        "3",
        f"{finals.mean():.4f}",
        f"{finals.std():.4f}",
    ]
    assert out.splitlines()[-2].startswith("slow1") and "is worse" in out.splitlines()[-2]


def test_python_takes_a_function_and_a_text_and_exports_and_scores_tasks(flags):
    from transformers import AutoModelForCausalLM

    text = Path("story.txt").read_text()
    call(TUNED, *flags, *EDIT, "--out", "by-file").ok()
    Path("function.py").write_text(IDEA.replace("from common", "from gptspeed.common"))
    edit = runpy.run_path("function.py")["edit"]
    result = gptspeed.train(text=text, edit=edit, steps=4, **KEYWORDS)
    assert result.losses == losses("by-file")
    with pytest.raises(gptspeed.UserError, match="missing"):
        gptspeed.load(result.folder, device="cpu")
    edited = gptspeed.load(result.folder, device="cpu", edit=edit)
    assert edited.evaluate(text=text) == edited.evaluate("story.txt")
    with pytest.raises(gptspeed.UserError, match="not a stock"):
        edited.export("hf", "refused")

    stock = gptspeed.load(
        gptspeed.train(text=[text, "more"], steps=2, **KEYWORDS).folder, device="cpu"
    )
    stock.module.out_head.weight = stock.module.tok_emb.weight
    stock.export("hf", "hf")
    tokens = torch.arange(9)[None]
    theirs = AutoModelForCausalLM.from_pretrained("hf")(tokens).logits
    torch.testing.assert_close(stock.module(tokens), theirs, atol=1e-4, rtol=0)
    Path("task.jsonl").write_text('{"text": "the cat sat"}\n{"text": "on a mat"}\n')
    for model in (stock, edited):
        assert model.evaluate("task.jsonl", task="lambada")["examples"] == 2


def test_a_model_that_was_built_and_not_loaded_exports():
    loaded = gptspeed.load(gptspeed.train(dry_run=True, **KEYWORDS).folder, device="cpu")
    module = type(loaded.module)(loaded.module.cfg)
    gptspeed.Model(module, loaded.tokenizer, loaded.precision, loaded.device).export(
        "book", "a.pth"
    )
    assert torch.equal(torch.load("a.pth")["tok_emb.weight"], module.tok_emb.weight)


def test_mistakes_in_python_raise_user_error():
    model = gptspeed.load(gptspeed.train(dry_run=True, **KEYWORDS).folder, device="cpu")
    for mistake in (
        lambda: gptspeed.train(data=[], **KEYWORDS),
        lambda: gptspeed.train(text="", **KEYWORDS),
        lambda: gptspeed.train(text=5, **KEYWORDS),
        lambda: gptspeed.train(edit=5, **KEYWORDS),
        lambda: gptspeed.load(None),
        lambda: model.evaluate([]),
        lambda: model.evaluate(None),
        lambda: model.evaluate(text="abc", context_length=0),
        lambda: model.evaluate(text="abc", steps=3),
        lambda: model.generate(None),
        lambda: model.generate("a", 2.5),
        lambda: model.generate("a", temperature="hot"),
        lambda: model.export("onnx", "out"),
    ):
        with pytest.raises(gptspeed.UserError):
            mistake()
