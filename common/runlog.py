"""Everything around the update: the clock, the log, evaluation, checkpoints and stopping.

A Run never changes a weight, and it is the same on one rank as on many.
"""

import json
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from types import TracebackType

import torch
from torch import Tensor

from .audit import audit_step
from .checkpoint import Checkpoint, save_checkpoint
from .errors import UserError, is_out_of_memory
from .evaluate import evaluate
from .generate import Sampling, generate_text
from .memory import peak_bytes
from .metrics import FORMAT_VERSION, SUMMARY
from .model import GPTModel
from .plan import Plan
from .plot import plot_runs
from .profiling import StepProfiler
from .progress import Progress
from .report import closing_report, describe_run, opening_report, row, utilisation
from .settings import divisors, smaller_batch_advice
from .signals import StopRequest, resume_command
from .storage import write_text
from .timing import Clock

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
        self.rates: deque[float] = deque(maxlen=100)  # tokens a second, by reading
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
        self.rates.append(len(losses) * tokens / self.clock.lap())
        lines: list[dict] = []
        for step, loss in enumerate(losses.tolist(), start=self.step - len(losses) + 1):
            if not math.isfinite(loss):
                self.folder.log(lines)
                raise self._diverged(f"The loss is not finite ({loss}) at step {step}")
            lines.append({"step": step, "tokens": step * tokens, "train_loss": loss})
        self.folder.log(lines)
        self.progress.trained(lines, len(self.rates) / sum(1 / rate for rate in self.rates))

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
            self.optimizer.state_dict()["state"],
            self.scaler.state_dict() if self.scaler else {},
        )

    def _restore(self, saved: Checkpoint) -> None:
        self.step = self.saved_step = saved.step
        self.clock.train_seconds = saved.train_seconds
        # The groups' settings, such as `fused`, are this run's: it may be on another device.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": saved.optimizer})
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
        plan, say = self.plan, self.progress.say
        peak, peak_kind = max(self.world.gather(peak_bytes(self.world.device)))
        tokens, seconds = self.step * self.cfg.tokens_per_step, self.clock.train_seconds
        # A resumed run's average may span devices, so MFU is of this process's steps alone.
        recent = len(self.rates) / sum(1 / rate for rate in self.rates) if self.rates else 0
        use = utilisation(plan, recent) if recent else {"mfu": None}
        if not self.world.is_main:
            return
        # AdamW counts only the steps that it took. The last group is AdamW's under Muon too.
        taken = self.optimizer.state[self.optimizer.param_groups[-1]["params"][0]].get("step", 0)
        summary = {
            "steps": self.step,
            "tokens": tokens,
            "val_loss": self.evaluations[-1]["val_loss"],
            "tokens_per_second": tokens / seconds,
            "train_seconds": seconds,
            "other_seconds": self.clock.other_seconds,
            "peak_memory_bytes": peak,
            "skipped_steps": self.step - int(taken) if plan.precision.loss_scaling else 0,
            "recent_tokens_per_second": list(self.rates),
        }
        summary |= use | describe_run(plan, self.audit)
        write_text(self.folder.path / SUMMARY, json.dumps(summary, indent=1))
        say("\n" + closing_report(summary, peak_kind))
        plot_runs([self.folder.path], self.folder.path / "loss.png")
        if plan.args.sample_tokens:
            say(row("Sample", repr(self._sample())))
        files = sorted(path.name for path in self.folder.path.glob("[!.]*"))
        say(row("Written", f"{self.folder.path}: {', '.join(files)}"))

    def _sample(self) -> str:
        plan, sampling = self.plan, Sampling(temperature=0.8, top_k=40, seed=self.cfg.seed)
        prompt, length = plan.args.prompt, plan.args.sample_tokens
        model = self.model.eval()
        return prompt + "".join(
            generate_text(model, plan.tokenizer, prompt, length, sampling, plan.precision)
        )
