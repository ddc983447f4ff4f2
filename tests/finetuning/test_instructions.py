"""From records to tokens and batches, of which only the answers are learnt."""

import csv
import json
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from common import faster
from common.distributed import World
from common.formats.metrics import read_summary
from common.instructions import InstructionData
from common.loss import IGNORED
from common.model import GPTModel
from common.support.errors import UserError
from common.text.chat.dataset import open_instructions
from common.text.chat.template import Template, with_template
from common.text.hub import hub_file
from common.text.request import DataRequest
from common.text.tokenizer import find_tokenizer, load_tokenizer
from helpers import BRIEF, CPU, SCRIPTS, TUNED, call, losses, run_settings
from open_models import as_messages, records, save_model, save_tokenizer, write_records

TALK = [
    {"role": "user", "content": "the cat sat"},
    {"role": "assistant", "content": " on a mat\n"},
    {"role": "user", "content": "on a mat"},
    {"role": "assistant", "content": "café"},
]


def opened(path, limit=256, tokenizer="bytes"):
    request = DataRequest(instructions=(path,))
    return open_instructions(request, with_template(load_tokenizer(tokenizer)), limit)


def learnt_parts(tokens, learnt, decode):
    runs = groupby(zip(learnt, tokens.tolist(), strict=True), lambda pair: pair[0])
    return [decode([token for _, token in run]) for is_learnt, run in runs if is_learnt]


def test_the_ids_are_transformers_and_every_answer_is_learnt_with_its_end_token():
    theirs = save_tokenizer("words")
    template = Template(with_template(load_tokenizer("words")))
    tokens, learnt = template.encode(TALK)
    assert tokens.tolist() == theirs.apply_chat_template(TALK)["input_ids"]
    assert learnt_parts(tokens, learnt, theirs.decode) == ["on a mat<|end|>", "café<|end|>"]
    asked = theirs.apply_chat_template(TALK[:3], add_generation_prompt=True)["input_ids"]
    assert template.prompt(TALK[:3]) == asked


@pytest.mark.slow
def test_the_real_smollm2_instruct_has_transformers_ids():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = AutoTokenizer.from_pretrained(name)
    template = Template(with_template(find_tokenizer(name, partial(hub_file, name, remedy=""))))
    for messages in (TALK, *map(as_messages, records())):
        tokens, learnt = template.encode(messages)
        assert tokens.tolist() == theirs.apply_chat_template(messages)["input_ids"]
        answers = [m["content"] + "<|im_end|>" for m in messages[1::2]]
        assert learnt_parts(tokens, learnt, theirs.decode) == answers


def test_the_alpaca_template_is_chapter_7s_prompt():
    from llms_from_scratch.ch07 import format_input

    template = Template(with_template(load_tokenizer("bytes"), "alpaca"))
    for record in records(3):
        wanted = f"{format_input(record)}\n\n### Response:\n{record['output']}<|endoftext|>"
        assert template.render(as_messages(record)) == wanted


def test_every_form_of_record_gives_the_same_tokens():
    talks, who = [as_messages(r) for r in records()], {"user": "human", "assistant": "gpt"}
    forms = [
        [{"messages": talk} for talk in talks],
        [
            {"conversations": [{"from": who[m["role"]], "value": m["content"]} for m in talk]}
            for talk in talks
        ],
        [{"prompt": talk[0]["content"], "completion": talk[1]["content"]} for talk in talks],
        [{"prompt": talk[:1], "completion": talk[1:]} for talk in talks],
    ]
    for number, rows in enumerate(forms):
        Path(f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Path("sheet.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [("Instruction", "Input", "Output"), *map(dict.values, records())]
        )
    files = ["sheet.csv", *(f"{number}.jsonl" for number in range(len(forms)))]
    assert {opened(f).fingerprint for f in files} == {opened(write_records()).fingerprint}


def test_records_that_are_too_long_or_have_no_answer_are_counted_and_left_out():
    odd = [{"instruction": "a" * 300, "output": "b"}, *[{"instruction": "c", "output": " "}] * 2]
    dataset = opened(write_records(rows=[*records(4), *odd]))
    assert len(dataset.train) + len(dataset.validation) == 4
    long, unanswered = dataset.notes
    assert "1 record(s) that are longer than the context of 256" in long and "number 5" in long
    assert "2 record(s) that have no answer" in unanswered
    with pytest.raises(UserError, match="no record to learn from"):
        opened(write_records(), limit=8)
    with pytest.raises(UserError, match="instruction and output"):
        opened(write_records(rows=[{"text": "a"}] * 3))


def test_an_epoch_has_each_record_once_and_little_padding():
    dataset = opened(write_records(rows=records(225)))
    cfg = run_settings(context_length=256, batch_size=4, micro_batch_size=4)
    data, steps = InstructionData(dataset, cfg, World(CPU)), range(52, 103)  # the second epoch
    batches = [data.micro_batches(step)[0] for step in steps]
    answers = [tuple(row[row != IGNORED].tolist()) for _, targets in batches for row in targets]
    wanted = [tuple(record.tokens[record.learnt].tolist()) for record in dataset.train]
    assert sorted(filter(None, answers)) == sorted(wanted)
    real = data.tokens_up_to(102) - data.tokens_up_to(51)
    assert real == sum(map(len, dataset.train)) > 0.93 * sum(x.numel() for x, _ in batches)


def test_off_a_cpu_attention_and_the_loss_meet_few_shapes():
    dataset, seen = opened(write_records(rows=records(225))), set()
    cfg = run_settings(context_length=256, batch_size=4, micro_batch_size=4)
    data = InstructionData(dataset, cfg, World(torch.device("meta")))
    model = GPTModel(replace(cfg.model, context_length=256)).to("meta")
    faster.chunk_loss(model, lambda x, *_: seen.add(len(x)), answers_only=True)
    batches = [data.micro_batches(step)[0] for step in range(1, 52)]
    for inputs, targets in batches:
        model.loss(model.tok_emb(inputs), targets)
    assert len(seen) == len({inputs.shape for inputs, _ in batches}) == 6
    assert data.tokens_up_to(51) > 0.85 * sum(inputs.numel() for inputs, _ in batches)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_loss_is_transformers_mean_over_the_answers_tokens(family):
    theirs, tokenizer, rows = save_model(family), AutoTokenizer.from_pretrained("base"), records(8)
    total, count = 0.0, 0
    for messages in map(as_messages, rows):
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
        tokens = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"][:-1])
        first = len(prompt["input_ids"])
        logits = theirs(tokens[None]).logits[0, first - 1 : -1]
        total += F.cross_entropy(logits, tokens[first:], reduction="sum").item()
        count += len(logits)

    file = write_records(rows=rows)
    flags = [
        "--init-from",
        "base",
        "--instructions",
        file,
        "--val-data",
        write_records("v.json", rows),
    ]
    out = (
        call(TUNED, *BRIEF, *flags, "--eval-tokens", 0, "--steps", 1, "--lr", 1e-12, "--out", "run")
        .ok()
        .out
    )
    assert losses("run") == pytest.approx([total / count], abs=1e-5)
    assert read_summary(Path("run"))["val_loss"] == pytest.approx(total / count, abs=1e-5)
    assert f"[[{rows[0]['output']}<|end|>]]" in out and "share-prefix" in out
    scored = call(SCRIPTS / "evaluate.py", "--model", "base", "--instructions", file).ok().out
    assert f"{total / count:.4f}" in scored
