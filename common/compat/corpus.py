from ..text.corpus import *  # noqa: F403
from ..text.first_release import TEXT_SUFFIXES, find_sources, read_corpus  # type: ignore[assignment]  # noqa: F401
