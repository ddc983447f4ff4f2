"""Score a model on a whole text, on the answers of records, or on LAMBADA or HellaSwag."""

import json
import math
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import (
    Parser,
    add_device_options,
    add_model_options,
    model_options,
    whole,
)
from common.support.errors import UserError, clear_errors, printable
from common.text.request import DataRequest, add_data_options

TEXT_LINE = (
    "loss {loss:.4f}, perplexity {perplexity:,.2f}, {bits_per_byte:.4f} bits a byte, "
    "accuracy {accuracy:.2%} ({correct:,} of {tokens:,} tokens)"
)


def main() -> None:
    parser = Parser(__doc__)
    add_model_options(parser)
    add_data_options(parser, validation=False)
    add = parser.add_argument_group("scoring").add_argument
    add(
        "--task",
        choices=("lambada", "hellaswag"),
        help="score this task. Its examples are downloaded, unless --data names their file",
    )
    add(
        "--context-length",
        type=whole(1),
        help="tokens in a window (default: the model's, up to 8192)",
    )
    add("--batch-size", type=whole(1), help="windows in a pass (default: about 2,048 tokens)")
    add("--json", action="store_true", help="print one JSON object")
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

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.inference import (
        inference_precision,
        open_model,
        score_text,
        scoring_window,
    )
    from common.distributed import one_process, process_group
    from common.measure.tasks import describe_task, load_task, score_task

    with (process_group if "LOCAL_RANK" in os.environ else one_process)(args.device) as world:
        precision = inference_precision(world.device, args.precision)
        model, tokenizer = open_model(args.model, precision, world.device, *model_options(args))
        window = scoring_window(model, args.context_length)
        notes: list[str] = []
        if args.task:
            task = load_task(args.task, args.data and args.data[0], tokenizer)
            result = score_task(model, task, window, precision, world, show_bar=True)
            text = describe_task(args.task, result)
        else:
            request = DataRequest.from_flags(args)
            score, notes = score_text(
                model, tokenizer, request, window, precision, world, args.batch_size
            )
            names = ("loss", "perplexity", "bits_per_byte", "tokens", "correct")
            result = {name: getattr(score, name) for name in names}
            result["accuracy"] = score.correct / score.tokens
            text = TEXT_LINE.format(**result)
    if not world.is_main:
        return
    for note in filter(None, [world.note, *notes]):
        print(f"Note: {printable(note)}", file=sys.stderr)
    # JSON has no infinity.
    record = {name: v if math.isfinite(v) else None for name, v in result.items()}
    record |= {"precision": precision.name, "context_length": window}
    text += f", in {precision.name} at context length {window}"
    print(json.dumps(record) if args.json else text)


if __name__ == "__main__":
    with clear_errors():
        main()
