"""The best model for the time: the modern recipe against nanoGPT's results on Tiny Shakespeare.

The unit of time is T: what the 2,000 steps of nanoGPT's CPU recipe take on this machine.
"""

import math
import statistics
from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.measure.timing import now

from .launch import TUNED, progress, table, train

STEPS, TIMED_STEPS = 2000, 200
CHARACTERS, LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 65, 4, 4, 128, 64, 12
PUBLISHED = {  # nats a byte, on Tiny Shakespeare alone; docs/performance.md has the sources
    0.1: (1.88, "nanoGPT's CPU recipe"),
    1.0: (1.4385, "nanoGPT's GPU recipe with Muon"),
}


class PeerBlock(nn.Module):
    """As lean as nanoGPT's: torch's own layers, fused attention, no biases and no dropout."""

    def __init__(self) -> None:
        super().__init__()
        sizes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.qkv, self.merge, self.widen, self.narrow = (nn.Linear(*s, bias=False) for s in sizes)
        self.first, self.second = (nn.LayerNorm(WIDTH, bias=False) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.first(x)).unflatten(-1, (3, HEADS, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in heads)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.narrow(F.gelu(self.widen(self.second(x))))


def time_unit(device: torch.device) -> float:
    """T in seconds, from a tenth of the steps. They all do the same work."""
    tokens, positions = nn.Embedding(CHARACTERS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
    body = nn.Sequential(*(PeerBlock() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
    model = nn.ModuleList([tokens, positions, body]).to(device)
    for matrix in (p for p in model.parameters() if p.ndim == 2):
        nn.init.normal_(matrix, std=0.02)
    optimizer, start = torch.optim.AdamW(model.parameters(), 1e-3), 0.0
    for step in range(-10, TIMED_STEPS):
        start = now(device) if step == 0 else start
        inputs, targets = torch.randint(CHARACTERS, (2, BATCH, CONTEXT)).to(device)
        logits = body(tokens(inputs) + positions.weight) @ tokens.weight.T
        F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return (now(device) - start) * STEPS / TIMED_STEPS


def race(args: Namespace, device: torch.device) -> dict:
    flags = ["--recipe", "modern", "--data", *(args.data or ["tinyshakespeare"])]
    flags += ["--device", device, "--precision", "fp32", "--no-save", "--eval-tokens", 0]
    runs: dict[float, list[dict]] = {budget: [] for budget in args.budgets}
    for seed in range(1, args.seeds + 1):
        for budget, results in runs.items():
            unit = time_unit(device)  # anew each time, as a machine's speed drifts
            progress(f"seed {seed}/{args.seeds}: {budget:g} T, where T is {unit:.0f} s")
            summary = train(TUNED, [*flags, "--seed", seed, "--minutes", budget * unit / 60])
            result = {"T": unit, "seconds": summary["train_seconds"], "steps": summary["steps"]}
            result["nats_per_byte"] = summary["bits_per_byte"] * math.log(2)
            results.append(result | {"model": summary["settings"]["model"]})
            progress(f"{result['nats_per_byte']:.4f} nats a byte after {result['steps']} steps")
    rows = [
        (
            f"{budget:g} T",
            ", ".join(f"{run['T']:.0f}" for run in results),
            ", ".join(f"{run['seconds'] / run['T']:.2f} T" for run in results),
            ", ".join(f"{run['nats_per_byte']:.4f}" for run in results),
            f"{statistics.median(run['nats_per_byte'] for run in results):.4f}",
            "{}, {}".format(*PUBLISHED[budget]) if budget in PUBLISHED else "",
        )
        for budget, results in runs.items()
    ]
    header = ("Budget", "T, s", "Time taken", "Nats a byte", "Median", "On Tiny Shakespeare")
    print(f"\n{table(header, rows)}", flush=True)
    return {str(budget): results for budget, results in runs.items()}
