"""Greedy decoding of GPT-2: ours beside transformers' generate, taking turns in one process."""

import torch

from common.commands.inference import open_model
from common.generate import Sampling, generate_tokens
from common.precision import Precision
from common.support.errors import UserError

from .paired.outcome import against_transformers
from .paired.turns import Call
from .peer import pretrained_peer

NEW_TOKENS = 64


def compare_sampling(rounds: int | None, precision: Precision, device: torch.device) -> dict:
    model, tokenizer = open_model("gpt2", precision, device)
    peer = pretrained_peer("openai-community/gpt2").to(device)
    prompt = tokenizer.encode("Every effort moves you").tolist()

    def ours() -> list[int]:
        return list(generate_tokens(model, prompt, NEW_TOKENS, Sampling(), precision))

    def theirs() -> list[int]:
        ids = torch.tensor([prompt], device=device)
        greedy = {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.end_of_text}
        with precision.autocast():
            rows = peer.generate(ids, attention_mask=torch.ones_like(ids), **greedy)
        return rows[0, len(prompt) :].tolist()

    same = ours() == theirs()  # also the warm-up
    if not same and precision.name == "fp32":
        raise UserError("The two decoders gave different tokens, so their speeds do not compare.")
    sides = Call(NEW_TOKENS, ours, device), Call(NEW_TOKENS, theirs, device)
    result = against_transformers(f"GPT-2, {NEW_TOKENS} greedy tokens", "tokens", *sides, rounds)
    by_name = {"gptspeed": result["ours"], "transformers": result["theirs"]}
    return result | by_name | {"same_tokens": same}
