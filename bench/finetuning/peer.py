"""Fine-tune with a peer, in turns. speed.py starts it.

python bench/finetuning/peer.py trl|peft|book MODEL RECORDS.json DEVICE PRECISION --out FOLDER
"""

import json
import sys
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from bench.finetuning.records import BATCH_SIZE, RANK, user_turn
from bench.paired.contestant import turns
from bench.peer import pretrained_peer, training_steps
from common.config import ModelConfig
from common.distributed import World
from common.formats.book_format import book_config
from common.precision import Precision, choose_precision, detect_hardware
from common.support.errors import clear_errors
from common.text.tokenizer import load_tokenizer

WARM_UP_STEPS = 2  # off the clock. The timed steps then start an epoch afresh.
ADAPTERS = {"task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}


def as_pair(record: dict) -> dict[str, str]:
    prompt = f"User: {user_turn(record)}\nAssistant:"
    return {"prompt": prompt, "completion": f" {record['output']}"}


def tune_with_trl(name: str, records: list[dict], world: World, precision: Precision) -> None:
    """TRL's trainer with PEFT's adapters, and every setting that is known to make it faster."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    my_turns = turns(world)

    class TakeTurns(TrainerCallback):
        def on_step_end(self, *args: Any, **named: Any) -> None:
            next(my_turns)

        on_train_begin = on_step_end

    settings = SFTConfig(
        output_dir=sys.argv[-1],
        use_cpu=world.device.type == "cpu",
        bf16=precision.name == "bf16",
        per_device_train_batch_size=BATCH_SIZE,
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        completion_only_loss=True,
        optim="adamw_torch_fused",
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_steps=WARM_UP_STEPS,
        dataloader_pin_memory=world.device.type == "cuda",
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    # Frozen weights take no updates, so in bf16 they can stay in bf16, and need no cast each step.
    model = pretrained_peer(name, precision.dtype, use_cache=False)
    pairs = Dataset.from_list([as_pair(record) for record in records])  # TRL adds the end token
    trainer = SFTTrainer(model, settings, train_dataset=pairs, peft_config=LoraConfig(**ADAPTERS))
    trainer.train()
    trainer.args.max_steps = 100_000
    trainer.add_callback(TakeTurns())
    trainer.train()


def tune_with_peft(name: str, records: list[dict], world: World, precision: Precision) -> None:
    """A bare loop, so no trainer's chores. Its batches wait on the device, sorted by length, and
    are padded on the right to a multiple of 8. That needs no mask, and makes few shapes."""
    from peft import LoraConfig, get_peft_model

    base, tokenizer = pretrained_peer(name, precision.dtype, use_cache=False), load_tokenizer(name)
    model = get_peft_model(base, LoraConfig(**ADAPTERS)).to(world.device).train()
    rows, batches = [], []  # A row is (tokens, 2): the inputs, and the labels.
    for record in records:
        prompt, answer = (tokenizer.encode(text).tolist() for text in as_pair(record).values())
        answer.append(base.config.eos_token_id)
        rows.append(torch.tensor([prompt + answer, [-100] * len(prompt) + answer]).T)
    rows.sort(key=len)
    for first in range(0, len(rows), BATCH_SIZE):
        pair = pad_sequence(rows[first : first + BATCH_SIZE], True, -100).permute(2, 0, 1)
        inputs, labels = F.pad(pair, (0, -pair.shape[2] % 8), value=-100).to(world.device)
        batches.append((inputs.clamp(min=0), labels))
    steps = training_steps(model, lambda x, y: model(x, labels=y).loss, batches, precision)
    for _ in turns(world):
        next(steps)


def tune_as_the_book(name: str, records: list[dict], world: World, precision: Precision) -> None:
    """Chapter 7's loop, without its evaluations. Random weights take as long as GPT-2's."""
    from llms_from_scratch.ch04 import GPTModel
    from llms_from_scratch.ch05 import calc_loss_batch
    from llms_from_scratch.ch07 import InstructionDataset, custom_collate_fn

    gpt2, device = load_tokenizer(name), world.device
    model = GPTModel(book_config(ModelConfig(50257, 1024, 768, 12, 12, qkv_bias=True))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0.1)
    texts = InstructionDataset(records, SimpleNamespace(encode=lambda t: gpt2.encode(t).tolist()))
    collate = partial(custom_collate_fn, allowed_max_length=1024, device=device)
    loader = DataLoader(texts, BATCH_SIZE, shuffle=True, drop_last=True, collate_fn=collate)

    def step(batch: tuple) -> None:
        optimizer.zero_grad()
        calc_loss_batch(*batch, model, device).backward()
        optimizer.step()

    for batch in islice(loader, WARM_UP_STEPS):
        step(batch)
    batches = chain.from_iterable(repeat(loader))  # epoch after epoch
    for _ in turns(world):
        step(next(batches))


def main() -> None:
    peer, model, file, device, precision_name = sys.argv[1:6]
    tune = {"trl": tune_with_trl, "peft": tune_with_peft, "book": tune_as_the_book}[peer]
    precision = choose_precision(detect_hardware(torch.device(device)), precision_name)
    torch.manual_seed(0)
    tune(model, json.loads(Path(file).read_bytes()), World(torch.device(device)), precision)


if __name__ == "__main__":
    with clear_errors():
        main()
