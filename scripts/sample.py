"""Continue a prompt. Standard output gets the prompt and its continuation, as it is produced."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import sampling_parser, whole
from common.support.errors import clear_errors, show

SEPARATOR = "-" * 40 + "\n"


def main() -> None:
    parser = sampling_parser(__doc__, max_new_tokens=50, temperature=0.8)
    add = parser.add_argument_group("text").add_argument
    add("--prompt", default="", help="the text to continue (default: none, for a new document)")
    add("--stop-at-end", action="store_true", help="stop at the first end-of-text token")
    add("--num-samples", type=whole(1), default=1, help="how many, each with the next seed")
    add("--no-kv-cache", action="store_true", help="recompute every token at each step")
    args = parser.parse_args()

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.inference import load_model
    from common.generate import Sampling, generate_text
    from common.precision import select_device

    device, note = select_device(args.device)
    loaded = load_model(args.model, args, device)
    model, tokenizer, precision = loaded.module, loaded.tokenizer, loaded.precision
    window = model.cfg.context_length
    if len(args.prompt) > 100 * window or len(tokenizer.encode(args.prompt)) > window:
        note += f" The model sees only the prompt's last {window} tokens."
    print(f"Sampling in {precision.name} on {device}. {note.strip()}".strip(), file=sys.stderr)
    for number in range(args.num_samples):
        seed = args.seed + number
        sampling = Sampling(args.temperature, args.top_k, args.top_p, seed, args.stop_at_end)
        show(SEPARATOR + args.prompt if number else args.prompt)
        start = model, tokenizer, args.prompt, args.max_new_tokens
        for text in generate_text(*start, sampling, precision, not args.no_kv_cache):
            show(text)
        print()


if __name__ == "__main__":
    with clear_errors():
        main()
