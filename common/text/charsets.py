"""Say why bytes are not text, and advise only an encoding that fits them."""

import codecs
import re

from .wording import printable

COMMON_ENCODINGS = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("gb18030", "big5", "cp932", "euc_jp", "cp949", "koi8_r", "mac_roman", "cp850", "cp866"),
]
SAMPLE_BYTES = 2**15
ELSEWHERE = "Save it as UTF-8 from the program that made it, or name its encoding with --encoding."


def advice(error: UnicodeDecodeError, codec: str) -> str:
    start = error.object.rfind(b"\n", 0, error.start) + 1
    start = start if error.start - start < SAMPLE_BYTES // 2 else error.start
    sample = error.object[start : start + SAMPLE_BYTES]
    around = error.object[max(error.start - SAMPLE_BYTES, 0) : error.start + SAMPLE_BYTES]
    as_utf8 = around.decode("utf-8", "replace")
    wrong = as_utf8.count("\ufffd")
    right = len(re.findall(r"[^\x00-\x7f]", as_utf8)) - wrong
    if codec.startswith(("utf-16", "utf-32")) or (codec == "utf-8" and right >= wrong):
        return "The rest of it is, so it is damaged or mixes encodings. Mend that line."
    if right > wrong:
        return "It looks like UTF-8: leave out --encoding."
    readings = [(name, text) for name, text in _readings(sample) if name != codec][:2]
    if not readings:
        return f"No common encoding fits it. {ELSEWHERE}"
    offers = [f'--encoding {name} if it should read "{text}"' for name, text in readings]
    return f"Use {', or '.join(offers)}."


def _readings(sample: bytes) -> list[tuple[str, str]]:
    """The encodings that fit, the likeliest first, each with a line to judge it by."""
    from charset_normalizer import from_bytes

    if len(sample) == SAMPLE_BYTES:  # end between characters, in any encoding
        sample = sample.rstrip(bytes(range(0x30, 0x100))) or sample
    matches = list(from_bytes(sample, cp_isolation=COMMON_ENCODINGS, preemptive_behaviour=False))
    names = [
        min(match.could_be_from_charset, key=COMMON_ENCODINGS.index)
        for match in matches
        if match.chaos <= matches[0].chaos + 0.05
    ]
    if _is_western(sample):
        names.insert(0, "cp1252")
    readings: dict[str, str] = {}
    for name in names:
        text = codecs.decode(sample, name, "replace")
        odd = re.search(r"[^\x00-\x7f]", text)
        line = text[max(odd.start() - 30, 0) if odd else 0 :].partition("\n")[0]
        readings.setdefault(printable(line[:60].strip()), name)
    return [(name, line) for line, name in readings.items()]


def _is_western(sample: bytes) -> bool:
    """A few accents and quotation marks among ASCII words are too little for statistics."""
    unlikely = r"[^\x00-\x7f]{4}|\ufffd|[a-z][À-Þ]|[^\W\d][¡-³¹-¿][a-z]|[ðþýøìæ]"
    text = sample.decode("cp1252", "replace")
    return not re.search(unlikely, text) and sum(b > 127 for b in sample) < len(sample) / 4 + 1
