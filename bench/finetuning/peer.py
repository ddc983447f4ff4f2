"""Fine-tune with a peer, in turns. speed.py starts it.

python bench/finetuning/peer.py trl|peft|book RECORDS.json DEVICE PRECISION --out FOLDER
"""

import json
import sys
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from bench.finetuning.records import BATCH_SIZE, MODEL, RANK, user_turn
from bench.paired.contestant import turns
from common.config import PRESETS, ModelConfig
from common.distributed import World
from common.formats.book_format import book_config
from common.precision import choose_precision, detect_hardware
from common.support.errors import clear_errors
from common.text.tokenizer import load_tokenizer

WARM_UP_STEPS = 2  # off the clock. The timed steps then start an epoch afresh.


def tune_with_trl(records: list[dict], device: torch.device, precision: str, out: str) -> None:
    """TRL's trainer with PEFT's adapters, and every setting that is known to make it faster."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    my_turns = turns(World(device))

    class TakeTurns(TrainerCallback):
        def on_step_end(self, *args: Any, **named: Any) -> None:
            next(my_turns)

        on_train_begin = on_step_end

    # Frozen weights take no updates, so in bf16 they can stay in bf16, and need no cast each step.
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, use_cache=False)
    pairs = [
        {"prompt": f"User: {user_turn(record)}\nAssistant:", "completion": f" {record['output']}"}
        for record in records  # TRL adds the end token
    ]
    settings = SFTConfig(
        output_dir=out,
        use_cpu=device.type == "cpu",
        bf16=precision == "bf16",
        per_device_train_batch_size=BATCH_SIZE,
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        completion_only_loss=True,
        optim="adamw_torch_fused",
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_steps=WARM_UP_STEPS,
        dataloader_pin_memory=device.type == "cuda",
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapters = LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=RANK, lora_dropout=0, target_modules="all-linear"
    )
    trainer = SFTTrainer(
        model, settings, train_dataset=Dataset.from_list(pairs), peft_config=adapters
    )
    trainer.train()
    trainer.args.max_steps = 100_000
    trainer.add_callback(TakeTurns())
    trainer.train()


def tune_with_peft(records: list[dict], device: torch.device, name: str, folder: Path) -> None:
    """A bare loop, so no trainer's chores. Its batches wait on the device, sorted by length, and
    are padded on the right to a multiple of 8. That needs no mask, and makes few shapes."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    precision = choose_precision(detect_hardware(device), name)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=precision.dtype, use_cache=False)
    adapters = LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model, tokenizer = (
        get_peft_model(base, adapters).to(device).train(),
        load_tokenizer(str(folder)),
    )
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(learning, 1e-3, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision.loss_scaling)
    rows = []  # each (tokens, 2): the inputs, and the labels
    for record in records:
        prompt = tokenizer.encode(f"User: {user_turn(record)}\nAssistant:").tolist()
        answer = [*tokenizer.encode(f" {record['output']}").tolist(), base.config.eos_token_id]
        rows.append(torch.tensor([prompt + answer, [-100] * len(prompt) + answer]).T)
    rows.sort(key=len)
    parts = (rows[first : first + BATCH_SIZE] for first in range(0, len(rows), BATCH_SIZE))
    padded = (pad_sequence(part, True, -100).permute(2, 0, 1) for part in parts)
    pairs = (F.pad(pair, (0, -pair.shape[2] % 8), value=-100).to(device) for pair in padded)
    batches = cycle([(inputs.clamp(min=0), labels) for inputs, labels in pairs])
    for _, (inputs, labels) in zip(turns(World(device)), batches, strict=False):
        with precision.autocast():
            loss = model(input_ids=inputs, labels=labels).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def tune_as_the_book(records: list[dict], device: torch.device) -> None:
    """Chapter 7's model, batches and optimizer, without its evaluations. Random weights take as
    long as GPT-2's."""
    from llms_from_scratch.ch04 import GPTModel
    from llms_from_scratch.ch05 import calc_loss_batch
    from llms_from_scratch.ch07 import InstructionDataset, custom_collate_fn

    size, gpt2 = PRESETS["124m"], load_tokenizer("gpt2")
    shape = size.context_length, size.emb_dim, size.n_heads, size.n_layers
    model = GPTModel(book_config(ModelConfig(gpt2.vocab_size, *shape, qkv_bias=True))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0.1)
    texts = InstructionDataset(records, SimpleNamespace(encode=lambda t: gpt2.encode(t).tolist()))
    collate = partial(custom_collate_fn, allowed_max_length=size.context_length, device=device)
    loader = DataLoader(texts, BATCH_SIZE, shuffle=True, drop_last=True, collate_fn=collate)

    def step(batch: tuple) -> None:
        optimizer.zero_grad()
        calc_loss_batch(*batch, model, device).backward()
        optimizer.step()

    for batch in islice(loader, WARM_UP_STEPS):
        step(batch)
    my_turns = turns(World(device))
    next(my_turns)
    while True:
        for batch in loader:
            step(batch)
            next(my_turns)


def main() -> None:
    peer, file, device, precision, _, out = sys.argv[1:]
    records = json.loads(Path(file).read_bytes())
    torch.manual_seed(0)
    if peer == "trl":
        tune_with_trl(records, torch.device(device), precision, out)
    elif peer == "peft":
        tune_with_peft(records, torch.device(device), precision, Path(file).with_name("model"))
    else:
        tune_as_the_book(records, torch.device(device))


if __name__ == "__main__":
    with clear_errors():
        main()
