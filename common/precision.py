"""Choose the number format for a device, and say why.

This file imports only torch and the standard library, so you can copy it into your own project:

    precision = choose_precision(detect_hardware("cuda"), "auto")
    precision.apply()
    print(precision.describe())
    with precision.autocast():
        ...

It has run on x86 CPUs, an H100 and an H200. The other devices are tested only as descriptions.
"""

import os
import platform
import re
import shutil
from dataclasses import dataclass

import torch

DTYPE_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
    torch.float8_e4m3fnuz: "fp8",
    torch.float8_e5m2fnuz: "fp8",
}
TF32_VARIABLES = {
    "NVIDIA_TF32_OVERRIDE": "0 makes NVIDIA's libraries ignore every request for TF32",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "changes torch's default, which this run sets again",
    "HIPBLASLT_ALLOW_TF32": "some ROCm builds use TF32 only when it is 1",
    "ONEDNN_DEFAULT_FPMATH_MODE": "lets oneDNN round the inputs of fp32 matmuls",
}
INSTALL_HELP = "https://pytorch.org/get-started/locally/"


class PrecisionError(ValueError):
    """This machine cannot give the device or precision that was asked for."""


@dataclass(frozen=True)
class Hardware:
    """What a device does natively. Plain data, so any card can be described without owning it."""

    backend: str  # nvidia, rocm, xpu, mps or cpu
    name: str
    architecture: str = ""
    capability: tuple[int, int] | None = None  # NVIDIA only: ROCm's numbers mean something else
    tensor_cores: bool = False
    bf16: bool = False
    fp16: bool = False
    tf32: bool = False
    fp8: bool = False
    fp8_fnuz: bool = False
    environment: tuple[tuple[str, str], ...] = ()  # those of TF32_VARIABLES that are set

    @property
    def device_type(self) -> str:
        return "cuda" if self.backend in ("nvidia", "rocm") else self.backend

    @property
    def is_gpu(self) -> bool:
        """A GPU with memory of its own, unlike Apple's."""
        return self.backend in ("nvidia", "rocm", "xpu")


@dataclass(frozen=True)
class Precision:
    """One decision. The settings and the report are both read from it, so they cannot differ."""

    hardware: Hardware
    name: str  # fp32, tf32, bf16, fp16 or fp8
    dtype: torch.dtype  # of autocast; under fp8, of whatever is not an fp8 layer
    tf32: bool
    emulated: bool
    reason: str
    tf32_reason: str

    @property
    def loss_scaling(self) -> bool:
        return self.dtype == torch.float16

    def apply(self) -> None:
        """Set TF32 for this process. Every rank must call it."""
        # The per-back-end switches raise when mixed with this one, which sets them all.
        torch.set_float32_matmul_precision("high" if self.tf32 else "highest")
        if self.hardware.backend == "xpu":
            torch.backends.mkldnn.allow_tf32 = self.tf32  # type: ignore[assignment]

    def autocast(self) -> torch.autocast:
        reduced = self.dtype != torch.float32
        return torch.autocast(self.hardware.device_type, self.dtype if reduced else None, reduced)

    def describe(self) -> str:
        return "\n".join(f"{label:<14} {text}" for label, text in self.rows())

    def rows(self) -> list[tuple[str, str]]:
        """The report, as a label and a text for each line."""
        hardware = self.hardware
        scaling = (
            "on: small gradients underflow in fp16"
            if self.loss_scaling
            else "off: only fp16 needs it"
        )
        rows = [
            ("Device", f"{hardware.name} ({hardware.architecture or hardware.device_type})"),
            ("Tensor cores", _tensor_core_line(hardware)),
            ("Compute dtype", f"{self.name}: {self.reason}"),
            ("Weight dtype", "fp32: 16-bit weights would round small updates away"),
            ("TF32", f"{'allowed' if self.tf32 else 'off'}: {self.tf32_reason}"),
            ("Loss scaling", scaling),
        ]
        rows += [("Environment", f"{k}={v}: {TF32_VARIABLES[k]}") for k, v in hardware.environment]
        if self.emulated:
            rows.append(("Warning", f"{self.name} is emulated here: expect it slower than fp32"))
        if self.name != "fp32":
            rows.append(("Note", "reduced precision is on; --precision fp32 turns it off"))
        return rows


def choose_precision(hardware: Hardware, request: str | None = "auto") -> Precision:
    """Honour the request or refuse it with the reason. Never swap it for something else."""
    name, reason = (request, "requested") if request and request != "auto" else _best_for(hardware)
    tf32_blocker = _why_no_tf32(hardware)
    if name == "tf32" and tf32_blocker:
        raise PrecisionError(f"--precision tf32 cannot work: {tf32_blocker}. Use --precision auto.")
    if name == "fp8" and not hardware.fp8 and hardware.backend != "cpu":
        raise PrecisionError(
            f"--precision fp8 cannot work on {hardware.name}: it needs NVIDIA capability 8.9, or "
            "AMD gfx942, gfx950 or gfx120x. Use --precision auto, or --device cpu to emulate fp8."
        )
    formats = {  # name: (autocast dtype, native here?)
        "fp32": (torch.float32, True),
        "tf32": (torch.float32, True),
        "bf16": (torch.bfloat16, hardware.bf16),
        "fp16": (torch.float16, hardware.fp16),
        "fp8": (torch.bfloat16 if hardware.fp8 else torch.float32, hardware.fp8),
    }
    if name not in formats:
        raise PrecisionError(f"Unknown precision {name!r}. Choose auto, {', '.join(formats)}.")
    dtype, native = formats[name]
    if name == "fp8":
        reason += f", for the blocks' linear layers; {DTYPE_NAMES[dtype]} for the rest"
    if name == "fp32" and not tf32_blocker:
        tf32_blocker = "fp32 means IEEE fp32"
    tf32_reason = tf32_blocker or "it acts only on matmuls whose inputs are fp32"
    return Precision(hardware, name, dtype, not tf32_blocker, not native, reason, tf32_reason)


def _best_for(hardware: Hardware) -> tuple[str, str]:
    if hardware.backend == "mps":
        return "fp32", "the safe choice on Apple GPUs; bf16 and fp16 are there on request"
    if hardware.bf16:
        return "bf16", "native on this device, with the range of fp32"
    if hardware.backend == "nvidia" and hardware.tensor_cores:
        return "fp16", "these tensor cores multiply fp16, while bf16 would be emulated"
    if hardware.backend == "nvidia":
        return "fp32", "16-bit formats gain little on this card"
    return "fp32", "no native bf16 matmuls that torch is known to run fast here"


def _why_no_tf32(hardware: Hardware) -> str:
    if not hardware.tf32:
        needs = " (it needs capability 8.0)" if hardware.backend == "nvidia" else ""
        return f"this device has no TF32{needs}"
    if hardware.backend == "nvidia" and ("NVIDIA_TF32_OVERRIDE", "0") in hardware.environment:
        return "NVIDIA_TF32_OVERRIDE=0 forbids it"
    return ""


def _tensor_core_line(hardware: Hardware) -> str:
    if not hardware.tensor_cores:
        return {"cpu": "none: this is a CPU", "mps": "none that torch reports"}.get(
            hardware.backend, "none on this card"
        )
    formats = [name for name in ("fp16", "bf16", "tf32", "fp8") if getattr(hardware, name)]
    return f"yes, for {', '.join(formats)}"


def detect_hardware(device: torch.device | str) -> Hardware:
    """Ask torch what this device is. Nothing else in the project asks."""
    device = torch.device(device)
    environment = tuple((name, os.environ[name]) for name in TF32_VARIABLES if name in os.environ)
    if device.type == "cuda":
        with torch.cuda.device(device):  # the queries below read the current device
            bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            name = torch.cuda.get_device_name(device)
            if not torch.version.hip:
                return nvidia(name, torch.cuda.get_device_capability(device), bf16, environment)
            architecture = torch.cuda.get_device_properties(device).gcnArchName.split(":")[0]
            return rocm(name, architecture, bf16, torch.cuda.is_tf32_supported(), environment)
    if device.type == "xpu":
        bf16 = torch.xpu.is_bf16_supported(including_emulation=False)
        tf32 = torch.xpu.is_tf32_supported()  # true exactly where the matrix engines are
        name = torch.xpu.get_device_name(device)
        return Hardware(
            "xpu", name, tensor_cores=tf32, bf16=bf16, fp16=True, tf32=tf32, environment=environment
        )
    if device.type == "mps":
        return apple(torch.backends.mps.get_name())
    if device.type != "cpu":
        raise PrecisionError(f"Device {device} is not supported. Use cpu, cuda, mps or xpu.")
    has = torch.cpu.get_capabilities().get
    return Hardware(
        "cpu",
        str(has("cpu_name") or platform.processor() or "CPU"),
        f"{platform.machine()} CPU",
        bf16=bool(has("amx_bf16") or has("avx512_bf16")),
        fp16=bool(has("amx_fp16") or has("avx512_fp16") or has("fp16_arith")),
        environment=environment,
    )


def nvidia(
    name: str,
    capability: tuple[int, int],
    bf16: bool,
    environment: tuple[tuple[str, str], ...] = (),
) -> Hardware:
    # These cards share capability 7.5 with the T4 but lack its tensor cores: only the name tells.
    cut_down = re.search(r"GTX 16|MX[45]50|\bT(400|500|550|600|1000|1200|2000)\b", name)
    return Hardware(
        "nvidia",
        name,
        "CUDA capability {}.{}".format(*capability),
        capability,
        tensor_cores=capability >= (7, 0) and not cut_down,
        bf16=bf16,
        fp16=capability >= (7, 0) or capability == (6, 0),
        tf32=capability >= (8, 0),
        fp8=capability >= (8, 9),
        environment=environment,
    )


def rocm(
    name: str,
    architecture: str,
    bf16: bool,
    tf32: bool,
    environment: tuple[tuple[str, str], ...] = (),
) -> Hardware:
    # torch says that every ROCm card has bf16, so ask the architecture as well.
    matrix_cores = architecture.startswith(("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))
    return Hardware(
        "rocm",
        name,
        f"ROCm {architecture}",
        tensor_cores=matrix_cores,
        bf16=bf16 and matrix_cores,
        fp16=True,
        tf32=tf32,
        fp8=architecture.startswith(("gfx942", "gfx950", "gfx120")),
        fp8_fnuz=architecture == "gfx942",
        environment=environment,
    )


def apple(name: str) -> Hardware:
    return Hardware("mps", name, "MPS", bf16=not re.search(r"\bM[12]\b", name), fp16=True)


def select_device(request: str = "auto") -> tuple[torch.device, str]:
    """The device to use, and a warning if the machine has a GPU that this torch cannot drive."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (
            (accelerator or torch.device("cpu")) if request == "auto" else torch.device(request)
        )
    except RuntimeError:
        raise PrecisionError(
            f"Unknown device {request!r}. Use auto, cpu, cuda, cuda:1, mps or xpu."
        ) from None
    if device.type == "cpu":
        return device, _why_nvidia_is_idle() if request == "auto" else ""
    count = torch.accelerator.device_count() if accelerator else 0
    if accelerator is None or device.type != accelerator.type or (device.index or 0) >= count:
        found = f"{count} {accelerator.type} device(s)" if accelerator else "no accelerator"
        raise PrecisionError(
            f"--device {request} is not available: torch {torch.__version__} finds {found}. "
            + (_why_nvidia_is_idle() or "Use --device auto.")
        )
    problem = _why_kernels_fail(device)
    if problem and request != "auto":
        raise PrecisionError(problem)
    return (torch.device("cpu"), f"Using the CPU. {problem}") if problem else (device, "")


def _why_nvidia_is_idle() -> str:
    if not shutil.which("nvidia-smi") or torch.cuda.is_available():
        return ""
    if torch.version.cuda is None:
        return (
            "This machine has NVIDIA's driver, but torch is a CPU-only build. "
            f"Install a CUDA build: {INSTALL_HELP}"
        )
    return (
        f"This machine has NVIDIA's driver, but torch (CUDA {torch.version.cuda}) sees no GPU. "
        f"Check CUDA_VISIBLE_DEVICES, or install a build that suits the driver: {INSTALL_HELP}"
    )


def _why_kernels_fail(device: torch.device) -> str:
    """Being listed as available does not prove that a device computes."""
    try:
        ones = torch.ones(8, 8, device=device)
        if (ones @ ones).sum().item() == 8**3:
            return ""
        cause = "it gave a wrong answer"
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
    if "no kernel image" in cause:
        return (
            f"torch {torch.__version__} has no kernels for this card. Cards below capability 7.5 "
            f"need a CUDA 12.6 build, and the newest cards the newest build: {INSTALL_HELP}"
        )
    return f"A test matmul failed on {device} ({cause}). Free the device, or use --device cpu."
