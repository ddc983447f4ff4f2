"""Score a model on a whole text, on the answers of records, or on LAMBADA or HellaSwag."""

import json
import os
import sys
from argparse import BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import Parser, add_device_options, add_model_options, path, whole
from common.flags.options import TASKS
from common.support.errors import UserError, clear_errors, printable
from common.text.request import DataRequest, add_data_options

TEXT_LINE = (
    "loss {loss:.4f}, perplexity {perplexity:,.2f}, {bits_per_byte:.4f} bits a byte, "
    "next-token accuracy {accuracy:.2%} ({correct:,} of {tokens:,} tokens)"
)
PER_TOKEN = (
    "these figures are for each next token, given the right answer up to it. To score the "
    "model's own answers, add --answers FILE."
)


def parse_arguments() -> Namespace:
    parser = Parser(__doc__)
    add_model_options(parser, several=True)
    add_data_options(parser, validation=False)
    add = parser.add_argument_group("scoring").add_argument
    add("--task", choices=TASKS, help="score this task, on --data or on examples from the Hub")
    add("--context-length", type=whole(1), help="of a window (default: the model's, up to 8192)")
    add("--batch-size", type=whole(1), help="windows in a pass (default: about 2,048 tokens)")
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("the models' own answers to --instructions").add_argument
    add("--answers", type=path, metavar="FILE", help="score them, and keep them in this .jsonl")
    add("--max-new-tokens", type=whole(0), default=256, help="the most tokens in an answer")
    add("--generate", action="store_true", help="let a model write, where it could pick a label")
    add("--thinking", action=BooleanOptionalAction, help="whether Qwen3 thinks aloud first")
    add_device_options(parser)
    args = parser.parse_args()
    if args.instructions and (args.data or args.task or args.text_field):
        raise UserError("--instructions takes the place of --data, --task and --text-field.")
    for_text = args.encoding or args.text_field or args.max_tokens or args.batch_size
    if args.task and (for_text or len(args.data or []) > 1):
        raise UserError(
            "--task takes one --data file, and no --encoding, --text-field, --max-tokens or "
            "--batch-size. Leave those out."
        )
    args.wants_answers = bool(args.answers or args.generate or len(args.model) > 1)
    for_records = args.prompt_field or args.answer_field or args.system or args.thinking
    if (args.wants_answers or for_records) and not args.instructions:
        raise UserError(
            "Several models, --answers, --generate, --thinking, --system, --prompt-field and "
            "--answer-field are for records. Give --instructions, or leave those out."
        )
    if args.wants_answers and (args.max_tokens or "LOCAL_RANK" in os.environ):
        raise UserError("One process answers all the records. Leave out --max-tokens and torchrun.")
    return args


def main() -> None:
    args = parse_arguments()

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.conversation import Conversation, note
    from common.commands.inference import load_model, score, scoring_window
    from common.commands.judging import Exam
    from common.distributed import one_process, process_group
    from common.measure.tasks import describe_task

    results, exam = [], None
    with (process_group if "LOCAL_RANK" in os.environ else one_process)(args.device) as world:
        for name in args.model:
            model, notes = load_model(name, args, world.device), [world.note]
            result: Any = score(model, args, world, notes)
            if not isinstance(result, dict):
                names = ("loss", "perplexity", "bits_per_byte", "tokens", "correct")
                result = {name: getattr(result, name) for name in names}
                result["accuracy"] = result["correct"] / result["tokens"]
            for remark in filter(None, notes if world.is_main else []):
                note(remark)
            if args.instructions and world.size == 1 and not args.max_tokens:
                habits = {"system": args.system, "thinking": args.thinking}
                chat = Conversation(model, args.max_new_tokens, **habits)
                exam = exam or Exam(DataRequest.from_flags(args), chat, args.generate, args.answers)
                if args.wants_answers or exam.labels:
                    chat.say_what_is_assumed()
                    result |= exam.sit(chat)
                del chat
            window = scoring_window(model.module, args.context_length)
            results.append(result | {"precision": model.precision.name, "context_length": window})
            del model  # before the next one is loaded
    if not world.is_main:
        return
    if exam and exam.file:
        exam.file.finish()
    if args.json:
        named = [{"model": name} | r for name, r in zip(args.model, results, strict=True)]
        text = json.dumps({"models": named} if len(named) > 1 else results[0])
        print(json.dumps(json.loads(text, parse_constant=lambda _: None)))  # JSON has no infinity
    elif exam and exam.given:
        print(exam.report(args.model, results))
    else:
        text = describe_task(args.task, result) if args.task else TEXT_LINE.format(**result)
        print(printable(f"{text}, in {results[0]['precision']} at context length {window}"))
        if args.instructions:
            note(PER_TOKEN)


if __name__ == "__main__":
    with clear_errors():
        main()
