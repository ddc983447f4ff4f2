"""Choose how many sequences a forward pass takes, to suit the memory."""

from dataclasses import dataclass, replace

from ..config import ModelConfig, Speedups
from ..flags.options import Options
from ..measure.memory import estimate_bytes, gigabytes
from ..support.errors import UserError
from .timing import Machine

CPU_MICRO_BATCH_TOKENS = 2048  # a CPU gains nothing from more at once
HOPELESS = 1.5  # times the memory: no error of the estimate is this large


@dataclass(frozen=True)
class MemoryModel:
    options: Options
    model: ModelConfig
    context_length: int
    batch_size: int
    muon: bool
    machine: Machine

    @property
    def share(self) -> int:
        return self.batch_size // self.machine.ranks

    def needs(self, size: int, speedups: Speedups, shards: int | None = None) -> int:
        options, precision = self.options, self.machine.precision
        shards = shards or (self.machine.ranks if options.loop.sharded else 0)
        return estimate_bytes(
            *(self.model, speedups, self.context_length, size),
            *(precision.dtype, precision.hardware.device_type),
            muon=self.muon,
            accumulating=size < self.share,
            ddp=options.loop.distributed and not shards,
            shards=shards,
        )

    def largest(self, speedups: Speedups) -> int:
        """0 if not even one sequence leaves the room that a default should."""
        room = self.machine.usable_bytes
        return max((n for n in divisors(self.share) if self.needs(n, speedups) <= room), default=0)

    def fit(self, speedups: Speedups) -> tuple[int, Speedups, int, str]:
        """The micro-batch, the speed-ups that suit it, the bytes it needs, and any warning."""
        options, machine = self.options, self.machine
        size = self.largest(speedups) or 1
        if options.micro_batch_size:
            size = min(options.micro_batch_size, self.share)
        elif machine.is_cpu and options.loop.optimised:
            most = min(size, max(CPU_MICRO_BATCH_TOKENS // self.context_length, 1))
            size = max(n for n in divisors(self.share) if n <= most)
        needs = self.needs(size, speedups)
        # A recording holds a pass's memory for good, so evaluation needs its own beside it. And a
        # batch that has to be cut into passes keeps the GPU busy without one.
        roomy = options.cuda_graphs or 2 * needs <= machine.usable_bytes
        if size < self.share or not roomy:
            speedups = replace(speedups, cuda_graphs=False)
        if not (shortage := self.shortage(size, speedups)):
            return size, speedups, needs, ""
        warning = f"{shortage} {self.remedy(speedups)}"
        # Weights and optimizer state, which even no sequence needs, are no estimate.
        if needs > HOPELESS * machine.memory_bytes or self.shortage(0, speedups):
            raise UserError(warning)
        return size, speedups, needs, f"{warning} Trying it all the same."

    def shortage(self, size: int, speedups: Speedups) -> str:
        needs, memory = self.needs(size, speedups), self.machine.memory_bytes
        text = f"This run needs about {gigabytes(needs)} of memory at {size} sequence(s) a pass, "
        text += f"and {self.machine.precision.hardware.name} has {gigabytes(memory)} for it."
        return text if needs > memory else ""

    def remedy(self, speedups: Speedups) -> str:
        memory, optimised, ways = self.machine.memory_bytes, self.options.loop.optimised, []
        if self.needs(1, speedups) <= memory:
            return smaller_batch_advice(self.largest(speedups) or 1)
        if self.needs(1, replace(speedups, activation_checkpointing=True)) <= memory:
            ways.append(f"--activation-checkpointing{'' if optimised else ' with 01'}")
        # On a CPU, more ranks would only share the same memory.
        counts = () if self.machine.is_cpu else (2**power for power in range(1, 11))
        fitting = (n for n in counts if self.needs(1, speedups, n) <= self.machine.usable_bytes)
        if ranks := next(fitting, None):
            ways.append(f"03_opt_multi_gpu_fsdp.py on {ranks} ranks or more")
        return f"Use {', or '.join([*ways, 'a smaller --preset or --context-length'])}."


def smaller_batch_advice(size: int) -> str:
    return f"Use --micro-batch-size {size}, which trains on the same batches in less memory."


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
