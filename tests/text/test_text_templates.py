"""A chat template that never ends, or that is huge, is refused."""

import json

import pytest
from test_text_files import BYTES, write

from common.support.errors import UserError
from common.text.chat import sandbox
from common.text.chat.dataset import open_instructions
from common.text.chat.template import TEMPLATES, Template, with_template
from common.text.request import DataRequest
from common.text.tokenizer import END_OF_TEXT, Tokenizer

LOOPS = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
ENDLESS = {
    "nested loops": (LOOPS, "runs for over"),
    "recursion": (
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{{ f(50) }}",
        "runs for over",
    ),
    "doubling": (
        "{% set it = namespace(s='ab') %}"
        "{% for _ in range(25) %}{% set it.s = it.s ~ it.s %}{% endfor %}",
        "adds over 100,000",
    ),
    "a product": ("{{ 'a' * 10**15 }}", "adds over 100,000"),
    "a power": ("{{ 9 ** (9 ** 9) }}", "adds over 100,000"),
    "long output": ("{% for _ in range(999) %}" + "word " * 99 + "{% endfor %}", "adds over"),
    "long source": ("{{ 1 }}" * 15_000, "has over 100,000"),
    "deep source": ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", "fails"),
}


def starting_with(opening):
    config = {"chat_template": opening + TEMPLATES["plain"], "eos_token": END_OF_TEXT}
    return Tokenizer("theirs", BYTES.vocab, [], config=config)


@pytest.mark.parametrize(("source", "cause"), ENDLESS.values(), ids=list(ENDLESS))
def test_a_template_past_a_limit_is_refused_and_the_remedy_works(source, cause, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "MOST_SECONDS", 0.05 if "runs" in cause else 60)
        with pytest.raises(UserError, match=f"{cause}.*--template plain"):
            with_template(starting_with(source))
    template = Template(with_template(starting_with(source), "plain"))
    assert template.render([{"role": "user", "content": "Hi"}]) == "User: Hi\n"


def test_a_template_that_loops_only_on_the_records_ends_the_reading(monkeypatch):
    tokenizer = with_template(
        starting_with("{% if 'Hi' in messages[0].content %}" + LOOPS + "{% endif %}")
    )
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.05)
    write("a.json", json.dumps([{"prompt": "Hi", "completion": "Hello"}] * 3))
    with pytest.raises(UserError, match=r"^The model's chat template runs for over"):
        open_instructions(DataRequest(instructions=["a.json"]), tokenizer, 64)


def test_a_long_conversation_is_within_the_limits():
    template, said = Template(with_template(BYTES, "alpaca")), "word " * 100_000
    assert template.render([{"role": "user", "content": said}]).endswith(said)
