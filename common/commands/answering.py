"""Answer many prompts, each on its own, and keep the answers in a file that a job can resume."""

import codecs
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from itertools import chain, islice, tee
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from ..building.architectures import edits_in
from ..distributed import World
from ..formats.weights import checksum_of
from ..generate import Sampling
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


@dataclass(frozen=True)
class Answerer:
    chat: Conversation  # for its model and its template. It never gets a message
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    labels: Sequence[str] = ()  # if there are any, each answer is the likeliest of these

    def answers(self, questions: Iterable[Question]) -> Iterator[dict]:
        """In order. Each has its `answer`, and whether it `stopped` by itself, or an `error`."""
        prompts, to_answer = tee(map(self._prompt, questions))
        usable = (prompt for prompt in to_answer if not isinstance(prompt, Unusable))
        answers = self._choose(usable) if self.labels else self._generate(usable)
        for prompt in prompts:
            if isinstance(prompt, Unusable):
                yield {"answer": "", "stopped": False, "error": f"one of the records that {prompt}"}
            else:
                yield next(answers)

    def fingerprint(self) -> bytes:
        """Of all that decides an answer, apart from the question."""
        model, template = self.chat.model, self.chat.template
        settings = self.max_new_tokens, astuple(self.sampling), self.chat.precision.name
        layout = template.prompt([{"role": "user", "content": "?"}])
        weights = {name: tensor.cpu() for name, tensor in model.weights().items()}
        facts = checksum_of(weights), edits_in(model).of_the_model, layout
        return ascii((facts, self.labels or settings)).encode()

    def _prompt(self, question: Question) -> Example | Unusable:
        """Its tokens, and those of each label after them."""
        if isinstance(question, Unusable):
            return question
        template, window = self.chat.template, self.chat.model.cfg.context_length
        too_long = Unusable(f"are longer than the model's context of {window:,} tokens")
        if sum(len(message["content"]) for message in question) > 100 * window:
            return too_long  # known without tokenising it
        try:
            wholes = [self._with_label(question, label) for label in self.labels]
            prompt = shared_opening(wholes) if wholes else template.prompt(question)
        except Unusable as reason:
            return reason
        if max([len(prompt) + 1, *map(len, wholes)]) > window + 1:
            return too_long
        return Example(prompt, [whole[len(prompt) :] for whole in wholes], [], 0)

    def _with_label(self, question: Messages, label: str) -> list[int]:
        """As in training: up to and including the end token."""
        answered = [*question, {"role": "assistant", "content": label}]
        tokens, learnt = self.chat.template.encode(answered)
        return tokens[: learnt.nonzero()[0][-1] + 1].tolist()

    def _choose(self, examples: Iterator[Example]) -> Iterator[dict]:
        model = self.chat.model
        world = World(next(model.parameters()).device)
        while some := list(islice(examples, READ_AHEAD)):
            for best in likeliest_endings(model, some, self.chat.precision, world):
                yield {"answer": self.labels[best], "stopped": True}

    def _generate(self, examples: Iterator[Example]) -> Iterator[dict]:
        model, tokenizer = self.chat.model, self.chat.template.tokenizer
        if reason := why_not_batched(model):
            note(f"the model answers one prompt at a time, which is slower, because {reason}.")
        prompts, ends = (example.context for example in examples), tokenizer.end_tokens
        how = self.max_new_tokens, self.sampling, self.chat.precision
        for tokens in generate_many(model, prompts, *how, ends):
            stopped = bool(tokens) and tokens[-1] in ends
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
        self.path, self.position, self.kept = path, 0, 0

    def lines(
        self, answerer: Answerer, questions: Iterable[tuple[Question, dict]]
    ) -> Iterator[dict]:
        """The line for each question: first those that are there, then new ones as they are
        written. The dict beside a question goes into its line."""
        job = hashlib.sha256(answerer.fingerprint())

        def opening(question: Question, facts: dict) -> dict:
            digest = job.copy()
            digest.update(ascii((question, facts.get("expected"))).encode())
            prompt = "" if isinstance(question, Unusable) else question[-1]["content"]
            return {"fingerprint": digest.hexdigest()[:16], **facts, "prompt": prompt}

        waiting = ((question, opening(question, facts)) for question, facts in questions)
        with self.path.open("r+b") as file:
            file.seek(self.position)
            for question, start in waiting:
                if not (line := self._next_line(file, start["fingerprint"])):
                    waiting = chain([(question, start)], waiting)  # type: ignore[assignment]
                    break
                yield line
            starts, rest = tee(waiting)
            answers = answerer.answers(question for question, _ in rest)
            for (_, start), answer in zip(starts, answers, strict=True):
                text = json.dumps(start | answer, ensure_ascii=False)
                for separator in "\x85\u2028\u2029":  # some readers end a line at these too
                    text = text.replace(separator, json.dumps(separator)[1:-1])
                file.write(text.encode(errors="backslashreplace") + b"\n")
                file.flush()
                self.position = file.tell()
                yield start | answer

    def finish(self) -> None:
        if self.position < self.path.stat().st_size:
            raise self._belongs_elsewhere()
        if self.kept:
            note(f"kept the {self.kept:,} answer(s) that {self.path} already held.")

    def _next_line(self, file: BinaryIO, fingerprint: str) -> dict | None:
        text, start = file.readline(), json.dumps({"fingerprint": fingerprint})[:-1].encode()
        if not text.endswith(b"\n") and start.startswith(text[: len(start)]):
            file.truncate(file.seek(self.position))  # the job was killed in mid-line
            return None
        try:
            line = json.loads(text)
            if line["fingerprint"] != fingerprint or not isinstance(line["answer"], str):
                raise self._belongs_elsewhere()
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._belongs_elsewhere() from None
        self.position, self.kept = file.tell(), self.kept + 1
        return line

    def _belongs_elsewhere(self) -> UserError:
        return UserError(
            f"Line {self.kept + 1:,} of {self.path} is not from this job: the model, the prompts "
            "or the settings differ. The file is unchanged. Delete it, or give --answers another."
        )


def with_progress(lines: Iterable[dict], total: int) -> Iterator[dict]:
    """Shows a bar, and at the end counts the answers that are missing or cut off."""
    faults: Counter[str] = Counter()
    first: dict[str, int] = {}
    bar = tqdm(lines, "Answering", total, unit=" answers", disable=None, smoothing=0)
    for number, line in enumerate(bar, start=1):
        if not line.get("stopped"):
            fault = line.get("error", "")
            faults[fault] += 1
            first.setdefault(fault, number)
        yield line
    for fault, count in faults.items():
        what = f"record(s) have an empty answer, each being {fault}"
        what = what if fault else "answer(s) were cut off, by --max-new-tokens or by the context"
        note(f"{count:,} {what}; the first is number {first[fault]:,}.")


def answer_file(answerer: Answerer, inputs: str, request: DataRequest, out: Path) -> int:
    """What `chat.py --inputs` does. Returns the number of answers."""
    sources, notes = find_sources([inputs], "--inputs")

    def questions(notes: list[str]) -> Iterator[Question]:
        for source in (source.fetched() for source in sources):
            if (lines := read_lines(source, request)) is None:
                tokenizer = answerer.chat.template.tokenizer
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
    lines = file.lines(answerer, ((question, {}) for question in questions([])))
    count = sum(1 for _ in with_progress(lines, usable.total()))
    file.finish()
    return count
