"""Time two programs against each other on a machine whose speed drifts.

Whole runs, one after the other, can differ by a third for no reason of their own. So both programs
stay alive, and take short turns. Neighbouring turns meet nearly the same machine, and the ratio of
their speeds leaves the drift out.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import torch

from common.commands.launcher import command, last_words
from common.formats.metrics import read_metrics
from common.measure.memory import gigabytes
from common.measure.ratio import RESOLUTION, Ratio, paired_ratio
from common.measure.timing import timed
from common.support.errors import UserError

from ..launch import ROOT, TIMING_ONLY, Timings, median_and_range, running, titled_table
from ..peer import Job
from .contestant import REPLY, wait_until_idle

AIM = 0.03  # While time is plentiful we go on to this narrower interval, so that two runs agree.
FEWEST_PAIRS = 12  # With fewer, a few turns that agree by luck could end the measurement.
FEWEST_PAIRS_AT_THE_CAP = 6
TURN_SECONDS, MOST_SECONDS = 0.1, 180


@dataclass
class Player:
    """Anything that can take a turn."""

    work: float  # what a step gets done, such as its tokens
    steps: int = field(default=1, init=False)  # in a turn
    timings: Timings = field(default_factory=Timings, init=False)

    def run(self, steps: int) -> float:
        """Take so many steps, and return their seconds."""
        raise NotImplementedError

    def warm_up(self, steps: int | None = None) -> None:
        """Take a step off the clock, and settle the steps in a turn: those given, or enough."""
        seconds = self.run(1)
        if not steps and seconds < 10 * TURN_SECONDS:  # A first step is often a slow one.
            seconds = self.run(1)
        self.steps = steps or max(round(TURN_SECONDS / seconds), 1)

    def take_turn(self) -> float:
        """Returns the work done in a second."""
        return self.steps * self.work / self.run(self.steps)


@dataclass
class Call(Player):
    """A function of this process. Each step calls it once."""

    function: Callable[[], Any]
    device: torch.device
    result: Any = None  # of the latest call

    def run(self, steps: int) -> float:
        def call() -> None:
            self.result = self.function()

        seconds = steps * timed(call, self.device, steps)
        wait_until_idle()
        return seconds


@dataclass
class Contestant(Player):
    """A process that takes steps when it is told to. contestant.py is its end of the pipes."""

    process: Popen
    folder: Path

    def run(self, steps: int) -> float:
        return self._ask(steps=steps)["seconds"]

    def count(self, as_if_compiled: bool = False) -> dict:
        """Take one step, and return its FLOPs, bytes and kernels. Only our scripts can."""
        return self._ask(steps=1, count=True, as_if_compiled=as_if_compiled)["counts"]

    def losses(self) -> list[float]:
        lines = read_metrics(self.folder / "run")
        return [line["train_loss"] for line in lines if "train_loss" in line]

    def _ask(self, **order: int) -> dict:
        with suppress(OSError):  # If it has died, the missing reply will say why.
            print(json.dumps(order), file=self.process.stdin, flush=True)
        for line in self.process.stdout or ():
            if line.startswith(REPLY):
                reply = json.loads(line.removeprefix(REPLY))
                self.timings.peak_memory_bytes = reply["peak_memory_bytes"]
                self.timings.compile_seconds = reply["compile_seconds"]
                return reply
        status = self.process.wait()
        raise UserError(last_words((self.folder / "errors").read_text("utf-8", "replace"), status))


@contextmanager
def _started(words: Sequence[object], work: float) -> Iterator[Contestant]:
    """If this process is killed outright, the contestant finds its pipe closed and leaves."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        line, log = [*words, "--out", Path(folder, "run")], Path(folder, "errors")
        with running(line, log, stdin=PIPE, stdout=PIPE, errors="replace") as process:
            yield Contestant(work, process, Path(folder))


def started_peer(job: Job, work: float) -> AbstractContextManager[Contestant]:
    return _started([*command(ROOT / "bench" / "peer.py"), json.dumps(asdict(job))], work)


def started_script(
    script: Path, flags: Sequence[object], work: float, ranks: int = 1
) -> AbstractContextManager[Contestant]:
    """One of the chapter's scripts. It never runs out of steps, unless the flags have `--steps`."""
    driver = command(Path(__file__).resolve().with_name("contestant.py"), ranks)
    return _started([*driver, script.stem, *TIMING_ONLY, "--steps", 100_000, *flags], work)


def take_turns(
    ours: Player,
    theirs: Player,
    seconds: float = MOST_SECONDS,
    rounds: int | None = None,
    others: Sequence[Player] = (),
) -> Ratio:
    """Go on until the ratio is known well enough, or for `seconds`; or else for exactly `rounds`.

    A round is A B B A, which makes two pairs and lets a steady drift favour neither.
    """
    players, pairs, start = [*others, ours, theirs], 0, time.monotonic()
    while True:
        speeds = [(player, player.take_turn()) for player in (*players, *reversed(players))]
        for player, speed in speeds:  # A round in which a player fails counts for nobody.
            player.timings.rounds.append([speed])
        pairs += 2
        ratio = paired_ratio(ours.timings.medians[-pairs:], theirs.timings.medians[-pairs:])
        used = (time.monotonic() - start) / seconds
        if pairs == 2 * rounds if rounds else is_enough(ratio, used):
            return ratio


def is_enough(ratio: Ratio, share_of_time_used: float) -> bool:
    if share_of_time_used >= 1:
        return ratio.pairs >= FEWEST_PAIRS_AT_THE_CAP
    wanted = AIM if share_of_time_used < 0.1 else RESOLUTION
    return ratio.pairs >= FEWEST_PAIRS and ratio.is_within(wanted)


def unresolved_note(names: Sequence[str], seconds: float, rounds: int | None) -> list[str]:
    limit = f"--rounds {rounds} was over" if rounds else f"The time cap of {seconds:g} s was hit"
    remedy = "leave out --rounds" if rounds else "allow more --seconds"
    text = f"{limit} before the interval was within {RESOLUTION:.0%} for: {'; '.join(names)}."
    return [f"{text} Close other programs, or {remedy}."] if names else []


def outcome(ours: Timings, theirs: Timings) -> dict:
    """Each peer runs in other minutes, so it is compared only with our latest turns."""
    speeds = ours.medians[-len(theirs.rounds) :], theirs.medians
    by_round = [a / b for a, b in zip(*speeds, strict=True)]
    result: dict = {"speed": by_round[0], "low": None, "high": None, "pairs": len(by_round)}
    if len(by_round) > 1:
        ratio = paired_ratio(*speeds)
        result.update(speed=ratio.gain, low=ratio.low, high=ratio.high, resolved=ratio.is_within())
    if theirs.peak_memory_bytes:  # Two functions of one process have no peaks of their own.
        peaks = ours.peak_memory_bytes, theirs.peak_memory_bytes
        result.update(peak_memory_bytes=peaks, memory=peaks[0] / peaks[1])
    return result | {"by_round": by_round, "ours": speeds[0], "theirs": speeds[1]}


def gain_text(result: dict) -> str:
    interval = " ({low:.2f} to {high:.2f})" if result["low"] else ""
    return ("{speed:.2f}x" + interval).format(**result)


def outcome_table(title: str, unit: str, by_peer: dict[str, dict]) -> str:
    rows = []
    for name, result in by_peer.items():
        style = ",.0f" if max(result["ours"]) > 100 else ".2f"
        speeds = [median_and_range(result[side], style) for side in ("ours", "theirs")]
        peaks = " against ".join(map(gigabytes, result.get("peak_memory_bytes", ())))
        rows.append((name, *speeds, peaks or "not measured", gain_text(result)))
    header = "Peer", f"Our {unit}/s (range)", "The peer's", "Peak memory", "Speed (95% interval)"
    return titled_table(title, header, rows)


def against_transformers(title: str, unit: str, ours: Call, peer: Call, rounds: int | None) -> dict:
    take_turns(ours, peer, rounds=rounds)
    result = outcome(ours.timings, peer.timings)
    print(outcome_table(title, unit, {"transformers": result}), flush=True)
    return result
