"""Continue a prompt. Standard output gets the prompt and its continuation, as it is produced."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import (
    Parser,
    add_device_options,
    add_model_options,
    non_negative,
    real,
    whole,
)
from common.support.errors import clear_errors, printable

SEPARATOR = "-" * 40 + "\n"


def show(text: str) -> None:
    """A terminal would obey escape codes in the text. A file or a pipe gets it unchanged."""
    safe = "\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text
    print(safe, end="", flush=True)


def main() -> None:
    parser = Parser(__doc__)
    add_model_options(parser)
    add = parser.add_argument_group("sampling").add_argument
    add("--prompt", default="", help="the text to continue (default: none, for a new document)")
    add("--max-new-tokens", type=whole(0), default=50, help="how many tokens to add")
    add("--temperature", type=non_negative, default=0.8, help="0 takes the likeliest token")
    add("--top-k", type=whole(1), help="draw from the k likeliest tokens (default: all)")
    share = real(lambda p: 0 < p <= 1, "above 0 and at most 1")
    add("--top-p", type=share, default=1.0, help="draw from the likeliest that add up to this")
    add("--seed", type=whole(0), default=123, help="the same seed gives the same text")
    add("--stop-at-end", action="store_true", help="stop at the first end-of-text token")
    add("--num-samples", type=whole(1), default=1, help="each with the next seed")
    add("--no-kv-cache", action="store_true", help="recompute every token at each step")
    add_device_options(parser)
    args = parser.parse_args()

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.inference import inference_precision, open_model
    from common.generate import Sampling, generate_text
    from common.precision import select_device

    device, note = select_device(args.device)
    precision = inference_precision(device, args.precision)
    model, tokenizer = open_model(
        args.model, precision, device, args.n_heads, args.tokenizer, args.edit
    )
    window = model.cfg.context_length
    if len(args.prompt) > 100 * window or len(tokenizer.encode(args.prompt)) > window:
        note += f" The model sees only the prompt's last {window} tokens."
    print(f"Sampling in {precision.name} on {device}. {note.strip()}".strip(), file=sys.stderr)
    for number in range(args.num_samples):
        seed = args.seed + number
        sampling = Sampling(args.temperature, args.top_k, args.top_p, seed, args.stop_at_end)
        show(SEPARATOR * bool(number) + args.prompt)
        start = model, tokenizer, args.prompt, args.max_new_tokens
        for text in generate_text(*start, sampling, precision, not args.no_kv_cache):
            show(text)
        print()


if __name__ == "__main__":
    with clear_errors():
        main()
