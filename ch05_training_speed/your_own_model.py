"""Four of the chapter's ideas, added one at a time to the book's own GPTModel and loop.

    pip install --no-deps --ignore-requires-python llms-from-scratch
    python your_own_model.py

To use them in your project, copy precision.py, loss.py and muon.py from common/. The two other
imports from there only supply a text.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.loss import chunked_cross_entropy
from common.muon import Muon
from common.precision import choose_precision, detect_hardware, select_device
from common.text.corpus import builtin_text
from common.text.tokenizer import load_tokenizer

CONFIG: dict = {"vocab_size": 50257, "context_length": 1024, "emb_dim": 128, "n_heads": 4}
CONFIG |= {"n_layers": 4, "drop_rate": 0.0, "qkv_bias": False}
IDEAS = ["precision", "fused attention", "chunked loss", "Muon"]


def fused_attention(layer: Any, x: Tensor) -> Tensor:
    """Stands in for the forward method of the book's MultiHeadAttention."""
    projections = layer.W_query, layer.W_key, layer.W_value
    q, k, v = (w(x).unflatten(-1, (layer.num_heads, -1)).transpose(1, 2) for w in projections)
    rate = layer.dropout.p if layer.training else 0.0
    context = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
    return layer.out_proj(context.transpose(1, 2).flatten(2))


def each_step(config: dict, batches: Tensor, ideas: list[str], device: torch.device) -> Iterator:
    """batches: (steps, batch_size, context_length + 1). Yields each step's loss."""
    from llms_from_scratch.ch04 import GPTModel

    torch.manual_seed(123)
    model = GPTModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1)

    wanted = "auto" if "precision" in ideas else "fp32"
    precision = choose_precision(detect_hardware(device), wanted)
    scaler = torch.amp.GradScaler(device.type, enabled=precision.loss_scaling)
    if "fused attention" in ideas:
        for block in model.trf_blocks:
            block.att.forward = partial(fused_attention, block.att)
    if "Muon" in ideas:
        rest = [p for name, p in model.named_parameters() if "trf_blocks" not in name]
        # Muon can take a higher rate, and needs one to match the size of AdamW's first steps.
        blocks = {"params": model.trf_blocks.parameters(), "muon": True, "lr": 2e-2}
        optimizer = Muon([blocks, {"params": rest}], lr=2e-3, weight_decay=0.1)
    head = model.out_head
    if "chunked loss" in ideas:
        model.out_head = nn.Identity()  # the model now stops short of the logits

    for batch in batches.to(device):
        precision.apply()  # TF32 is set for the whole process, in which several models take turns
        inputs, targets = batch[:, :-1], batch[:, 1:].flatten()
        with precision.autocast():
            outputs = model(inputs).flatten(0, 1)
            if "chunked loss" in ideas:
                loss = chunked_cross_entropy(outputs, head.weight, targets)
            else:
                loss = F.cross_entropy(outputs, targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss.item()  # this waits for a GPU, so that the step can be timed


def main(steps: int = 12, batch_size: int = 1) -> None:
    if not find_spec("llms_from_scratch"):
        sys.exit(f"error: this example needs the book's package.\n\n{__doc__}")
    device, _ = select_device()
    tokens = torch.tensor(load_tokenizer("gpt2").encode(builtin_text()).tolist())
    shape = steps, batch_size, CONFIG["context_length"] + 1
    batches = tokens[: torch.Size(shape).numel()].view(shape)
    print(f"{detect_hardware(device).name}, {steps} steps")
    names = ["the book's", *(f"+ {idea}" for idea in IDEAS)]
    runs = {name: each_step(CONFIG, batches, IDEAS[:n], device) for n, name in enumerate(names)}
    seconds, loss = defaultdict(list), {}
    for name in names * steps:  # the runs take turns, as the machine's speed drifts
        start = time.perf_counter()
        loss[name] = next(runs[name])
        seconds[name].append(time.perf_counter() - start)
    for name in names:
        print(f"{name:<18}{1000 * median(seconds[name]):6,.0f} ms a step, loss {loss[name]:.4f}")


if __name__ == "__main__":
    main()
