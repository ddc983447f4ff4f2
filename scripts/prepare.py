"""Download and tokenise data ahead of a run, so that a rented GPU does not wait for it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import Parser, whole
from common.support.errors import clear_errors, printable
from common.text.request import DataRequest, add_data_options


def main() -> None:
    parser = Parser(__doc__)
    add_data_options(parser, records=False)
    add = parser.add_argument_group("tokenizer").add_mutually_exclusive_group().add_argument
    add("--tokenizer", help="gpt2, bytes or a folder (default: gpt2)")
    add("--vocab-size", type=whole(2), help="of a tokenizer to learn, or of ready-made ids")
    args = parser.parse_args()

    # These load only now, so that --help and a wrong flag answer at once.
    from common.support.storage import cache_root
    from common.text.dataset import open_dataset
    from common.text.learn import learn_tokenizer
    from common.text.tokenizer import load_tokenizer

    request = DataRequest.from_flags(args)
    if args.vocab_size:
        tokenizer = learn_tokenizer(request, args.vocab_size)
    else:
        tokenizer = load_tokenizer(args.tokenizer or "gpt2")
    dataset = open_dataset(request, tokenizer, 1, split_by_bytes=bool(args.vocab_size))
    print(f"{dataset.corpus.label}: {len(dataset.corpus.tokens):,} tokens")
    print(f"Split: {len(dataset.train):,} to train on, {len(dataset.validation):,} to validate")
    print(f"Tokenizer: {printable(tokenizer.name)}, {tokenizer.vocab_size:,} tokens")
    print(f"Fingerprint: {dataset.fingerprint[:16]}")
    for note in dataset.notes:
        print(f"Note: {printable(note)}")
    print(f"Cache: {printable(cache_root())}. Train with the same data and tokenizer flags.")


if __name__ == "__main__":
    with clear_errors():
        main()
