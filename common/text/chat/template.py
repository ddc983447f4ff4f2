"""A chat template lays a conversation out as one text. It is a small Jinja program, kept with the
tokenizer, so a checkpoint and every export carry the one that the model was trained with."""

import copy
import json
import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import NoReturn

import numpy as np

from ...support.errors import UserError, first_line
from ..request import DataRequest
from ..tokenizer import Tokenizer
from .messages import Messages, Unusable, is_answer

TEMPLATES = {
    "plain": (
        "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
        "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
    # Stanford Alpaca's prompt, as chapter 7 uses it. A blank line divides instruction from input.
    "alpaca": (
        "{% if messages[0].role != 'system' %}Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.{% endif %}"
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
        "{% elif m.role == 'user' %}{% set parts = m.content.split('\\n\\n') %}"
        "{{ '\\n\\n### Instruction:\\n' + parts[0] }}{% if parts | length > 1 %}"
        "{{ '\\n\\n### Input:\\n' + parts[1:] | join('\\n\\n') }}{% endif %}"
        "{% else %}{{ '\\n\\n### Response:\\n' + m.content + eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '\\n\\n### Response:\\n' }}{% endif %}"
    ),
}
MARK = "\ue000"  # stands for an answer while we look for its place in the text


def with_template(
    tokenizer: Tokenizer, name: str | None = None, system: str | None = None, **habits: object
) -> Tokenizer:
    """A copy with the template so named. With no name it keeps its own, or else gets `plain`.

    `system` and the other `habits` join those that the model was tuned with: see `tuned_with`.
    """
    config, generation = dict(tokenizer.config), dict(tokenizer.generation)
    if name or not config.get("chat_template"):
        start = "".join(tokenizer.spellings[token] for token in tokenizer.start_tokens)
        config["chat_template"] = start + TEMPLATES[name or "plain"]
        config["eos_token"] = tokenizer.spellings[tokenizer.role_id("eos")]
    before = tuned_with(tokenizer)
    if habits := before | habits | ({} if system is None else {"system": system}):
        source = _source(config).removeprefix(_defaults(before))
        config |= {"tuned_with": habits, "chat_template": _defaults(habits) + source}
    if "strftime_now" in str(config["chat_template"]):  # or a run could not be resumed tomorrow
        config.setdefault("chat_template_date", date.today().isoformat())
    result = copy.copy(tokenizer)
    result.config, result.generation = config, generation
    result.extras = tokenizer.extras | {"config": config, "generation": generation}
    # A base model may not know that its template's last token should stop it.
    end, known = Template(result).end_token, np.ravel(generation.get("eos_token_id", [])).tolist()
    if end not in (known or [tokenizer.role_id("eos")]):
        generation["eos_token_id"] = [*(known or [tokenizer.role_id("eos")]), end]
    result.end_tokens = tokenizer.end_tokens | {end}
    return result


def tuned_with(tokenizer: Tokenizer) -> dict:
    """What a run remembers of its records. Any of these may be absent.

    system: the message of a conversation that has none. thinking: False if no answer had any.
    example_system: one of the records' system messages, if they differed.
    prompt_field, answer_field: the flags.
    """
    return tokenizer.config.get("tuned_with", {})


def _defaults(habits: dict) -> str:
    """A template's first statements. So transformers and llama.cpp prompt an export as we do."""
    source = ""
    if habits.get("system"):
        text = json.dumps(habits["system"], ensure_ascii=False).replace("{%", '{" + "%')
        source += "{% if messages[0].role != 'system' %}{% set messages = "
        source += "[{'role': 'system', 'content': " + text + "}] + messages %}{% endif %}"
    if habits.get("thinking") is False:
        source += "{% if enable_thinking is undefined %}"
        source += "{% set enable_thinking = false %}{% endif %}"
    return source


def _source(config: dict) -> str:
    source = config["chat_template"]
    if isinstance(source, list):  # several, by name
        return next((t["template"] for t in source if t["name"] == "default"), "")
    return source


class Template:
    """Renders as transformers' `apply_chat_template` does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from jinja2 import TemplateError

        from .sandbox import LimitedTemplate, template_error

        self.tokenizer, config = tokenizer, tokenizer.config
        source = _source(config)
        self.can_think = "enable_thinking" in source  # Qwen3's switch
        # transformers' own tags around an answer print nothing.
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source)
        today = datetime.fromisoformat(config.get("chat_template_date", date.today().isoformat()))
        names: dict = {"raise_exception": _refuse, "strftime_now": today.strftime}
        names |= tokenizer.named_tokens() | {"tools": None, "documents": None}
        question = {"role": "user", "content": "?"}
        try:
            self._template = LimitedTemplate(source, names)
            sample = self.render([question, {"role": "assistant", "content": MARK}])
        except (TemplateError, SyntaxError, RecursionError, Unusable) as error:
            raise template_error(f"fails ({first_line(error)})") from None
        after = tokenizer.encode_chat(sample.partition(MARK)[2]).tolist()
        ends = [token for token in after if token in tokenizer.special.values()]
        if not ends:
            raise template_error("puts no end token after an answer, so no model would stop")
        self.end_token: int = ends[0]

    def render(self, messages: Messages, to_answer: bool = False, **switches: bool) -> str:
        """`to_answer` adds the opening of the assistant's turn."""
        values = {"messages": messages, "add_generation_prompt": to_answer, **switches}
        try:
            return self._template.render(values)
        except UserError:  # a limit ends the run, or every record would take as long
            raise
        except Exception as error:  # it is a program, and may raise anything
            raise Unusable(f"the chat template refuses ({first_line(error)})") from None

    def prompt(self, messages: Messages, **switches: bool) -> list[int]:
        return self.tokenizer.encode_chat(self.render(messages, True, **switches)).tolist()

    def encode(
        self, messages: Messages, rules: int = DataRequest.reader
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and for each whether it is learnt: part of an answer, or its end token."""
        text = self.render(messages)
        tokens = self.tokenizer.encode_chat(text)
        learnt, ends = np.zeros(len(tokens), bool), np.flatnonzero(tokens == self.end_token)
        mark, used = MARK, set(text)
        while mark in used and rules > 4:
            mark = chr(ord(mark) + 1)
        # With thinking off, the prompt ends in an empty think block, which is then not learnt.
        thinking = [{"enable_thinking": on} for on in (False, True)]
        ways = thinking if self.can_think and rules > 4 else [{}]
        for turn in (n for n, message in enumerate(messages) if n and is_answer(message)):
            # A template may trim or rewrite an answer, so find it by what stands around it.
            marked = [*messages[:turn], {"role": "assistant", "content": mark}]
            before, _, after = self.render(marked + messages[turn + 1 :]).rpartition(mark)
            prompts = (self.render(messages[:turn], True, **switches) for switches in ways)
            prompt = next(filter(text.startswith, prompts), text[: _shared_length(before, text)])
            stop = len(text) - _shared_length(after[::-1], text[::-1])
            # A token that is partly prompt and partly answer counts as answer.
            first = _shared_length(self.tokenizer.encode_chat(prompt).tolist(), tokens.tolist())
            earlier_ends = text.count(self.tokenizer.spellings[self.end_token], 0, stop)
            if earlier_ends >= len(ends):
                raise Unusable("have an answer after which the chat template puts no end token")
            learnt[max(first, 1) : ends[earlier_ends] + 1] = True
        if not learnt.any():
            raise Unusable("have no answer")
        return tokens, learnt


def _shared_length(one: Sequence, other: Sequence) -> int:
    """Of the opening that both have."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
