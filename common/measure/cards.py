"""Hardware that can be described without being present, for --simulate."""

import re
from typing import NamedTuple

from ..precision import Hardware, Precision, apple, nvidia, rocm
from ..support.errors import UserError
from .flops import known_peak


class Card(NamedTuple):
    """What its maker publishes. Its 16-bit peak is in flops.py, and none assumes sparsity."""

    hardware: Hardware
    gigabytes: float  # assumed, for its usual size; --memory-gb overrules it
    gigabytes_per_second: float = 0  # to and from its memory
    fp32_teraflops: float = 0
    tf32_teraflops: float = 0


EVERY_PRECISION: dict = dict.fromkeys(("tensor_cores", "bf16", "fp16", "tf32"), True)
CARDS = {  # docs/performance.md gives the sources
    "GTX 1080": Card(nvidia("NVIDIA GeForce GTX 1080", (6, 1), bf16=False), 8.5),
    "GTX 1660": Card(nvidia("NVIDIA GeForce GTX 1660", (7, 5), bf16=False), 6.4),
    "V100": Card(nvidia("Tesla V100-SXM2-16GB", (7, 0), bf16=False), 16.9, 900, 15.7),
    "T4": Card(nvidia("Tesla T4", (7, 5), bf16=False), 15.8, 320, 8.1),
    "A100": Card(nvidia("NVIDIA A100-SXM4-40GB", (8, 0), bf16=True), 42.4, 1555, 19.5, 156),
    "L4": Card(nvidia("NVIDIA L4", (8, 9), bf16=True), 23.8, 300, 30.3, 60),
    "RTX 3060": Card(nvidia("NVIDIA GeForce RTX 3060", (8, 6), bf16=True), 12.88),
    "RTX 4090": Card(nvidia("NVIDIA GeForce RTX 4090", (8, 9), bf16=True), 25.3, 1008, 82.6, 82.6),
    "H100": Card(nvidia("NVIDIA H100 80GB HBM3", (9, 0), bf16=True), 85.0, 3350, 66.9, 494.7),
    "RTX 5090": Card(nvidia("NVIDIA GeForce RTX 5090", (12, 0), bf16=True), 33.7),
    "MI200": Card(rocm("AMD Instinct MI250X", "gfx90a", bf16=True, tf32=False), 68.7),
    "MI300": Card(rocm("AMD Instinct MI300X", "gfx942", bf16=True, tf32=True), 206.0),
    "XPU": Card(Hardware("xpu", "Intel Arc B580", **EVERY_PRECISION), 12.2),
    "Apple": Card(apple("Apple M2"), 11.4),
    "CPU": Card(Hardware("cpu", "x86 CPU with AVX2"), 17.0),
    "CPU-bf16": Card(Hardware("cpu", "x86 CPU with AMX or AVX-512 bf16", bf16=True), 17.0),
}


def described_cards() -> dict[str, Hardware]:
    return {name: card.hardware for name, card in CARDS.items()}


def described_peak(precision: Precision) -> float | None:
    """FLOPs a second. An M2 comes with 8 or 10 GPU cores under one name; this is the larger."""
    return 3.58e12 if precision.hardware.name == "Apple M2" else known_peak(precision)


def card_bytes(hardware: Hardware) -> int:
    return next(int(1e9 * card.gigabytes) for card in CARDS.values() if card.hardware == hardware)


def card_limits(hardware: Hardware) -> Card:
    known = {name: card for name, card in CARDS.items() if card.gigabytes_per_second}
    if card := next((card for card in known.values() if card.hardware == hardware), None):
        return card
    fault = f"A bound needs a card's bandwidth and peaks, and we have none for {hardware.name}"
    raise UserError(f"{fault}. Choose from: {', '.join(known)}.")


def find_card(name: str) -> Hardware:
    for known, card in CARDS.items():
        if re.sub(r"[\W_]", "", known).lower() == re.sub(r"[\W_]", "", name).lower():
            return card.hardware
    raise UserError(f"--simulate does not know {name!r}. Choose from: {', '.join(CARDS)}.")
