"""Plant bugs in a copy of the lesson files, one at a time, and see that each module's tests fail.

    python tests/planted_bugs.py

The copy's fingerprints are renewed each time, so that a bug is not merely noticed as an edit.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUGS = [  # the module whose tests must fail, the file, what it says, and the bug
    ("copying", "copying", "is_fast * angles.sin()", "-(is_fast * angles.sin())"),
    ("copying", "copying", "is_new.flat[first_places[chosen]] = True", "pass"),
    ("copying", "copying", "[world.rank]", "[0]"),
    ("qwen3", "qwen3", "nn.init.zeros_(parameter)", "pass"),
    ("optim", "optim", "(recipe.beta1, recipe.beta2)", "(0.9, recipe.beta2)"),
    ("model", "model", "0.02 / math.sqrt(2 * model.cfg.n_layers)", "0.02"),
    ("model", "model", "self.drop_shortcut(self.ff(self.norm2(x)))", "self.ff(self.norm2(x))"),
    ("optim", "optim", "cfg.weight_decay if recipe.decay_all else 0.0", "cfg.weight_decay"),
    ("config", "config", " + step * 65_537", ""),
    ("config", "config", " + rank) %", ") %"),
    ("model", "model", "correction=0", "correction=1"),
    ("model", "model", "0.044715", "0.04"),
    ("model", "model", " / math.sqrt(keys.shape[3])", ""),
    ("model", "model", "positions > positions[:, None]", "positions > positions[:, None] + 1"),
    ("model", "model", "self.dropout(scores.softmax(-1))", "scores.softmax(-1)"),
    ("model", "model", "torch.arange(start, start + in_idx", "torch.arange(0, in_idx"),
    ("qwen3", "qwen3", "first * sin + second * cos", "second * cos - first * sin"),
    ("qwen3", "qwen3", "rotate(self.k_norm(keys), angles)", "rotate(keys, angles)"),
    ("qwen3", "qwen3", "F.silu(self.gate(x)) * self.up(x)", "self.gate(x) * F.silu(self.up(x))"),
    ("qwen3", "qwen3", "start=cache.length if cache else 0", "start=0"),
    ("faster", "faster", "is_causal=n == seen", "is_causal=False"),
    ("faster", "faster", "layer.dropout.p if layer.dropout.training else 0.0", "0.0"),
    (
        "faster",
        "faster",
        "~future_mask(seen, keys.device)[-n:]",
        "~future_mask(seen, keys.device)[:n]",
    ),
    ("loss", "loss", "logits[:, vocab_size:] = -torch.inf", "pass"),
    ("loss", "loss", "/ counts.sum()\n", "/ len(counts)\n"),
    ("loss", "loss", "_push_back_in_fp16 if dtype == torch.float16 else ", ""),
    ("muon", "muon", "range(5)", "range(2)"),
    ("muon", "muon", 'gradient.lerp(state["momentum"], MOMENTUM)', 'state["momentum"].clone()'),
    ("muon", "muon", "1 - lr * weight_decay * go", "1 - weight_decay * go"),
    ("optim", "optim", "cfg.lr * step / cfg.warmup_steps", "cfg.lr"),
    ("optim", "optim", "norm.is_cpu and norm <= limit", "norm.is_cpu and norm >= limit"),
    ("data", "data", "self.world.rank * share", "0"),
    ("data", "data", "[self.cfg.seed, epoch]", "[self.cfg.seed]"),
    ("data", "data", "in_the_step / (counts * world.size)", "counts * 0 + len(counts)"),
    ("short_text", "short_text", "if is_last:", "if True:"),
    ("short_text", "short_text", "cfg.soften < 1 and step == cfg.steps", "cfg.soften < 1"),
    ("short_text", "short_text", "embedding.sub_(", "embedding.add_("),
    ("lora", "lora", "new_zeros(d_out, rank)", "new_ones(d_out, rank)"),
    ("lora", "lora", 'torch.addmm(state[f"{layer}weight"], b, a)', 'state[f"{layer}weight"]'),
    ("instructions", "instructions", "record.learnt[1:]", "record.learnt[:-1]"),
    ("instructions", "instructions", "(self._lengths[order], bucket)", "(bucket,)"),
    (
        "precision",
        "precision",
        "including_emulation=False)\n            name",
        ")\n            name",
    ),
]


def is_caught(copy, module, file, sound, bug):
    path = copy / "common" / f"{file}.py"
    source = path.read_text()
    assert source.count(sound) == 1, f"{file}.py no longer says {sound!r} once"
    path.write_text(source.replace(sound, bug))
    quietly = {"cwd": copy, "capture_output": True}
    subprocess.run([sys.executable, "-B", "-m", "common.edits.stock"], check=True, **quietly)
    [own_tests] = copy.glob(f"tests/*/test_{module}.py")
    tests = [sys.executable, "-B", "-m", "pytest", "-x", own_tests]
    status = subprocess.run(tests, **quietly).returncode
    path.write_text(source)
    return status == 1  # any other status means that the tests did not run


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
        missed = [bug for bug in BUGS if not is_caught(copy, *bug)]
    print(*missed, f"{len(BUGS) - len(missed)} of {len(BUGS)} bugs were caught.", sep="\n")
    sys.exit(bool(missed))
