"""--profile: trace a few steps and list the operators that cost the most."""

import re
from pathlib import Path

import torch

TRACED_STEPS = 3
MULTIPLYING = re.compile(r"mm_?$|linear_pointwise|scaled_dot_product|_attention_")


class StepProfiler:
    def __init__(self, first_step: int, last_step: int, device: torch.device) -> None:
        # If there are steps to spare, skip the first: it allocates the optimizer's state.
        self.first = first_step + (last_step - first_step >= TRACED_STEPS)
        self.last = min(self.first + TRACED_STEPS - 1, last_step)
        self._on_device = device.type in ("cuda", "xpu")  # torch cannot trace MPS kernels
        self._profile = torch.profiler.profile()

    def start(self) -> None:
        self._profile.start()

    def finish(self, trace: Path) -> str:
        self._profile.stop()
        self._profile.export_chrome_trace(str(trace))
        field = "self_device_time_total" if self._on_device else "self_cpu_time_total"
        operators = [e for e in self._profile.key_averages() if e.device_type.name == "CPU"]
        costs = sorted(((getattr(e, field), e.key) for e in operators), reverse=True)
        total, steps = sum(cost for cost, _ in costs) or 1, self.last - self.first + 1
        lines = [
            f"Costliest operators of steps {self.first} to {self.last}, by "
            f"{'GPU' if self._on_device else 'CPU'} time a step. Tracing slowed those steps."
        ]
        lines += [f"{t / total:7.1%} {t / steps / 1e3:9.1f} ms  {name}" for t, name in costs[:12]]
        busy = sum(cost for cost, name in costs if MULTIPLYING.search(name))
        lines += [f"Matmuls and attention: {busy / total:.1%} of the operators' time"]
        return "\n".join([*lines, f"Trace: {trace} (open it at https://ui.perfetto.dev)"])
