"""Give a row of its own to a token that the model was never trained on.

Such tokens, as a base model's end of a turn or a word that was just added, all have nearly the
same row in the embedding and in the output layer. So no change to the blocks can make the model
read or write one of them and not another. LoRA freezes those rows, and a short run of all the
weights hardly moves them.
"""

from collections.abc import Iterable

import torch
from torch.nn.functional import normalize

from ..model import State
from ..text.tokenizer import Tokenizer

TABLES = ("tok_emb.weight", "out_head.weight")
ALIKE = 0.03  # of a row's length. SmolLM2's <|im_end|> has 0.014, and 0.14 once it was trained.

Rows = dict[str, dict[int, list[float]]]  # by table and token


def new_rows(weights: State, tokenizer: Tokenizer, used: Iterable[int]) -> Rows:
    """Of the added tokens among `used`, for those whose row in the output layer is untrained."""
    tokens, head = sorted(set(used) & set(tokenizer.added.values())), weights[TABLES[1]]
    if not tokens:
        return {}
    distances = torch.cdist(head[tokens], head)  # (tokens, vocab_size)
    distances[range(len(tokens)), tokens] = (head[tokens] - head.mean(0)).norm(dim=1)
    is_alike = distances.amin(1) < ALIKE * head[tokens].norm(dim=1)
    if not (untrained := torch.tensor(tokens)[is_alike].tolist()):
        return {}
    return {name: _rows_for(untrained, weights[name], tokenizer) for name in TABLES}


def _rows_for(tokens: list[int], table: torch.Tensor, tokenizer: Tokenizer) -> dict:
    """Each lies as far from the mean as other rows do, towards the tokens that would spell it."""
    mean, rows = table.mean(0), {}
    reach = torch.cdist(mean[None], table).median()
    for token in tokens:
        name = tokenizer.spellings[token]
        like = [*tokenizer.encode(name[:1]).tolist(), *tokenizer.encode(name[1:]).tolist()]
        noise = torch.randn(len(mean), generator=torch.Generator().manual_seed(token))
        towards = normalize(table[like].mean(0) - mean, dim=0) + normalize(noise, dim=0) / 2
        if token in tokenizer.end_tokens:  # the model already knows where a text ends
            towards += normalize(table[tokenizer.end_of_text] - mean, dim=0)
        rows[token] = (mean + reach * normalize(towards, dim=0)).tolist()
    return rows


def set_rows(weights: State, rows: Rows) -> None:
    """In place, so a head that is tied to the embedding stays tied."""
    for name, of_table in rows.items():
        weights[name][list(of_table)] = torch.tensor(list(of_table.values()))
