"""Talk to a model that was trained on instructions. With --prompt, print one answer and stop."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import (
    Parser,
    add_device_options,
    add_model_options,
    add_sampling_options,
    model_options,
)
from common.flags.options import TEMPLATES
from common.support.errors import clear_errors, show


def main() -> None:
    parser = Parser(__doc__)
    add_model_options(parser)
    add = parser.add_argument_group("conversation").add_argument
    add("--prompt", help="one message to answer (default: each line that you type)")
    add("--system", help="a system message to begin with")
    add("--template", choices=TEMPLATES, help="how turns are laid out (default: the model's own)")
    add_sampling_options(parser, max_new_tokens=256, temperature=0.0)
    add_device_options(parser)
    args = parser.parse_args()

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.conversation import Conversation
    from common.commands.inference import inference_precision, open_model
    from common.generate import Sampling
    from common.precision import select_device

    device, _ = select_device(args.device)
    precision = inference_precision(device, args.precision)
    model, tokenizer = open_model(args.model, precision, device, *model_options(args))
    conversation = Conversation(model, tokenizer, precision, args.template)
    conversation.messages = [{"role": "system", "content": args.system}] if args.system else []
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    is_typed = args.prompt is None and sys.stdin.isatty()
    if is_typed:
        print("Type a message and press Enter. Ctrl-D or Ctrl-C ends the chat.", file=sys.stderr)
    try:
        while True:
            message = input("> " * is_typed) if args.prompt is None else args.prompt
            if message.strip() or args.prompt is not None:
                for text in conversation.answer(message, args.max_new_tokens, sampling):
                    show(text)
                print()
            if args.prompt is not None:
                return
    except EOFError:
        print(end="\n" * is_typed)


if __name__ == "__main__":
    with clear_errors():
        main()
