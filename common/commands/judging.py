"""Set the answers of one model, or of several, against the right ones."""

from collections import Counter
from pathlib import Path

from ..measure.answers import compare_answers, labels_of, score_answers
from ..support.errors import UserError, printable
from ..support.table import table
from ..text.chat.dataset import read_conversations
from ..text.chat.messages import Unusable
from ..text.corpus import find_sources
from ..text.request import DataRequest
from .answering import AnswersFile, answer_all, with_progress
from .conversation import Conversation

SHOWN_MISSES, SHOWN_CHARACTERS = 5, 60


class Exam:
    """Every model gets the same questions. One that it cannot take counts as a miss."""

    def __init__(self, request: DataRequest, chat: Conversation, generate: bool, out: Path | None):
        sources, _ = find_sources(request.instructions, "--instructions")
        rows = read_conversations(sources, request, chat.template.tokenizer, [])
        records = [messages for _, _, messages in rows if not isinstance(messages, Unusable)]
        if not records:
            raise UserError(
                "No record has both a prompt and an answer. Name their fields with --prompt-field "
                "and --answer-field."
            )
        self.questions = [messages[:-1] for messages in records]
        self.wanted = [messages[-1]["content"].strip() for messages in records]
        self.labels = [] if generate else labels_of(self.wanted)  # none, if answers are generated
        self.file = AnswersFile(out) if out else None
        self.given: list[list[str]] = []  # by each model so far

    def sit(self, chat: Conversation) -> dict:
        """The model's scores. For each model but the first, also how it differs from the first."""
        if self.file:
            facts = ({"model": chat.model.source, "expected": right} for right in self.wanted)
            answers = self.file.lines(chat, zip(self.questions, facts, strict=True), self.labels)
        else:
            answers = answer_all(chat, self.questions, self.labels)
        lines, given = list(with_progress(answers, len(self.questions))), []
        for line, right in zip(lines, self.wanted, strict=True):
            # What a model thinks aloud before it answers is no part of the answer.
            text = line["answer"] if "</think>" in right else line["answer"].split("</think>")[-1]
            given.append(text.strip())
        score = score_answers(given, self.wanted)
        if self.labels:
            counts = Counter(zip(self.wanted, given, strict=True))
            score["confusion"] = {a: {b: counts[a, b] for b in self.labels} for a in self.labels}
        else:
            score["stopped"] = sum(bool(line.get("stopped")) for line in lines)
        if self.given:
            score |= compare_answers(given, self.given[0], self.wanted)
        self.given.append(given)
        return score

    def report(self, names: list[str], scores: list[dict]) -> str:
        columns = [_measures(score) for score in scores]
        rows = [(measure, *(column[measure] for column in columns)) for measure in columns[0]]
        how = f"the likeliest of {len(self.labels)} labels" if self.labels else "greedy answers"
        parts = [table((f"{len(self.wanted):,} records, {how}", *names), rows)]
        parts += [_verdict(n, names[0], s) for n, s in zip(names[1:], scores[1:], strict=True)]
        for name, score, given in zip(names, scores, self.given, strict=True):
            if self.labels:
                counts = [(right, *row.values()) for right, row in score["confusion"].items()]
                header = ("Right label", *(f"Picked {label}" for label in self.labels))
                parts.append(f"The labels of {name}:\n{table(header, counts)}")
            misses = [
                [_brief(text) for text in (asked[-1]["content"], right, answer)]
                for asked, right, answer in zip(self.questions, self.wanted, given, strict=True)
                if answer != right
            ]
            if misses:
                shown = table(("Prompt", "Right answer", "Its answer"), misses[:SHOWN_MISSES])
                parts.append(f"The first misses of {name}:\n{shown}")
        return printable("\n\n".join(parts))


def _measures(score: dict) -> dict[str, str]:
    def share(name: str, of: str = "records") -> str:
        return f"{score[name]:,} of {score[of]:,} ({score[name] / score[of]:.1%})"

    rows = {"Accuracy" if "confusion" in score else "Exact answers": share("exact")}
    rows["  its 95% interval"] = f"{score['exact_low']:.1%} to {score['exact_high']:.1%}"
    if "stopped" in score:
        rows |= {"chrF, of 100": f"{score['chrf']:.1f}", "Stopped by itself": share("stopped")}
    if "json_records" in score:
        rows["Valid JSON"] = share("valid_json", "json_records")
        rows["Equal as JSON"] = share("equal_json", "json_records")
    rows["Loss of the right answers"] = f"{score['loss']:.4f}"
    rows["Next-token accuracy"] = f"{score['accuracy']:.1%}"
    return rows


def _verdict(name: str, first: str, score: dict) -> str:
    luck = {True: "more than luck", False: "which may be luck"}
    text = (
        f"{name} gets {score['won']:,} right that {first} misses, and misses {score['lost']:,} "
        f"that it gets: p = {score['p_value']:.2g}, {luck[score['p_value'] < 0.05]}."
    )
    if "confusion" in score:
        return text
    gain, low, high = (score[f"chrf_gain{end}"] for end in ("", "_low", "_high"))
    interval = f"95% interval {low:+.1f} to {high:+.1f}"
    return f"{text}\nIts chrF differs by {gain:+.1f} ({interval}), {luck[low > 0 or high < 0]}."


def _brief(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 3]}..."
