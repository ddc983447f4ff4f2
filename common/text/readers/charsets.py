"""What to advise when bytes are not text in the encoding that was tried."""

from ..wording import printable


def advice(error: UnicodeDecodeError, codec: str) -> str:
    from charset_normalizer import from_bytes

    remedy = "Save it as UTF-8, or name its encoding with --encoding; cp1252 is a common one."
    start = error.object.rfind(b"\n", 0, error.start) + 1
    whole_lines = error.object[start:].rsplit(b"\n", 1)[0]
    guess = from_bytes(whole_lines, cp_exclusion=[codec]).best()
    if guess is None:
        return remedy
    line = printable(str(guess)[max(error.start - start - 40, 0) :].partition("\n")[0][:80].strip())
    return f'{remedy} A guess is --encoding {guess.encoding} if it should read "{line}".'
