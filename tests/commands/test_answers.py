"""Answering many prompts at once, and scoring the answers."""

import io
import json
import random
import shutil
import sys
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import gptspeed
import sample_edits
from common.building.architectures import model_with
from common.commands import answering
from common.edits.stock import undo_outdated_swaps
from common.generate import Sampling, generate_tokens
from common.kernels import batched_decoding
from common.kernels.batched_decoding import generate_many
from common.lora import add_adapters
from common.measure.answers import chrf, compare_answers, labels_of, score_answers
from helpers import BRIEF, QWEN, SCRIPTS, SMALL, TUNED, call, on_cpu, random_weights, sped_up
from open_models import CHATML, as_messages, records, save_model, save_tokenizer

FP32, ENDS = on_cpu("fp32"), set(range(0, 257, 9))
CHAT, EVALUATE = SCRIPTS / "chat.py", SCRIPTS / "evaluate.py"
SHORT = ["--model", "base", "--device", "cpu", "--max-new-tokens", 6]
FILES = ["--inputs", "in.txt", "--answers", "out.jsonl"]
GROUPED = replace(QWEN, n_heads=4, n_kv_heads=2)


def model_of(cfg):
    cfg = replace(cfg, context_length=80)
    return sped_up(cfg, random_weights(cfg)).eval()


def alone(model, prompt, most, sampling=Sampling()):  # noqa: B008
    tokens, room = [], min(most, model.cfg.context_length + 1 - len(prompt))
    for token in generate_tokens(model, prompt, room, sampling, FP32, use_cache=False):
        tokens.append(token)
        if token in ENDS:
            break
    return tokens


def lines_of(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def write_lines(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.mark.parametrize(
    ("cfg", "sampling", "opening"),
    [
        (SMALL, Sampling(), 0),
        (SMALL, Sampling(1.0, 20, 0.9, seed=3), 3),
        (GROUPED, Sampling(), 20),
        (replace(GROUPED, arch="qwen2", qkv_bias=True), Sampling(), 3),
    ],
)
def test_a_batch_answers_as_one_prompt_at_a_time_does(cfg, sampling, opening, monkeypatch):
    for name, value in {"MOST_ROWS": 5, "PASS_TOKENS": 16, "READ_AHEAD": 20}.items():
        monkeypatch.setattr(batched_decoding, name, value)
    model, rng = model_of(cfg), random.Random(0)
    lengths = [*rng.choices(range(1, 9), k=20), 78 - opening, 80 - opening, 81 - opening, 40]
    prompts = [[7] * opening + rng.choices(range(257), k=n) for n in lengths]
    prompts += [prompts[0], prompts[0][:-1] or [1]]
    rng.shuffle(prompts)
    assert not batched_decoding.why_not_batched(model)
    answers = list(generate_many(model, prompts, 9, sampling, FP32, ENDS))
    assert answers == [alone(model, prompt, 9, sampling) for prompt in prompts]
    assert len(set(map(len, answers))) > 4  # rows finished at different times


def test_adapters_hold_in_a_batch():
    model, prompts = model_of(GROUPED), [[n, 2, 3] for n in range(10)]
    before = list(generate_many(model, prompts, 4, Sampling(), FP32, ENDS))
    model = model_with(model.cfg, model.weights()).eval()
    add_adapters(model.trf_blocks, 2)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            torch.nn.init.normal_(parameter)
    assert not batched_decoding.why_not_batched(model)
    after = list(generate_many(model, prompts, 4, Sampling(), FP32, ENDS))
    assert before != after == [alone(model, prompt, 4) for prompt in prompts]


def a_short_window_in_the_stored_mask(model):
    model.trf_blocks[0].att.mask = ~torch.ones(80, 80).tril().triu(-1).bool()


def another_speed_of_rope(model):
    model.trf_blocks[0].att.cfg = replace(model.cfg, rope_base=2.0)


def sharper_attention(model):
    sample_edits.after(model.trf_blocks[0].att, "attend", lambda self, y, *inputs: 9 * y)


@pytest.mark.parametrize(
    "edit", [a_short_window_in_the_stored_mask, another_speed_of_rope, sharper_attention]
)
def test_an_edit_holds_in_a_batch(edit):
    model, prompts = model_of(GROUPED), [list(range(n, 2 * n + 5)) for n in range(1, 6)]
    before = list(generate_many(model, prompts, 6, Sampling(), FP32, ENDS))
    edit(model)
    undo_outdated_swaps(model)
    after = list(generate_many(model, prompts, 6, Sampling(), FP32, ENDS))
    assert before != after == [alone(model, prompt, 6) for prompt in prompts]


def passes_of(model, monkeypatch):
    """A list that gets the shape (rows, tokens) of each pass through the model."""
    shapes, embed = [], torch.nn.functional.embedding

    def counting(tokens, weight, *rest):
        if weight is model.tok_emb.weight:
            shapes.append(tuple(tokens.shape))
        return embed(tokens, weight, *rest)

    monkeypatch.setattr(torch.nn.functional, "embedding", counting)
    return shapes


def test_the_opening_is_computed_once_and_memory_is_bounded(monkeypatch):
    row_bytes = 2 * 2 * 32 * 4 * 34  # layers, keys and values, features, fp32, positions
    monkeypatch.setattr(batched_decoding, "CACHE_BYTES", 4 * row_bytes)
    shapes = passes_of(model := model_of(SMALL), monkeypatch)
    endless = ([5] * 30 + [n % 257, 1] for n in count())
    assert len(list(islice(generate_many(model, endless, 3, Sampling(), FP32, []), 8))) == 8
    assert shapes == [(1, 30), *[(4, 2), (4, 1), (4, 1)] * 2]


def test_a_finished_row_gives_its_place_to_a_waiting_prompt(monkeypatch):
    monkeypatch.setattr(batched_decoding, "MOST_ROWS", 2)
    shapes = passes_of(model := model_of(SMALL), monkeypatch)
    prompts = [[1] * 72, [2] * 79, [3] * 79, [4] * 79]  # the context cuts the last three short
    assert list(map(len, generate_many(model, prompts, 9, Sampling(), FP32, []))) == [9, 2, 2, 2]
    assert [rows for rows, tokens in shapes if tokens == 1] == [2, 2, 2, 1, 1, 1, 1, 1]


def test_a_batch_runs_in_bf16(monkeypatch):
    model, prompts = model_of(GROUPED), [[1, 2, 3, n] for n in range(20)]
    full = list(generate_many(model, prompts, 2, Sampling(), FP32, []))
    monkeypatch.setattr(batched_decoding, "_attend", spy := Mock(wraps=batched_decoding._attend))
    low = generate_many(model, prompts, 2, Sampling(), on_cpu("bf16"), [])
    assert sum(a == b for a, b in zip(low, full, strict=True)) >= 14
    assert {tensor.dtype for seen in spy.call_args_list for tensor in seen.args} == {torch.bfloat16}


def test_a_file_is_answered_as_transformers_answers_and_is_taken_up_again(monkeypatch):
    peer, tokenizer = save_model(), save_tokenizer("base")
    prompts = [record["instruction"] for record in records(7)]
    Path("in.txt").write_text("\n\n".join([*prompts, "cat " * 999, "x\u2028y"]), "utf-8")
    done = call(CHAT, *SHORT, *FILES, "--system", "Be brief.").ok()
    assert "longer than the model's context" in done.err and "number 8" in done.err
    whole, lines = Path("out.jsonl").read_bytes(), lines_of()
    assert len(lines) == 9 and lines[7]["answer"] == "" and lines[8]["prompt"] == "x\u2028y"
    for prompt, line in zip(prompts, lines, strict=False):
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        new = peer.generate(**ids, max_new_tokens=6, eos_token_id=[0, 2])[
            0, len(ids.input_ids[0]) :
        ]
        theirs = tokenizer.decode([token for token in new if token not in (0, 2)])
        assert line["answer"].rstrip("\ufffd") == theirs.removeprefix(" ").rstrip("\ufffd")
    model = gptspeed.load("base", device="cpu")
    answers = [line["answer"] for line in lines[:7]]
    assert model.answer(prompts, 6, system="Be brief.") == answers
    assert model.chat(prompts[3], 6, system="Be brief.") == answers[3]

    asked = []

    def watching(model, prompts, *rest):
        asked.extend(prompts)
        return generate_many(model, asked, *rest)

    monkeypatch.setattr(answering, "generate_many", watching)
    kept = b"".join(whole.splitlines(keepends=True)[:3])
    Path("out.jsonl").write_bytes(whole[: len(kept) + 50])
    assert "kept the 3" in call(CHAT, *SHORT, *FILES, "--system", "Be brief.").ok().err
    assert Path("out.jsonl").read_bytes() == whole and len(asked) == 5

    call(CHAT, *SHORT, *FILES).refused("Line 1", "not from this job")
    call(CHAT, *SHORT, *FILES, "--system", "Be brief.", "--max-new-tokens", 5).refused("Line 1")
    Path("in.txt").write_text("\n".join([*prompts[:2], "another", *prompts[3:]]), "utf-8")
    call(CHAT, *SHORT, *FILES, "--system", "Be brief.").refused("Line 3")
    Path("in.txt").write_text("\n".join([*prompts, "cat " * 999]), "utf-8")  # one line is left over
    call(CHAT, *SHORT, *FILES, "--system", "Be brief.").refused("Line 9")
    Path("in.txt").write_text(prompts[0])
    call(CHAT, *SHORT, *FILES, "--system", "Be brief.").refused("Line 2")
    call(CHAT, *SHORT, "--inputs", "in.txt", "--answers", "in.txt").refused("Line 1")
    save_model()  # other weights under the same name
    call(CHAT, *SHORT, *FILES, "--system", "Be brief.").refused("Line 1")
    assert Path("out.jsonl").read_bytes() == whole and Path("in.txt").read_text() == prompts[0]
    call(CHAT, *SHORT, "--inputs", "in.txt").refused("together")
    Path("in.txt").write_text("\n \n")
    call(CHAT, *SHORT, *FILES).refused("no prompt")


def answering_with(monkeypatch, texts):
    """Whichever model is asked gives the next of these texts."""
    tokenizer, texts = save_tokenizer("base"), iter(texts)

    def generate(model, prompts, *rest):
        return (tokenizer.encode(next(texts)) for _ in prompts)

    monkeypatch.setattr(answering, "generate_many", generate)


def test_each_record_is_on_disk_before_the_next_is_answered(monkeypatch):
    def texts():
        for number, text in enumerate([" a cat<|end|>", "two dogs<|endoftext|>", "on a"]):
            assert len(lines_of()) == number
            yield text

    save_model()
    answering_with(monkeypatch, texts())
    write_lines("in.jsonl", [{"prompt": "not this", "Text": text} for text in "abc"])
    flags = ["--inputs", "in.jsonl", "--answers", "out.jsonl", "--prompt-field", "Text"]
    notes = call(CHAT, *SHORT, *flags).ok().err
    written = [(line["prompt"], line["answer"], line["stopped"]) for line in lines_of()]
    assert written == [("a", "a cat", True), ("b", "two dogs", True), ("c", "on a", False)]
    assert "1 answer(s) were cut off" in notes and "the first is number 3" in notes


def test_the_report_counts_each_kind_of_answer_and_compares_with_the_first_model(monkeypatch):
    save_model()
    right = [json.dumps({"n": n}) for n in range(6)]
    first = [right[0], f"<think>hm</think>\n{right[1]}", '{"n":2}', '{"n": 9}', "four"]
    stopped = [f"{text}<|end|>" for text in (*first, *["no"] * 6, *right)]
    answering_with(monkeypatch, [*stopped[:5], '{"n', *stopped[5:]])
    write_lines("test.jsonl", [{"instruction": f"Q{n}", "output": right[n]} for n in range(6)])
    others = [shutil.copytree("base", name) for name in ("poor", "good")]
    out = call(EVALUATE, *SHORT, "--model", *others, "--instructions", "test.jsonl").ok().out
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines()]
    counts = {row[0]: [cell.partition(" of 6")[0] for cell in row[1:]] for row in cells if row}
    assert counts["Exact answers"] == ["2", "0", "6"]
    assert counts["Stopped by itself"] == ["5", "6", "6"]
    assert (counts["Valid JSON"], counts["Equal as JSON"]) == (["4", "0", "6"], ["3", "0", "6"])
    misses = [row for row in cells if row and row[0].startswith("Q")]
    assert misses[0] == ["Q2", right[2], '{"n":2}']
    assert [row[0][1] for row in misses] == [*"2345", *"01234"]  # at most five of each model's
    assert "good gets 4 right that base misses, and misses 0 that it gets: p = 0.12, which" in out


def test_the_measures_against_published_values():
    # From sacrebleu's sentence_chrf.
    pairs = [("The cat sat.", "The cat sat on a mat."), ("dog", "a dog"), ("", "a"), ("é b", "é b")]
    assert [chrf(*pair) for pair in pairs] == pytest.approx([55.605, 68.862, 0.0, 100.0], abs=1e-3)
    # Newcombe (1998), table 1: 81 of 263.
    score = score_answers(["a"] * 81 + ["b"] * 182, ["a"] * 263)
    assert (score["exact_low"], score["exact_high"]) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    # 8 or more heads, or tails, in 9 tosses.
    difference = compare_answers([*"aaaaaaaabab"], [*"bbbbbbbbaab"], ["a"] * 11)
    assert [difference[key] for key in ("won", "lost", "p_value")] == [8, 1, 2 * 10 / 512]
    # The gains are 100, 100, 0 and 100. Student's t is 3.182 for three degrees of freedom.
    gain = compare_answers([*"aaba"], [*"bbbb"], [*"aaaa"])
    interval = [gain[f"chrf_gain{end}"] for end in ("_low", "", "_high")]
    assert interval == pytest.approx([75 - 3.182 * 50 / 2, 75, 100], abs=0.05)
    score = score_answers(['{"a":1}', '{"a": 2}', '{"a"', "4"], [*['{"a": 1}'] * 3, "4"])
    counts = [score[key] for key in ("exact", "json_records", "valid_json", "equal_json")]
    assert counts == [1, 3, 2, 1]
    assert labels_of(["b", "a"] * 3) == ["a", "b"]
    assert not any(map(labels_of, (["a", "b"] * 2, ["a"] * 9, ["[1]", "[2]"] * 9)))


def test_two_models_are_scored_side_by_side():
    save_model(), save_model("gpt2", "other")
    rows = records(8)
    own = gptspeed.load("base", device="cpu").answer(rows, 6)
    right = [n for n, answer in enumerate(own) if answer.strip() and "\r" not in answer][:6]
    for n in right:
        rows[n]["output"] = own[n]
    write_lines("test.jsonl", rows)
    flags = [*SHORT, "--instructions", "test.jsonl"]
    plain = call(EVALUATE, *flags).ok()
    assert "next-token accuracy" in plain.out and "--answers" in plain.err
    score = json.loads(call(EVALUATE, *flags, "--answers", "out.jsonl", "--json").ok().out)
    assert (score["exact"], score["records"]) == (6, 8) and 75 <= score["chrf"] < 100
    assert [line["answer"] for line in lines_of()] == own
    both = call(EVALUATE, *flags, "--model", "other", "--answers", "out.jsonl").ok()
    assert "6 of 8 (75.0%)" in both.out and "misses 6 that it gets: p = 0.031, more" in both.out
    assert "The first misses of other" in both.out and "kept the 8" in both.err
    assert [line["model"] for line in lines_of()] == ["base"] * 8 + ["other"] * 8
    again = call(EVALUATE, *flags, "--model", "other", "--answers", "out.jsonl").ok()
    assert again.out == both.out and "kept the 16" in again.err
    judged = gptspeed.load("base", device="cpu").judge(rows, 6)
    assert (judged["exact"], judged["chrf"]) == (6, score["chrf"])
    call(EVALUATE, *SHORT, "--answers", "a.jsonl").refused("--instructions")


def test_the_likeliest_label_is_the_one_that_transformers_finds():
    peer, tokenizer = save_model(), save_tokenizer("base")
    labels = ["cat a", "cat on", "mat a"]  # two begin alike
    rows = [row | {"input": "", "output": labels[n % 3]} for n, row in enumerate(records(18))]

    def likelihood(row, label):
        text = tokenizer.apply_chat_template(as_messages(row | {"output": label}), tokenize=False)
        ids = tokenizer(text.removesuffix("\n"), return_tensors="pt").input_ids
        return -peer(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    picks = [max(labels, key=lambda label: likelihood(row, label)) for row in rows]
    assert len(set(picks)) > 1
    table = "".join(f"{row['output']},{row['instruction']}\n" for row in rows)
    Path("test.csv").write_text(f"Label,Text\n{table}", "utf-8")
    flags = [*SHORT, "--instructions", "test.csv", "--prompt-field", "Text"]
    flags += ["--answer-field", "Label"]
    score = json.loads(call(EVALUATE, *flags, "--answers", "out.jsonl", "--json").ok().out)
    assert [line["answer"] for line in lines_of()] == picks
    assert score["confusion"]["cat a"] == {label: picks[::3].count(label) for label in labels}
    shown = call(EVALUATE, *flags).ok().out
    assert f"{score['exact']} of 18" in shown and "Picked cat on" in shown
    assert "Stopped by itself" in call(EVALUATE, *flags, "--generate").ok().out


def test_records_from_memory_train_and_score_as_their_file_does():
    save_model()
    rows, settings = records(12), {"init_from": "base", "steps": 2, "device": "cpu"}
    write_lines("train.jsonl", rows)
    by_file = gptspeed.train(instructions="train.jsonl", out="a", **settings)
    by_list = gptspeed.train(instructions=map(as_messages, rows), out="b", **settings)
    assert by_file.losses == by_list.losses
    model = gptspeed.load("b", device="cpu")
    assert model.evaluate(instructions=rows) == model.evaluate(instructions="train.jsonl")
    with pytest.raises(gptspeed.UserError, match=r"prompts\[1\]"):
        model.answer(["a", " "])


def test_chat_says_what_it_assumes(monkeypatch):
    save_model()
    write_lines("train.jsonl", [row | {"system": "Two dogs."} for row in records()])
    flags = ["--init-from", "base", "--instructions", "train.jsonl", "--steps", 1]
    call(TUNED, *BRIEF, *flags, "--out", "run").ok()
    monkeypatch.setattr(sys, "stdin", io.StringIO("a cat\ntwo dogs\n"))
    piped = call(CHAT, *SHORT, "--model", "run").ok()
    assert "one conversation" in piped.err and "'Two dogs.'" in piped.err


def test_chat_follows_the_models_settings_and_can_turn_thinking_off():
    save_model()
    empty = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    save_tokenizer("base", CHATML + empty)

    def chat(*flags):
        return call(CHAT, *SHORT, "--prompt", "a cat", *flags).ok()

    greedy, quick = chat(), chat("--no-thinking")
    assert greedy.out != quick.out and "--no-thinking" in greedy.err and "think" not in quick.err
    own = {"do_sample": True, "temperature": 3.0, "top_k": 20, "top_p": 0.95}
    Path("base/generation_config.json").write_text(json.dumps(own))
    drawn = chat()
    assert drawn.out == chat("--temperature", 3, "--top-k", 20, "--top-p", 0.95).out != greedy.out
    assert "generation_config.json" in drawn.err and chat("--temperature", 0).out == greedy.out
