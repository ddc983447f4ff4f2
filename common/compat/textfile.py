from ..text.first_release import json_texts, looks_like_json_lines  # noqa: F401
from ..text.readers.fields import MAX_RECORD_CHARS as MAX_JSON_LINE  # noqa: F401
from ..text.readers.textfile import *  # noqa: F403
