"""The weights that a run keeps: its checkpoint, the one before, the best, and snapshots.

Weights are judged before they are saved. Those that have diverged never replace a checkpoint.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..edits.record import Edits
from ..formats import checkpoint as files
from ..formats.checkpoint import BEST, FILE_NAME, PREVIOUS, Checkpoint
from ..formats.metrics import DIVERGENCE
from ..measure.timing import Clock
from ..model import STOCK_WEIGHT, GPTModel, State
from ..planning.defaults import LORA_LR, default_lr
from ..planning.values import Plan
from ..support.errors import UserError, quoted
from ..support.shards import is_sharded, shard_like
from ..support.storage import write_text
from .divergence import Health, fixed_passages, loss_on_passages
from .evaluation import uncompiled, whole_model

DIVERGED, DAMAGED, DAMAGED_BEST = "diverged.pt", "checkpoint-damaged.pt", "best-damaged.pt"


class Diverged(UserError):
    """The weights are no longer worth saving."""


@dataclass
class Checkpoints:
    """All ranks call each method together. But for 03's shards, only rank 0 writes."""

    plan: Plan
    model: GPTModel
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None
    edits: Edits
    clock: Clock
    health: Health
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.world, self.path, self.warning = self.plan.world, self.plan.folder.path, ""
        self.saved_step, self.saved_at = 0, time.monotonic()
        self._passages = fixed_passages(self.plan.data)
        self._replaced = DAMAGED if self.plan.start.from_previous else PREVIOUS
        found = self._earlier_best() if self.world.is_main and (self.path / BEST).exists() else None
        self.best: tuple[float, int] | None = self.world.gather(found)[0]  # best.pt's loss and step

    def _earlier_best(self) -> tuple[float, int] | None:
        try:
            best, cfg = files.load_checkpoint(self.path / BEST), self.plan.cfg
        except UserError:
            (self.path / BEST).replace(self.path / DAMAGED_BEST)
            self.warning = f"{BEST} was damaged. It is now {DAMAGED_BEST}, and a new one begins"
            return None
        same_text = best.data_fingerprint == self.plan.data.dataset.fingerprint
        same_model = replace(best.cfg.model, drop_rate=cfg.model.drop_rate) == cfg.model
        same_sample = best.cfg.eval_tokens == cfg.eval_tokens
        if best.val_loss is not None and same_text and same_model and same_sample:
            return best.val_loss, best.step
        if best.step:  # its loss cannot be compared with this run's, and it must not be lost
            shutil.copy(self.path / BEST, self.path / f"step-{best.step}.pt")
        return None

    def restore(self, saved: Checkpoint) -> None:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        state = {
            index: {key: _fitted_to(p, key, value) for key, value in own.items()}
            for index, p in enumerate(parameters)
            if (own := saved.optimizer.get(names[p]))  # a frozen parameter has none
        }
        # The groups' settings, such as `fused`, stay this run's: it may be on another device.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if self.scaler and saved.scaler:
            self.scaler.load_state_dict(saved.scaler)
        self.saved_step = saved.step

    def judge_weights(self) -> str:
        """What shows that the weights have diverged, or "" if they have not."""
        model = whole_model(self.plan, self.model)
        with uncompiled(self.plan):
            loss = loss_on_passages(model, self._passages, self.plan.precision)
        return self.health.judge_weights(self.world.gather(loss)[0])

    def save(self, step: int, last_chance: bool) -> None:
        if self.plan.options.no_save or self.saved_step == step:
            return
        with self.clock.aside("saving"):
            symptom = self.judge_weights()
            if symptom and (last_chance or self.health.is_broken):
                raise self.set_aside(step, symptom)
            if symptom:  # it may be only a spike, so they are kept, but under another name
                self.snapshot(step, DIVERGED)
                self.say(f"Warning: step {step} went to {DIVERGED}, as {symptom}.")
            else:
                self._write_checkpoint(step)
        self.saved_at = time.monotonic()

    def _write_checkpoint(self, step: int) -> None:
        states = {n: self.optimizer.state.get(p, {}) for n, p in self.model.named_parameters()}
        if is_sharded(self.model):
            from ..formats.sharded import write_shards  # slow to import

            weights = self._own(self.model.state_dict())
            shards = write_shards(self.path, step, weights, states, self.world)
            checkpoint = replace(self._bare(step, {}), shards=shards)
        else:
            checkpoint = replace(self._bare(step, self.model.weights()), optimizer=states)
        checkpoint.scaler = self.scaler.state_dict() if self.scaler else {}
        self._write(FILE_NAME, checkpoint, keep_as=self.path / self._replaced)
        self._replaced, self.saved_step = PREVIOUS, step
        if self.world.is_main and any(self.path.glob("shards-*")):
            from ..formats.sharded import remove_unused_shards

            remove_unused_shards(self.path, [self.path / FILE_NAME, self.path / PREVIOUS])
        self.world.gather(None)  # or a rank could begin the next shards while these are swept

    def keep_if_best(self, model: GPTModel, step: int, val_loss: float) -> None:
        if self.best is None or val_loss < self.best[0]:
            self._write(BEST, replace(self._bare(step, model.weights()), val_loss=val_loss))
            self.best = val_loss, step

    def snapshot(self, step: int, name: str) -> None:
        self._write(name, self._bare(step, whole_model(self.plan, self.model).weights()))

    def set_aside(self, step: int, symptom: str) -> Diverged:
        if self.health.is_broken:
            return self.diverged(f"The model's output is not finite after step {step}")
        what = f"The run has diverged by step {step}: {symptom}"
        if self.plan.options.no_save:
            return self.diverged(what)
        self.snapshot(step, DIVERGED)
        return self.diverged(f"{what}. Those weights are set aside as {DIVERGED}")

    def diverged(self, what: str) -> Diverged:
        plan, cfg = self.plan, self.plan.cfg
        width = None if cfg.init_from else cfg.model.emb_dim
        usual = default_lr(cfg.recipe, cfg.preset, cfg.optimizer, width)
        lr = min(cfg.lr / 4, LORA_LR if cfg.model.lora_rank else usual)
        where = [] if plan.options.no_save else ["--out", self.path, "--resume"]
        flags = quoted(*where, "--lr", f"{lr:.2g}")
        also = "" if plan.precision.name == "fp32" else ", and --precision fp32 if that fails"
        text = f"{what}. {self.what_is_kept()} To go on at a lower rate, add {flags}{also}"
        if self.world.is_main:  # so that another program can tell this from a run that was cut off
            write_text(self.path / DIVERGENCE, f"{text}\n")
        return Diverged(text)

    def what_is_kept(self) -> str:
        text = "No checkpoint was written."
        if self.saved_step:
            text = f"The checkpoint of step {self.saved_step} is in {self.path}."
        if self.best and self.best[1]:
            loss, step = self.best
            text += f" {BEST} has step {step}, with a validation loss of {loss:.4f}."
        return text

    def _bare(self, step: int, weights: State) -> Checkpoint:
        """With no state of the optimizer or of the scaler."""
        plan, dataset = self.plan, self.plan.data.dataset
        about = step, self.clock.train_seconds, plan.cfg, plan.tokenizer, dataset.fingerprint
        bare = Checkpoint(*about, len(dataset.corpus.tokens), self._own(weights), {}, {})
        return replace(bare, timed=plan.timed, edits=self.edits, base=plan.start.base)

    def _own(self, weights: State) -> State:
        """Under LoRA, the frozen weights are those of the base model, and are not stored again."""
        if not self.plan.start.base:
            return weights
        learning = {name for name, p in self.model.named_parameters() if p.requires_grad}
        return {k: v for k, v in weights.items() if k in learning or not STOCK_WEIGHT.fullmatch(k)}

    def _write(self, name: str, checkpoint: Checkpoint, keep_as: Path | None = None) -> None:
        with self.world.fail_together(patient=True):
            if self.world.is_main:
                self.plan.folder.log([], sync=True)  # the log must never be behind the weights
                files.save_checkpoint(self.path / name, checkpoint, keep_as)


def _fitted_to(parameter: torch.Tensor, key: str, state: torch.Tensor) -> torch.Tensor:
    """A part of the optimizer's state, with the rows that its parameter has in this run."""
    if state.ndim == 0 or key == "group_squares":  # these are not shaped like the parameter
        return state.clone()
    if state.ndim == parameter.ndim == 2 and len(state) != len(parameter):  # a padded vocabulary
        state = torch.nn.functional.pad(state, (0, 0, 0, len(parameter) - len(state)))
    return shard_like(state, parameter)
