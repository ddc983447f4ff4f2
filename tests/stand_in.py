"""An accelerator that is not there, for running the scripts' GPU branches with real numbers.

    python stand_in.py CARD '[["SCRIPT", "FLAG", ...], ...]'

Its tensors claim a device of their own, and keep their values in a CPU tensor. It refuses what a
GPU would (mixed devices; float64, which MPS lacks), and counts the moments at which Python would
have to wait for a GPU. It proves no kernel and no speed. torch can register such a device only
once, and for good, so it needs a process of its own.
"""

import gc
import json
import os
import sys
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from bench.live_tensors import LiveTensors
from several import run_all

NAME = "standin"
aten = torch.ops.aten
READS_A_VALUE = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}
MAY_MIX_DEVICES = {"_to_copy", "copy_", "index", "index_put_"}
waits = Counter()  # by the step in which they happened, or None
memory = LiveTensors()
now = SimpleNamespace(step=None, peak=0)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        if local.dtype == torch.float64 and local.numel() > 1:  # GradScaler makes a single one
            raise TypeError("This device has no float64.")
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        remote = cls._make_wrapper_subclass(
            cls, local.shape, dtype=local.dtype, device=f"{NAME}:0", **layout
        )
        remote.local = local
        return remote

    def __reduce_ex__(self, protocol):
        return self.local.__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return execute(operator, args, kwargs or {})


class Device(TorchDispatchMode):
    """Catches the calls that make a tensor on the device out of nothing."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return execute(operator, args, kwargs or {})


def mapped(kind, function, value):
    """torch's own tree_map would take longer than the arithmetic."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([mapped(kind, function, item) for item in value])
    if isinstance(value, dict):
        return {key: mapped(kind, function, item) for key, item in value.items()}
    return value


def execute(operator, args, kwargs):
    name = operator.__name__.partition(".")[0]
    tensors = []
    mapped(torch.Tensor, tensors.append, (args, kwargs))
    from_device = any(isinstance(tensor, Remote) for tensor in tensors)
    to_device = kwargs["device"].type == NAME if kwargs.get("device") else from_device
    if not from_device and not to_device:
        return operator(*args, **kwargs)
    on_host = [tensor for tensor in tensors if not isinstance(tensor, Remote) and tensor.ndim]
    if from_device and on_host and name not in MAY_MIX_DEVICES:
        raise RuntimeError(f"{name} was given tensors on two devices.")
    crosses = from_device != to_device if name == "_to_copy" else name == "copy_" and on_host
    if name in READS_A_VALUE or (crosses and not (to_device and kwargs.get("non_blocking"))):
        waits[now.step] += 1
    if (
        name == "embedding"
        and args[1].ndim == 2
        and len(args[1]) > int(os.environ.get("STAND_IN_SEQUENCES", "9999"))
    ):
        raise torch.OutOfMemoryError("The stand-in is out of memory.")
    local_args, local_kwargs = mapped(Remote, lambda t: t.local, (args, kwargs))
    result = operator(
        *local_args, **local_kwargs | ({"device": "cpu"} if "device" in kwargs else {})
    )
    if result is None or not to_device:
        return result
    remote = mapped(torch.Tensor, Remote, memory.add(result))
    return return_and_correct_aliasing(operator, args, kwargs, remote)


def add_autocast():
    """As on CUDA: matmuls in 16 bits; norms, softmax and the loss in fp32."""
    everything_else = torch.library.Library("_", "IMPL")
    everything_else.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    rules = torch.library.Library("aten", "IMPL")

    def add_rule(operator, wide):
        def cast_and_call(*args, **kwargs):
            dtype = torch.float32 if wide else torch.get_autocast_dtype(NAME)
            args = [
                a.to(dtype) if torch.is_tensor(a) and a.is_floating_point() else a for a in args
            ]
            with torch.autocast(NAME, enabled=False):
                return operator(*args, **kwargs)

        rules.impl(operator, cast_and_call, "AutocastPrivateUse1")

    for operator in (aten.linear, aten.matmul, aten.scaled_dot_product_attention):
        add_rule(operator.default, wide=False)
    for operator in (aten.layer_norm.default, aten.softmax.int, aten.cross_entropy_loss.default):
        add_rule(operator, wide=True)
    return everything_else, rules


def add_fused_attention():
    """Without this, torch falls back on its math path, as it does on a Mac."""
    plain = F.scaled_dot_product_attention

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False):
        if not isinstance(q, Remote) or attn_mask is not None or dropout_p:
            return plain(q, k, v, attn_mask, dropout_p, is_causal)
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal)[0]

    F.scaled_dot_product_attention = partial(attention)  # a plain function would count as an edit


def install(card):
    from common import precision
    from common.measure.cards import card_bytes, find_card

    described = find_card(card)
    module = backend_registration._DummyBackendModule()
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_device_properties = lambda _: SimpleNamespace(total_memory=card_bytes(described))
    module.get_rng_state = lambda _: torch.get_rng_state()  # it draws from the CPU's generator
    module.set_rng_state = lambda state, _: torch.set_rng_state(state)
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch._C._set_only_lift_cpu_tensors(True)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device(NAME)
    torch.accelerator.reset_peak_memory_stats = lambda device: None
    torch.accelerator.device_count = lambda: 1
    torch.accelerator.max_memory_allocated = lambda device: now.peak
    torch.accelerator.synchronize = lambda device: waits.update([now.step])

    class Card(precision.Hardware):
        device_type = NAME

    detect = precision.detect_hardware
    precision.detect_hardware = lambda device: (
        Card(**asdict(described)) if torch.device(device).type == NAME else detect(device)
    )
    if described.backend != "mps":
        add_fused_attention()
    return add_autocast()


def count_by_step():
    from common.run import runlog

    runlog.READ_SECONDS = float("inf")  # or the count would depend on this machine's speed
    steps = runlog.Run.steps

    def counted(run):
        for now.step in steps(run):
            waits[now.step] += 0
            gc.collect(0 if now.step > 1 else 2)  # an earlier command's model
            memory.peak = 0
            yield now.step
            now.peak = memory.peak if now.step == 2 else now.peak  # neither the first nor the last
        now.step = None

    runlog.Run.steps = counted


if __name__ == "__main__":
    _, card, commands = sys.argv
    libraries = install(card)  # their rules last as long as they do
    count_by_step()
    with Device():
        run_all(commands)
    Path("waits.json").write_text(json.dumps(waits))
