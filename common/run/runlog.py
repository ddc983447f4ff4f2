"""Everything around the update: when to log, evaluate, save and stop.

A Run only observes. It changes no weight and no setting, and is the same on one rank as on many.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from ..config import RunConfig
from ..distributed import World
from ..formats.metrics import DIVERGENCE, FORMAT_VERSION, SUMMARY
from ..measure.audit import Audit
from ..measure.causality import find_leak
from ..measure.profiling import StepProfiler
from ..model import GPTModel
from ..planning.memory import divisors, smaller_batch_advice
from ..planning.resume import repeating_flags
from ..support.errors import UserError, is_out_of_memory
from ..support.old_names import old_names
from ..support.shards import is_sharded, whole
from .evaluation import score_halves, score_model, uncompiled, whole_model
from .signals import StopRequest, resume_command
from .state import Diverged, RunState
from .summary import LEAK, close_run

SAVE_SECONDS = 300
READ_SECONDS = 1.0  # reading a loss makes Python wait for the GPU, so it is done this seldom
PATIENCE = 50  # steps in which a spike in the loss may still pass
LAST_RESORTS = "Use 01's --activation-checkpointing, or a smaller --preset or --context-length."


class Run(RunState):
    audit: Audit  # the dtypes of a pass, which the warm-up measures

    def __enter__(self) -> "Run":
        self.seconds_at: dict[int, float] = {}  # of training, at the steps where --minutes looked
        self._unread: list[tuple[int, float, Tensor]] = []  # steps' numbers, still on the device
        self._in_a_step, self._leak = False, ""
        self.stop = StopRequest(self.world.is_main, owns_process=not self.options.from_python)
        self.until_the_end.callback(self.stop.close)
        command = resume_command(self.path, has_out=bool(self.options.out))
        keywords = f" To continue, pass out={str(self.path)!r} and resume=True."
        self._how_to_resume = keywords if self.options.from_python else f" To continue:\n{command}"
        if self.world.is_main:
            (self.path / DIVERGENCE).unlink(missing_ok=True)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        with self.until_the_end:
            if error is None:
                self._finish()
            elif isinstance(error, Exception) and not isinstance(error, Diverged):
                self._save_after_an_error()
            if error and is_out_of_memory(error):
                smaller = divisors(self.cfg.micro_batch_size)[:-1]
                advice = smaller_batch_advice(smaller[-1]) if smaller else LAST_RESORTS
                raise UserError(f"Out of memory. {advice} {self._what_is_kept()}") from error

    def record(self, cfg: RunConfig) -> RunConfig:
        """Note the settings that the script uses from now on, so that those are what is stored."""
        if cfg != self.plan.cfg:
            self.plan, self.cfg, self.progress.steps = replace(self.plan, cfg=cfg), cfg, cfg.steps
            with self.clock.aside("saving"):
                self.folder.write_config(repeating_flags(cfg, self.options))
        return cfg

    def steps(self) -> Iterator[int]:
        """The steps that are left, counting from 1."""
        if self.step:
            self.progress.say(f"Resuming after step {self.step} of {self.cfg.steps}.")
        with self.clock.aside("evaluating"):
            self._judge_weights()  # later weights are measured against these
        self._evaluate_if_due()  # before any training, or if the last run died in it
        latest, profiler = self._evaluation_of_this_step(), None
        if self.step < self.cfg.steps and latest.get("format_version") == 1:  # 0.1 kept no best
            self._keep_if_best(whole_model(self.plan, self.model), latest["val_loss"])
        if self.world.is_main and not self._is_over():
            (self.path / SUMMARY).unlink(missing_ok=True)  # that of a run being extended
            if self.options.profile:
                profiler = StepProfiler(self.step + 1, self.cfg.steps, self.world.device)
        self.clock.restart()
        for step in count(self.step + 1):
            if step > self.cfg.steps or self._is_over():
                break
            if profiler and step == profiler.first:
                with self.clock.aside("profiling"):
                    profiler.start()
            self._in_a_step = True
            yield step
            if profiler and step == profiler.last:
                with self.clock.aside("profiling"):
                    self.progress.say(profiler.finish(self.path / "trace.json"))

    def end_step(self, loss: Tensor, grad_norm: Tensor | None = None) -> None:
        """Log this rank's mean loss; then save, evaluate or stop if it is time."""
        self.step, self._in_a_step, cfg = self.step + 1, False, self.cfg
        loss, lr = loss.detach().float(), self.optimizer.param_groups[0]["lr"]
        norm = loss * math.nan if grad_norm is None else whole(grad_norm).float()
        scale = self.scaler.scale(torch.ones_like(loss)) if self.scaler else loss
        self._unread.append((self.step, lr, torch.stack([loss, norm, scale])))

        overdue = cfg.save_every is None and time.monotonic() - self._saved_at > SAVE_SECONDS
        readable = loss.is_cpu or self.clock.since_lap() > READ_SECONDS
        readable |= not self.clock.laps or self._is_due(cfg.steps // 5)  # for a short run
        stop, overdue, readable = self._vote(self.stop.pending(), overdue, readable)
        save = stop or overdue or self._is_due(cfg.save_every)
        keep = cfg.keep_every and self.step % cfg.keep_every == 0
        if readable or save or keep or self._is_due(cfg.eval_every):
            self._read_losses()
        if keep:  # before the checkpoint, after which this step would not run again
            with self.clock.aside("saving"):
                self._snapshot(f"step-{self.step}.pt")
        if stop:
            self._save_and_leave()
        if save:  # first: a failure in evaluation must not cost the weights
            self._save(last_chance=self.step == cfg.steps)
        self._evaluate_if_due()

    def warm_up(self, forward: Callable) -> None:
        """For copies of the scripts up to release 0.4, as is keep_to_minutes."""
        old_names("runlog")("apply_decisions")(self, forward)

    def keep_to_minutes(self) -> RunConfig:
        return self.cfg

    def _vote(self, *wishes: object) -> list[bool]:
        """Signals and clocks differ by rank, so the ranks vote, and all act at the same moment."""
        return self.world.sum(torch.tensor([bool(wish) for wish in wishes]).long()).bool().tolist()

    def _is_due(self, every: int | None) -> bool:
        return self.step == self.cfg.steps or bool(every and self.step % every == 0)

    def _evaluation_of_this_step(self) -> dict:
        return next((line for line in self.evaluations[-1:] if line["step"] == self.step), {})

    def _is_over(self) -> bool:
        latest, target = self._evaluation_of_this_step(), self.cfg.target_loss
        reached_target = target and latest and self.step and latest["val_loss"] <= target
        return self.step >= self.cfg.steps or bool(reached_target)

    def _read_losses(self) -> None:
        """Log the steps since the last reading, with their numbers averaged over the ranks."""
        if not self._unread:
            return
        steps, rates, numbers = zip(*self._unread, strict=True)
        values = self.world.sum(torch.stack(numbers).cpu().double()) / self.world.size
        self._unread, tokens_up_to = [], self.plan.data.tokens_up_to
        self.clock.lap(-tokens_up_to(steps[0] - 1) + tokens_up_to(steps[-1]))
        speed = self.clock.laps[-1][0] / self.clock.laps[-1][1]
        lines: list[dict] = []
        for step, lr, (loss, norm, scale) in zip(steps, rates, values.tolist(), strict=True):
            if not math.isfinite(loss):
                self.folder.log(lines)
                raise self._diverged(f"The loss is not finite ({loss}) at step {step}")
            line = {"step": step, "tokens": tokens_up_to(step), "train_loss": loss, "lr": lr}
            line |= {"grad_norm": norm if math.isfinite(norm) else None, "tokens_per_second": speed}
            lines.append(line | ({"loss_scale": scale} if self.plan.precision.loss_scaling else {}))
            self.health.add(line)
        self.folder.log(lines)
        self.progress.trained(lines, self.clock.recent_rate)
        if self.health.suspicious_steps > PATIENCE:
            self._look_into_high_losses()

    def _look_into_high_losses(self) -> None:
        with self.clock.aside("evaluating"):
            symptom = self._judge_weights()
        if symptom:
            raise self._set_aside(symptom)
        self.health.forget_suspicion()
        self.progress.say(
            f"Warning: the training loss has risen by step {self.step}. But the weights still "
            "do well on fixed passages, so the text has probably become harder."
        )
        self._save(last_chance=False)

    def _evaluate_if_due(self, at_end: bool = False) -> None:
        if self._evaluation_of_this_step() or not (at_end or self._is_due(self.cfg.eval_every)):
            return
        with self.clock.aside("evaluating"), uncompiled(self.plan):
            self._judge_weights()  # so that a later collapse shows against today's loss
            model = whole_model(self.plan, self.model)
            scores, text = score_model(self.plan, model, self._leave_if_asked)
            self._look_for_a_leak(model)
        if not math.isfinite(scores["val_loss"]):
            raise self._diverged(f"The validation loss is not finite at step {self.step}")
        self._keep_if_best(model, scores["val_loss"])  # once logged, this would not run again
        line = {"step": self.step, **scores, "train_seconds": self.clock.train_seconds}
        line["format_version"] = FORMAT_VERSION
        self.evaluations.append(line)
        self.health.add(line)
        self.folder.log([line])
        self.progress.log([line])
        self.progress.say(f"step {self.step}/{self.cfg.steps}: {text}")

    def _look_for_a_leak(self, model: GPTModel, training: bool = False) -> None:
        """At each evaluation, because a layer that starts at zero shows nothing at first."""
        if self.edits.of_the_model and not self._leak:
            self._leak = find_leak(model, self.cfg.context_length, self.plan.precision, training)
            if self._leak:
                self.progress.say(f"WARNING: {LEAK.format(self._leak)}.")

    def _save_after_an_error(self) -> None:
        """The other ranks may be dead, so rank 0 saves alone. Under 03 it has only its shards, and
        between two steps it may not know the others' last losses."""
        alone = self.world.size == 1 or (self._in_a_step and not is_sharded(self.model))
        if not (alone and self.world.is_main and self.step > self.saved_step):
            return
        self.world = World(self.world.device)
        self.optimizer.zero_grad()  # frees memory, in case that is what ran out
        with suppress(Exception):  # the first error is the one to report
            self._read_losses()
            self._save()
            self.progress.say(f"An error has ended the run. {self._what_is_kept()}")

    def _leave_if_asked(self) -> None:
        if any(self._vote(self.stop.pending())):
            self._save_and_leave()

    def _save_and_leave(self) -> None:
        self._save()
        self.progress.close()
        text = f"Stopped after step {self.step}. {self._what_is_kept()}"
        self.progress.say(text + self._how_to_resume if self.saved_step else text)
        sys.exit(128 + max(self.world.gather(self.stop.signal)))

    def _finish(self) -> None:
        if not self.step:
            self.progress.say("The loop ended before its first step.")
            return
        # The loop may have ended early, by --target-loss or by a `break` of the reader's.
        self._read_losses()
        self._save()
        self._evaluate_if_due(at_end=True)
        self.stop.close()  # nothing is left to lose
        model, last = whole_model(self.plan, self.model), self.evaluations[-1]
        with self.clock.aside("evaluating"), uncompiled(self.plan):
            self._look_for_a_leak(model)  # a resumed run may have had no evaluation left
            self._look_for_a_leak(model, training=True)  # only now can that disturb no step
            halves = {"halves": score_halves(self.plan, model)} if self.options.score_halves else {}
        # AdamW counts only the steps that it took.
        taken = max((int(s.get("step", 0)) for s in self.optimizer.state.values()), default=0)
        best = self.best or min((line["val_loss"], line["step"]) for line in self.evaluations)
        outcome = {k: v for k, v in last.items() if k not in ("step", "train_seconds")} | {
            "steps": self.step,
            "best_val_loss": best[0],
            "best_step": best[1],
            "verdict": self.health.verdict(self.evaluations),
            "edits": self.edits.of_the_model | self.edits.training,
            "leak": self._leak,
            **halves,
            "script": self._script,
            "skipped_steps": self.step - taken if self.plan.precision.loss_scaling else 0,
        }
        self.progress.close()
        with uncompiled(self.plan):
            for line in close_run(self.plan, model, self.audit, self.clock, outcome):
                self.progress.say(line)
