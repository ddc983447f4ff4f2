from ...text.dataset import Corpus, Tokens
from ..errors import UserError


def split_tokens(corpus: Corpus, context_length: int) -> tuple[Tokens, Tokens]:
    needed = max(-(-(context_length + 1) * 10 // 9), 11)
    if len(corpus.tokens) < needed:
        raise UserError(
            f"{corpus.label} is too short: found {len(corpus.tokens):,} tokens, and context length "
            f"{context_length:,} needs {needed:,}. Add text or lower --context-length."
        )
    boundary = len(corpus.tokens) * 9 // 10
    return corpus.tokens[:boundary], corpus.tokens[boundary:]
