"""03, against 01."""

import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from test_weights import RunsCode

from helpers import (
    DDP,
    FSDP,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    call,
    faulty_run,
    fork_all,
    losses,
    posix_only,
    saved,
)

pytestmark = pytest.mark.slow
FLAGS = [*SLIGHT, "--batch-size", 6, "--micro-batch-size", 1, "--clip", 0.3, "--eval-every", 3]
FLAGS += ["--schedule", "constant", "--resume"]
QWEN3 = ["--arch", "qwen3", "--tie-head", "--optimizer", "muon", "--keep-every", 2]
TIED = ["--tie-head", "--optimizer", "muon", "--activation-checkpointing"]


@pytest.mark.parametrize(("ranks", "gpt2"), [(2, ["--sample-tokens", 3]), (3, TIED)])
def test_03_follows_01_and_each_resumes_the_others_run(ranks, gpt2):
    cases = {"gpt2": [*FLAGS, *gpt2], "qwen3": [*FLAGS, *QWEN3]}
    for name, flags in cases.items():
        call(TUNED, *flags, "--steps", 6, "--out", f"01-{name}").ok()
    call(TUNED, *cases["qwen3"], "--steps", 1, "--out", "qwen3").ok()
    turns = [(FSDP, "gpt2", 2), (DDP, "gpt2", 3), (FSDP, "gpt2", 4), (FSDP, "qwen3", 4)]
    fork_all(
        *([s, *cases[n], "--steps", steps, "--out", n] for s, n, steps in turns), ranks=ranks
    ).ok()
    assert len(list(Path("qwen3").glob("shards-*/*.distcp"))) == ranks
    call(SCRIPTS / "sample.py", "--model", "qwen3", "--max-new-tokens", 2).ok()
    call(SCRIPTS / "convert.py", "--model", "qwen3", "--to", "hf", "--out", "hf").ok()
    for name, flags in cases.items():
        call(FSDP, *flags, "--steps", 5, "--out", name).ok()  # another number of ranks: one
        call(TUNED, *flags, "--steps", 6, "--out", name).ok()
        for kind in ("train_loss", "grad_norm"):
            assert losses(name, kind) == pytest.approx(losses(f"01-{name}", kind), abs=1e-4)
        ours, theirs = saved(name).weights, saved(f"01-{name}").weights
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_other_precisions_and_no_rank_holds_more_than_its_share():
    Path("spy.py").write_text(f"""
import runpy, sys
sys.path.insert(0, {str(ROOT)!r})
from common.run.runlog import Run
steps = Run.steps
def checking(run):  # just after a resume
    moments = [state["exp_avg"] for state in run.optimizer.state.values()]
    mine = sum(moment.to_local().untyped_storage().nbytes() for moment in moments)
    assert 0 < mine == sum(4 * moment.numel() for moment in moments) / 2
    return steps(run)
Run.steps = checking
runpy.run_path({str(FSDP)!r}, run_name="__main__")
""")
    flags = [*FLAGS, "--steps", 2, "--n-layers", 1, "--micro-batch-size", 3]
    names = ["bf16", "fp16", "fp8"]
    commands = [[FSDP, *flags, "--precision", name, "--out", name] for name in names]
    for name in names:
        call(TUNED, *flags, "--precision", name, "--out", f"01-{name}").ok()
    call(TUNED, *flags, "--steps", 1, "--tie-head", "--out", "tied").ok()
    fork_all(*commands, ["spy.py", *flags, "--out", "tied"], ranks=2).ok()
    for name in names:
        assert losses(name) == pytest.approx(losses(f"01-{name}"), abs=0.01)


def test_a_sharded_run_of_minutes_is_repeated_by_01():
    fork_all([FSDP, *SLIGHT, "--minutes", 0.01, "--out", "03"], ranks=2).ok()
    call(TUNED, *SLIGHT, "--config", "03/config.toml", "--out", "01").ok()
    assert losses("03", "lr") == losses("01", "lr")
    assert losses("03") == pytest.approx(losses("01"), abs=1e-3)


@pytest.mark.parametrize("arch", ["gpt2", "qwen3"])
def test_blocks_are_gathered_in_16_bits_and_compiled_once_for_all(arch, monkeypatch):
    graphs, compile_with = [], torch.compile
    counting = lambda graph, inputs: graphs.append(inputs) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda code, **_: compile_with(code, backend=counting))
    monkeypatch.setattr("common.planning.speedups.why_compile_fails", lambda device: "")
    flags = [*FLAGS, "--n-layers", 3, "--arch", arch, "--precision", "bf16", "--steps", 4]
    call(TUNED, *flags, "--out", "01").ok()
    torch.compiler.reset()
    call(FSDP, *flags, "--compile", "--out", "03").ok()
    [inputs] = graphs
    assert {t.dtype for t in inputs if isinstance(t, torch.nn.Parameter)} == {torch.bfloat16}
    assert {weight.dtype for weight in saved("03").weights.values()} == {torch.float32}
    assert losses("03") == pytest.approx(losses("01"), abs=0.01)


def test_under_02_each_rank_orthogonalises_only_its_share():
    Path("spy.py").write_text(f"""
import os, runpy, sys
sys.path.insert(0, {str(ROOT)!r})
from common.kernels import sharded_muon
counts, plain = [], sharded_muon.orthogonalize
sharded_muon.orthogonalize = lambda stack, dtype: counts.append(len(stack)) or plain(stack, dtype)
runpy.run_path({str(DDP)!r}, run_name="__main__")
open(os.environ["RANK"], "w").write(str(sum(counts)))
""")
    flags = [*FLAGS, "--n-layers", 3, "--optimizer", "muon", "--steps", 5]
    call(TUNED, *flags, "--out", "01").ok()
    fork_all(["spy.py", *flags, "--out", "02"], ranks=2).ok()
    assert [int(Path(rank).read_text()) for rank in "01"] == [5 * 4 * 2, 5 * 4 * 1]
    assert losses("02") == pytest.approx(losses("01"), abs=1e-5)


def test_a_damaged_shard_falls_back_and_an_index_runs_no_code():
    call(FSDP, *FLAGS, "--steps", 2, "--save-every", 1, "--out", "run").ok()
    shutil.copytree("run", "bad")
    [shard] = Path("run").glob("shards-2-*/*.distcp")
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "from step 1" in call(FSDP, *FLAGS, "--out", "run").ok().out
    [index] = Path("bad").glob("shards-2-*/.metadata")
    index.write_bytes(pickle.dumps(RunsCode()))
    contents = torch.load("bad/checkpoint.pt")
    contents["shards"]["crc32"][".metadata"] = zlib.crc32(index.read_bytes())
    torch.save(contents, "bad/checkpoint.pt")
    call(SCRIPTS / "sample.py", "--model", "bad/checkpoint.pt").refused("damaged")
    assert not Path("code-ran").exists()


@posix_only
def test_kills_during_sharded_saves():
    result = faulty_run(kills=1, ranks=2, sharded=True)
    assert result["kills"] == 1 and result["same_weights"] and result["same_metrics"]
