"""Tokens a second of 01 beside the peers: same shape, batch, dropout, precision and threads."""

import json
import math
import statistics
from argparse import Namespace
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import islice, product

import torch

from common.config import PRESETS, ModelConfig
from common.measure.flops import flops_per_token, known_peak
from common.measure.memory import gigabytes
from common.measure.probe import matmul_in, matmul_rate
from common.planning.speedups import COMPILE_FROM_FLOPS, default_speedups
from common.precision import Precision
from common.support.errors import UserError
from common.support.storage import cache_folder, write_text
from common.text.tokenizer import load_tokenizer

from .launch import ROOT, TIMING_ONLY, TUNED, Timings, command, progress, run, table, train
from .peer import Job

OURS = "gptspeed 01"
GROUPS = (
    "as shipped",
    "tuned",
    "tuned, with our allocator",
    "eager, with our allocator and oneDNN",
)


def require_peers() -> None:
    if not (find_spec("transformers") and find_spec("llms_from_scratch")):
        raise UserError(
            "The benchmark needs its peers: pip install transformers && "
            "pip install --no-deps --ignore-requires-python llms-from-scratch"
        )


def peer_jobs(base: Job, precision: Precision) -> dict[str, tuple[str, Job]]:
    """name: (the group in which it competes, the job)"""
    ours = default_speedups(precision)
    jobs = {}
    for peer in ("book", "transformers"):
        jobs[f"{peer}, eager"] = GROUPS[0], replace(base, peer=peer, mode="eager")
        jobs[f"{peer}, model compiled"] = GROUPS[0], replace(base, peer=peer, mode="compiled")
        tuned = replace(base, peer=peer, mode="tuned")
        jobs[f"{peer}, model and loss compiled"] = GROUPS[1], tuned
        if ours.reuse_memory:
            jobs[f"{peer}, tuned, our allocator"] = GROUPS[2], replace(tuned, reuse_memory=True)
    if ours.onednn:
        lent = replace(base, reuse_memory=ours.reuse_memory, onednn=True)
        jobs["book, eager, our allocator and oneDNN"] = GROUPS[3], lent
    if precision.hardware.device_type == "cuda" and precision.hardware.bf16:
        recipe = replace(base, mode="pure-bf16", model=base.model | {"vocab_size": 50304})
        jobs["book, pure bf16, compiled"] = "the book's optimised recipe", recipe
    return jobs


def compare(
    preset: str, dropout: float, args: Namespace, precision: Precision, device: torch.device
) -> dict:
    size, gpu = PRESETS[preset], precision.hardware.is_gpu
    batch = args.batch_size or (8 if gpu or size.context_length < 1024 else 1)
    steps = args.steps or (100 if gpu else 4 if size.context_length < 1024 else 3)
    shape = size.context_length, size.emb_dim, size.n_heads, size.n_layers
    cfg = ModelConfig(50257, *shape, drop_rate=dropout)
    base = Job("book", "eager", asdict(cfg), batch, steps, str(device), precision.name)
    jobs = peer_jobs(base, precision)
    if getattr(args, "quick", False) and not args.peers:
        own = "book, pure bf16, compiled"  # where the card can; else the book's model as it is
        jobs = {n: jobs[n] for n in (own if own in jobs else "book, eager", "transformers, eager")}
    jobs = {n: job for n, job in jobs.items() if not args.peers or any(p in n for p in args.peers)}
    flags = [*TIMING_ONLY, "--preset", preset, "--dropout", dropout, "--steps", steps]
    flags += ["--batch-size", batch, "--micro-batch-size", batch]
    flags += ["--device", device, "--precision", precision.name]
    flags += ["--compile"] if default_speedups(precision, COMPILE_FROM_FLOPS).compile else []
    flags += ["--no-onednn"] if getattr(args, "no_onednn", False) else []
    flags += ["--tokenizer", stand_in_tokenizer()] if getattr(args, "quick", False) else []

    timings = {name: Timings() for name in (OURS, *jobs)}
    failures: dict[str, str] = {}
    limits = {"torch.mm": 0.0} | ({"oneDNN": 0.0} if default_speedups(precision).onednn else {})
    for index in range(args.rounds):
        order = list(timings)[:: -1 if index % 2 else 1]  # so that a drift favours nobody
        for name in (name for name in order if name not in failures):
            progress(f"{preset}, dropout {dropout}, round {index + 1}/{args.rounds}: {name}")
            if name == OURS:
                timings[name].add(train(TUNED, flags))
                continue
            try:
                job = json.dumps(asdict(jobs[name][1]))
                output = run([*command(ROOT / "bench" / "peer.py"), job])
                timings[name].add(json.loads(output.splitlines()[-1]))
            except UserError as error:
                failures[name] = str(error)
        for library in limits:
            matmul = matmul_in(precision, onednn=library == "oneDNN")
            limits[library] = max(limits[library], matmul_rate(matmul, device, precision.dtype, 1))

    finished = {name: timing for name, timing in timings.items() if name not in failures}
    fastest = {}
    for name in sorted(finished.keys() - {OURS}, key=lambda name: finished[name].median):
        fastest[jobs[name][0]] = name
    ours = finished[OURS]
    result = {
        "preset": preset,
        "batch_size": batch,
        "dropout": dropout,
        "precision": precision.name,
        "flops_per_token": flops_per_token(cfg, cfg.context_length),
        "peak_flops_per_second": known_peak(precision) or max(limits.values()),
        "timings": {name: timing.as_json() for name, timing in finished.items()},
        "failures": failures,
        "against": {
            group: {
                "peer": name,
                "speed": ours.median / finished[name].median,
                "by_round": [
                    a / b for a, b in zip(ours.medians, finished[name].medians, strict=True)
                ],
                "memory": ours.peak_memory_bytes / finished[name].peak_memory_bytes,
            }
            for group, name in fastest.items()
        },
        "model_flops_per_second": ours.median * flops_per_token(cfg, cfg.context_length),
        "matmul_flops_per_second": limits,
    }
    result["report"] = _describe(result, finished)
    print(result["report"], flush=True)
    return result


def stand_in_tokenizer() -> str:
    """GPT-2's number of tokens, without its download. Which they are makes no step faster."""
    folder, vocab = cache_folder("benchmark-tokenizer-v1"), dict(load_tokenizer("bytes").vocab)
    letters = [letter for letter in vocab if len(letter) == 1]
    pairs = list(islice(product(letters, letters), 50257 - len(vocab)))
    vocab |= {a + b: token for token, (a, b) in enumerate(pairs, start=len(vocab))}
    write_text(folder / "vocab.json", json.dumps(vocab))
    write_text(folder / "merges.txt", "\n".join(["#version: 0.2", *map(" ".join, pairs)]))
    return str(folder)


def _with_error(ratios: list[float]) -> str:
    if len(ratios) < 2:
        return ""
    error = statistics.stdev(ratios) / math.sqrt(len(ratios))
    return (
        f" (round by round {statistics.fmean(ratios):.2f}x, with a standard error of {error:.2f})"
    )


def _describe(result: dict, timings: dict[str, Timings]) -> str:
    rows = [
        (
            name,
            timing.speed_text(),
            f"{timing.median * result['flops_per_token'] / result['peak_flops_per_second']:.0%}",
            gigabytes(timing.peak_memory_bytes),
        )
        for name, timing in timings.items()
    ]
    lines = [
        "",
        "{preset}, batch {batch_size}, dropout {dropout}, {precision}".format(**result),
        "",
    ]
    lines += [table(("Contestant", "Tokens/s (range of rounds)", "MFU", "Peak memory"), rows), ""]
    lines += [
        f"MFU is of {result['peak_flops_per_second'] / 1e12:.3g} TFLOP/s: "
        "the card's peak if it is known, else the best matmul seen."
    ]
    lines += [f"{name} did not run: {why}" for name, why in result["failures"].items()]
    lines += [
        f"Against the fastest peer {group} ({ratio['peer']}): "
        f"{ratio['speed']:.2f}x the speed{_with_error(ratio['by_round'])} "
        f"in {ratio['memory']:.2f}x the memory"
        for group, ratio in result["against"].items()
    ]
    achieved = result["model_flops_per_second"]
    lines += [
        f"Model FLOP rate {achieved / 1e9:,.0f} GFLOP/s: {achieved / limit:.0%} of "
        f"{library}'s large-matmul rate, {limit / 1e9:,.0f}"
        for library, limit in result["matmul_flops_per_second"].items()
    ]
    return "\n".join(lines)
