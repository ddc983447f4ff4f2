"""Judge the weights before they are saved. Those that have diverged never replace a checkpoint."""

import time
from collections.abc import Callable

from ..formats.checkpoint import BEST
from ..planning.defaults import LORA_LR, default_lr
from ..support.errors import UserError, quoted
from .checkpoints import DIVERGED, Checkpoints
from .divergence import Health, fixed_passages, loss_on_passages
from .evaluation import uncompiled, whole_model


class Diverged(UserError):
    """The weights are no longer worth saving."""


class Saver:
    def __init__(self, checkpoints: Checkpoints, health: Health, say: Callable, step: int) -> None:
        self.checkpoints, self.health, self.say = checkpoints, health, say
        self.plan, self.clock = checkpoints.plan, checkpoints.clock
        self.saved_step, self.saved_at = step, time.monotonic()
        self._passages = fixed_passages(self.plan.data)

    def judge_weights(self) -> str:
        """What shows that the weights have diverged, or "" if they have not."""
        model = whole_model(self.plan, self.checkpoints.model)
        with uncompiled(self.plan):
            loss = loss_on_passages(model, self._passages, self.plan.precision)
        return self.health.judge_weights(self.checkpoints.world.gather(loss)[0])

    def save(self, step: int, last_chance: bool) -> None:
        if self.plan.options.no_save or self.saved_step == step:
            return
        with self.clock.aside("saving"):
            symptom = self.judge_weights()
            if symptom and (last_chance or self.health.is_broken):
                raise self._set_aside(step, symptom)
            if symptom:  # it may be only a spike, so they are kept, but under another name
                self.checkpoints.snapshot(step, DIVERGED)
                self.say(f"Warning: step {step} went to {DIVERGED}, as {symptom}.")
            else:
                self.checkpoints.save(step)
                self.saved_step = step
        self.saved_at = time.monotonic()

    def look_into_high_losses(self, step: int) -> None:
        with self.clock.aside("evaluating"):
            symptom = self.judge_weights()
        if symptom:
            raise self._set_aside(step, symptom)
        self.health.forget_suspicion()
        self.say(
            f"Warning: the training loss has risen by step {step}. But the weights still "
            "do well on fixed passages, so the text has probably become harder."
        )
        self.save(step, last_chance=False)

    def _set_aside(self, step: int, symptom: str) -> Diverged:
        if self.health.is_broken:
            return self.diverged(f"The model's output is not finite after step {step}")
        what = f"The run has diverged by step {step}: {symptom}"
        if self.plan.options.no_save:
            return self.diverged(what)
        self.checkpoints.snapshot(step, DIVERGED)
        return self.diverged(f"{what}. Those weights are set aside as {DIVERGED}")

    def diverged(self, what: str) -> Diverged:
        plan, cfg = self.plan, self.plan.cfg
        width = None if cfg.init_from else cfg.model.emb_dim
        usual = default_lr(cfg.recipe, cfg.preset, cfg.optimizer, width)
        lr = min(cfg.lr / 4, LORA_LR if cfg.model.lora_rank else usual)
        where = [] if plan.options.no_save else ["--out", plan.folder.path, "--resume"]
        also = "" if plan.precision.name == "fp32" else ", and --precision fp32 if that fails"
        return Diverged(
            f"{what}. {self.what_is_kept()} To go on at a lower rate, add "
            f"{quoted(*where, '--lr', f'{lr:.2g}')}{also}"
        )

    def what_is_kept(self) -> str:
        text = "No checkpoint was written."
        if self.saved_step:
            text = f"The checkpoint of step {self.saved_step} is in {self.plan.folder.path}."
        if self.checkpoints.best and self.checkpoints.best[1]:
            loss, step = self.checkpoints.best
            text += f" {BEST} has step {step}, with a validation loss of {loss:.4f}."
        return text
