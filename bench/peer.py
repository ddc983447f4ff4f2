"""The peers' training loops. Each runs in a process of its own, and takes turns with 01.

In pretraining they get fused AdamW and random tokens that are already on the device, and they do
not clip. So they do less in a step than 01, which also loads its batch, clips and logs.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.finetuning.records import RANK, read_pairs, read_records
from bench.paired.contestant import turns
from common.config import ModelConfig
from common.distributed import World
from common.formats.book_format import book_config
from common.kernels.onednn import onednn_linear
from common.measure.memory import peak_bytes
from common.measure.timing import timed
from common.precision import Precision, choose_precision, detect_hardware
from common.support.allocator import reuse_freed_memory
from common.support.errors import clear_errors
from common.text.tokenizer import load_tokenizer

ADAPTERS = {"task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
FINETUNING_WARM_UP = 2  # steps off the clock


@dataclass(frozen=True)
class Job:
    peer: str  # book or transformers; for fine-tuning, book, peft or trl
    mode: str  # eager; compiled (the model); tuned (model and loss); pure-bf16 (the book's 01)
    model: dict  # the fields of a ModelConfig, for pretraining
    batch_size: int
    steps: int
    device: str
    precision: str
    reuse_memory: bool = False
    onednn: bool = False
    pretrained: str = ""  # the model to fine-tune
    records: str = ""  # and the JSON file to fine-tune it on


def training_steps(
    model: nn.Module, loss_of: Callable, batches: Iterable, precision: Precision, fused: bool = True
) -> Iterator[None]:
    """Each `next` takes a step. The batches come round again and again."""
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(learning, lr=5e-4, weight_decay=0.1, fused=fused or None)
    scaler = torch.amp.GradScaler(learning[0].device.type, enabled=precision.loss_scaling)
    for inputs, targets in cycle(batches):
        with precision.autocast():
            loss = loss_of(inputs, targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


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


def loss_function(model: nn.Module, job: Job) -> Callable[[Tensor, Tensor], Tensor]:
    forward = torch.compile(model) if job.mode in ("compiled", "pure-bf16") else model

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        logits = forward(inputs) if job.peer == "book" else forward(inputs).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    return torch.compile(loss) if job.mode == "tuned" else loss


def pretrain(job: Job, precision: Precision) -> Iterator[None]:
    cfg = ModelConfig(**job.model)
    dtype = torch.bfloat16 if job.mode == "pure-bf16" else torch.float32
    model = build_peer(job.peer, cfg).to(job.device, dtype)
    for layer in model.modules():
        if job.onednn and type(layer) is nn.Linear:
            vars(layer)["forward"] = partial(onednn_linear, layer)
    shape = (job.steps + 1, 2, job.batch_size, cfg.context_length)
    batches = torch.randint(cfg.vocab_size, shape, device=job.device)
    return training_steps(model, loss_function(model, job), batches, precision)


def pretrained_peer(name: str, dtype: torch.dtype = torch.float32, **settings: bool) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **settings)


def tune_as_the_book(job: Job, precision: Precision) -> Iterator[None]:
    """Chapter 7's loop, without its evaluations. Random weights take as long as GPT-2's."""
    from llms_from_scratch.ch04 import GPTModel
    from llms_from_scratch.ch07 import InstructionDataset, custom_collate_fn

    cfg, gpt2 = ModelConfig(50257, 1024, 768, 12, 12, qkv_bias=True), load_tokenizer(job.pretrained)
    model = GPTModel(book_config(cfg)).to(job.device)
    as_tiktoken = SimpleNamespace(encode=lambda text: gpt2.encode(text).tolist())
    texts = InstructionDataset(read_records(job.records), as_tiktoken)
    collate = partial(custom_collate_fn, allowed_max_length=1024, device=job.device)
    loader = torch.utils.data.DataLoader(texts, job.batch_size, shuffle=True, collate_fn=collate)
    return training_steps(model, loss_function(model, job), loader, precision, fused=False)


def tune_with_peft(job: Job, precision: Precision) -> Iterator[None]:
    """A bare loop, so no trainer's chores. Its batches wait on the device, sorted by length, and
    are padded on the right to a multiple of 8. That needs no mask, and makes few shapes."""
    from peft import LoraConfig, get_peft_model

    # Frozen weights take no updates, so in bf16 they can stay in bf16, and need no cast each step.
    base = pretrained_peer(job.pretrained, precision.dtype, use_cache=False)
    model = get_peft_model(base, LoraConfig(**ADAPTERS)).to(job.device).train()
    tokenizer, rows, batches = load_tokenizer(job.pretrained), [], []
    for pair in read_pairs(job.records):
        prompt, answer = (tokenizer.encode(text).tolist() for text in pair.values())
        answer.append(base.config.eos_token_id)
        rows.append(torch.tensor([prompt + answer, [-100] * len(prompt) + answer]).T)  # (tokens, 2)
    rows.sort(key=len)
    for first in range(0, len(rows), job.batch_size):
        both = nn.utils.rnn.pad_sequence(rows[first : first + job.batch_size], True, -100)
        both = F.pad(both.permute(2, 0, 1), (0, -both.shape[1] % 8), value=-100).to(job.device)
        batches.append((both[0].clamp(min=0), both[1]))  # the inputs, and the labels
    return training_steps(model, lambda x, y: model(x, labels=y).loss, batches, precision)


def tune_with_trl(job: Job, precision: Precision) -> None:
    """TRL's trainer with PEFT's adapters, and every setting that is known to make it faster.
    The loop is the trainer's own, so a callback waits for the turns, and this never returns."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    device = torch.device(job.device)
    my_turns = turns(World(device))

    class TakeTurns(TrainerCallback):
        def on_step_end(self, *args: Any, **named: Any) -> None:
            next(my_turns)

        on_train_begin = on_step_end

    settings = SFTConfig(
        output_dir=sys.argv[-1],
        use_cpu=device.type == "cpu",
        bf16=precision.name == "bf16",
        per_device_train_batch_size=job.batch_size,
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        completion_only_loss=True,
        optim="adamw_torch_fused",
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_steps=FINETUNING_WARM_UP,
        dataloader_pin_memory=device.type == "cuda",
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = pretrained_peer(job.pretrained, precision.dtype, use_cache=False)
    pairs = Dataset.from_list(read_pairs(job.records))  # TRL adds the end token
    trainer = SFTTrainer(model, settings, train_dataset=pairs, peft_config=LoraConfig(**ADAPTERS))
    trainer.train()
    trainer.args.max_steps = 100_000
    trainer.add_callback(TakeTurns())
    trainer.train()


def _warmed_up(job: Job) -> tuple[Callable[[], None], float]:
    """A function that takes a step, and the seconds of the warm-up, in which the peer compiles."""
    if job.reuse_memory:
        reuse_freed_memory()
    name = "fp32" if job.mode == "pure-bf16" else job.precision  # That mode has no autocast.
    precision = choose_precision(detect_hardware(job.device), name)
    precision.apply()
    torch.manual_seed(0)
    tune: dict = {"book": tune_as_the_book, "peft": tune_with_peft, "trl": tune_with_trl}
    loop, steps = (tune[job.peer], FINETUNING_WARM_UP) if job.records else (pretrain, 1)
    step = partial(next, loop(job, precision))
    return step, steps * timed(step, torch.device(job.device), steps)


def time_peer(job: Job) -> dict:
    """The peer's speed by itself, in the form of a run's summary."""
    (step, warm_up), device = _warmed_up(job), torch.device(job.device)
    # As in 01, a GPU is waited for only now and then, so that it never runs out of work.
    together = 1 if device.type == "cpu" else max(job.steps // 5, 1)
    seconds = [timed(step, device, together) for _ in range(job.steps // together)]
    rates = [job.batch_size * job.model["context_length"] / each for each in seconds]
    summary = {"recent_tokens_per_second": rates, "peak_memory_bytes": peak_bytes(device)[0]}
    return summary | {"other_seconds": {"warm-up" if job.mode == "eager" else "compiling": warm_up}}


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    step, warm_up = _warmed_up(job)
    for _ in turns(World(torch.device(job.device)), 0.0 if job.mode == "eager" else warm_up):
        step()


if __name__ == "__main__":
    with clear_errors():
        main()
