from ..flags.arguments import *
from ..text.request import text_encoding as encoding
