from ..text.first_release import MAX_JSON_LINE, json_texts, looks_like_json_lines  # noqa: F401
from ..text.readers.textfile import *  # noqa: F403
