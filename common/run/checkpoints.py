"""The weights that a run keeps: its checkpoint, the one before, the best, and snapshots."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from ..edits.record import Edits
from ..formats.checkpoint import (
    BEST,
    FILE_NAME,
    PREVIOUS,
    Checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from ..measure.timing import Clock
from ..model import STOCK_WEIGHT, GPTModel, State
from ..planning.values import Plan
from ..support.errors import UserError
from ..support.shards import is_sharded, shard_like
from .evaluation import whole_model

DIVERGED = "diverged.pt"
DAMAGED = "checkpoint-damaged.pt"
DAMAGED_BEST = "best-damaged.pt"


class Checkpoints:
    """All ranks call each method together. But for 03's shards, only rank 0 writes."""

    def __init__(
        self,
        plan: Plan,
        model: GPTModel,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler | None,
        edits: Edits,
        clock: Clock,
    ) -> None:
        self.plan, self.world, self.path = plan, plan.world, plan.folder.path
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.edits, self.clock, self.warning = edits, clock, ""
        self._replaced = DAMAGED if plan.start.from_previous else PREVIOUS
        found = self._earlier_best() if self.world.is_main and (self.path / BEST).exists() else None
        self.best: tuple[float, int] | None = self.world.gather(found)[0]  # best.pt's loss and step

    def _earlier_best(self) -> tuple[float, int] | None:
        try:
            best, cfg = load_checkpoint(self.path / BEST), self.plan.cfg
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

    def save(self, step: int) -> None:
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
        self._replaced = PREVIOUS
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

    def _bare(self, step: int, weights: State) -> Checkpoint:
        """With no state of the optimizer or of the scaler."""
        plan, dataset = self.plan, self.plan.data.dataset
        return Checkpoint(
            step,
            self.clock.train_seconds,
            plan.cfg,
            plan.tokenizer,
            dataset.fingerprint,
            len(dataset.corpus.tokens),
            self._own(weights),
            optimizer={},
            scaler={},
            timed=plan.timed,
            edits=self.edits,
            base=plan.start.base,
        )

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
                save_checkpoint(self.path / name, checkpoint, keep_as)


def _fitted_to(parameter: torch.Tensor, key: str, state: torch.Tensor) -> torch.Tensor:
    """A part of the optimizer's state, with the rows that its parameter has in this run."""
    if state.ndim == 0 or key == "group_squares":  # these are not shaped like the parameter
        return state.clone()
    if state.ndim == parameter.ndim == 2 and len(state) != len(parameter):  # a padded vocabulary
        state = torch.nn.functional.pad(state, (0, 0, 0, len(parameter) - len(state)))
    return shard_like(state, parameter)
