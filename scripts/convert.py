"""Write a model as a Hugging Face folder, a GGUF file, a PEFT adapter or the book's .pth file."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import Parser, add_model_options, model_options, path
from common.support.errors import clear_errors, printable


def main() -> None:
    parser = Parser(__doc__)
    add_model_options(parser)
    add = parser.add_argument_group("output").add_argument
    add("--to", choices=("hf", "gguf", "peft", "book"), required=True, help="the format to write")
    add("--out", type=path, required=True, help="the folder (hf, peft) or the file (gguf, book)")
    add("--dtype", choices=("fp32", "q8_0"), default="fp32", help="q8_0 quantises a GGUF file")
    add("--overwrite", action="store_true", help="replace what is there")
    add("--force", action="store_true", help="replace even weights that another run needs")
    args = parser.parse_args()

    from common.formats.export import export  # loads torch, which --help should not wait for

    where = args.model, args.to, args.out, args.overwrite
    text = export(*where, *model_options(args), args.force, args.dtype)
    print(printable(text))


if __name__ == "__main__":
    with clear_errors():
        main()
