"""The batch: how large it is by default, and whether it can be shared out among the ranks."""

import math

from ..flags.options import Options
from ..support.errors import UserError
from .machine import Machine
from .trial import BUSY_TOKENS


def given_batch(options: Options, context_length: int | None, ranks: int) -> int | None:
    """The sequences that --batch-size or --batch-tokens asks for, if either does."""
    batch_size = options.batch_size
    if options.batch_tokens and context_length:
        unit = context_length * ranks
        if options.batch_tokens % unit:
            raise UserError(
                f"--batch-tokens {options.batch_tokens} is not a whole number of sequences of "
                f"{context_length} tokens for each of {ranks} rank(s). The nearest that is: "
                f"--batch-tokens {max(round(options.batch_tokens / unit), 1) * unit}."
            )
        batch_size = options.batch_tokens // context_length
    if batch_size:
        check_batch(batch_size, options.micro_batch_size, ranks)
    return batch_size


def default_batch(
    options: Options, base: int, context_length: int, most: float, machine: Machine
) -> int:
    """`base` is what one CPU takes. On a GPU the batch grows until it keeps the GPU busy, but not
    past `most` sequences. Each rank gets a power of two, so that its passes can be halved."""
    share = 2 ** math.ceil(math.log2(max(base / machine.ranks, 1)))
    while (
        machine.precision.hardware.is_gpu
        and share * context_length < BUSY_TOKENS
        and 2 * share * machine.ranks <= most
    ):
        share *= 2
    check_batch(share * machine.ranks, options.micro_batch_size, machine.ranks)
    return share * machine.ranks


def check_batch(batch_size: int, micro: int | None, ranks: int) -> None:
    share, left_over = divmod(batch_size, ranks)
    if left_over:
        raise UserError(
            f"--batch-size {batch_size} counts the sequences of all ranks, and does not "
            f"divide among {ranks}. Use --batch-size {(share + 1) * ranks}, "
            f"or {_list(divisors(batch_size))} ranks."
        )
    if micro and (micro > batch_size or share % min(micro, share)):
        raise UserError(
            f"--micro-batch-size {micro} does not divide the {share} sequences that each rank "
            f"takes of --batch-size {batch_size}. Use {_list(divisors(share))}."
        )


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _list(numbers: list[int]) -> str:
    return " or ".join(", ".join(map(str, numbers[:8])).rsplit(", ", 1))
