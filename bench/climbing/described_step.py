"""01's step as an NVIDIA card would run it, on meta tensors: they have shapes, but no values."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from common import faster
from common.config import ModelConfig, Speedups
from common.kernels.apply import apply_speedups
from common.loss import GPU_CHUNK_TOKENS, ChunkedLoss
from common.measure.counts import Kernel, StepCounter
from common.model import GPTModel
from common.optim import build_optimizer
from common.precision import Precision

aten = torch.ops.aten
# Those of CUDA's autocast rules that the book's model meets.
IN_16_BITS = ("linear", "matmul", "__matmul__", "scaled_dot_product_attention")
IN_FP32 = ("pow", "__pow__", "layer_norm", "softmax")


class AsOnCuda(TorchFunctionMode):
    """Makes the choices that torch makes only for tensors on a card: autocast's casts, and the
    kernels for dropout and attention. `autocast` is its dtype, or None if it is off."""

    def __init__(self, autocast: torch.dtype | None, has_flash: bool = True) -> None:
        super().__init__()
        self.autocast, self.has_flash = autocast, has_flash

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if function == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        widens = self.autocast or kwargs.get("dtype") == torch.float32
        if name == "softmax" and widens and args[0].dtype == torch.float16:
            return aten._softmax(*args, True)  # this kernel widens fp16, but not bf16, as it reads
        if name == "softmax" and "dtype" in kwargs:  # loss.py, which turns autocast off
            return function(*args, **kwargs)
        if self.autocast and name in IN_16_BITS + IN_FP32:
            dtype = torch.float32 if name in IN_FP32 else self.autocast
            args = tuple(a.to(dtype) if isinstance(a, Tensor) else a for a in args)
        if self.autocast and name == "cross_entropy":  # only its second half is in fp32
            return F.nll_loss(args[0].log_softmax(1).float(), args[1])
        if name == "dropout" and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if name == "scaled_dot_product_attention":
            how = kwargs["dropout_p"], kwargs["is_causal"]
            if self.has_flash and args[0].element_size() == 2:
                return aten._scaled_dot_product_flash_attention(*args, *how)[0]
            return aten._scaled_dot_product_efficient_attention(*args, None, True, *how)[0]
        return function(*args, **kwargs)


@cache  # Several rungs have the same kernels.
def described_kernels(
    cfg: ModelConfig, on: Speedups, precision: Precision, batch_size: int, cast_model: bool = False
) -> list[Kernel]:
    """`cast_model` puts the weights themselves in 16 bits, as the book does, and 01 does not."""
    with torch.device("meta"):
        model = GPTModel(cfg).to(precision.dtype if cast_model else torch.float32)
        tokens = torch.zeros(batch_size, cfg.context_length, dtype=torch.int64)
    apply_speedups(model, on, precision)
    if on.chunked_loss:  # loss.py would ask autocast for the dtype, and meta tensors have none
        options = cfg.vocab_size, GPU_CHUNK_TOKENS, precision.dtype, True, torch.mm
        faster.chunk_loss(model, lambda x, w, y, _: ChunkedLoss.apply(x, w, y, *options))
    for block in model.trf_blocks:  # a stored mask is made only in the first step
        block.get_submodule("att").causal_mask(cfg.context_length, tokens.device)  # type: ignore[operator]
    optimizer = _optimizer_under_way(model, on, precision)
    autocast = None if cast_model or precision.dtype == torch.float32 else precision.dtype
    has_flash = (precision.hardware.capability or (0, 0)) >= (8, 0)

    with StepCounter("meta") as counter:
        with AsOnCuda(autocast, has_flash):
            loss = model(tokens, tokens)
        loss.backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        if precision.loss_scaling:
            torch._foreach_mul_(gradients, 1.0)  # the pass in which the scaler unscales them
        torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))  # for the log
        optimizer.step()
    return counter.kernels


def _optimizer_under_way(model: GPTModel, on: Speedups, precision: Precision) -> torch.optim.AdamW:
    """01's AdamW after its first step."""
    cfg: Any = SimpleNamespace(recipe="book", optimizer="adamw", lr=1, weight_decay=1, speedups=on)
    optimizer = build_optimizer(model, cfg, precision)
    for group in optimizer.param_groups:  # On a card, an unfused operator takes a whole group.
        group["foreach"] = not on.fused_optimizer
    for p in model.parameters():
        step = torch.ones((), device="meta" if on.fused_optimizer else "cpu")
        optimizer.state[p].update(step=step, exp_avg=p.data.clone(), exp_avg_sq=p.data.clone())
    return optimizer
