"""Run one peer in this process. throughput.py starts it with --turns, and times it against 01.
Without that flag it times itself, and prints the result as JSON.

The peers get fused AdamW and random tokens that are already on the device, and they do not clip.
So they do less in a step than 01, which also loads its batch, clips and logs.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.paired.contestant import turns
from common.config import ModelConfig
from common.distributed import World
from common.formats.book_format import book_config
from common.kernels.onednn import onednn_linear
from common.measure.memory import peak_bytes
from common.measure.timing import now
from common.precision import Precision, choose_precision, detect_hardware
from common.support.allocator import reuse_freed_memory
from common.support.errors import clear_errors


@dataclass(frozen=True)
class Job:
    peer: str  # book or transformers
    mode: str  # eager; compiled (the model); tuned (model and loss); pure-bf16 (the book's 01)
    model: dict
    batch_size: int
    steps: int
    device: str
    precision: str
    reuse_memory: bool = False
    onednn: bool = False


def build_peer(name: str, cfg: ModelConfig) -> nn.Module:
    if name == "book":
        from llms_from_scratch.ch04 import GPTModelFast

        return GPTModelFast(book_config(cfg))
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=cfg.vocab_size,
        n_positions=cfg.context_length,
        n_embd=cfg.emb_dim,
        n_head=cfg.n_heads,
        n_layer=cfg.n_layers,
        tie_word_embeddings=False,  # the same shape as the book's model and ours
        use_cache=False,
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), cfg.drop_rate),
    )
    return GPT2LMHeadModel(config).train()


def pretrained_peer(name: str, dtype: torch.dtype = torch.float32, **settings: bool) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **settings)


def loss_function(model: nn.Module, job: Job) -> Callable[[Tensor, Tensor], Tensor]:
    forward = torch.compile(model) if job.mode in ("compiled", "pure-bf16") else model

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        logits = forward(inputs) if job.peer == "book" else forward(inputs).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    return torch.compile(loss) if job.mode == "tuned" else loss


def training_steps(
    model: nn.Module, loss_of: Callable, batches: Iterable, precision: Precision
) -> Iterator[None]:
    """Each `next` takes a step. The batches come round again and again."""
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(learning, lr=5e-4, weight_decay=0.1, fused=True)
    scaler = torch.amp.GradScaler(learning[0].device.type, enabled=precision.loss_scaling)
    for inputs, targets in cycle(batches):
        with precision.autocast():
            loss = loss_of(inputs, targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


def prepare_peer(job: Job) -> tuple[Iterator[None], float]:
    """Its steps, and the seconds of a first one, in which it compiles."""
    if job.reuse_memory:
        reuse_freed_memory()
    device, cfg = torch.device(job.device), ModelConfig(**job.model)
    pure_bf16 = job.mode == "pure-bf16"
    precision = choose_precision(detect_hardware(device), "fp32" if pure_bf16 else job.precision)
    precision.apply()
    torch.manual_seed(0)
    model = build_peer(job.peer, cfg).to(device, torch.bfloat16 if pure_bf16 else torch.float32)
    for layer in model.modules() if job.onednn else ():
        if type(layer) is nn.Linear:
            vars(layer)["forward"] = partial(onednn_linear, layer)
    shape = (job.steps + 1, 2, job.batch_size, cfg.context_length)
    batches = torch.randint(cfg.vocab_size, shape, device=device)
    steps, start = training_steps(model, loss_function(model, job), batches, precision), now(device)
    next(steps)
    return steps, now(device) - start


def time_peer(job: Job) -> dict:
    (steps, warm_up), device, rates = prepare_peer(job), torch.device(job.device), []
    # As in 01, a GPU is waited for only now and then, so that it never runs out of work.
    per_reading = 1 if device.type == "cpu" else max(job.steps // 5, 1)
    tokens = per_reading * job.batch_size * job.model["context_length"]
    for _ in range(job.steps // per_reading):
        start = now(device)
        for _ in range(per_reading):
            next(steps)
        rates.append(tokens / (now(device) - start))
    return {
        "recent_tokens_per_second": rates,
        "peak_memory_bytes": peak_bytes(device)[0],
        "other_seconds": {"warm-up" if job.mode == "eager" else "compiling": warm_up},
    }


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    if "--turns" in sys.argv:
        steps, first_step = prepare_peer(job)
        for _ in turns(World(torch.device(job.device)), 0.0 if job.mode == "eager" else first_step):
            next(steps)
    else:
        print(json.dumps(time_peer(job)))


if __name__ == "__main__":
    with clear_errors():
        main()
