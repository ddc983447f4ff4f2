from ..text.corpus import *
from ..text.first_release import TEXT_SUFFIXES, find_sources, read_corpus  # type: ignore[assignment]
