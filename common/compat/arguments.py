from ..flags.arguments import *
from ..text.request import text_encoding


def encoding(name: str) -> str:
    return text_encoding(name)
