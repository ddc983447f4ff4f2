"""What the doctor finds in a loop on the CPU, and what it leaves alone."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from common.doctor.front import doctor
from common.doctor.remedies import best_together, find_limit
from common.doctor.report import HEADINGS
from common.measure.ratio import Ratio
from helpers import CPU, ROOT
from patients import FAULTS, SCALED, autocast, lines_of, marked_lines, remedies, write

pytestmark = pytest.mark.filterwarnings("ignore:.*(is not available|script_method)")
HERE = "  # here"
TF32 = 'torch.set_float32_matmul_precision("high")'
BF16 = autocast("bfloat16")
BOOK = {
    "top": "from llms_from_scratch.ch04 import GPTModel",
    "model": "GPTModel(dict(vocab_size=9000, context_length=64, emb_dim=16, n_heads=2, n_layers=2, "
    "drop_rate=0.0, qkv_bias=False))",
    "optimizer": "torch.optim.AdamW(model.parameters())" + HERE,
    "batch": "x = torch.randint(9000, (2, 64))",
    "loss": "F.cross_entropy(model(x).flatten(0, 1), x.flatten())" + HERE,
}


@pytest.fixture
def diagnose(monkeypatch):
    capabilities = dict(torch.cpu.get_capabilities())
    monkeypatch.setattr("common.doctor.remedies.matmul_rate", lambda *args: 1e11)
    monkeypatch.setattr("common.doctor.remedies.SECONDS", 0)

    def run(native=("bf16", "fp16"), **parts):
        has = {f"avx512_{name}": name in native for name in ("bf16", "fp16")}
        has |= dict.fromkeys(("amx_bf16", "amx_fp16", "fp16_arith"), False)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities | has)
        with doctor(seconds=39) as report:
            runpy.run_path(write(**parts))
        return report

    return run


def running_sum(dtype, term, mark=HERE):
    return {
        "top": f"total = torch.zeros((), dtype=torch.{dtype})",
        "after": f"total += {term}{mark}",
    }


def correct_answers(dtype, mark=HERE):
    return {"after": f"correct = (targets >= 0).to(torch.{dtype}).sum(){mark}"}


PLANTED = [  # the kind, a script that has that fault alone, and its healthy twin
    ("dead_tf32", BF16 | {"top": TF32 + HERE}, {"top": TF32}),
    ("dead_tf32", BF16 | {"top": "torch.backends.cuda.matmul.allow_tf32 = True" + HERE}, BF16),
    ("dead_autocast", autocast("bfloat16", '"cuda"', HERE), autocast("bfloat16, False", '"cuda"')),
    (
        "dead_autocast",
        autocast("bfloat16", mark=HERE)
        | {"batch": "y = model(inputs)", "loss": "F.cross_entropy(y, targets)"},
        {"after": "with torch.no_grad(), torch.autocast(device): model(x)"},
    ),
    ("emulated_precision", autocast("bfloat16", mark=HERE) | {"native": ()}, {"native": ()}),
    (
        "lost_updates",
        {"setup": "model.to(torch.bfloat16)" + HERE, "batch": "x = inputs.bfloat16()"},
        BF16 | {"setup": "model[0].bfloat16().requires_grad_(False)"},
    ),
    (
        "unscaled_fp16",
        autocast("float16") | {"update": f"loss.backward(){HERE}\n    optimizer.step()"},
        autocast("float16") | SCALED,
    ),
    ("inexact_count", running_sum("bfloat16", 300), running_sum("int64", 300, "")),
    ("inexact_count", running_sum("float32", 8193), running_sum("float32", 1, "")),
    ("inexact_count", running_sum("float16", "loss.item()"), running_sum("float32", 2.1, "")),
    ("inexact_count", correct_answers("bfloat16"), correct_answers("float32", "")),
]


@pytest.mark.parametrize(("kind", "planted", "twin"), PLANTED, ids=[case[0] for case in PLANTED])
def test_a_planted_fault_is_found_at_its_line_and_its_twin_is_healthy(
    diagnose, kind, planted, twin
):
    assert lines_of(diagnose(**twin), *FAULTS) == []
    assert lines_of(diagnose(**planted), *FAULTS) == [(kind, *marked_lines())]


def share_in(report):
    return float(re.search(r"([\d.]+)%", report["findings"][0]["evidence"])[1])


def test_the_share_of_weights_that_did_not_move_is_the_true_one(diagnose):
    """An update of 1e-3 is lost on a weight of 1, whose neighbours are 4e-3 away, but not on 0."""
    report = diagnose(
        model="nn.Linear(32, 8, bias=False, dtype=torch.bfloat16)",
        setup="model.weight.data.zero_()[:2] = 1",
        loss="model(torch.ones(32).bfloat16()).sum()",
    )
    assert share_in(report) == 25


def test_the_share_of_gradients_that_became_zero_is_the_true_one(diagnose):
    loss = "(model(x).float() * torch.tensor([1e-9] * 6 + [1e-3] * 2)).sum()"
    assert share_in(diagnose(model="nn.Linear(32, 8)", loss=loss, **autocast("float16"))) == 75


def test_the_books_model_has_each_cost_at_its_line(diagnose, capsys):
    pytest.importorskip("llms_from_scratch")
    report = diagnose(**BOOK, steps=7)
    optimizer, loss = marked_lines()
    assert lines_of(report, "large_logits", "unfused_optimizer", *FAULTS) == [
        ("large_logits", loss),
        ("unfused_optimizer", optimizer),
    ]
    attention, _, norm, gelu, _ = [
        Path(found["file"]).read_text(encoding="utf-8").splitlines()[found["line"] - 1]
        for found in report["findings"]
    ]
    assert "queries @ keys" in attention and "x.mean(" in norm and "tanh" in gelu
    # The line of the loss holds the log-probabilities. The logits have been freed by then.
    logits, weights = 2 * 64 * 9000 * 4, 2 * 9000 * 16 * 4
    assert report["peak_bytes"][f"patient.py:{loss}"] == pytest.approx(logits, rel=0.01)
    assert sum(report["peak_bytes"].values()) < 4 * weights + 3.2 * logits
    assert report["peak_bytes"]["weights"] == pytest.approx(weights, rel=0.05)
    estimated = {name for name, remedy in remedies(report).items() if not remedy["measured"]}
    assert estimated == {"stored_attention", "large_logits", "unfused_layer"}
    assert "LayerNorm is written by hand: 8 operators, 5 times a step" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("formula", "fixes"),
    [
        ("F.dropout((q @ q.mT).softmax(-1)) @ q", ["values, dropout_p=p)"]),
        ("((q @ q.mT).exp() / 9) @ q", ["values)"]),
        ("F.scaled_dot_product_attention(q, q, q, dropout_p=0.1)", [""]),
        ("F.scaled_dot_product_attention(q, q, q)", []),
        ("q + (q @ q.mT).softmax(-1)[..., :8]", []),
    ],
)
def test_attention_is_named_only_if_it_stores_its_scores(diagnose, formula, fixes):
    top = f"class Layer(nn.Module):\n    def forward(self, q): return {formula}{HERE}"
    model = "nn.Sequential(nn.Linear(32, 8), nn.Unflatten(0, (3, 2, 50)), Layer())"
    report = diagnose(top=top, model=model, loss="model(x).sum()")
    assert lines_of(report, "stored_attention") == [("stored_attention", *marked_lines())] * len(
        fixes
    )
    assert [found["fix"].rpartition("keys, ")[2] for found in report["findings"]] == fixes


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)", "RMSNorm"),
        ("x * torch.sigmoid(x)", "SiLU"),
        ("0.5 * x * (1 + torch.erf(x / 2**0.5))", "exact GELU"),
        ("F.rms_norm(F.silu(x), (32,)) * torch.sigmoid(x)", None),
    ],
)
def test_only_a_layer_written_by_hand_is_named(diagnose, formula, name):
    top = f"class Layer(nn.Module):\n    def forward(self, x): return {formula}"
    model = "nn.Sequential(nn.Linear(32, 32), Layer(), nn.Linear(32, 8))"
    report = diagnose(top=top, model=model, steps=6)
    assert [f["evidence"].partition(" is")[0] for f in report["findings"]] == [name] * bool(name)
    assert list(remedies(report)) == ["unfused_layer"] * bool(name)


# These scripts sleep far longer than they compute, so a busy machine does not change the verdict.
SLOW_LOADER = """class Slow(torch.utils.data.Dataset):
    def __len__(self): return 99
    def __getitem__(self, index):
        time.sleep(0.1)  # here
        return inputs
batches = iter(torch.utils.data.DataLoader(Slow(), batch_size=None))"""
SLOW_SLICE = """def fetch():
    time.sleep(0.1)  # here
    return inputs[:300]"""
SLOW_EVALUATION = """@torch.no_grad()
def evaluate():
    model(inputs), time.sleep(0.3)"""


@pytest.mark.parametrize(
    ("top", "batch"), [(SLOW_LOADER, "next(batches)"), (SLOW_SLICE, "fetch()")]
)
def test_slow_data_is_named_at_the_line_that_takes_the_time(diagnose, top, batch):
    report = diagnose(top=top, batch=f"x = {batch}", steps=10)
    assert lines_of(report, "slow_data") == [("slow_data", *marked_lines())]
    assert report["limit"] == "data" and report["remedies"][0]["name"] == "slow_data"
    assert sum(report["shares"].values()) == pytest.approx(1)


@pytest.mark.parametrize(("speed", "limit"), [(1e12, "memory traffic"), (3e9, "compute")])
def test_a_matmul_counts_as_compute_only_for_as_long_as_its_flops_take(monkeypatch, speed, limit):
    """A step of 1 s has one matmul of 2 GFLOPs, which takes 0.9 s."""
    monkeypatch.setattr("common.doctor.remedies.matmul_rate", lambda *args: speed)
    small = SimpleNamespace(flops=0, bytes_moved=4, seconds=1e-5, phase="forward")
    matmul = SimpleNamespace(flops=2e9, bytes_moved=2e8, seconds=0.9, phase="forward")
    matmul.dtype = torch.float32
    seen = SimpleNamespace(operators=[small, matmul], matmuls=lambda: [matmul], device=CPU)
    seen.is_native = lambda dtype: True
    assert find_limit(seen, {"forward": 1, "data": 0, "evaluation": 0})["limit"] == limit


def test_slow_evaluation_is_named_at_its_call(diagnose):
    report = diagnose(top=SLOW_EVALUATION, after="if step % 2: evaluate()" + HERE, steps=10)
    assert lines_of(report, "slow_evaluation", "slow_data") == [
        ("slow_evaluation", *marked_lines())
    ]


def test_remedies_are_switched_on_in_turns_and_all_is_put_back(diagnose, monkeypatch):
    def torchs():
        owners = torch, torch._C, torch.autograd, torch.autocast, torch.nn.Module, torch.optim.AdamW
        names = "save _set_cublas_allow_tf32 _engine_run_backward __enter__ _apply __init__"
        return [*map(getattr, owners, names.split()), open, torch._C._len_torch_dispatch_stack()]

    monkeypatch.setattr(torch, "log_of_steps", log := [], raising=False)
    before = torchs()
    report = diagnose(
        setup="model[0].register_forward_hook(lambda *a: torch.log_of_steps.append([a[2].dtype]))",
        optimizer="torch.optim.AdamW(model.parameters())",
        batch="x, is_fused = inputs, optimizer.param_groups[0]['fused']",
        after="torch.log_of_steps[-1].append(is_fused)",
        steps=999,
    )
    lowered = "".join("1" if step[0] == torch.bfloat16 else "0" for step in log)
    fused = "".join("1" if step[1:] == [True] else "0" for step in log)
    assert "01100110" in lowered and "01100110" in fused and len(log) < 60
    assert [torch.bfloat16, True] not in log and torchs() == before
    for remedy in (remedies(report)[name] for name in ("bf16", "unfused_optimizer")):
        assert remedy["measured"] and remedy["low"] <= remedy["gain"] <= remedy["high"]
    gains = [remedy["gain"] for remedy in report["remedies"]]
    assert gains == sorted(gains, reverse=True)


def test_a_measured_gain_is_that_of_the_switch(diagnose):
    slow = "model[0].register_forward_hook(lambda *a: time.sleep(0.2 * (a[2].itemsize == 2)))"
    report = diagnose(native=(), setup=slow, steps=24, **BF16)
    assert remedies(report)["emulated_precision"]["gain"] > 2


def test_gains_in_one_part_multiply_and_savings_in_others_add():
    # Of 10 s, the model takes 8. Two remedies each halve that, and a third saves 1 of the other 2.
    gains = {"bf16": 10 / 6, "compile": 10 / 6, "unfused_layer": 1.5, "unfused_optimizer": 10 / 9}
    chosen = {name: Ratio(gain, gain, gain, 4) for name, gain in gains.items()}
    together = best_together(chosen, {"forward": 0.8, "backward": 0, "evaluation": 0})
    assert together["names"] == ["bf16", "compile", "unfused_optimizer"]
    assert together["gain"] == pytest.approx(10 / 3)


@pytest.mark.parametrize(
    "parts",
    [
        {"update": "loss.backward()\n    if step % 3 == 2: optimizer.step()", "steps": 12},
        {
            "setup": "second = torch.optim.SGD(model[0].parameters(), 0.1)",
            "update": "loss.backward(); optimizer.step(); second.step()",
        },
        {"update": "optimizer.step(lambda: F.cross_entropy(model(x), targets).backward())"},
        {"setup": "torch.optim.SGD(model.parameters(), 0.1).step()", "steps": 6},
    ],
    ids=["accumulation", "two optimizers", "a closure", "a trial optimizer"],
)
def test_a_step_is_one_update_of_the_main_optimizer(diagnose, parts):
    report = diagnose(**parts)
    assert report["steps"] == 4 and report["findings"] == []
    assert all(report["shares"][phase] > 0 for phase in ("backward", "optimizer"))


def test_a_loop_that_ends_early_gets_what_could_be_learnt(diagnose, capsys):
    report = diagnose(steps=2, **autocast("bfloat16", '"xpu"', HERE))
    assert lines_of(report, *FAULTS) == [("dead_autocast", *marked_lines())]
    assert sum(report["shares"].values()) == pytest.approx(1)
    diagnose(steps=1)
    assert "No fault found" not in capsys.readouterr().out


def test_each_heading_is_in_the_chapter_and_each_name_in_the_manual():
    chapter = (ROOT / "ch05_training_speed" / "README.md").read_text(encoding="utf-8")
    manual = (ROOT / "docs" / "doctor.md").read_text(encoding="utf-8")
    headings = re.findall(r"^##+ (?:\d+\. )?(.*)", chapter, re.MULTILINE)
    assert not set(HEADINGS.values()) - set(headings)
    assert not [name for name in HEADINGS if f"`{name}`" not in manual]
