"""What a plan needs to know of the machine: this one, or one that is only described."""

from dataclasses import dataclass

import torch

from ..distributed import World
from ..measure.flops import known_peak
from ..measure.memory import total_bytes
from ..measure.probe import matmul_in, matmul_rate
from ..precision import Precision
from ..support.errors import UserError
from .trial import small_model_flops_per_second

ASSUMED_MFU = (0.2, 0.45)  # for a card that is not here. An assumption: we have measured no GPU.


@dataclass(frozen=True)
class Machine:
    precision: Precision
    memory_bytes: int  # for each rank
    ranks: int = 1
    device: torch.device | None = None  # None if only described

    @staticmethod
    def of(precision: Precision, world: World) -> "Machine":
        memory = min(world.gather(total_bytes(world.device, world.local_size)))
        return Machine(precision, memory, world.size, world.device)

    @property
    def is_cpu(self) -> bool:
        return self.precision.hardware.backend == "cpu"

    @property
    def usable_bytes(self) -> float:
        """What a default may plan to use. A card may also be driving a desktop and a browser."""
        if not self.precision.hardware.is_gpu:
            return 0.8 * self.memory_bytes
        return max(0.85 * self.memory_bytes - 2e9, 0.5 * self.memory_bytes)

    def rough_flops_per_second(self, world: World) -> float:
        """Of all ranks together. It chooses a model's size. The steps are timed on that model."""
        if peak := known_peak(self.precision):
            rate = peak * sum(ASSUMED_MFU) / 2
        elif self.device is None:
            raise UserError(
                f"--minutes needs the speed of {self.precision.hardware.name} in "
                f"{self.precision.name}, which is not known. Give --steps, or plan on that machine."
            )
        elif self.is_cpu:
            rate = small_model_flops_per_second(self.precision)
        else:
            matmul = matmul_in(self.precision)
            rate = sum(ASSUMED_MFU) / 2 * matmul_rate(matmul, self.device, self.precision.dtype)
        sharing = self.is_cpu and self.ranks > world.size  # a plan for ranks on these same cores
        return min(world.gather(rate)) * (1 if sharing else self.ranks)
