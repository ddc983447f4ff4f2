"""Talk to a model that was trained on instructions, or have it answer a whole file of prompts."""

import sys
from argparse import BooleanOptionalAction
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import path, sampling_parser
from common.flags.options import TEMPLATES
from common.support.errors import UserError, clear_errors, printable, show
from common.text.request import DataRequest, add_record_options, text_encoding

PIPED = (
    "these lines form one conversation, so each answer sees those before it. "
    "To answer each line on its own, use --inputs and --answers."
)


def main() -> None:
    parser = sampling_parser(__doc__, max_new_tokens=256, temperature=None)
    add = parser.add_argument_group("conversation").add_argument
    add("--prompt", help="one message to answer (default: each line that you type)")
    add("--template", choices=TEMPLATES, help="how turns are laid out (default: the model's own)")
    add("--thinking", action=BooleanOptionalAction, help="whether Qwen3 thinks aloud first")
    add = parser.add_argument_group("a file of prompts, each answered alone").add_argument
    add("--inputs", metavar="FILE", help="a prompt on each line, or records")
    add("--answers", type=path, metavar="FILE", help="the .jsonl file to write, or to go on with")
    add("--encoding", type=text_encoding, help="the text encoding of --inputs (default: utf-8)")
    add_record_options(add)
    args = parser.parse_args()
    has_file = args.inputs is not None
    if has_file != (args.answers is not None) or (has_file and args.prompt is not None):
        raise UserError("Give --inputs and --answers together, and without --prompt.")
    if not has_file and (args.prompt_field or args.answer_field or args.encoding):
        raise UserError("--prompt-field, --answer-field and --encoding need --inputs.")

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.answering import answer_file
    from common.commands.conversation import Conversation, chosen_sampling, note
    from common.commands.inference import load_model
    from common.precision import select_device

    model = load_model(args.model, args, select_device(args.device)[0])
    how = args.max_new_tokens, chosen_sampling(args, model.tokenizer.generation)
    chat = Conversation(model, *how, args.template, args.system, args.thinking)
    chat.say_what_is_assumed()
    if has_file:
        count = answer_file(chat, args.inputs, DataRequest.from_flags(args), args.answers)
        print(printable(f"Written: {args.answers}, with {count:,} answer(s)"))
        return
    messages = []
    for number, message in enumerate(read_messages() if args.prompt is None else [args.prompt]):
        if number == 1 and not sys.stdin.isatty():
            note(PIPED)
        messages.append({"role": "user", "content": message})
        for text in chat.answer(messages):
            show(text)
        print()


def read_messages() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        print("Type a message and press Enter. Ctrl-D or Ctrl-C ends the chat.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (message := input("> " if is_typed else "")).strip():
                yield message
    print(end="\n" if is_typed else "")


if __name__ == "__main__":
    with clear_errors():
        main()
