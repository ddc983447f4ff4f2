"""Tokens a second of 01 beside the peers: same shape, batch, dropout, precision and threads."""

import json
import statistics
from argparse import Namespace
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import islice, product

import torch

from common.config import PRESETS, ModelConfig
from common.measure.flops import flops_per_token, known_peak
from common.measure.memory import gigabytes
from common.measure.probe import matmul_in
from common.measure.ratio import Ratio, paired_ratio
from common.measure.timing import now
from common.planning.speedups import COMPILE_FROM_FLOPS, default_speedups
from common.precision import Precision
from common.support.errors import UserError
from common.support.storage import cache_folder, cache_lock, write_text
from common.text.tokenizer import load_tokenizer

from .launch import ROOT, TUNED, Timings, command, progress, table
from .paired.contestant import wait_until_idle
from .paired.turns import Player, started, started_script, take_turns, unresolved_note
from .peer import Job

OURS = "gptspeed 01"
SECONDS = 180  # the most for the turns against one peer
PEER_BATCHES = 100  # of random tokens, which a peer goes through again and again
RATIO = "{speed:.2f}x ({low:.2f} to {high:.2f})"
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
    if precision.name == "bf16":
        recipe = replace(base, mode="pure-bf16", model=base.model | {"vocab_size": 50304})
        jobs["book, pure bf16, compiled"] = "the book's optimised recipe", recipe
    return jobs


class Matmul(Player):
    """A large square matmul. It takes its turns with the others, so it meets the same machine."""

    def __init__(self, precision: Precision, device: torch.device, onednn: bool) -> None:
        self.multiply, self.device = matmul_in(precision, onednn), device
        for size in (512, 1024, 2048, 4096, 8192):
            self.matrix = torch.randn(size, size, device=device).to(precision.dtype)
            if min(self.run(1), self.run(1)) > 0.02:  # the first call also builds its kernel
                break
        super().__init__(work=2 * size**3)
        self.warm_up()

    def run(self, steps: int) -> float:
        start = now(self.device)
        for _ in range(steps):
            self.multiply(self.matrix, self.matrix.T)
        seconds = now(self.device) - start
        wait_until_idle()
        return seconds


def compare(
    preset: str, dropout: float, args: Namespace, precision: Precision, device: torch.device
) -> dict:
    size, gpu = PRESETS[preset], precision.hardware.is_gpu
    batch = args.batch_size or (8 if gpu or size.context_length < 1024 else 1)
    quick, no_onednn = getattr(args, "quick", False), getattr(args, "no_onednn", False)
    shape = size.context_length, size.emb_dim, size.n_heads, size.n_layers
    cfg = ModelConfig(50257, *shape, drop_rate=dropout)
    base = Job("book", "eager", asdict(cfg), batch, PEER_BATCHES, str(device), precision.name)
    jobs = {
        n: job for n, job in peer_jobs(base, precision).items() if not (no_onednn and job[1].onednn)
    }
    if quick and not args.peers:
        own = "book, pure bf16, compiled"  # where the card can; else the book's model as it is
        jobs = {n: jobs[n] for n in (own if own in jobs else "book, eager", "transformers, eager")}
    named = [n for n in jobs if not args.peers or any(words in n for words in args.peers)]
    if not named:
        raise UserError(f"--peers names none of the peers here. Choose from: {'; '.join(jobs)}.")
    flags = ["--preset", preset, "--dropout", dropout, "--device", device]
    flags += ["--batch-size", batch, "--micro-batch-size", batch, "--precision", precision.name]
    flags += ["--compile"] if default_speedups(precision, COMPILE_FROM_FLOPS).compile else []
    flags += ["--no-onednn"] if no_onednn else []
    flags += ["--tokenizer", stand_in_tokenizer()] if quick else []

    matmuls = {"torch.mm": Matmul(precision, device, onednn=False)}
    if default_speedups(precision).onednn and not no_onednn:
        matmuls["oneDNN"] = Matmul(precision, device, onednn=True)
    tokens, seconds = batch * cfg.context_length, getattr(args, "seconds", None) or SECONDS
    timings, failures = {}, {}
    peers: dict[str, dict] = {}
    with started_script(TUNED, flags, tokens) as ours:  # it stays, while the peers come and go
        for name in named:
            progress(f"{preset}, dropout {dropout}, {precision.name}: {name}")
            words = [*command(ROOT / "bench" / "peer.py"), json.dumps(asdict(jobs[name][1]))]
            try:
                with started([*words, "--turns"], tokens) as peer:
                    for side in (peer, ours):  # On the first occasion, both start up together.
                        side.warm_up(args.steps)
                    ratio = take_turns(ours, peer, seconds, args.rounds, [*matmuls.values()])
            except UserError as error:
                if ours.process.poll() is not None:
                    raise
                failures[name] = str(error)
                continue
            progress(f"  {ratio} from {ratio.pairs} pairs of turns")
            timings[name] = peer.timings
            our_turns = ours.timings.medians[-ratio.pairs :]
            pairs = zip(our_turns, peer.timings.medians, strict=True)
            peers[name] = _as_json(ratio) | {
                "our_tokens_per_second": statistics.median(our_turns),
                "by_round": [a / b for a, b in pairs],
                "memory": ours.timings.peak_memory_bytes / peer.timings.peak_memory_bytes,
            }
    if not peers:
        raise UserError(" ".join(f"{name} did not run: {why}" for name, why in failures.items()))

    timings = {OURS: ours.timings} | timings
    per_token = flops_per_token(cfg, cfg.context_length)
    our_rates = [per_token * speed for speed in ours.timings.medians]
    limits = {library: matmul.timings.median for library, matmul in matmuls.items()}
    slowest_first = sorted(peers, key=lambda name: -peers[name]["speed"])
    result = {
        "preset": preset,
        "batch_size": batch,
        "dropout": dropout,
        "precision": precision.name,
        "flops_per_token": per_token,
        "peak_flops_per_second": known_peak(precision) or max(limits.values()),
        "timings": {name: timing.as_json() for name, timing in timings.items()},
        "failures": failures,
        "peers": peers,
        "against": {jobs[name][0]: {"peer": name} | peers[name] for name in slowest_first},
        "model_flops_per_second": ours.timings.median * per_token,
        "matmul_flops_per_second": limits,
        "share_of_matmul_rate": {
            library: _as_json(paired_ratio(our_rates, matmul.timings.medians))
            for library, matmul in matmuls.items()
        },
    }
    unresolved = [name for name, ratio in peers.items() if not ratio["resolved"]]
    notes = unresolved_note(unresolved, seconds, args.rounds)
    result["report"] = "\n".join([_describe(result, timings), *notes])
    print(result["report"], flush=True)
    return result


def stand_in_tokenizer(size: int = 50257) -> str:
    """GPT-2's number of tokens, without its download. Which they are makes no step faster."""
    folder, vocab = (
        cache_folder(f"benchmark-tokenizer-{size}-v1"),
        dict(load_tokenizer("bytes").vocab),
    )
    letters = [letter for letter in vocab if len(letter) == 1]
    pairs = list(islice(product(letters, letters), size - len(vocab)))
    vocab |= {a + b: token for token, (a, b) in enumerate(pairs, start=len(vocab))}
    with cache_lock(folder / "vocab.json"):
        write_text(folder / "vocab.json", json.dumps(vocab))
        write_text(folder / "merges.txt", "\n".join(["#version: 0.2", *map(" ".join, pairs)]))
    return str(folder)


def _as_json(ratio: Ratio) -> dict:
    interval = {"low": ratio.low, "high": ratio.high, "resolved": ratio.is_within()}
    return {"speed": ratio.gain, **interval, "pairs": ratio.pairs}


def _describe(result: dict, timings: dict[str, Timings]) -> str:
    # Each peer runs in other minutes, so its speed can be compared only with 01's in those.
    rows = [
        (
            name,
            timing.speed_text(),
            f"{result['peers'][name]['our_tokens_per_second']:,.0f}" if name != OURS else "",
            gigabytes(timing.peak_memory_bytes),
            RATIO.format(**result["peers"][name]) if name != OURS else "",
        )
        for name, timing in timings.items()
    ]
    lines = [
        "",
        "{preset}, batch {batch_size}, dropout {dropout}, {precision}".format(**result),
        "",
    ]
    header = ("Contestant", "Tokens/s (range of turns)", "01 in those turns", "Peak memory")
    lines += [table((*header, "01's speed (95% interval)"), rows), ""]
    peak = result["peak_flops_per_second"]
    lines += [
        f"01's MFU is {result['model_flops_per_second'] / peak:.0%} of {peak / 1e12:.3g} TFLOP/s: "
        "the card's peak if it is known, else the rate of the fastest matmul."
    ]
    lines += [f"{name} did not run: {why}" for name, why in result["failures"].items()]
    lines += [
        f"Against the fastest peer {group} ({ratio['peer']}): "
        f"{RATIO.format(**ratio)} the speed, "
        f"in {ratio['memory']:.2f}x the memory"
        for group, ratio in result["against"].items()
    ]
    lines += [
        f"Model FLOP rate {result['model_flops_per_second'] / 1e9:,.0f} GFLOP/s: "
        f"{share['speed']:.0%} ({share['low']:.0%} to {share['high']:.0%}) of {library}'s "
        "large-matmul rate in the same turns, "
        f"{result['matmul_flops_per_second'][library] / 1e9:,.0f}"
        for library, share in result["share_of_matmul_rate"].items()
    ]
    return "\n".join(lines)
