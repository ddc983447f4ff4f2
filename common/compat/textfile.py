from ..text.first_release import json_texts, looks_like_json_lines
from ..text.readers.fields import MAX_RECORD_CHARS as MAX_JSON_LINE
from ..text.readers.textfile import *
