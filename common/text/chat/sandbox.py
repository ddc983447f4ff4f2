"""A chat template is a program that may come from anyone, so it runs within limits."""

import json
import time
from collections.abc import Sized
from functools import partial
from typing import Any

from jinja2 import ext, nodes, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...support.errors import UserError

MOST_CHARACTERS = 100_000  # of its source, and of what it may add to a conversation
MOST_SECONDS = 2  # of the processor's time, for one conversation


def template_error(fault: str) -> UserError:
    return UserError(f"The model's chat template {fault}. Use --template plain.")


class LimitedTemplate(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also checks the limits at each loop, call, assignment and product."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, source: str, names: dict) -> None:
        if len(source) > MOST_CHARACTERS:
            raise template_error(f"has over {MOST_CHARACTERS:,} characters")
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols])
        self.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # as transformers has it
        # A filter that takes the context is never run ahead, while the template is compiled.
        self.filters["checked"] = pass_context(lambda _, value: self._checked(value))
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "checked", [], [], None, None)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = nodes.Filter(assignment.node, "checked", [], [], None, None)
        tree.set_environment(self)
        self._template = self.from_string(tree, names)

    def render(self, values: dict) -> str:
        self._deadline = time.thread_time() + MOST_SECONDS
        self._longest = MOST_CHARACTERS + 4 * len(str(values))
        text = ""
        for piece in self._template.generate(values):
            text += piece
            self._check(len(text))
        return text

    def call(self, /, *args: Any, **keywords: Any) -> Any:
        return self._checked(super().call(*args, **keywords))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """One product could fill the memory, so its size is estimated first."""
        if operator == "**":
            self._check(right * len(str(left)))
        elif isinstance(left, Sized) or isinstance(right, Sized):
            self._check(len(left) * right if isinstance(left, Sized) else left * len(right))
        return super().call_binop(context, operator, left, right)

    def _checked(self, value: Any) -> Any:
        self._check(len(value) if isinstance(value, Sized) else 0)
        return value

    def _check(self, length: int) -> None:
        if length > self._longest:
            raise template_error(f"adds over {MOST_CHARACTERS:,} characters to a conversation")
        if time.thread_time() > self._deadline:
            raise template_error(f"runs for over {MOST_SECONDS} seconds on one conversation")
