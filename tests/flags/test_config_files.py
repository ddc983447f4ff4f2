"""--config, the shipped recipes, and watching and comparing runs."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.flags.options import Options, training
from common.flags.parser import help_texts, parse_options
from common.formats.metrics import read_metrics
from helpers import (
    BRIEF,
    DDP,
    ORIG,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    WITH_ROOT,
    as_json,
    assert_same_run,
    call,
    fork_all,
    losses,
    saved,
    spawn,
    write_story,
)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrules_the_file(codec):
    text = (
        'steps = 1e3\r\nbatch_tokens = 64\r\ndata = ["-a", "b"]\r\ncompile = false\r\nlr = 3e-4\r\n'
    )
    Path("my.toml").write_bytes(text.encode(codec))
    args = parse_options("train", ["--config", "my.toml"])
    assert (args.steps, args.data, args.compile, args.lr) == (1000, ["-a", "b"], False, 3e-4)
    args = parse_options(
        "train", ["--epochs", "2", "--config", "my.toml", "--data", "c", "--batch-size", "3"]
    )
    assert (args.steps, args.epochs, args.data, args.batch_tokens, args.lr) == (
        None,
        2,
        ["c"],
        None,
        3e-4,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("warmup-step = 3", ["warmup-step is not", "nearest is warmup-steps"]),
        ("steps = 0", ["my.toml", "at least 1"]),
        ("steps = [1, 2]", ["a number"]),
        ("[training]\nsteps = 1", ["section"]),
        ("preset = tiny", ["not valid TOML", "line 1"]),
        ("batch-tokens = 100\ncontext-length = 16", ["--batch-tokens 96"]),
    ],
)
def test_a_mistake_in_the_file_is_named(text, words):
    Path("my.toml").write_text(text)
    call(TUNED, "--config", "my.toml").refused(*words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [[ORIG], [TUNED, "--schedule", "linear", "--final-lr-share", 0.5, "--no-pad-vocab"]],
    ids=["00", "01"],
)
@pytest.mark.every_cpu
def test_each_run_writes_the_config_that_repeats_it(words):
    flags = ["--data", write_story("a 'é' $x.txt"), "--epochs", 0.2, "--seed", 5, "--dropout", 0.1]
    call(*words, *SLIGHT, *flags, "--micro-batch-size", 2, "--out", "run").ok()
    call(words[0], "--device", "cpu", "--config", "run/config.toml", "--out", "again").ok()
    assert_same_run("run", "again")
    assert saved("run").cfg == saved("again").cfg


def test_gpt2s_recipe_has_the_published_size():
    np.arange(50_000).astype("<u2").tofile("tokens.bin")
    flags = [
        "--data",
        "tokens.bin",
        "--val-tokens",
        99,
        "--simulate",
        "H100",
        "--ranks",
        8,
        "--json",
    ]
    plan = json.loads(call(SCRIPTS / "plan.py", "--config", "gpt2-124m", *flags).ok().out)
    qkv_biases = 12 * 3 * 768  # OpenAI's has them, and the book's does not
    assert (plan["parameters"], plan["tokens"]) == (124_439_808 - qkv_biases, 18_865 * 2**19)


@pytest.mark.slow
def test_both_recipes_run_on_two_ranks_from_parquet_and_from_shards(gpt2_tokenizer):
    text = Path(write_story(words=900)).read_text()
    pq.write_table(pa.table({"text": text.split("\n")}), "text.parquet")
    for name, part in zip("ab", np.array_split(gpt2_tokenizer.encode(text), 2), strict=True):
        np.save(f"{name}.npy", part)
    small = [*BRIEF, "--n-layers", 1, "--emb-dim", 16, "--n-heads", 2, "--context-length", 16]
    small += ["--batch-tokens", 64, "--steps", 6, "--warmup-steps", 1, "--val-tokens", 64]
    runs = {
        f"{recipe.stem}-{len(data)}": [DDP, "--config", recipe, *small, "--data", *data]
        for recipe in (ROOT / "recipes").glob("*.toml")
        for data in (["text.parquet"], ["a.npy", "b.npy"])
    }
    fork_all(*([*words, "--out", name] for name, words in runs.items()), ranks=2).ok()
    assert len(runs) == 4
    for name in runs:
        before, after = losses(name, "val_loss")
        assert after < before and losses(name, "lr")[-1] == 0 and saved(name).cfg.model.tie_head
        assert (saved(name).cfg.model.arch == "qwen3") == name.startswith("modern")


def test_tensorboard_gets_every_figure_of_the_log():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    call(TUNED, *SLIGHT, "--steps", 3, "--precision", "fp16", "--tensorboard", "--out", "run").ok()
    events = EventAccumulator("run/tensorboard").Reload()
    for name in ("lr", "grad_norm", "loss_scale", "tokens_per_second", "bits_per_byte"):
        logged = [value for value in losses("run", name) if value is not None]
        assert logged and [event.value for event in events.Scalars(name)] == pytest.approx(logged)


@pytest.mark.slow
def test_wandb_continues_the_same_run(monkeypatch):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": "w",
        "CONFIG_DIR": "w",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    flags = [TUNED, *SLIGHT, "--wandb", "--out", "run", "--resume"]
    twice = as_json([[*flags, "--steps", 2], [*flags, "--steps", 4]])
    assert "failed" not in spawn(ROOT / "tests" / "several.py", twice, env=WITH_ROOT).ok().out
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {
        "run-" + json.loads(Path("run/wandb.json").read_text())["id"]
    }
    assert repr(losses("run")[-1]).encode() in b"".join(file.read_bytes() for file in files)


def test_wandbs_own_variables_apply(monkeypatch):
    import wandb

    asked, variables = {}, {"name": "mine", "id": "abc", "dir": "elsewhere"}
    monkeypatch.setattr(wandb, "init", lambda **words: asked.update(words) or mock.Mock())
    for name, value in zip(("NAME", "RUN_ID", "DIR"), variables.values(), strict=True):
        monkeypatch.setenv(f"WANDB_{name}", value)
    call(TUNED, *SLIGHT, "--dry-run", "--wandb").ok()
    assert asked.items() >= variables.items()


def test_a_runs_config_repeats_it_from_another_folder(monkeypatch):
    call(TUNED, *SLIGHT, "--dry-run", "--out", "base").ok()
    write_story("a.txt")
    call(TUNED, *BRIEF, "--init-from", "base", "--data", "*.txt", "--steps", 2, "--out", "run").ok()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    call(TUNED, "--device", "cpu", "--config", "../run/config.toml", "--out", "again").ok()
    assert_same_run("../run", "again")


@dataclass(frozen=True)
class WithMine(Options):
    label_smoothing: float | None = training(type=float)
    """a flag of mine"""


def test_a_new_flag_needs_only_its_declaration(monkeypatch):
    stock = help_texts()
    for module in ("flags.parser", "planning.resume"):
        monkeypatch.setattr(f"common.{module}.Options", WithMine)
    texts = stock | help_texts.__wrapped__()
    monkeypatch.setattr("common.flags.parser.help_texts", lambda: texts)
    assert "a flag of mine" in call(TUNED, "--help-all").ok().out
    call(TUNED, *SLIGHT, "--label-smoothing", 0.25, "--steps", 1, "--out", "run").ok()
    call(TUNED, "--device", "cpu", "--steps", 2, "--out", "run", "--resume").ok()
    assert parse_options("train", ["--config", "run/config.toml"]).label_smoothing == 0.25


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_a_failing_logger_never_stops_training(method, monkeypatch):
    writer = "torch.utils.tensorboard.SummaryWriter"
    monkeypatch.setattr(f"{writer}.{method}", lambda *args, **named: 1 / 0)
    out = call(TUNED, *SLIGHT, "--steps", 3, "--tensorboard", "--out", "run").ok().out
    assert out.count("TensorBoard failed") == (method != "close") and saved("run").step == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
def test_runs_are_labelled_by_what_differs_and_tabulated():
    names = ["_a", "b $x^$|\x1b[31m中文"] if os.name != "nt" else ["_a", "b $x^$"]
    for name, lr in zip(names, (0.001, 0.002), strict=True):
        assert "\x1b" not in call(TUNED, *SLIGHT, "--steps", 2, "--lr", lr, "--out", name).ok().out
    plot = [SCRIPTS / "plot_runs.py", *names, "--out", "both.svg"]
    out = call(*plot, "--x", "seconds").ok().out
    chart = Path("both.svg").read_text()
    assert all(text in chart for text in ("_a: lr 0.001", "b $x^$", "Training seconds"))
    assert "\x1b" not in chart + out and "seed" not in out
    assert f"{read_metrics(Path('_a'))[-1]['val_loss']:.4f}" in out.splitlines()[2]
    call(*plot).refused("--overwrite")
    call(SCRIPTS / "plot_runs.py", "nowhere").refused("metrics.jsonl")
    call(SCRIPTS / "plot_runs.py", "_a", "--out", "one.svg").ok()
    assert all(
        text in Path("one.svg").read_text() for text in ("at step 2", "Rate", "Gradient norm")
    )
