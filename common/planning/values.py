"""The frozen values that planning makes: Options -> Start -> RunConfig -> Plan."""

from dataclasses import dataclass, field

from ..building.edit_file import Edit
from ..config import ModelConfig, RunConfig
from ..data import TrainingData
from ..distributed import World
from ..edits.record import Edits
from ..flags.options import Options
from ..formats.checkpoint import Checkpoint
from ..formats.runfolder import RunFolder
from ..measure.tasks import Task
from ..model import State
from ..precision import Precision
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where the weights come from: they are fresh, a stored model's, or a checkpoint's."""

    tokenizer: Tokenizer
    loaded: ModelConfig | None = None  # the model that they belong to, unless they are fresh
    weights: State | None = None
    saved: Checkpoint | None = None  # of the run that is being resumed
    recorded_edits: Edits | None = None  # that the weights were trained with, if that is known
    edit: Edit | None = None
    from_previous: bool = False  # the latest checkpoint was damaged, so this is the one before
    base: dict | None = None  # under LoRA: the model whose weights a checkpoint need not repeat

    def free_tensors(self) -> None:
        """Call it once the model and the optimizer have what they need."""
        if self.weights:
            self.weights.clear()
        if self.saved:
            self.saved.optimizer = {}


@dataclass(frozen=True)
class Plan(Start):
    """A run that is ready to start."""

    options: Options
    cfg: RunConfig
    precision: Precision
    world: World
    folder: RunFolder
    data: TrainingData
    task: Task | None = None
    notes: tuple[tuple[str, str], ...] = ()  # rows of the report: a label and a text each
    timed: dict = field(default_factory=dict)  # the gains by which kernels were chosen, and where
    estimated_bytes: int = 0
    steps_are_a_guess: bool = False  # under --minutes, until the warm-up has timed the model
