"""Time two programs against each other on a machine whose speed drifts.

Whole runs, one after the other, can differ by a third for no reason of their own. So each program
stays alive in a process of its own, and they take short turns. Neighbouring turns meet nearly the
same machine, and the ratio of their speeds leaves the drift out. contestant.py is the other end.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from common.formats.metrics import read_metrics
from common.measure.ratio import RESOLUTION, Ratio, paired_ratio
from common.support.errors import UserError

from ..launch import ROOT, TIMING_ONLY, Timings, command, kill_with_children, last_words
from .contestant import REPLY

AIM = 0.03  # While time is plentiful we go on to this narrower interval, so that two runs agree.
FEWEST_PAIRS = 12  # With fewer, a few turns that agree by luck could end the measurement.
FEWEST_PAIRS_AT_THE_CAP = 6
TURN_SECONDS = 0.1
ENDLESS = ("--steps", "100000")  # No measurement takes so many.


class Player:
    """Anything that can take a turn. `work` is what a step gets done, such as its tokens."""

    def __init__(self, work: float) -> None:
        self.work, self.steps, self.timings = work, 1, Timings()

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


class Contestant(Player):
    """A process that has set itself up once, and takes steps when it is told to."""

    def __init__(self, process: subprocess.Popen, folder: Path, work: float) -> None:
        super().__init__(work)
        self.process, self.folder, self.is_ready = process, folder, False

    def wait_until_ready(self) -> None:
        if not self.is_ready:
            self.timings.compile_seconds, self.is_ready = self._reply()["compile_seconds"], True

    def run(self, steps: int) -> float:
        return self._ask({"steps": steps})["seconds"]

    def count(self, as_if_compiled: bool = False) -> dict:
        """Take one step, and return its FLOPs, bytes and kernels. Only our scripts can."""
        return self._ask({"steps": 1, "count": True, "as_if_compiled": as_if_compiled})["counts"]

    def losses(self) -> list[float]:
        lines = read_metrics(self.folder / "run")
        return [line["train_loss"] for line in lines if "train_loss" in line]

    def _ask(self, order: dict) -> dict:
        self.wait_until_ready()
        assert self.process.stdin
        with suppress(OSError):  # If it has died, the missing reply will say why.
            self.process.stdin.write(json.dumps(order).encode() + b"\n")
            self.process.stdin.flush()
        return self._reply()

    def _reply(self) -> dict:
        for line in self.process.stdout or ():
            if line.startswith(REPLY.encode()):
                reply = json.loads(line[len(REPLY) :])
                self.timings.peak_memory_bytes = reply["peak_memory_bytes"]
                return reply
        status = self.process.wait()
        raise UserError(last_words((self.folder / "errors").read_text("utf-8", "replace"), status))


@contextmanager
def started(words: Sequence[object], work: float, out_flag: bool = False) -> Iterator[Contestant]:
    """Start a contestant, and end it and its children whatever happens. If this process is killed
    outright, the contestant finds its pipe closed and leaves by itself."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder, pipe = Path(name), subprocess.PIPE
        words = [*words, "--out", folder / "run"] if out_flag else words
        with (folder / "errors").open("wb") as errors:
            process = subprocess.Popen([*map(str, words)], stdin=pipe, stdout=pipe, stderr=errors)
        try:
            yield Contestant(process, folder, work)
        finally:
            kill_with_children(process)
            process.communicate()


@contextmanager
def started_script(
    script: Path, flags: Sequence[object], work: float, ranks: int = 1
) -> Iterator[Contestant]:
    """One of the chapter's scripts as a contestant. A `--steps` among the flags overrules ours."""
    driver = command(ROOT / "bench" / "paired" / "script_in_turns.py", ranks)
    with started([*driver, script.stem, *TIMING_ONLY, *ENDLESS, *flags], work, True) as contestant:
        yield contestant


def take_turns(
    ours: Player,
    theirs: Player,
    seconds: float,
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
    text = (
        f"{limit} before the interval was within {RESOLUTION:.0%} for: {'; '.join(names)}. "
        f"Close other programs, or {remedy}."
    )
    return [text] if names else []
