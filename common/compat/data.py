from dataclasses import MISSING, fields
from types import SimpleNamespace
from typing import Any

from ..config import RunConfig
from ..support.errors import UserError
from ..text.dataset import Corpus, Dataset, Tokens


def split_tokens(corpus: Corpus, context_length: int) -> tuple[Tokens, Tokens]:
    needed = max(-(-(context_length + 1) * 10 // 9), 11)
    if len(corpus.tokens) < needed:
        raise UserError(
            f"{corpus.label} is too short: found {len(corpus.tokens):,} tokens, and context length "
            f"{context_length:,} needs {needed:,}. Add text or lower --context-length."
        )
    boundary = len(corpus.tokens) * 9 // 10
    return corpus.tokens[:boundary], corpus.tokens[boundary:]


def from_first_release(corpus: Any, cfg: Any) -> tuple[Dataset, Any]:
    """TrainingData took a corpus that was not yet split, and a cfg with fewer fields."""
    if not isinstance(corpus, Dataset):
        parts = split_tokens(corpus, cfg.context_length)
        corpus = Dataset(corpus, *parts, corpus.fingerprint, corpus.notes)
    defaults = {f.name: f.default for f in fields(RunConfig) if f.default is not MISSING}
    return corpus, cfg if isinstance(cfg, RunConfig) else SimpleNamespace(**defaults | vars(cfg))
