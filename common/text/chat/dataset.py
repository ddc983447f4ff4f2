"""From what --instructions names to the records that train and those that validate."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby

import numpy as np
from tqdm import tqdm

from ...support.errors import UserError, one_line, some_of
from ...support.storage import checksum
from ..corpus import Source, split_sources
from ..dataset import FLATTERED, Corpus, Dataset
from ..documents import read_records
from ..readers.fields import listed, spelt
from ..request import DataRequest
from ..tokenizer import Tokenizer
from .messages import FIELDS, Messages, Unusable, messages_of, what_it_lacks
from .template import Template, tuned_with, with_template

MOST_TOKENS = 2**28  # all are held in memory
SHOWN_CHARACTERS = 600
LONGEST_DEFAULT_SYSTEM = 20_000  # characters; it goes into the template, whose size is limited


@dataclass(frozen=True, slots=True)
class Record:
    tokens: np.ndarray
    learnt: np.ndarray  # for each token, whether the loss covers it
    messages: Messages
    file: str = ""

    def __len__(self) -> int:
        """The tokens that go through the model. The last is only a target."""
        return len(self.tokens) - 1


@dataclass(frozen=True)
class InstructionSet(Dataset):
    train: list[Record]  # type: ignore[assignment]
    validation: list[Record]  # type: ignore[assignment]
    fields: dict = field(default_factory=dict)  # the flags that named some

    def sequences(self, context_length: int) -> int:
        return len(self.train)

    def lengths(self, context_length: int) -> tuple[float, int]:
        longest = max(map(len, (*self.train, *self.validation)))
        return sum(map(len, self.train)) / len(self.train), longest

    @property
    def scored_share(self) -> float:
        return sum(int(record.learnt.sum()) for record in self.train) / sum(map(len, self.train))


def open_instructions(request: DataRequest, tokenizer: Tokenizer, limit: int) -> InstructionSet:
    """`limit` is the context length. A longer record is left out whole, never cut."""
    named = replace(request, data=request.instructions)
    sources, val_sources, notes = split_sources(named, "--instructions")
    label = some_of(request.instructions)
    records = read_instructions(sources, request, tokenizer, limit, notes)
    if val_sources:
        val_notes: list[str] = []
        whole = replace(request, max_tokens=None)
        train, held = records, read_instructions(val_sources, whole, tokenizer, limit, val_notes)
        notes += [f"validation: {note}" for note in val_notes]
    elif len(records) < 2:
        why = " ".join(f"We {n}." for n in notes if n.startswith("left out")) or "Add more."
        raise UserError(f"{label} has one usable record, and validation needs another. {why}")
    else:
        train, held = _split(records, request.reader)
    seen = set(map(_question, train))
    if repeated := sum(_question(record) in seen for record in held):
        questions = f"the questions of {repeated:,} of the {len(held):,} validation records"
        notes.append(f"warning: {questions} are also trained on, {FLATTERED}")
    content = hashlib.sha256(repr(len(train)).encode())
    for record in (*train, *held):
        content.update(record.tokens.tobytes() + record.learnt.tobytes())
    corpus = Corpus(np.concatenate([r.tokens for r in records]), content.hexdigest(), label, [])
    fields = {"prompt_field": list(request.prompt_field), "answer_field": request.answer_field}
    return InstructionSet(corpus, train, held, corpus.fingerprint, notes, fields)


def _question(record: Record) -> str:
    return checksum(ascii([m["content"] for m in record.messages if m["role"] != "assistant"]))


def _split(records: list[Record], rules: int) -> tuple[list[Record], list[Record]]:
    """Hold out every tenth question of each file, with all the records that ask it."""
    tenth = max(len(records) // 10, 1)
    if rules < 5:
        return records[:-tenth], records[-tenth:]
    asking = defaultdict(list)
    for number, record in enumerate(records):
        asking[_question(record)].append(number)
    # A question that fills much of the data must be learnt. The hashes shuffle the others.
    groups = [asking[question] for question in sorted(asking) if len(asking[question]) <= tenth]
    groups = groups or [[number] for number in range(len(records))]
    files = {file: place for place, file in enumerate(dict.fromkeys(r.file for r in records))}
    groups.sort(key=lambda group: files[records[group[0]].file])
    held = set(chain(*groups[9::10] or groups[:1]))
    train = [record for number, record in enumerate(records) if number not in held]
    return train, [records[number] for number in sorted(held)]


def tuned_on(records: InstructionSet, tokenizer: Tokenizer) -> Tokenizer:
    """A copy that remembers how the records were put, so that later prompts are put alike."""
    habits = {name: value for name, value in records.fields.items() if value}
    openings = (record.messages[0] for record in (*records.train, *records.validation))
    systems = Counter(m["content"] if m["role"] == "system" else None for m in openings)
    if first := next(filter(None, systems), None):
        is_default = len(systems) == 1 and len(first) <= LONGEST_DEFAULT_SYSTEM
        habits["system" if is_default else "example_system"] = first
    if Template(tokenizer).can_think:
        answers = (record.messages[-1] for record in records.train)
        thoughts = ("reasoning_content" in m or "</think>" in m["content"] for m in answers)
        habits["thinking"] = any(thoughts)
    return with_template(tokenizer, **habits)


def read_instructions(
    sources: Sequence[Source],
    request: DataRequest,
    tokenizer: Tokenizer,
    limit: int,
    notes: list[str],
) -> list[Record]:
    """Adds a note for each reason for which records were left out."""
    template, total = Template(tokenizer), 0
    records: list[Record] = []
    left_out: dict[str, list[str]] = defaultdict(list)
    too_long = f"are longer than the context of {limit:,} tokens (see --context-length)"
    unused_reasoning = 0
    rows = read_conversations(sources, request, tokenizer, notes)
    for file, place, messages in tqdm(rows, "Reading records", disable=None, leave=False, delay=2):
        try:
            if isinstance(messages, Unusable):
                raise messages
            if sum(len(message["content"]) for message in messages) > 100 * limit:
                raise Unusable(too_long)  # known without tokenising it
            tokens, learnt = template.encode(messages, request.reader)
            end = np.flatnonzero(learnt)[-1] + 1  # what follows the last end token affects nothing
            if end - 1 > limit:
                raise Unusable(too_long)
        except Unusable as reason:
            left_out[str(reason)].append(place)
            continue
        if (total := total + end) > (request.max_tokens or total) and records:
            notes.append(f"stopped after {len(records):,} records, as --max-tokens asks")
            break
        if total > MOST_TOKENS:
            raise UserError(f"The records have over {MOST_TOKENS:,} tokens. Use --max-tokens.")
        records.append(Record(tokens[:end], learnt[:end], messages, file))
        if thoughts := [m["reasoning_content"] for m in messages if "reasoning_content" in m]:
            text = template.render(messages)
            unused_reasoning += not all(thought.strip() in text for thought in thoughts)
    rows.close()
    if unused_reasoning:
        notes.append(
            f"the chat template leaves out a turn's reasoning_content in {unused_reasoning:,} "
            "record(s). To have it learnt, move it into that turn's content"
        )
    reasons = [
        one_line(f"left out {len(places):,} record(s) that {reason}; the first is {places[0]}")
        for reason, places in left_out.items()
    ]
    if not records:
        label = some_of([source.label for source in sources])
        why = "; ".join(f"we {reason}" for reason in reasons) or "it is empty"
        if left_out.keys() & {"have no answer", "have no instruction"}:
            why += ". If their fields have other names, give --prompt-field and --answer-field"
        raise UserError(f"{label} has no record to learn from: {why}.")
    notes += reasons
    return records


def read_conversations(
    sources: Sequence[Source],
    request: DataRequest,
    tokenizer: Tokenizer,
    notes: list[str],
    to_answer: bool = False,
) -> Generator[tuple[str, str, Messages | Unusable], None, None]:
    """Each record's file, its place, and its messages or why it has none: see `messages_of`.

    At the end, adds a note that counts whatever the records held besides.
    """
    unread: Counter[str] = Counter()
    try:
        for source in map(Source.fetched, sources):
            rows = _rows(source, request, tuned_with(tokenizer), notes, to_answer)
            for number, (row, naming) in enumerate(rows, start=1):
                place = f"number {number:,} of {source.label}"
                try:
                    yield source.label, place, messages_of(row, naming, to_answer, unread)
                except Unusable as reason:
                    yield source.label, place, reason
    finally:
        if counts := [f"{what} in {count:,} record(s)" for what, count in unread.most_common()]:
            notes.append(f"did not use {some_of(counts, 20)}")


def _rows(
    source: Source, request: DataRequest, habits: dict, notes: list[str], to_answer: bool
) -> Iterator[tuple[object, DataRequest]]:
    """Each with the request that names its fields. The model's names apply if the file has them."""
    asked = [name for name in (*request.prompt_field, request.answer_field) if name]
    own_prompt, own_answer = habits.get("prompt_field", []), habits.get("answer_field")
    names = [name for name in (*FIELDS, *asked, *own_prompt, own_answer) if name]
    records = read_records(source, replace(request, text_field=names))  # they show the header
    if records is None and not source.may_be_empty:  # else it merely lies in the folder
        raise UserError(
            f"{source.label} holds {'plain text' if source.size else 'nothing'}, not records. Give "
            "a .json, .jsonl, .csv, .tsv, .parquet or .arrow file, or train on it with --data."
        )
    for number, row in enumerate(filter(None, records or ())):
        if number == 0 and isinstance(row, dict):
            if all(spelt(name, [row]) for name in own_prompt) and not request.prompt_field:
                request = replace(request, prompt_field=own_prompt)
            if own_answer and spelt(own_answer, [row]) and not request.answer_field:
                request = replace(request, answer_field=own_answer)
            if fault := what_it_lacks(row, request, to_answer):
                if source.may_lack_text:
                    notes.append(f"skipped {source.label}, which holds no instructions")
                    return
                raise UserError(
                    f"{source.label} has {fault}. Its {listed(row)}. Name the right ones with "
                    "--prompt-field and --answer-field, or give plain text as --data."
                )
        yield row, request


def marked_text(record: Record, tokenizer: Tokenizer) -> str:
    """The record as the model sees it, with [[ and ]] around each part that is learnt."""
    text, pairs = "", zip(record.learnt, record.tokens.tolist(), strict=True)
    for learnt, run in groupby(pairs, lambda pair: pair[0]):
        part = b"".join(tokenizer.token_bytes(token) for _, token in run).decode(errors="replace")
        text += f"[[{shortened(part)}]]" if learnt else shortened(part)
    return text


def shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]} ... {text[-half:]}" if len(text) > SHOWN_CHARACTERS else text
