"""What a run holds, and what it keeps of that: a checkpoint, the one before, the best, snapshots.

Weights are judged before they are saved. Those that have diverged never replace a checkpoint.
"""

import shutil
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ..display.progress import Progress
from ..edits.fingerprints import source_fingerprint
from ..edits.stock import undo_outdated_swaps
from ..formats import checkpoint as files
from ..formats.checkpoint import BEST, FILE_NAME, PREVIOUS, Checkpoint
from ..formats.metrics import DIVERGENCE
from ..measure.timing import Clock
from ..model import STOCK_WEIGHT, GPTModel, State
from ..planning.defaults import LORA_LR, default_lr
from ..planning.start import record_edits
from ..planning.values import Plan
from ..support.errors import UserError, quoted
from ..support.shards import is_sharded, shard_like
from ..support.storage import write_text
from .divergence import fixed_passages, health_so_far, loss_on_passages
from .evaluation import uncompiled, whole_model

DIVERGED, DAMAGED, DAMAGED_BEST = "diverged.pt", "checkpoint-damaged.pt", "best-damaged.pt"


class Diverged(UserError):
    """The weights are no longer worth saving."""


class RunState:
    """Run adds when to call these methods. All ranks call each together. But for 03's shards, only
    rank 0 writes."""

    def __init__(
        self,
        plan: Plan,
        model: GPTModel,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.plan, self.cfg, self.options, self.world = plan, plan.cfg, plan.options, plan.world
        self.model, self.optimizer, self.scaler, self.folder = model, optimizer, scaler, plan.folder
        self.path, self.clock = plan.folder.path, Clock(plan.world.device)
        self.step = self.saved_step = plan.saved.step if plan.saved else 0
        self._script = source_fingerprint(sys._getframe(1))  # tells runs of an edited loop apart
        self._replaced = DAMAGED if plan.from_previous else PREVIOUS  # by the next checkpoint
        with ExitStack() as closing:  # at once, if something here fails
            closing.callback(self.folder.release)
            undo_outdated_swaps(model)
            self.edits, self.warnings = record_edits(plan, whole_model(plan, model))
            self.evaluations, self.health = self.folder.rewind(self.step), health_so_far(plan)
            self.progress = Progress(plan, self.step)
            closing.callback(self.progress.close)
            self._saved_at, self._passages = time.monotonic(), fixed_passages(plan.data)
            self.best = self.world.gather(self._earlier_best())[0]
            if plan.saved:
                self._restore(plan.saved)
            self.until_the_end = closing.pop_all()
        plan.free_tensors()

    def _earlier_best(self) -> tuple[float, int] | None:
        """The validation loss and the step of best.pt."""
        if not (self.world.is_main and (self.path / BEST).exists()):
            return None
        try:
            best, cfg = files.load_checkpoint(self.path / BEST), self.cfg
        except UserError:
            (self.path / BEST).replace(self.path / DAMAGED_BEST)
            self.warnings += [f"{BEST} was damaged. It is now {DAMAGED_BEST}, and a new one begins"]
            return None
        same_text = best.data_fingerprint == self.plan.data.dataset.fingerprint
        same_model = replace(best.cfg.model, drop_rate=cfg.model.drop_rate) == cfg.model
        same_sample = best.cfg.eval_tokens == cfg.eval_tokens
        if best.val_loss is not None and same_text and same_model and same_sample:
            return best.val_loss, best.step
        if best.step:  # its loss cannot be compared with this run's, and it must not be lost
            shutil.copy(self.path / BEST, self.path / f"step-{best.step}.pt")
        return None

    def _restore(self, saved: Checkpoint) -> None:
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
        self.clock.train_seconds = saved.train_seconds

    def _judge_weights(self) -> str:
        """What shows that the weights have diverged, or "" if they have not."""
        model = whole_model(self.plan, self.model)
        with uncompiled(self.plan):
            loss = loss_on_passages(model, self._passages, self.plan.precision)
        return self.health.judge_weights(self.world.gather(loss)[0])

    def _save(self, last_chance: bool = True) -> None:
        if self.options.no_save or self.saved_step == self.step:
            return
        with self.clock.aside("saving"):
            symptom = self._judge_weights()
            if symptom and (last_chance or self.health.is_broken):
                raise self._set_aside(symptom)
            if symptom:  # it may be only a spike, so they are kept, but under another name
                self._snapshot(DIVERGED)
                self.progress.say(f"Warning: step {self.step} went to {DIVERGED}, as {symptom}.")
            else:
                self._write_checkpoint()
        self._saved_at = time.monotonic()

    def _write_checkpoint(self) -> None:
        states = {n: self.optimizer.state.get(p, {}) for n, p in self.model.named_parameters()}
        if is_sharded(self.model):
            from ..formats.sharded import write_shards  # slow to import

            weights = self._own(self.model.state_dict())
            shards = write_shards(self.path, self.step, weights, states, self.world)
            checkpoint = replace(self._bare({}), shards=shards)
        else:
            checkpoint = replace(self._bare(self.model.weights()), optimizer=states)
        checkpoint.scaler = self.scaler.state_dict() if self.scaler else {}
        self._write(FILE_NAME, checkpoint, keep_as=self.path / self._replaced)
        self._replaced, self.saved_step = PREVIOUS, self.step
        if self.world.is_main and any(self.path.glob("shards-*")):
            from ..formats.sharded import remove_unused_shards

            remove_unused_shards(self.path, [self.path / FILE_NAME, self.path / PREVIOUS])
        self.world.gather(None)  # or a rank could begin the next shards while these are swept

    def _keep_if_best(self, model: GPTModel, val_loss: float) -> None:
        if not self.options.no_save and (self.best is None or val_loss < self.best[0]):
            with self.clock.aside("saving"):
                self._write(BEST, replace(self._bare(model.weights()), val_loss=val_loss))
            self.best = val_loss, self.step

    def _snapshot(self, name: str) -> None:
        self._write(name, self._bare(whole_model(self.plan, self.model).weights()))

    def _set_aside(self, symptom: str) -> Diverged:
        if self.health.is_broken:
            return self._diverged(f"The model's output is not finite after step {self.step}")
        what = f"The run has diverged by step {self.step}: {symptom}"
        if self.options.no_save:
            return self._diverged(what)
        self._snapshot(DIVERGED)
        return self._diverged(f"{what}. Those weights are set aside as {DIVERGED}")

    def _diverged(self, what: str) -> Diverged:
        cfg, width = self.cfg, None if self.cfg.init_from else self.cfg.model.emb_dim
        usual = default_lr(cfg.recipe, cfg.preset, cfg.optimizer, width)
        lr = min(cfg.lr / 4, LORA_LR if cfg.model.lora_rank else usual)
        where = [] if self.options.no_save else ["--out", self.path, "--resume"]
        flags = quoted(*where, "--lr", f"{lr:.2g}")
        also = "" if self.plan.precision.name == "fp32" else ", and --precision fp32 if that fails"
        text = f"{what}. {self._what_is_kept()} To go on at a lower rate, add {flags}{also}"
        if self.world.is_main:  # so that another program can tell this from a run that was cut off
            write_text(self.path / DIVERGENCE, f"{text}\n")
        return Diverged(text)

    def _what_is_kept(self) -> str:
        text = "No checkpoint was written."
        if self.saved_step:
            text = f"The checkpoint of step {self.saved_step} is in {self.path}."
        if self.best and self.best[1]:
            loss, step = self.best
            text += f" {BEST} has step {step}, with a validation loss of {loss:.4f}."
        return text

    def _bare(self, weights: State) -> Checkpoint:
        """With no state of the optimizer or of the scaler."""
        plan, dataset = self.plan, self.plan.data.dataset
        about = self.step, self.clock.train_seconds, plan.cfg, plan.tokenizer, dataset.fingerprint
        bare = Checkpoint(*about, len(dataset.corpus.tokens), self._own(weights), {}, {})
        return replace(bare, timed=plan.timed, edits=self.edits, base=plan.base)

    def _own(self, weights: State) -> State:
        """Under LoRA, the frozen weights are those of the base model, and are not stored again."""
        if not self.plan.base:
            return weights
        learning = {name for name, p in self.model.named_parameters() if p.requires_grad}
        return {k: v for k, v in weights.items() if k in learning or not STOCK_WEIGHT.fullmatch(k)}

    def _write(self, name: str, checkpoint: Checkpoint, keep_as: Path | None = None) -> None:
        with self.world.fail_together(patient=True):
            if self.world.is_main:
                self.folder.log([], sync=True)  # the log must never be behind the weights
                files.save_checkpoint(self.path / name, checkpoint, keep_as)


def _fitted_to(parameter: torch.Tensor, key: str, state: torch.Tensor) -> torch.Tensor:
    """A part of the optimizer's state, with the rows that its parameter has in this run."""
    if state.ndim == 0 or key == "group_squares":  # these are not shaped like the parameter
        return state.clone()
    if state.ndim == parameter.ndim == 2 and len(state) != len(parameter):  # a padded vocabulary
        state = torch.nn.functional.pad(state, (0, 0, 0, len(parameter) - len(state)))
    return shard_like(state, parameter)
