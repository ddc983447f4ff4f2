from ..flags.arguments import *  # noqa: F403
from ..text.request import text_encoding


def encoding(name: str) -> str:
    return text_encoding(name)
