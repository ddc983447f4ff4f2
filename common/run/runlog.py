"""Everything around the update: the clock, the log, evaluation, checkpoints and stopping.

A Run never changes a weight, and it is the same on one rank as on many.
"""

import math
import sys
import time
from collections.abc import Iterator
from types import TracebackType

import torch
from torch import Tensor

from ..formats.architectures import model_with
from ..formats.checkpoint import BEST
from ..formats.metrics import FORMAT_VERSION, SUMMARY, read_metrics
from ..kernels.apply import apply_speedups
from ..measure.audit import audit_step
from ..measure.evaluate import evaluate
from ..measure.profiling import StepProfiler
from ..measure.tasks import describe_task, score_task
from ..measure.timing import Clock
from ..model import GPTModel
from ..support.errors import UserError, is_out_of_memory, quoted
from ..support.shards import is_sharded, whole
from .fit import smaller_batch_advice
from .health import Health, loss_of_weights
from .inference import INFERENCE
from .keeper import DIVERGED, Keeper
from .plan import Plan
from .progress import Progress
from .report import opening_report, row
from .settings import default_lr, divisors
from .signals import StopRequest, resume_command
from .summary import close_run
from .warmup import Forward, buffers_kept, warm_up

SAVE_SECONDS = 300
READ_SECONDS = 1.0  # reading a loss makes Python wait for the GPU, so it is done this seldom
PATIENCE = 50  # steps in which a spike in the loss may still pass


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
        self.keeper, self.output = Keeper(plan, model, optimizer, scaler), plan.output
        self.clock, self.health = Clock(plan.world.device), Health(plan.cfg.model.vocab_size)
        self.step = self.saved_step = 0
        self.unread: list[Tensor] = []  # each step's loss, gradient norm and loss scale
        self.unread_rates: list[float] = []
        self.saved_at = time.monotonic()
        if plan.saved:
            self.step = self.saved_step = plan.saved.step
            self.clock.train_seconds = plan.saved.train_seconds
            self.keeper.restore(plan.saved)
        plan.saved = plan.weights = None  # the model and the optimizer hold what is needed

    def __enter__(self) -> "Run":
        self.evaluations = self.folder.rewind(self.step)
        for line in read_metrics(self.folder.path) if self.world.is_main else ():
            self.health.add(line)
        self.health = self.world.gather(self.health)[0]
        self.progress = Progress(self.plan, self.step)
        self.stop = StopRequest(self.world.is_main, owns_process=not self.output.keywords)
        self._resume_command = resume_command(self.folder.path, has_out=bool(self.output.out))
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._finish()
            elif is_out_of_memory(error):
                raise UserError(f"Out of memory. {self._memory_advice()} {self._kept()}") from error
        finally:
            self.progress.close()
            self.stop.close()
            self.folder.release()
            torch.compiler.set_stance("default")  # the warm-up may have given up compiling

    def warm_up(self, forward: Forward) -> None:
        """Report, then make one pass off the clock, for torch.compile and DDP to set up in."""
        plan = self.plan
        activity = "compiling" if self.cfg.speedups.compile else "warm-up"
        with self.clock.aside(activity), buffers_kept(self.model):
            inputs, targets = plan.data.micro_batches(1)[0]
            self.audit = audit_step(self.model, inputs[:1], targets[:1], plan.precision)
            self.progress.say(opening_report(plan, self.model, self.audit) + "\n")
            if note := warm_up(plan, self.model, self.optimizer, forward):
                self.cfg = plan.cfg
                self.progress.say(row("Note", note))
        if self.step:
            self.progress.say(f"Resuming after step {self.step} of {self.cfg.steps}.")

    def steps(self) -> Iterator[int]:
        """The steps that are left, counting from 1."""
        self._evaluate_if_due()  # before any training, or if the last run died in it
        left = range(self.step + 1, self.cfg.steps + 1)
        for line in self.evaluations[-1:] if left and not self.output.no_save else ():
            if line["step"] == self.step and line.get("format_version") == 1:  # it kept no best.pt
                seconds = self.clock.train_seconds
                self.keeper.keep_if_best(self._whole_model(), self.step, seconds, line["val_loss"])
        profiler = None
        if left and self.world.is_main and not self._reached_target():
            (self.folder.path / SUMMARY).unlink(missing_ok=True)  # that of a run being extended
            if self.output.profile:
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

    def end_step(self, loss: Tensor, grad_norm: Tensor | None = None) -> None:
        """Log this rank's mean loss; then save, evaluate or stop if it is time."""
        self.step += 1
        loss = loss.detach().float()
        norm = loss * math.nan if grad_norm is None else whole(grad_norm).float()
        scale = self.scaler.scale(torch.ones_like(loss)) if self.scaler else loss
        self.unread.append(torch.stack([loss, norm, scale]))  # they stay on the device for now
        self.unread_rates.append(self.optimizer.param_groups[0]["lr"])
        overdue = self.cfg.save_every is None and time.monotonic() - self.saved_at > SAVE_SECONDS
        readable = loss.is_cpu or self.clock.since_lap() > READ_SECONDS
        readable |= not self.clock.laps or self._is_due(self.cfg.steps // 5)  # for a short run
        stop, overdue, readable = self._vote(self.stop.pending(), overdue, readable)
        save = stop or overdue or self._is_due(self.cfg.save_every)
        keep = self.cfg.keep_every and self.step % self.cfg.keep_every == 0
        if readable or save or keep or self._is_due(self.cfg.eval_every):
            self._read_losses()
        if keep:  # before the checkpoint, after which this step would not run again
            with self.clock.aside("saving"):
                self.keeper.snapshot(self._whole_model(), self.step, self.clock.train_seconds)
        if stop:
            self._save_and_leave()
        if save:  # first: a failure in evaluation must not cost the weights
            self._save(last_chance=self.step == self.cfg.steps)
        self._evaluate_if_due()

    def _vote(self, *wishes: object) -> list[bool]:
        """Signals and clocks differ by rank, so the ranks vote, and all act at the same moment."""
        return self.world.sum(torch.tensor([bool(wish) for wish in wishes]).long()).bool().tolist()

    def _is_due(self, every: int | None) -> bool:
        return self.step == self.cfg.steps or bool(every and self.step % every == 0)

    def _reached_target(self) -> bool:
        target = self.cfg.target_loss
        last = self.evaluations[-1] if self.evaluations else {"step": 0}
        return bool(target and 0 < last["step"] == self.step and last["val_loss"] <= target)

    def _whole_model(self) -> GPTModel:
        """Under 03, a passing copy with all the weights: then no rank waits for another's layer."""
        if not is_sharded(self.model):
            return self.model
        weights = {name: whole(tensor).cpu() for name, tensor in self.model.state_dict().items()}
        for name in ("tok_emb.weight", "out_head.weight"):
            weights[name] = weights[name][: self.cfg.model.vocab_size]
        model = model_with(self.cfg.model, weights)
        apply_speedups(model, INFERENCE, self.plan.precision)
        return model.requires_grad_(False).to(self.world.device)  # autocast then keeps no copies

    def _read_losses(self) -> None:
        if not self.unread:
            return
        values = self.world.sum(torch.stack(self.unread).cpu().double()) / self.world.size
        tokens = self.cfg.tokens_per_step
        lines: list[dict] = []
        self.clock.lap(len(values) * tokens)
        speed = self.clock.laps[-1][0] / self.clock.laps[-1][1]
        steps = range(self.step - len(values) + 1, self.step + 1)
        for step, lr, (loss, norm, scale) in zip(
            steps, self.unread_rates, values.tolist(), strict=True
        ):
            if not math.isfinite(loss):
                self.folder.log(lines)
                raise self._diverged(f"The loss is not finite ({loss}) at step {step}")
            line = {"step": step, "tokens": step * tokens, "train_loss": loss, "lr": lr}
            line |= {"grad_norm": norm if math.isfinite(norm) else None, "tokens_per_second": speed}
            lines.append(line | ({"loss_scale": scale} if self.plan.precision.loss_scaling else {}))
            self.health.add(line)
        self.unread, self.unread_rates = [], []
        self.folder.log(lines)
        self.progress.trained(lines, self.clock.recent_rate)
        if self.health.sick_steps > PATIENCE:
            raise self._diverged(
                f"The run has diverged by step {self.step}: {self.health.symptom()}"
            )

    def _evaluate_if_due(self, at_end: bool = False) -> None:
        done = self.evaluations and self.evaluations[-1]["step"] == self.step
        if done or not (at_end or self._is_due(self.cfg.eval_every)):
            return
        plan, cfg, validation = self.plan, self.cfg, self.plan.data.validation
        with self.clock.aside("evaluating"):
            model, shared = self._whole_model(), (cfg.context_length, plan.precision, self.world)
            score = evaluate(
                *(model, validation, *shared, cfg.micro_batch_size, cfg.eval_tokens),
                byte_lengths=plan.tokenizer.byte_lengths,
                between_batches=self._leave_if_asked,
            )
            task = plan.task and score_task(model, plan.task, *shared, False, self._leave_if_asked)
        if not math.isfinite(score.loss):
            raise self._diverged(f"The validation loss is not finite at step {self.step}")
        if not self.output.no_save:  # before the log's line, after which this would not run again
            with self.clock.aside("saving"):
                self.keeper.keep_if_best(model, self.step, self.clock.train_seconds, score.loss)
        line = {"step": self.step, "val_loss": score.loss, "bits_per_byte": score.bits_per_byte}
        line |= {f"{cfg.task}_{k}": v for k, v in (task or {}).items() if math.isfinite(v)}
        line |= {"train_seconds": self.clock.train_seconds, "format_version": FORMAT_VERSION}
        self.evaluations.append(line)
        self.health.add(line)
        self.folder.log([line])
        self.progress.loggers.log([line])
        part = f" of {len(validation) - 1:,}" if score.tokens < len(validation) - 1 else ""
        self.progress.say(
            f"step {self.step}/{cfg.steps}: validation loss {score.loss:.4f} "
            f"({score.bits_per_byte:.3f} bits a byte) on {score.tokens:,}{part} tokens"
            + (f". {describe_task(str(cfg.task), task)}" if task else "")
        )

    def _save(self, last_chance: bool) -> None:
        """Weights that have diverged never replace a checkpoint."""
        if self.output.no_save or self.saved_step == self.step:
            return
        with self.clock.aside("saving"):
            loss = loss_of_weights(
                self._whole_model(), self.plan.data, self.step, self.plan.precision
            )
            loss = self.world.gather(loss)[0]
            if not math.isfinite(loss):
                raise self._diverged(f"The model's output is not finite after step {self.step}")
            symptom = self.health.judge_weights(loss)
            if symptom and last_chance:  # it may be only a spike, so they are not thrown away
                self.keeper.snapshot(
                    self._whole_model(), self.step, self.clock.train_seconds, DIVERGED
                )
                raise self._diverged(
                    f"The run has diverged by step {self.step}: {symptom}. "
                    f"Those weights are set aside as {DIVERGED}"
                )
            if symptom:
                self.progress.say(f"Warning: step {self.step} was not saved, as {symptom}.")
            else:
                self.keeper.save(self.step, self.clock.train_seconds)
                self.saved_step = self.step
        self.saved_at = time.monotonic()

    def _leave_if_asked(self) -> None:
        if any(self._vote(self.stop.pending())):
            self._save_and_leave()

    def _save_and_leave(self) -> None:
        self._save(last_chance=True)
        self.progress.close()
        text = f"Stopped after step {self.step}. {self._kept()}"
        if self.saved_step and self.output.keywords:
            text += f" To continue, pass out={str(self.folder.path)!r} and resume=True."
        elif self.saved_step:
            text += f" To continue:\n{self._resume_command}"
        self.progress.say(text)
        sys.exit(128 + max(self.world.gather(self.stop.signal)))

    def _kept(self) -> str:
        text = "No checkpoint was written."
        if self.saved_step:
            text = f"The checkpoint of step {self.saved_step} is in {self.folder.path}."
        if self.keeper.best and self.keeper.best[1]:
            loss, step = self.keeper.best
            text += f" {BEST} has step {step}, with a validation loss of {loss:.4f}."
        return text

    def _diverged(self, what: str) -> UserError:
        cfg, width = self.cfg, None if self.cfg.init_from else self.cfg.model.emb_dim
        lr = min(cfg.lr / 4, default_lr(cfg.recipe, cfg.preset, cfg.optimizer, width))
        where = [] if self.output.no_save else ["--out", self.folder.path, "--resume"]
        also = ", and --precision fp32 if that fails" * (self.plan.precision.name != "fp32")
        return UserError(
            f"{what}. {self._kept()} To go on at a lower rate, add "
            f"{quoted(*where, '--lr', f'{lr:.2g}')}{also}"
        )

    def _memory_advice(self) -> str:
        if smaller := divisors(self.cfg.micro_batch_size)[:-1]:
            return smaller_batch_advice(smaller[-1])
        return "Use 01's --activation-checkpointing, or a smaller --preset or --context-length."

    def _finish(self) -> None:
        if not self.step:
            self.progress.say("The loop ended before its first step.")
            return
        # The loop may have ended early, by --target-loss or by a `break` of the reader's.
        self._read_losses()
        self._save(last_chance=True)
        self._evaluate_if_due(at_end=True)
        self.stop.close()  # nothing is left to lose
        # AdamW counts only the steps that it took.
        taken = max((int(s.get("step", 0)) for s in self.optimizer.state.values()), default=0)
        best = min((line["val_loss"], line["step"]) for line in self.evaluations)
        best = self.keeper.best or best
        last = self.evaluations[-1]
        outcome = {k: v for k, v in last.items() if k not in ("step", "train_seconds")} | {
            "steps": self.step,
            "best_val_loss": best[0],
            "best_step": best[1],
            "verdict": self.health.verdict(self.evaluations),
            "skipped_steps": self.step - taken if self.plan.precision.loss_scaling else 0,
        }
        self.progress.close()
        for line in close_run(self.plan, self._whole_model(), self.audit, self.clock, outcome):
            self.progress.say(line)
