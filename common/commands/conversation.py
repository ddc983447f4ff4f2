"""A conversation with a stored model, for chat.py and the Python API."""

import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..flags.arguments import fraction, non_negative, whole
from ..generate import Sampling, generate_answer
from ..support.errors import UserError, explained, printable
from ..text.chat.messages import Messages, Unusable
from ..text.chat.template import Template, tuned_with, with_template
from .inference import LoadedModel


@dataclass
class Conversation:
    model: LoadedModel
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    template_name: str | None = None  # each of these three is the model's own if it is None
    system: str | None = None
    thinking: bool | None = None

    def __post_init__(self) -> None:
        tokenizer, name = self.model.tokenizer, self.template_name
        if not name and not tokenizer.config.get("chat_template"):
            note(
                "this model has no chat template, so it was probably not trained on instructions "
                "and may not answer. Using the plain template."
            )
        habits = {} if self.thinking is None else {"thinking": self.thinking}
        self.template = Template(with_template(tokenizer, name, self.system, **habits))
        if self.thinking and not self.template.can_think:
            raise UserError("This model's template has no switch for thinking. Leave that out.")

    def say_what_is_assumed(self) -> None:
        habits = tuned_with(self.template.tokenizer)
        if self.system is None and habits.get("system"):
            note(f"using the system message that it was tuned with: {habits['system'][:200]!r}.")
        elif self.system is None and (example := habits.get("example_system")):
            note(
                f"this model was tuned with system messages, such as {example[:200]!r}. If your "
                "prompts have none, give one with --system."
            )
        if self.template.can_think and habits.get("thinking", True):
            note("this model thinks aloud first, which takes many tokens. See --no-thinking.")

    def answer(self, messages: Messages) -> Iterator[str]:
        """The answer to the last message, piece by piece. It then joins the `messages`."""
        if not messages[-1]["content"].strip():
            raise UserError("The message is empty. Write something for the model to answer.")
        model, prompt, answer = self.model.module, self._prompt(messages), ""
        room = min(self.max_new_tokens, model.cfg.context_length - len(prompt) + 1)
        how = room, self.sampling, self.model.precision
        for text in generate_answer(model, self.template.tokenizer, prompt, *how):
            if text is None:
                limit = "--max-new-tokens" if room == self.max_new_tokens else "the model's context"
                note(f"the answer was cut off after {room:,} tokens, by {limit}.", start="\n")
            else:
                answer += text
                yield text
        messages.append({"role": "assistant", "content": answer})

    def _prompt(self, messages: Messages) -> list[int]:
        """The oldest turns are forgotten, whole, until there is room for an answer."""
        window, oldest = self.model.module.cfg.context_length, int(messages[0]["role"] == "system")
        while True:
            try:
                prompt = self.template.prompt(messages)
            except Unusable as reason:
                raise UserError(f"This is a conversation that {reason}. Change it.") from None
            has_room = len(prompt) + min(self.max_new_tokens, window // 4) <= window
            if has_room or len(messages) <= oldest + 2:
                break
            del messages[oldest : oldest + 2]
            note("the model's context is full, so it has forgotten the oldest question.")
        if len(prompt) > window:
            raise UserError(
                f"That message takes {len(prompt):,} tokens with its template, and the model sees "
                f"at most {window:,}. Shorten it."
            )
        return prompt


def chosen_sampling(args: Namespace, own: dict) -> Sampling:
    """With no --temperature it is greedy, unless the model's `own` settings say to draw."""
    if args.temperature is not None or own.get("do_sample") is not True:
        return Sampling(args.temperature or 0.0, args.top_k, args.top_p or 1.0, args.seed)
    faults = ArgumentTypeError, ValueError
    with explained("generation_config.json is faulty", "Give --temperature.", *faults):
        temperature = non_negative(str(own.get("temperature", 1.0)))
        top_k = args.top_k or whole(0)(str(own.get("top_k", 50) or 0))  # transformers' default
        top_p = args.top_p or fraction(str(own.get("top_p") or 1.0))
    note(
        f"drawing with temperature {temperature:g}, top-k {top_k or 'off'} and top-p {top_p:g}, as "
        "the model's generation_config.json asks. --temperature 0 takes the likeliest tokens."
    )
    return Sampling(temperature, top_k, top_p, args.seed)


def note(text: str, start: str = "") -> None:
    print(f"{start}Note: {printable(text)}", file=sys.stderr)
