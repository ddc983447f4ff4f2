"""Tokens a second of 01 beside the peers: same shape, batch, dropout, precision and threads."""

import json
import statistics
from argparse import Namespace
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from itertools import islice, product

import torch

from common.config import PRESETS, ModelConfig
from common.measure.flops import flops_per_token, known_peak
from common.measure.probe import matmul_in
from common.planning.speedups import COMPILE_FROM_FLOPS, default_speedups
from common.precision import Precision
from common.support.errors import UserError
from common.support.storage import cache_folder, cache_lock, write_text
from common.text.tokenizer import load_tokenizer

from .launch import TUNED, Timings, progress
from .paired import turns
from .paired.turns import MOST_SECONDS, Call, gain_text, outcome, outcome_table, take_turns
from .peer import Job

OURS = "gptspeed 01"
PEER_BATCHES = 100  # of random tokens, which a peer goes through again and again
BOOKS_BEST = "book, pure bf16, compiled"
GROUPS = "as shipped", "tuned", "tuned, with our allocator", "eager, with our allocator and oneDNN"


def require_peers(*others: str) -> None:
    if not all(map(find_spec, ("transformers", "llms_from_scratch", *others))):
        raise UserError(
            f"The benchmark needs its peers: pip install {' '.join(['transformers', *others])} && "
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
        jobs[BOOKS_BEST] = "the book's optimised recipe", recipe
    return jobs


def chosen_jobs(base: Job, precision: Precision, args: Namespace) -> dict[str, tuple[str, Job]]:
    jobs = peer_jobs(base, precision)
    jobs = {name: job for name, job in jobs.items() if not (args.no_onednn and job[1].onednn)}
    names = [name for name in jobs if any(words in name for words in args.peers or [""])]
    if args.quick and not args.peers:
        names = [BOOKS_BEST if BOOKS_BEST in jobs else "book, eager", "transformers, eager"]
    if not names:
        raise UserError(f"--peers names none of the peers here. Choose from: {'; '.join(jobs)}.")
    return {name: jobs[name] for name in names}


def large_matmul(precision: Precision, device: torch.device, onednn: bool) -> Call:
    """No step can beat its FLOP rate. It takes turns with the others, to meet the same machine."""
    for size in (512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, device=device).to(precision.dtype)
        matmul = Call(2 * size**3, partial(matmul_in(precision, onednn), matrix, matrix.T), device)
        if min(matmul.run(1), matmul.run(1)) > 0.02:  # the first call also builds its kernel
            break
    matmul.warm_up()
    return matmul


def compare(
    preset: str, dropout: float, args: Namespace, precision: Precision, device: torch.device
) -> dict:
    # A caller from release 0.1 knows none of these three flags.
    args = Namespace(**{"quick": False, "no_onednn": False, "seconds": None} | vars(args))
    size, seconds = PRESETS[preset], args.seconds or (30 if args.quick else MOST_SECONDS)
    batch = args.batch_size or (8 if precision.hardware.is_gpu or size.context_length < 1024 else 1)
    shape = size.context_length, size.emb_dim, size.n_heads, size.n_layers
    cfg, tokens = ModelConfig(50257, *shape, drop_rate=dropout), batch * size.context_length
    base = Job("book", "eager", asdict(cfg), batch, PEER_BATCHES, str(device), precision.name)
    jobs = chosen_jobs(base, precision, args)
    flags = ["--preset", preset, "--dropout", dropout, "--device", device]
    flags += ["--batch-size", batch, "--micro-batch-size", batch, "--precision", precision.name]
    flags += ["--compile"] if default_speedups(precision, COMPILE_FROM_FLOPS).compile else []
    flags += ["--no-onednn"] if args.no_onednn else []
    flags += ["--tokenizer", stand_in_tokenizer()] if args.quick else []
    matmuls = {"torch.mm": large_matmul(precision, device, onednn=False)}
    if default_speedups(precision).onednn and not args.no_onednn:
        matmuls["oneDNN"] = large_matmul(precision, device, onednn=True)

    title = f"{preset}, batch {batch}, dropout {dropout}, {precision.name}"
    timings, peers, failures = {}, {}, {}
    with turns.started_script(TUNED, flags, tokens) as ours:  # It stays, as peers come and go.
        for name, (_, job) in jobs.items():
            progress(f"{title}: {name}")
            try:
                with turns.started_peer(job, tokens) as peer:
                    for side in (peer, ours):  # On the first occasion, both start up together.
                        side.warm_up(args.steps)
                    ratio = take_turns(ours, peer, seconds, args.rounds, [*matmuls.values()])
            except UserError as error:
                if ours.process.poll() is not None:
                    raise
                failures[name] = str(error)
                continue
            progress(f"  {ratio} from {ratio.pairs} pairs of turns")
            timings[name], peers[name] = peer.timings.as_json(), outcome(ours.timings, peer.timings)
            peers[name]["our_tokens_per_second"] = statistics.median(peers[name]["ours"])
    lines = [f"{name} did not run: {why}" for name, why in failures.items()]
    if not peers:
        raise UserError(" ".join(lines))

    slowest_first = sorted(peers, key=lambda name: -peers[name]["speed"])
    against = {jobs[name][0]: {"peer": name} | peers[name] for name in slowest_first}
    for group, fastest in against.items():
        gains = f"{gain_text(fastest)} the speed, in {fastest['memory']:.2f}x the memory"
        lines.append(f"Against the fastest peer {group} ({fastest['peer']}): {gains}")
    flop_rates, about_them = _flop_rates(ours.timings, cfg, matmuls, precision)
    unresolved = [name for name in peers if not peers[name]["resolved"]]
    lines += about_them + turns.unresolved_note(unresolved, seconds, args.rounds)
    print(report := "\n".join([outcome_table(title, "tokens", peers), *lines]), flush=True)
    result = {"preset": preset, "batch_size": batch, "dropout": dropout, **flop_rates}
    result |= {"precision": precision.name, "timings": {OURS: ours.timings.as_json()} | timings}
    return result | {"failures": failures, "peers": peers, "against": against, "report": report}


def _flop_rates(
    ours: Timings, cfg: ModelConfig, matmuls: dict[str, Call], precision: Precision
) -> tuple[dict, list[str]]:
    """01's FLOPs a second beside the limits: as figures, and as sentences."""
    flops = flops_per_token(cfg, cfg.context_length)
    rates = Timings([[flops * speed] for speed in ours.medians])
    limits = {library: matmul.timings.median for library, matmul in matmuls.items()}
    shares = {library: outcome(rates, matmul.timings) for library, matmul in matmuls.items()}
    peak = known_peak(precision) or max(limits.values())
    whose = "the card's peak" if known_peak(precision) else "the fastest matmul's rate"
    lines = [f"01's MFU is {rates.median / peak:.0%} of {whose}, {peak / 1e12:.3g} TFLOP/s."]
    for library, share in shares.items():
        lines.append(f"01's FLOP rate is {gain_text(share)} that of {library}'s large matmul.")
    figures: dict = {"flops_per_token": flops, "model_flops_per_second": rates.median}
    figures |= {"peak_flops_per_second": peak, "matmul_flops_per_second": limits}
    return figures | {"share_of_matmul_rate": shares}, lines


def stand_in_tokenizer(size: int = 50257) -> str:
    """GPT-2's number of tokens, without its download. Which they are makes no step faster."""
    vocab = dict(load_tokenizer("bytes").vocab)
    letters = [letter for letter in vocab if len(letter) == 1]
    pairs = list(islice(product(letters, letters), size - len(vocab)))
    vocab |= {a + b: token for token, (a, b) in enumerate(pairs, start=len(vocab))}
    folder = cache_folder(f"benchmark-tokenizer-{size}-v1")
    with cache_lock(folder / "vocab.json"):
        write_text(folder / "vocab.json", json.dumps(vocab))
        write_text(folder / "merges.txt", "\n".join(["#version: 0.2", *map(" ".join, pairs)]))
    return str(folder)
