"""The forms in which people keep instructions, each turned into one list of messages."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any

from ...support.errors import quoted
from ..readers.fields import as_text, folded, listed, spelt, value_of
from ..request import DataRequest

# Each has a "role" and a "content". An assistant's may also have its "reasoning_content", and
# "weight": 0 if the model is to see it without learning it.
Messages = list[dict[str, Any]]

CONVERSATION = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt")
QUESTION = ("instruction", "prompt", "question")
CONTEXT = ("input", "context")
ANSWER = ("output", "response", "completion", "answer")
FIELDS = (*CONVERSATION, *QUESTION, *CONTEXT, *ANSWER, "system", "history")
ROLES = {"system": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant")
PARTS = ("text", "image", "image_url", "audio", "input_audio", "video", "file")  # of a message
EMPTY: tuple = (None, "", [])


class Unusable(Exception):
    """Its text completes the sentence "left out 3 record(s) that ..."."""


def messages_of(
    record: object, request: DataRequest, to_answer: bool = False, unread: Counter | None = None
) -> Messages:
    """The conversation up to its last answer, or with `to_answer`, up to its last question.

    Whatever else the record holds is counted in `unread`.
    """
    record = {"messages": record} if isinstance(record, list) else record
    if not isinstance(record, dict):
        raise Unusable("are not records with fields")
    messages = _Fields(record, request, rest := set[str]()).conversation()
    while messages and not (_is_question if to_answer else is_answer)(messages[-1]):
        if messages.pop()["content"] and not to_answer:
            rest.add("the turns after the last answer")
    if not any(map(_is_question, messages)):
        raise Unusable("have no instruction" if messages or to_answer else "have no answer")
    if unread is not None:
        unread.update(sorted(rest))
    return messages


def what_it_lacks(record: dict, request: DataRequest, to_answer: bool) -> str:
    answer = None if to_answer else request.answer_field
    if missing := [n for n in (*request.prompt_field, answer) if n and not spelt(n, [record])]:
        return f"no field {quoted(missing[0])}"
    usual = (*QUESTION, *CONTEXT) if to_answer else (*ANSWER, "instruction")
    is_named = request.prompt_field if to_answer else answer
    if is_named or any(spelt(name, [record]) for name in (*CONVERSATION, *usual)):
        return ""
    return "no instruction and output, prompt and completion, messages or conversations"


def is_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and bool(message["content"]) and "weight" not in message


def _is_question(message: dict[str, Any]) -> bool:
    return message["role"] == "user" and bool(message["content"])


class _Fields:
    """A record, or one of its turns. A field is taken out as it is read, so the rest is unread."""

    def __init__(self, record: dict, request: DataRequest, unread: set[str]) -> None:
        self.record, self.request, self.unread = record, request, unread
        self.cells = {folded(name): value for name, value in record.items()}
        # Earlier rules passed over parts of a record. A run that began with them needs its tokens.
        self.reads_all = request.reader > 4

    def conversation(self) -> Messages:
        prompts = self._take_named(*self.request.prompt_field)
        answers = self._take_named(self.request.answer_field)
        system = self._text(self._take(*SYSTEM if self.reads_all else SYSTEM[:1]))
        messages = [{"role": "system", "content": system}] if system else []
        if not prompts and not answers and (turns := self._take(*CONVERSATION)):
            messages += self._turns(turns)
        else:
            messages += self._exchange(prompts or self._take_prompt(), answers)
        self._name_the_rest("the field")
        return messages

    def _take_prompt(self) -> list[object]:
        parts = [self._take(*QUESTION), self._take(*CONTEXT)]
        if self.reads_all:  # but a `prompt` beside an `instruction` tends to repeat the record
            parts = [parts[0], self._take("question"), parts[1], self._take("context")]
        return parts

    def _exchange(self, prompt: list[object], answers: list[object]) -> Messages:
        if self._is_turns(prompt[0]):  # TRL keeps a pair as two lists, and learns only the second
            asked = self._turns(prompt[0])
            for message in asked if self.reads_all else ():
                message |= {"weight": 0} if is_answer(message) else {}
            if any(part not in EMPTY for part in prompt[1:]):
                self.unread.add("the fields beside a prompt that is a list of messages")
        else:
            question = "\n\n".join(filter(None, map(self._text, prompt)))
            asked = [*self._history(), {"role": "user", "content": question}]
        answer = answers[0] if answers else self._take(*ANSWER)
        if self._is_turns(answer) and (self.reads_all or self._is_turns(prompt[0])):
            turns = self._turns(answer)  # which may say the question again
            return turns if self.reads_all and turns[: len(asked)] == asked else asked + turns
        if answer is None and self.reads_all and [] in map(self.cells.get, ANSWER):
            answer = []  # as when there was nothing to extract
        return [*asked, {"role": "assistant", "content": self._text(answer)}]

    def _history(self) -> Messages:
        """The earlier turns, as pairs of a question and its answer."""
        history = self.cells.get("history")
        if not isinstance(history, list):
            return []
        pairs = [pair for pair in history if isinstance(pair, list)]
        if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            del self.cells["history"]
        turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=False))
        return [{"role": role, "content": self._text(said)} for role, said in turns]

    def _is_turns(self, value: object) -> bool:
        if not isinstance(value, list) or not self.reads_all:
            return isinstance(value, list)
        keys = value[0].keys() if value and isinstance(value[0], dict) else set()
        return keys >= {"role", "content"} or keys >= {"from", "value"}

    def _turns(self, turns: object) -> Messages:
        if isinstance(turns, str):  # a cell of a CSV file holds the list as JSON
            with suppress(ValueError, RecursionError):
                turns = json.loads(turns)
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise Unusable("have a conversation which is not a list of messages")
        return [m for turn in turns for m in _Fields(turn, self.request, self.unread)._turn()]

    def _turn(self) -> Messages:
        speaker = self._take("role", "from")
        if speaker is None and self.reads_all and not self.cells.keys().isdisjoint(ANSWER):
            return self.conversation()  # XTuner keeps a question and its answer in one turn
        if speaker is None:
            raise Unusable(f"have a turn with no role, whose {listed(self.record)}")
        if self._take("tool_calls"):
            raise Unusable("call a tool")
        if not (role := ROLES.get(folded(speaker))):
            raise Unusable(f"have the role {quoted(str(speaker))}, not system, user or assistant")
        message: dict = {"role": role, "content": self._text(self._take("content", "value"))}
        if self.reads_all and role == "assistant":
            if reasoning := self._text(self._take("reasoning_content")):
                message["reasoning_content"] = reasoning
            if self.cells.get("weight") in (0, 1) and self.cells.pop("weight") == 0:
                message["weight"] = 0
        self._name_the_rest("a turn's field")
        return [message]

    def _take(self, *names: str) -> object:
        """The first of these fields that holds anything."""
        return next((self.cells.pop(n) for n in names if self.cells.get(n) not in EMPTY), None)

    def _take_named(self, *names: str | None) -> list[object]:
        """The fields that flags name. a.b reaches inside a."""
        for name in filter(None, names):
            self.cells.pop(folded(name if folded(name) in self.cells else name.split(".")[0]), None)
        return [value_of(self.record, name) for name in names if name]

    def _name_the_rest(self, kind: str) -> None:
        rest = (name for name in self.record if self.cells.get(folded(name)) not in EMPTY)
        self.unread.update(f"{kind} {quoted(name)}" for name in rest)

    def _text(self, value: object) -> str:
        text = str(value) if isinstance(value, bool) else as_text(value)
        parts = value if isinstance(value, list) else ()
        kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in parts]
        if all(kinds) and not set(kinds).isdisjoint(PARTS):
            self.unread.update(f"a message's {quoted(k)} part" for k in kinds if k != "text")
        elif isinstance(value, dict | list) and self.reads_all:
            try:
                text = json.dumps(value, ensure_ascii=False)
            except (TypeError, RecursionError):
                raise Unusable("hold a value that is neither text nor JSON") from None
        return "" if text.isspace() else text.replace("\r\n", "\n")
