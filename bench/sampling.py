"""Greedy decoding of GPT-2: ours beside transformers' generate, taking turns in one process."""

import torch

from common.commands.inference import open_model
from common.generate import Sampling, generate_tokens
from common.measure.timing import now
from common.precision import Precision
from common.support.errors import UserError

from .launch import Timings, table

NEW_TOKENS = 64


def compare_sampling(rounds: int, precision: Precision, device: torch.device) -> dict:
    from transformers import AutoModelForCausalLM

    model, tokenizer = open_model("gpt2", precision, device)
    peer = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(device).eval()
    prompt = tokenizer.encode("Every effort moves you").tolist()

    def ours() -> list[int]:
        return list(generate_tokens(model, prompt, NEW_TOKENS, Sampling(), precision))

    def theirs() -> list[int]:
        ids = torch.tensor([prompt], device=device)
        with precision.autocast():
            output = peer.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=NEW_TOKENS,
                pad_token_id=tokenizer.end_of_text,
            )
        return output[0, len(prompt) :].tolist()

    same = ours() == theirs()  # also the warm-up
    if not same and precision.name == "fp32":
        raise UserError("The two decoders gave different tokens, so their speeds do not compare.")
    timings = {"gptspeed": Timings(), "transformers": Timings()}
    for _ in range(rounds):
        for timing, decode in zip(timings.values(), (ours, theirs), strict=True):
            start = now(device)
            timing.rounds.append([len(decode()) / (now(device) - start)])
    ratio = timings["gptspeed"].median / timings["transformers"].median
    rows = [(name, timing.speed_text()) for name, timing in timings.items()]
    print(f"\nGPT-2, {NEW_TOKENS} greedy tokens: {ratio:.2f}x the speed of transformers\n")
    print(table(("Decoder", "Tokens/s (range of rounds)"), rows), flush=True)
    return {"speed": ratio, "same_tokens": same} | {n: t.medians for n, t in timings.items()}
