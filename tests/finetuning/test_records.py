"""Every part of a record is learnt, or shown to the model, or named in a note."""

import csv
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from common.formats.weights import load_pretrained
from common.support.errors import UserError
from common.text.chat.dataset import marked_text, open_instructions, read_conversations, tuned_on
from common.text.chat.template import Template, tuned_with, with_template
from common.text.corpus import find_sources
from common.text.request import DataRequest
from common.text.tokenizer import load_tokenizer
from helpers import BRIEF, SCRIPTS, TUNED, call
from open_models import CHATML, save_model, save_tokenizer, write_records

PLAIN = with_template(load_tokenizer("bytes"))
# As in Qwen3's template, the last answer always has a think block, and a switch prompts with it.
THINKING = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' }}"
    "{% if loop.last and m.role == 'assistant' %}"
    "{{ '<think>' + m.reasoning_content | default('') + '</think>' }}{% endif %}"
    "{{ m.content + '<|end|>' }}{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start|>assistant\\n' }}{% if enable_thinking is false %}<think></think>{% endif %}"
    "{% endif %}"
)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def opened(*files, tokenizer=PLAIN, limit=256, **flags):
    names = [write_records(f"{number}.json", rows) for number, rows in enumerate(files)]
    return open_instructions(DataRequest(instructions=names, **flags), tokenizer, limit)


def pairs(questions, answer="A"):
    return [{"prompt": f"Q{question}", "completion": answer} for question in questions]


ASKED = "User: Q\nAssistant:[[ A.]]"
RETRIED = "User: Q\nAssistant: B.\nUser: R\nAssistant:[[ A.]]"
PICTURE = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Q"}]
FORMS = {  # a record, what the model sees (with . for the end token), and what a note names
    "system_prompt": ({"system_prompt": "S", "prompt": "Q", "output": "A"}, f"System: S\n{ASKED}"),
    "every part of a question": (
        {"instruction": "I", "question": "Q", "input": {"é": 1}, "context": [2], "output": "A"},
        'User: I\n\nQ\n\n{"é": 1}\n\n[2]\nAssistant:[[ A.]]',
    ),
    "an object": ({"prompt": "Q", "output": {"n": 4}}, 'User: Q\nAssistant:[[ {"n": 4}.]]'),
    "a list": ({"prompt": "Q", "output": [4, "and"]}, 'User: Q\nAssistant:[[ [4, "and"].]]'),
    "an empty list": ({"prompt": "Q", "output": []}, "User: Q\nAssistant:[[ [].]]"),
    "objects like turns": (
        {"prompt": "Q", "output": [{"role": "cook", "type": "job"}]},
        'User: Q\nAssistant:[[ [{"role": "cook", "type": "job"}].]]',
    ),
    "weight": (
        {"messages": [user("Q"), bot("B", weight=0), user("R"), bot("A", weight=1)]},
        RETRIED,
    ),
    "turns in the prompt": ({"prompt": [user("Q"), bot("B"), user("R")], "output": "A"}, RETRIED),
    "pairs": (
        {"conversation": [{"input": "Q", "output": "A"}, {"input": "Q", "output": "A"}]},
        f"{ASKED}\n{ASKED}",
    ),
    "a private-use character": (
        {"messages": [user("Q"), bot("A"), user("\ue000 \ue001"), bot("A")]},
        f"{ASKED}\nUser: \ue000 \ue001\nAssistant:[[ A.]]",
    ),
    "preferences": ({"prompt": "Q", "output": "A", "rejected": "B"}, ASKED, "field rejected in 2"),
    "two answers": ({"prompt": "Q", "output": "A", "answer": "B"}, ASKED, "field answer in 2"),
    "beside turns": ({"prompt": [user("Q")], "input": "I", "output": "A"}, ASKED, "fields beside"),
    "an odd history": ({"prompt": "Q", "history": ["H"], "output": "A"}, ASKED, "field history"),
    "a picture": ({"messages": [user(PICTURE), bot("A")]}, ASKED, "image_url part in 2"),
    "a name": ({"messages": [user("Q", name="Al"), bot("A")]}, ASKED, "turn's field name in 2"),
    "a last question": ({"messages": [user("Q"), bot("A"), user("R")]}, ASKED, "after the last"),
    "reasoning": (
        {"messages": [user("Q"), bot("A", reasoning_content="Hm")]},
        ASKED,
        "reasoning_content in 2",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_nothing_in_a_record_is_dropped_in_silence(form):
    record, seen, *named = FORMS[form]
    dataset = opened([record] * 2)
    assert marked_text(dataset.train[0], PLAIN).replace("<|endoftext|>", ".") == seen
    notes = [note for note in dataset.notes if not note.startswith("warning")]
    assert len(notes) == len(named) and all(map(str.__contains__, notes, named))


def test_the_rules_of_release_0_4_give_the_tokens_and_the_split_that_it_gave():
    rows = [form[0] for form in FORMS.values()] + pairs(range(12))
    assert opened(rows, reader=3).fingerprint[:16] == "7e58d575a1bd443c"  # what 0.4 itself gives


def test_a_refusal_names_the_true_cause():
    for rows, flags, cause in [
        ([*pairs([1]), *pairs(["x" * 99] * 4)], {}, r"left out 4 record\(s\) that are longer"),
        ([{"messages": [{"who": "me", "said": "Hi"}]}], {}, "no role, whose fields are who, said"),
        ([{"messages": [user("Q"), {"role": "tool", "content": "4"}]}], {}, "the role tool"),
        ([{"prompt": "Q", "chosen": "A"}], {}, "fields are prompt, chosen.*--answer-field"),
        (pairs([1, 2]), {"answer_field": "label"}, "no field label"),
        ([{"text": "Q", "label": 0}], {"answer_field": "label"}, "no instruction.*--prompt-field"),
    ]:
        with pytest.raises(UserError, match=cause):
            opened(rows, limit=64, **flags)


def test_named_fields_may_be_nested_or_hold_turns():
    rows = [{"a": {"b": "P"}, "Text": "Q", "chosen": 0}] * 2
    dataset = opened(rows, prompt_field=["a.b", "text"], answer_field="chosen")
    assert dataset.train[0].messages == [user("P\n\nQ"), bot("0")]
    dataset = opened([{"prompt": "Q", "chosen": [user("Q"), bot("A")]}] * 2, answer_field="chosen")
    assert dataset.train[0].messages == [user("Q"), bot("A")]


def test_validation_draws_on_every_file_and_shares_no_question_with_training():
    def asked(records):
        return {record.messages[0]["content"] for record in records}

    reworded, short = pairs(range(40)) + pairs(range(40), "B"), pairs("abcdefghij")
    dataset = opened(reworded + pairs(["often"] * 50), short)
    assert [record.file for record in dataset.validation] == ["0.json"] * 8 + ["1.json"]
    assert not asked(dataset.train) & asked(dataset.validation) and not dataset.notes
    leaky = opened(pairs(range(4)), val_data=[write_records("v.json", pairs([3, 4], "B"))])
    assert "questions of 1 of the 2 validation records" in leaky.notes[0]


def test_thinking_is_learnt_only_where_the_records_have_some():
    theirs = save_tokenizer("words", THINKING)
    tokenizer, opening = with_template(load_tokenizer("words")), "<|start|>assistant\n"
    for answer, wanted in [
        (bot("A"), "<think></think>[[A<|end|>]]"),
        (bot("A", reasoning_content="Hm"), "[[<think>Hm</think>A<|end|>]]"),
    ]:
        talks = [[user(question), answer] for question in "QR"]
        dataset = opened([{"messages": talk} for talk in talks], tokenizer=tokenizer)
        record, tuned = dataset.train[0], Template(tuned_on(dataset, tokenizer))
        assert record.tokens.tolist() == theirs.apply_chat_template(record.messages)["input_ids"]
        assert marked_text(record, tokenizer).endswith(opening + wanted) and not dataset.notes
        assert tuned.prompt(record.messages[:1]) == record.tokens[~record.learnt].tolist()


def test_a_system_message_that_all_records_share_is_remembered():
    def remembered(*systems):
        rows = [{"system": system, "prompt": "Q", "output": "A"} for system in systems]
        return tuned_on(opened(rows), PLAIN)

    assert Template(remembered("S", "S")).render([user("Q")]) == "System: S\nUser: Q\n"
    assert tuned_with(remembered("S", "T")) in ({"example_system": "S"}, {"example_system": "T"})
    for system, wanted in [("T", "System: T\nUser: Q\n"), ("", "User: Q\n")]:
        changed = with_template(remembered("S", "S"), system=system)
        assert Template(changed).render([user("Q")]) == wanted


def test_a_run_remembers_its_columns_and_its_system_message():
    save_model()
    system = '-- Say "spam"\nor {{ 1 }} {% generation %} \\ é 🙂'
    rows = [("text", "label"), *((f"the cat {n}", n % 2) for n in range(12))]
    with Path("table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    flags = ["--instructions", "table.csv", "--prompt-field", "text", "--answer-field", "label"]
    flags += [f"--system={system}", "--init-from", "base", "--out", "run", "--steps", 1]
    call(TUNED, *BRIEF, *flags).ok()
    call(TUNED, "--out", "run", "--resume", "--steps", 2).ok()  # which checks the tokens
    call(SCRIPTS / "convert.py", "--model", "run", "--to", "hf", "--out", "export").ok()

    tokenizer, theirs = load_pretrained("run").tokenizer, AutoTokenizer.from_pretrained("export")
    whole = [{"role": "system", "content": system}, user("the cat 0")]
    wanted = theirs.apply_chat_template(whole, chat_template=CHATML, tokenize=False)
    assert theirs.apply_chat_template(whole[1:], tokenize=False) == wanted
    Path("new.jsonl").write_text(json.dumps({"text": "the cat 0"}))
    for file, to_answer in [("table.csv", False), ("table.csv", True), ("new.jsonl", True)]:
        read = read_conversations(find_sources([file])[0], DataRequest(), tokenizer, [], to_answer)
        assert next(read)[2] == [user("the cat 0"), bot("0")][: 2 - to_answer]
