"""A conversation with a stored model, for chat.py and the Python API."""

import sys
from argparse import ArgumentTypeError
from collections.abc import Iterator

from ..flags.arguments import fraction, non_negative, whole
from ..generate import Sampling, generate_answer
from ..model import GPTModel
from ..precision import Precision
from ..support.errors import UserError, printable
from ..text.chat.messages import Messages, Unusable
from ..text.chat.template import Template, tuned_with, with_template
from ..text.tokenizer import Tokenizer


class Conversation:
    def __init__(
        self,
        model: GPTModel,
        tokenizer: Tokenizer,
        precision: Precision,
        template: str | None = None,
        system: str | None = None,
        thinking: bool | None = None,
    ) -> None:
        """Each of the last three is the model's own if it is None."""
        if not template and not tokenizer.config.get("chat_template"):
            note(
                "this model has no chat template, so it was probably not trained on instructions "
                "and may not answer. Using the plain template."
            )
        self.model, self.precision = model, precision
        habits = {} if thinking is None else {"thinking": thinking}
        self.template = Template(with_template(tokenizer, template, system, **habits))
        self.messages: Messages = []
        if thinking and not self.template.can_think:
            raise UserError("This model's template has no switch for thinking. Leave that out.")

    @property
    def thinks(self) -> bool:
        return self.template.can_think and tuned_with(self.template.tokenizer).get("thinking", True)

    def say_what_is_assumed(self, system: str | None) -> None:
        habits = tuned_with(self.template.tokenizer)
        if system is None and habits.get("system"):
            note(f"using the system message that it was tuned with: {habits['system'][:200]!r}.")
        elif system is None and (example := habits.get("example_system")):
            note(
                f"this model was tuned with system messages, such as {example[:200]!r}. If your "
                "prompts have none, give one with --system."
            )
        if self.thinks:
            note("this model thinks aloud first, which takes many tokens. See --no-thinking.")

    def answer(self, message: str, max_new_tokens: int, sampling: Sampling) -> Iterator[str]:
        """The answer, piece by piece. It then joins the conversation."""
        if not message.strip():
            raise UserError("The message is empty. Write something for the model to answer.")
        self.messages.append({"role": "user", "content": message})
        prompt, window = self._prompt(max_new_tokens), self.model.cfg.context_length
        room, answer = min(max_new_tokens, window - len(prompt) + 1), ""
        tokenizer = self.template.tokenizer
        for text in generate_answer(self.model, tokenizer, prompt, room, sampling, self.precision):
            if text is None:
                limit = "--max-new-tokens" if room == max_new_tokens else "the model's context"
                note(f"the answer was cut off after {room:,} tokens, by {limit}.", start="\n")
            else:
                answer += text
                yield text
        self.messages.append({"role": "assistant", "content": answer})

    def _prompt(self, max_new_tokens: int) -> list[int]:
        """The oldest turns are forgotten, whole, until there is room for an answer."""
        window, oldest = self.model.cfg.context_length, int(self.messages[0]["role"] == "system")
        while True:
            try:
                prompt = self.template.prompt(self.messages)
            except Unusable as reason:
                raise UserError(f"This is a conversation that {reason}. Change it.") from None
            has_room = len(prompt) + min(max_new_tokens, window // 4) <= window
            if has_room or len(self.messages) <= oldest + 2:
                break
            del self.messages[oldest : oldest + 2]
            note("the model's context is full, so it has forgotten the oldest question.")
        if len(prompt) > window:
            raise UserError(
                f"That message takes {len(prompt):,} tokens with its template, and the model sees "
                f"at most {window:,}. Shorten it."
            )
        return prompt


def chosen_sampling(
    tokenizer: Tokenizer,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int,
) -> Sampling:
    """With no temperature it is greedy, unless the model's generation_config.json says to draw."""
    own = tokenizer.generation
    if temperature is not None or own.get("do_sample") is not True:
        return Sampling(temperature or 0.0, top_k, top_p or 1.0, seed)
    try:
        temperature = non_negative(str(own.get("temperature", 1.0)))
        top_k = top_k or whole(0)(str(own.get("top_k", 50) or 0))  # transformers' default
        top_p = top_p or fraction(str(own.get("top_p") or 1.0))
    except (ArgumentTypeError, ValueError):
        raise UserError(
            "The model's generation_config.json has an impossible temperature, top_k or top_p. "
            "Give --temperature."
        ) from None
    note(
        f"drawing with temperature {temperature:g}, top-k {top_k or 'off'} and top-p {top_p:g}, as "
        "the model's generation_config.json asks. --temperature 0 takes the likeliest tokens."
    )
    return Sampling(temperature, top_k, top_p, seed)


def note(text: str, start: str = "") -> None:
    print(f"{start}Note: {printable(text)}", file=sys.stderr)
