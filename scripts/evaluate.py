"""Loss, perplexity and next-token accuracy on the whole of a text. It also runs under torchrun."""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.run.arguments import Parser, add_device_options, add_model_options, encoding, whole
from common.support.errors import UserError, clear_errors


def main() -> None:
    parser = Parser(__doc__)
    add_model_options(parser)
    add = parser.add_argument_group("scoring").add_argument
    add("--data", nargs="+", action="extend", metavar="PATH", help="as for training")
    add("--encoding", type=encoding, help="of files with no byte-order mark (default: utf-8)")
    add("--context-length", type=whole(1), help="tokens in a window (default: the model's)")
    add("--batch-size", type=whole(1), help="windows in a pass (default: about 2,048 tokens)")
    add("--json", action="store_true", help="print one JSON object")
    add_device_options(parser)
    args = parser.parse_args()

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.distributed import one_process, process_group
    from common.measure.evaluate import evaluate
    from common.run.inference import inference_precision, open_model
    from common.run.settings import check_context
    from common.text.token_cache import load_corpus

    with (process_group if "LOCAL_RANK" in os.environ else one_process)(args.device) as world:
        precision = inference_precision(world.device, args.precision)
        model, tokenizer = open_model(
            args.model, precision, world.device, args.n_heads, args.tokenizer
        )
        window = check_context(args.context_length or model.cfg.context_length, model.cfg)
        corpus = load_corpus(args.data or [], args.encoding, tokenizer)
        if len(corpus.tokens) < 2:
            raise UserError(f"{corpus.label} is too short: found 1 token, and scoring needs 2.")
        batch_size = args.batch_size or max(2048 // window, 1)
        score = evaluate(model, corpus.tokens, window, precision, world, batch_size, show_bar=True)
    if not world.is_main:
        return
    for note in filter(None, [world.note, *corpus.notes]):
        print(f"Note: {note}", file=sys.stderr)
    result = {"loss": score.loss, "perplexity": score.perplexity, "tokens": score.tokens}
    result |= {"correct": score.correct, "accuracy": score.correct / score.tokens}
    text = (
        "loss {loss:.4f}, perplexity {perplexity:,.2f}, accuracy {accuracy:.2%} "
        "({correct:,} of {tokens:,} tokens), in {precision} at context length {context_length}"
    )
    record = result | {"precision": precision.name, "context_length": window}
    print(json.dumps(record) if args.json else text.format(**record))


if __name__ == "__main__":
    with clear_errors():
        main()
