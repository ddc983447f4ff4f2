"""Continue a prompt. Standard output gets the prompt and its continuation, as it is produced."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import (
    Parser,
    add_device_options,
    add_model_options,
    add_sampling_options,
    model_options,
    whole,
)
from common.support.errors import clear_errors, show

SEPARATOR = "-" * 40 + "\n"


def main() -> None:
    parser = Parser(__doc__)
    add_model_options(parser)
    add = parser.add_argument_group("text").add_argument
    add("--prompt", default="", help="the text to continue (default: none, for a new document)")
    add("--stop-at-end", action="store_true", help="stop at the first end-of-text token")
    add(
        "--num-samples",
        type=whole(1),
        default=1,
        help="how many samples to print, each with the next seed",
    )
    add("--no-kv-cache", action="store_true", help="recompute every token at each step")
    add_sampling_options(parser, max_new_tokens=50, temperature=0.8)
    add_device_options(parser)
    args = parser.parse_args()

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.inference import inference_precision, open_model
    from common.generate import Sampling, generate_text
    from common.precision import select_device

    device, note = select_device(args.device)
    precision = inference_precision(device, args.precision)
    model, tokenizer = open_model(args.model, precision, device, *model_options(args))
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
