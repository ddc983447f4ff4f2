"""Hardware that can be described without being present, for check_precision.py --simulate."""

from ..precision import Hardware, apple, nvidia, rocm
from ..support.errors import UserError


def described_cards() -> dict[str, Hardware]:
    return {
        "GTX 1080": nvidia("NVIDIA GeForce GTX 1080", (6, 1), bf16=False),
        "GTX 1660": nvidia("NVIDIA GeForce GTX 1660", (7, 5), bf16=False),
        "V100": nvidia("Tesla V100-SXM2-16GB", (7, 0), bf16=False),
        "T4": nvidia("Tesla T4", (7, 5), bf16=False),
        "A100": nvidia("NVIDIA A100-SXM4-40GB", (8, 0), bf16=True),
        "L4": nvidia("NVIDIA L4", (8, 9), bf16=True),
        "RTX 4090": nvidia("NVIDIA GeForce RTX 4090", (8, 9), bf16=True),
        "H100": nvidia("NVIDIA H100 80GB HBM3", (9, 0), bf16=True),
        "RTX 5090": nvidia("NVIDIA GeForce RTX 5090", (12, 0), bf16=True),
        "MI200": rocm("AMD Instinct MI250X", "gfx90a", bf16=True, tf32=False),
        "MI300": rocm("AMD Instinct MI300X", "gfx942", bf16=True, tf32=True),
        "XPU": Hardware(
            "xpu", "Intel Arc B580", tensor_cores=True, bf16=True, fp16=True, tf32=True
        ),
        "Apple": apple("Apple M2"),
        "CPU": Hardware("cpu", "x86 CPU with AVX2"),
        "CPU-bf16": Hardware("cpu", "x86 CPU with AMX or AVX-512 bf16", bf16=True),
    }


def find_card(name: str) -> Hardware:
    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text)).lower()

    cards = described_cards()
    for known, hardware in cards.items():
        if plain(known) == plain(name):
            return hardware
    raise UserError(f"--simulate does not know {name!r}. Choose from: {', '.join(cards)}.")
