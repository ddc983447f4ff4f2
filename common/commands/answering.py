"""Answer many prompts, each on its own, and keep the answers in a file that a job can resume."""

import codecs
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path

from tqdm import tqdm

from ..building.architectures import edits_in
from ..distributed import World
from ..edits.fingerprints import digest
from ..formats.weights import checksum_of
from ..kernels.batched_decoding import READ_AHEAD, generate_many, shared_opening, why_not_batched
from ..measure.tasks import Example, likeliest_endings
from ..support.errors import UserError
from ..text.chat.dataset import read_conversations
from ..text.chat.messages import Messages, Unusable
from ..text.corpus import find_sources
from ..text.documents import read_lines
from ..text.request import DataRequest
from .conversation import Conversation, note

Question = Messages | Unusable  # a conversation that ends in the user's turn, or why there is none
Labels = Sequence[str]  # if there are any, each answer is the likeliest of these
LINE_START = b'{"fingerprint": "'
LINE_BREAKS = {n: f"\\u{n:04x}" for n in (0x85, 0x2028, 0x2029)}  # some readers end a line at these


def answer_all(chat: Conversation, asked: Iterable[Question], labels: Labels) -> Iterator[dict]:
    """In order. Each has its `answer`, and whether it `stopped` by itself, or an `error`."""
    examples, to_answer = tee(_tokenised(chat, question, labels) for question in asked)
    usable = (example for example in to_answer if isinstance(example, Example))
    answers = _choose(chat, usable, labels) if labels else _generate(chat, usable)
    for example in examples:
        if isinstance(example, Unusable):
            yield {"answer": "", "stopped": False, "error": f"one of the records that {example}"}
        else:
            yield next(answers)


def _tokenised(chat: Conversation, question: Question, labels: Labels) -> Example | Unusable:
    """The prompt's tokens, and those of each label after them, up to its end token."""
    if isinstance(question, Unusable):
        return question
    window, wholes = chat.model.module.cfg.context_length, []
    too_long = Unusable(f"are longer than the model's context of {window:,} tokens")
    if sum(len(message["content"]) for message in question) > 100 * window:
        return too_long  # known without tokenising it
    try:
        for label in labels:
            answered = [*question, {"role": "assistant", "content": label}]
            tokens, learnt = chat.template.encode(answered)  # as in training
            wholes.append(tokens[: learnt.nonzero()[0][-1] + 1].tolist())
        prompt = shared_opening(wholes) if wholes else chat.template.prompt(question)
    except Unusable as reason:
        return reason
    if max([len(prompt) + 1, *map(len, wholes)]) > window + 1:
        return too_long
    return Example(prompt, [whole[len(prompt) :] for whole in wholes], [], 0)


def _choose(chat: Conversation, examples: Iterator[Example], labels: Labels) -> Iterator[dict]:
    model = chat.model
    while some := list(islice(examples, READ_AHEAD)):
        for best in likeliest_endings(model.module, some, model.precision, World(model.device)):
            yield {"answer": labels[best], "stopped": True}


def _generate(chat: Conversation, examples: Iterator[Example]) -> Iterator[dict]:
    model, tokenizer = chat.model.module, chat.template.tokenizer
    if reason := why_not_batched(model):
        note(f"the model answers one prompt at a time, which is slower, because {reason}.")
    how = chat.max_new_tokens, chat.sampling, chat.model.precision, tokenizer.end_tokens
    for tokens in generate_many(model, (example.context for example in examples), *how):
        stopped = bool(tokens) and tokens[-1] in tokenizer.end_tokens
        spelt = b"".join(map(tokenizer.token_bytes, tokens[:-1] if stopped else tokens))
        # A cut may leave half a character, and a first space is the template's.
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(spelt, final=stopped)
        yield {"answer": text.removeprefix(" "), "stopped": stopped}


class AnswersFile:
    """One JSON object a line. Each begins with a fingerprint of its question and of what answered
    it, so that a later job keeps the line only if it would have written the same."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise UserError(f"--answers {path} is a folder, a pipe or a device. Name a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.path, self.kept, self.unread = path, 0, _whole_lines(path)

    def lines(
        self, chat: Conversation, asked: Iterable[tuple[Question, dict]], labels: Labels
    ) -> Iterator[dict]:
        """The line for each question: first those that are there, then new ones as they are
        written. The dict beside a question goes into its line."""
        job = _job_fingerprint(chat, labels)
        waiting: Iterator = ((question, _line_start(job, question, f)) for question, f in asked)
        for question, start in waiting:
            if (old := next(self.unread, None)) is None:
                waiting = chain([(question, start)], waiting)
                break
            yield self._kept(old, start["fingerprint"])
        starts, rest = tee(waiting)
        answers = answer_all(chat, (question for question, _ in rest), labels)
        with self.path.open("ab") as file:
            for (_, start), answer in zip(starts, answers, strict=True):
                text = json.dumps(start | answer, ensure_ascii=False).translate(LINE_BREAKS)
                file.write(text.encode(errors="backslashreplace") + b"\n")
                file.flush()
                yield start | answer

    def finish(self) -> None:
        for text in self.unread:
            self._kept(text, "no question is left for it")
        if self.kept:
            note(f"kept the {self.kept:,} answer(s) that {self.path} already held.")

    def _kept(self, text: bytes, fingerprint: str) -> dict:
        self.kept += 1
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            line = json.loads(text)
            if line["fingerprint"] == fingerprint and isinstance(line["answer"], str):
                return line
        raise UserError(
            f"Line {self.kept:,} of {self.path} is not from this job: the model, the prompts "
            "or the settings differ. The file is unchanged. Delete it, or give --answers another."
        )


def _whole_lines(path: Path) -> Iterator[bytes]:
    with path.open("r+b") as file:
        for text in file:
            if text.endswith(b"\n") or not LINE_START.startswith(text[: len(LINE_START)]):
                yield text
            else:  # a job was killed in mid-line
                file.truncate(file.tell() - len(text))


def _job_fingerprint(chat: Conversation, labels: Labels) -> str:
    """Of all that decides an answer, apart from the question."""
    model, layout = chat.model.module, chat.template.prompt([{"role": "user", "content": "?"}])
    weights = checksum_of({name: tensor.cpu() for name, tensor in model.weights().items()})
    settings = labels or (chat.max_new_tokens, chat.sampling, chat.model.precision.name)
    return digest((weights, edits_in(model).of_the_model, layout, settings))


def _line_start(job: str, question: Question, facts: dict) -> dict:
    prompt = "" if isinstance(question, Unusable) else question[-1]["content"]
    return {
        "fingerprint": digest((job, question, facts.get("expected"))),
        **facts,
        "prompt": prompt,
    }


def with_progress(lines: Iterable[dict], total: int) -> Iterator[dict]:
    """Shows a bar, and at the end counts the answers that are missing or cut off."""
    faults: dict[str, tuple[int, int]] = {}  # how many, and the number of the first
    bar = tqdm(lines, "Answering", total, unit=" answers", disable=None, smoothing=0)
    for number, line in enumerate(bar, start=1):
        if not line.get("stopped"):
            count, first = faults.get(fault := line.get("error", ""), (0, number))
            faults[fault] = count + 1, first
        yield line
    for fault, (count, first) in faults.items():
        what = f"record(s) have an empty answer, each being {fault}"
        what = what if fault else "answer(s) were cut off, by --max-new-tokens or by the context"
        note(f"{count:,} {what}; the first is number {first:,}.")


def answer_file(chat: Conversation, inputs: str, request: DataRequest, out: Path) -> int:
    """What `chat.py --inputs` does. Returns the number of answers."""
    sources, notes = find_sources([inputs], "--inputs")

    def questions(notes: list[str]) -> Iterator[Question]:
        for source in (source.fetched() for source in sources):
            if (lines := read_lines(source, request)) is None:
                tokenizer = chat.template.tokenizer
                rows = read_conversations([source], request, tokenizer, notes, to_answer=True)
                yield from (messages for _, _, messages in rows)
            elif request.prompt_field:
                raise UserError(f"{source.label} has lines, not records. Leave out --prompt-field.")
            else:
                yield from ([{"role": "user", "content": line}] for line in lines if line.strip())

    # The file is read twice, so that a fault in it shows before the long wait, and never held.
    usable = Counter(not isinstance(question, Unusable) for question in questions(notes))
    if not usable[True]:
        raise UserError(
            f"{inputs} holds no prompt. Write one on each line, or name the field of its records "
            "that holds them with --prompt-field."
        )
    for text in notes:
        note(text)
    file = AnswersFile(out)
    lines = file.lines(chat, ((question, {}) for question in questions([])), labels=())
    count = sum(1 for _ in with_progress(lines, usable.total()))
    file.finish()
    return count
