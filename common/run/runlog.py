"""Everything around the update: the clock, the log, evaluation, checkpoints and stopping.

A Run never changes a weight, and it is the same on one rank as on many.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType

import torch
from torch import Tensor

from ..formats.checkpoint import Checkpoint, save_checkpoint
from ..measure.audit import audit_step
from ..measure.evaluate import evaluate
from ..measure.profiling import StepProfiler
from ..measure.timing import Clock
from ..model import GPTModel
from ..support.errors import UserError, is_out_of_memory
from .metrics import FORMAT_VERSION, SUMMARY
from .plan import Plan
from .progress import Progress
from .report import opening_report
from .settings import divisors, smaller_batch_advice
from .signals import StopRequest, resume_command
from .summary import close_run

SAVE_SECONDS = 300
READ_SECONDS = 1.0  # reading a loss makes Python wait for the GPU, so it is done this seldom


class Run:
    def __init__(
        self,
        plan: Plan,
        model: GPTModel,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.plan, self.cfg, self.world, self.folder = plan, plan.cfg, plan.world, plan.folder
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.clock = Clock(plan.world.device)
        self.step = self.saved_step = 0
        self.unread: list[Tensor] = []  # losses that are still on the device
        self.saved_at = time.monotonic()
        if plan.saved:
            self._restore(plan.saved)
        plan.saved = plan.weights = None  # the model and the optimizer hold what is needed

    def __enter__(self) -> "Run":
        self.evaluations = self.folder.rewind(self.step)
        self.progress = Progress(self.plan, self.step)
        self.stop = StopRequest(announce=self.world.is_main)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.progress.close()
        self.stop.close()
        try:
            if error is None:
                self._finish()
            elif is_out_of_memory(error):
                raise UserError(f"Out of memory. {self._memory_advice()} {self._kept()}")
        finally:
            self.folder.release()

    def warm_up(self, forward: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Report, then make one pass off the clock, for torch.compile and DDP to set up in."""
        plan = self.plan
        with self.clock.aside("compiling" if self.cfg.speedups.compile else "warm-up"):
            inputs, targets = plan.data.micro_batches(1)[0]
            self.audit = audit_step(self.model, inputs[:1], targets[:1], plan.precision)
            self.progress.say(opening_report(plan, self.model, self.audit) + "\n")
            with plan.precision.autocast():
                loss = forward(inputs, targets)
            loss.backward()
            self.model.zero_grad()
        if self.step:
            self.progress.say(f"Resuming after step {self.step} of {self.cfg.steps}.")

    def steps(self) -> Iterator[int]:
        """The steps that are left, counting from 1."""
        self._evaluate_if_due()  # before any training, or if the last run died in it
        left = range(self.step + 1, self.cfg.steps + 1)
        profiler = None
        if left and self.world.is_main and not self._reached_target():
            (self.folder.path / SUMMARY).unlink(missing_ok=True)  # that of a run being extended
            if self.plan.args.profile:
                profiler = StepProfiler(left[0], left[-1], self.world.device)
        self.clock.restart()
        for step in left:
            if self._reached_target():
                break
            if profiler and step == profiler.first:
                with self.clock.aside("profiling"):
                    profiler.start()
            yield step
            if profiler and step == profiler.last:
                with self.clock.aside("profiling"):
                    self.progress.say(profiler.finish(self.folder.path / "trace.json"))

    def end_step(self, loss: Tensor) -> None:
        """Log this rank's mean loss; then save, evaluate or stop if it is time."""
        self.step += 1
        self.unread.append(loss.detach())
        overdue = self.cfg.save_every is None and time.monotonic() - self.saved_at > SAVE_SECONDS
        readable = loss.is_cpu or self.clock.since_lap() > READ_SECONDS
        readable |= not self.clock.laps or self._is_due(self.cfg.steps // 5)  # for a short run
        # Signals and clocks differ by rank, so the ranks vote, and all act in the same step.
        votes = self.world.sum(torch.tensor([bool(self.stop.signal), overdue, readable]).long())
        stop, overdue, readable = votes.tolist()
        save = stop or overdue or self._is_due(self.cfg.save_every)
        if readable or save or self._is_due(self.cfg.eval_every):
            self._read_losses()
        if save:
            self._save()  # first: a failure in evaluation must not cost the weights
        if stop:
            self._leave()
        self._evaluate_if_due()

    def _is_due(self, every: int | None) -> bool:
        return self.step == self.cfg.steps or bool(every and self.step % every == 0)

    def _reached_target(self) -> bool:
        target = self.plan.args.target_loss
        last = self.evaluations[-1] if self.evaluations else {"step": 0}
        return bool(target and 0 < last["step"] == self.step and last["val_loss"] <= target)

    def _read_losses(self) -> None:
        losses = self.world.sum(torch.stack(self.unread).cpu().double()) / self.world.size
        self.unread.clear()
        tokens = self.cfg.tokens_per_step
        self.clock.lap(len(losses) * tokens)
        lines: list[dict] = []
        for step, loss in enumerate(losses.tolist(), start=self.step - len(losses) + 1):
            if not math.isfinite(loss):
                self.folder.log(lines)
                raise self._diverged(f"The loss is not finite ({loss}) at step {step}")
            lines.append({"step": step, "tokens": step * tokens, "train_loss": loss})
        self.folder.log(lines)
        self.progress.trained(lines, self.clock.recent_rate)

    def _evaluate_if_due(self) -> None:
        done = self.evaluations and self.evaluations[-1]["step"] == self.step
        if done or not self._is_due(self.cfg.eval_every):
            return
        cfg, validation = self.cfg, self.plan.data.validation
        with self.clock.aside("evaluating"):
            score = evaluate(
                self.model,
                validation,
                cfg.context_length,
                self.plan.precision,
                self.world,
                cfg.micro_batch_size,
                cfg.eval_tokens,
            )
        if not math.isfinite(score.loss):
            raise self._diverged(f"The validation loss is not finite at step {self.step}")
        line = {
            "step": self.step,
            "val_loss": score.loss,
            "train_seconds": self.clock.train_seconds,
            "format_version": FORMAT_VERSION,
        }
        self.evaluations.append(line)
        self.folder.log([line])
        self.progress.chart("val_loss", score.loss, self.step)
        part = f" of {len(validation) - 1:,}" if score.tokens < len(validation) - 1 else ""
        self.progress.say(
            f"step {self.step}/{cfg.steps}: validation loss {score.loss:.4f} "
            f"on {score.tokens:,}{part} tokens"
        )

    def _save(self) -> None:
        if self.plan.args.no_save or self.saved_step == self.step:
            return
        with self.clock.aside("saving"), self.world.fail_together():
            if self.world.is_main:
                self._check_still_learning()
                self.folder.log([], sync=True)  # the log must never be behind the checkpoint
                save_checkpoint(self.folder.checkpoint, self._checkpoint())
        self.saved_step, self.saved_at = self.step, time.monotonic()

    @torch.no_grad()
    def _check_still_learning(self) -> None:
        """A step's loss dates from before its update, so it cannot vouch for these weights."""
        inputs, _ = self.plan.data.micro_batches(self.step + 1)[0]
        self.model.eval()
        with self.plan.precision.autocast():
            logits = self.model.logits(self.model.hidden(inputs[:1, :16]))
        self.model.train()
        if not all(
            t.sum(dtype=torch.float32).isfinite() for t in (logits, *self.model.parameters())
        ):
            raise self._diverged(f"The model's output is not finite after step {self.step}")

    def _checkpoint(self) -> Checkpoint:
        corpus = self.plan.data.corpus
        return Checkpoint(
            self.step,
            self.clock.train_seconds,
            self.cfg,
            self.plan.tokenizer,
            corpus.fingerprint,
            len(corpus.tokens),
            self.model.weights(),
            {name: self.optimizer.state[p] for name, p in self.model.named_parameters()},
            self.scaler.state_dict() if self.scaler else {},
        )

    def _restore(self, saved: Checkpoint) -> None:
        self.step = self.saved_step = saved.step
        self.clock.train_seconds = saved.train_seconds
        # The groups' settings, such as `fused`, are this run's: it may be on another device.
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        state = {index: saved.optimizer[names[p]] for index, p in enumerate(parameters)}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if self.scaler and saved.scaler:
            self.scaler.load_state_dict(saved.scaler)

    def _leave(self) -> None:
        self.progress.close()
        text = f"Stopped after step {self.step}. {self._kept()}"
        if self.saved_step:
            command = resume_command(self.folder.path, has_out=bool(self.plan.args.out))
            text += f" To continue:\n{command}"
        self.progress.say(text)
        sys.exit(128 + max(self.world.gather(self.stop.signal)))

    def _kept(self) -> str:
        if not self.saved_step:
            return "No checkpoint was written."
        return f"The checkpoint of step {self.saved_step} is in {self.folder.path}."

    def _diverged(self, what: str) -> UserError:
        remedy = "" if self.plan.precision.name == "fp32" else ", or --precision fp32"
        return UserError(f"{what}. {self._kept()} Try an --lr below {self.cfg.lr:g}{remedy}.")

    def _memory_advice(self) -> str:
        if smaller := divisors(self.cfg.micro_batch_size)[:-1]:
            return smaller_batch_advice(self.plan.args.script, smaller[-1])
        return "Use --activation-checkpointing, or a smaller --preset or --context-length."

    def _finish(self) -> None:
        self._save()  # for a run that --target-loss ended
        # AdamW counts only the steps that it took. The last group is AdamW's under Muon too.
        taken = self.optimizer.state[self.optimizer.param_groups[-1]["params"][0]].get("step", 0)
        outcome = {
            "steps": self.step,
            "val_loss": self.evaluations[-1]["val_loss"],
            "skipped_steps": self.step - int(taken) if self.plan.precision.loss_scaling else 0,
        }
        for line in close_run(self.plan, self.model, self.audit, self.clock, outcome):
            self.progress.say(line)
