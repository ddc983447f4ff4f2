"""What a reader does with the lesson: reshape or edit the model, lift a file, import it all."""

import json
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gptspeed
from common import model as plain
from common.formats.metrics import read_summary
from helpers import (
    DDP,
    ORIG,
    QUICK,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    assert_same_run,
    call,
    crash_after,
    losses,
    saved,
    write_story,
)

CONVERT = SCRIPTS / "convert.py"
KEYWORDS = {"device": "cpu", "precision": "fp32", "tokenizer": "bytes", "context_length": 16}
KEYWORDS |= {"batch_size": 4, "n_layers": 2, "emb_dim": 32, "n_heads": 2, "sample_tokens": 0}
KEYWORDS |= {"eval_tokens": 128}


@pytest.mark.parametrize("script", [ORIG, TUNED, DDP], ids=lambda script: script.stem)
def test_a_shape_of_ones_own_resumes(script):
    shape = ["--n-layers", 3, "--emb-dim", 24, "--n-heads", 3, "--tie-head"]
    call(script, *QUICK, *shape, "--steps", 2, "--out", "run").ok()
    resume = [*QUICK, "--steps", 3, "--out", "run", "--resume"]
    assert "3 layers, 3 heads, width 24, tied head" in call(script, *resume).ok().out
    call(script, *resume, "--emb-dim", 48).refused("--emb-dim was 24")
    weights = saved("run").weights
    assert torch.equal(weights["tok_emb.weight"], weights["out_head.weight"])


@pytest.fixture
def edited(monkeypatch):
    """Two buffers, a frozen parameter and another norm."""
    build, embed = plain.GPTModel.__init__, plain.GPTModel.embed

    def __init__(self, cfg):
        build(self, cfg)
        self.register_buffer("wave", torch.arange(cfg.emb_dim).sin(), persistent=False)
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))
        self.trf_blocks[0].att.qkv.weight.requires_grad_(False)
        self.final_norm = nn.RMSNorm(cfg.emb_dim)

    def counting_embed(self, *args, **kwargs):
        self.passes += self.training
        return embed(self, *args, **kwargs) + self.wave

    monkeypatch.setattr(plain.GPTModel, "__init__", __init__)
    monkeypatch.setattr(plain.GPTModel, "embed", counting_embed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [[ORIG], [TUNED, "--optimizer", "muon"], [DDP]], ids=["00", "01", "02"]
)
def test_an_edited_model_trains_resumes_and_samples_but_is_not_exported(edited, words):
    flags = [*words, *SLIGHT, "--steps", 4, "--save-every", 2, "--keep-every", 1, "--resume"]
    call(*flags, "--out", "unbroken").ok()
    crash_after(3, *flags, "--out", "run")
    call(*flags, "--out", "run").ok()
    assert_same_run("run", "unbroken")
    first, last = torch.load("run/step-1.pt")["weights"], saved("run").weights
    unchanged = [name for name in first if torch.equal(first[name], last[name])]
    assert unchanged == ["trf_blocks.0.att.qkv.weight"] and last["passes"] == 4
    assert read_summary(Path("run"))["parameters"] == sum(t.numel() for t in last.values()) - 1
    call(SCRIPTS / "sample.py", "--model", "run", "--max-new-tokens", 3).ok()
    for kind in ("hf", "book", "gguf"):
        call(CONVERT, "--model", "run", "--to", kind, "--out", kind).refused("not a stock")


EDITS = {
    "no shift": (
        plain.LayerNorm,
        "forward",
        lambda s, x: F.layer_norm(x, s.weight.shape, s.weight),
    ),
    "relu": (plain.GELU, "forward", lambda self, x: x.relu()),
    "window": (
        plain.MultiHeadAttention,
        "causal_mask",
        lambda s, n, d: plain.future(n) | torch.ones(n, n).tril(-4).bool(),
    ),
    "smoothing": (
        plain.GPTModel,
        "loss",
        lambda s, x, y: F.cross_entropy(s.logits(x).mT, y, label_smoothing=0.2),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_no_speed_up_undoes_an_edit(edit, monkeypatch):
    flags = [*SLIGHT, "--steps", 3, "--dropout", 0]
    call(ORIG, *flags, "--out", "stock").ok()
    monkeypatch.setattr(*EDITS[edit])
    if edit == "no shift":
        monkeypatch.setattr(
            nn.LayerNorm,
            "reset_parameters",
            lambda norm: [nn.init.ones_(p) for p in norm.parameters()],
        )
    call(ORIG, *flags, "--out", "00").ok()
    out = call(TUNED, *flags, "--recipe", "book", "--out", "01").ok().out
    assert losses("01") == pytest.approx(losses("00"), abs=1e-5) and losses("00") != losses("stock")
    assert "Left off" in out
    call(CONVERT, "--model", "01", "--to", "hf", "--out", "hf").refused("not a stock")


def test_a_break_in_the_loop_ends_the_run_properly():
    source = TUNED.read_text().replace(
        "when due\n", "when due\n            if step == 3:\n                break\n"
    )
    Path("mine.py").write_text(source)
    call(Path("mine.py"), *SLIGHT, "--steps", 50, "--out", "run").ok()
    summary = read_summary(Path("run"))
    assert summary["steps"] == saved("run").step == 3
    assert summary["val_loss"] == losses("run", "val_loss")[1] != losses("run", "val_loss")[0]


def test_four_files_work_when_copied_alone(monkeypatch):
    lifted = {}
    for name in [name for name in sys.modules if name.partition(".")[0] == "common"]:
        monkeypatch.setitem(sys.modules, name, None)  # importing it is now an error
    for name in ("precision", "loss", "muon", "lora"):
        lifted |= runpy.run_path(shutil.copy(ROOT / "common" / f"{name}.py", "."), run_name=name)
    precision = lifted["choose_precision"](lifted["detect_hardware"]("cpu"), "fp32")
    layer, head, x, y = nn.Linear(8, 8), nn.Linear(8, 5, False), torch.randn(5, 8), torch.arange(5)
    lifted["add_adapters"](layer.requires_grad_(False), 4)
    optimizer = lifted["Muon"]([layer.lora_a, layer.lora_b, head.weight], lr=0.05)
    for _ in range(60):
        with precision.autocast():
            lifted["chunked_cross_entropy"](layer(x), head.weight, y).backward()
        optimizer.step()
        optimizer.zero_grad()
    state, merged = layer.state_dict(), nn.Linear(8, 8)
    lifted["merge_adapters"](state)
    merged.load_state_dict(state)
    assert F.cross_entropy(head(merged(x)), y) < 0.1 and not merged.weight.equal(layer.weight)


def test_the_model_takes_the_books_config():
    config = {"vocab_size": 50, "context_length": 8, "emb_dim": 16, "n_heads": 2, "n_layers": 1}
    model = plain.GPTModel(config | {"drop_rate": 0.1, "qkv_bias": False})
    assert model(torch.zeros(1, 8, dtype=torch.int64)).shape == (1, 8, 50)


@pytest.mark.slow
def test_training_from_python_is_01_again_and_again_and_off_the_main_thread():
    call(
        TUNED, *SLIGHT, "--data", write_story(), "--steps", 3, "--dropout", 0.1, "--out", "01"
    ).ok()
    keywords = KEYWORDS | {"data": Path("story.txt"), "steps": 3, "dropout": 0.1, "compile": False}
    torch.set_float32_matmul_precision("high")
    random_state, path = torch.get_rng_state(), list(sys.path)
    first = gptspeed.train(**keywords)
    second = ThreadPoolExecutor().submit(gptspeed.train, **keywords, out="two").result()
    assert first.losses == second.losses == losses("01") and second.folder == Path("two")
    assert first.val_loss == first.val_losses[3] == first.summary["val_loss"]
    assert torch.equal(torch.get_rng_state(), random_state) and sys.path == path
    assert torch.get_float32_matmul_precision() == "high"
    assert len(gptspeed.train(**keywords | {"steps": 5}, out="two", resume=True).losses) == 5

    model = gptspeed.load(first.folder, device="cpu")
    sampled = call(SCRIPTS / "sample.py", "--model", "01", "--prompt", "the", "--max-new-tokens", 9)
    assert model.generate("the", max_new_tokens=9) + "\n" == sampled.ok().out
    scored = call(SCRIPTS / "evaluate.py", "--model", "01", "--data", "story.txt", "--json").ok()
    assert model.evaluate("story.txt").loss == json.loads(scored.out)["loss"]
    assert model.tokenizer.decode(model.tokenizer.encode("é🙂")) == "é🙂"


@pytest.mark.slow
def test_a_call_that_failed_early_leaves_its_folder_free(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(nn.Module, "to", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError) as kept_as_a_notebook_would:
            gptspeed.train(**KEYWORDS, steps=1, out="run")
    assert gptspeed.train(**KEYWORDS, steps=1, out="run").losses and kept_as_a_notebook_would


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"step": 3}, "nearest is steps"),
        ({"steps": 0}, "at least 1"),
        ({"precision": "tf32"}, "no TF32"),
        ({"data": "nowhere.txt"}, "no such file"),
        ({"resume": "yes"}, "true or false"),
    ],
)
def test_a_mistake_in_python_raises_user_error(keywords, message):
    with pytest.raises(gptspeed.UserError, match=message):
        gptspeed.train(**KEYWORDS | keywords)
