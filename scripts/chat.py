"""Talk to a model that was trained on instructions, or have it answer a whole file of prompts."""

import sys
from argparse import BooleanOptionalAction
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import (
    Parser,
    add_device_options,
    add_model_options,
    add_sampling_options,
    model_options,
    path,
)
from common.flags.options import TEMPLATES
from common.support.errors import UserError, clear_errors, printable, show
from common.text.request import DataRequest, add_record_options, text_encoding


def build_parser() -> Parser:
    parser = Parser(__doc__)
    add_model_options(parser)
    add = parser.add_argument_group("conversation").add_argument
    add("--prompt", help="one message to answer (default: each line that you type)")
    add("--template", choices=TEMPLATES, help="how turns are laid out (default: the model's own)")
    add("--thinking", action=BooleanOptionalAction, help="whether Qwen3 thinks aloud first")
    add = parser.add_argument_group("a file of prompts").add_argument
    add(
        "--inputs", metavar="FILE", help="a prompt on each line, or records: each is answered alone"
    )
    add("--answers", type=path, metavar="FILE", help="the .jsonl file to write, or to go on with")
    add("--encoding", type=text_encoding, help="the text encoding of --inputs (default: utf-8)")
    add_record_options(add)
    add_sampling_options(parser, max_new_tokens=256, temperature=None)
    add_device_options(parser)
    return parser


def main() -> None:
    args = build_parser().parse_args()
    has_file = args.inputs is not None
    if has_file != (args.answers is not None) or (has_file and args.prompt is not None):
        raise UserError("Give --inputs and --answers together, and without --prompt.")
    if not has_file and (args.prompt_field or args.answer_field or args.encoding):
        raise UserError("--prompt-field, --answer-field and --encoding need --inputs.")

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.answering import Answerer, answer_file
    from common.commands.conversation import Conversation, chosen_sampling, note
    from common.commands.inference import inference_precision, open_model
    from common.precision import select_device

    device, _ = select_device(args.device)
    precision = inference_precision(device, args.precision)
    model, tokenizer = open_model(args.model, precision, device, *model_options(args))
    chat = Conversation(model, tokenizer, precision, args.template, args.system, args.thinking)
    chat.say_what_is_assumed(args.system)
    sampling = chosen_sampling(tokenizer, args.temperature, args.top_k, args.top_p, args.seed)
    if has_file:
        answerer = Answerer(chat, args.max_new_tokens, sampling)
        count = answer_file(answerer, args.inputs, DataRequest.from_flags(args), args.answers)
        print(printable(f"Written: {args.answers}, with {count:,} answer(s)"))
        return
    is_typed = args.prompt is None and sys.stdin.isatty()
    if is_typed:
        print("Type a message and press Enter. Ctrl-D or Ctrl-C ends the chat.", file=sys.stderr)
    answered = 0
    try:
        while True:
            message = input("> " * is_typed) if args.prompt is None else args.prompt
            if message.strip() or args.prompt is not None:
                if answered == 1 and not is_typed:
                    note(
                        "these lines form one conversation, so each answer sees those before it. "
                        "To answer each line on its own, use --inputs and --answers."
                    )
                for text in chat.answer(message, args.max_new_tokens, sampling):
                    show(text)
                print()
                answered += 1
            if args.prompt is not None:
                return
    except EOFError:
        print(end="\n" * is_typed)


if __name__ == "__main__":
    with clear_errors():
        main()
