"""The old ways of calling what is still in the lesson files, added as each file is imported."""

import functools
import inspect
from dataclasses import MISSING, fields
from types import ModuleType, SimpleNamespace
from typing import Any


def extend(stem: str, module: ModuleType) -> None:
    if stem == "model":
        for name in ("GPTModel", "TransformerBlock", "MultiHeadAttention", "FeedForward"):
            if hasattr(module, name):  # the reader may have renamed it
                _takes_speedups(getattr(module, name))
    elif stem == "data":
        _takes_a_corpus(module.TrainingData)
    elif stem == "loss":
        vars(module)["chunked_cross_entropy"] = _takes_a_matmul(module.chunked_cross_entropy)


def _takes_speedups(layer: Any) -> None:
    """GPTModel(cfg, speedups)"""
    plain = layer.__init__
    if len(inspect.signature(plain).parameters) != 2:  # the reader has changed it
        return

    def __init__(self: Any, cfg: Any, speedups: Any = None) -> None:
        plain(self, cfg)
        if speedups is not None:
            from .model import speed_up

            speed_up(self, speedups)

    layer.__init__ = __init__
    if layer.__name__ == "GPTModel":
        from ...config import Speedups

        layer.speedups = Speedups()


def _takes_a_corpus(data: Any) -> None:
    """TrainingData(corpus, cfg, world), where cfg need have only the first release's fields."""
    plain = data.__init__

    def __init__(
        self: Any, corpus: Any = None, cfg: Any = None, world: Any = None, dataset: Any = None
    ) -> None:
        from ...config import RunConfig
        from ...text.dataset import Dataset
        from .data import split_tokens

        dataset = dataset or corpus
        if not isinstance(dataset, Dataset):
            parts = split_tokens(corpus, cfg.context_length)
            dataset = Dataset(corpus, *parts, corpus.fingerprint, corpus.notes)
        if not isinstance(cfg, RunConfig):
            defaults = {f.name: f.default for f in fields(RunConfig) if f.default is not MISSING}
            cfg = SimpleNamespace(**defaults | vars(cfg))
        plain(self, dataset, cfg, world)

    data.__init__ = __init__


def _takes_a_matmul(plain: Any) -> Any:
    def chunked_cross_entropy(
        hidden: Any,
        weight: Any,
        targets: Any,
        vocab_size: int | None = None,
        matmul: Any = None,
        chunk_tokens: int | None = None,
        **others: Any,
    ) -> Any:
        if matmul is None:
            return plain(hidden, weight, targets, vocab_size, chunk_tokens=chunk_tokens, **others)
        from ...kernels.apply import loss_by_kernel
        from ...kernels.loss_tiles import tiled_cross_entropy

        kernel = functools.partial(tiled_cross_entropy, matmul=matmul, chunk_tokens=chunk_tokens)
        return loss_by_kernel(kernel, hidden, weight, targets, vocab_size or len(weight))

    functools.update_wrapper(chunked_cross_entropy, plain)
    del chunked_cross_entropy.__wrapped__  # type: ignore[attr-defined]  # its signature is its own
    return chunked_cross_entropy
