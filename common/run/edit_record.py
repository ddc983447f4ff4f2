"""At the start of a run: find what is not stock, check it against the weights, and keep a copy."""

from dataclasses import replace

from ..formats.architectures import edits_in
from ..formats.edits import FUNCTION, Edits, compare_edits, edited_sources, training_edits
from ..model import GPTModel
from ..planning.values import Plan
from ..support.errors import UserError


def record_edits(plan: Plan, model: GPTModel) -> tuple[Edits, list[str]]:
    """Returns the run's edits, and warnings where they are not those that its weights had."""
    edits = replace(edits_in(model), training=training_edits(plan.cfg.optimizer == "muon"))
    if plan.edit and FUNCTION not in edits.code:
        raise UserError(
            "This script does not apply --edit. Build its model as today's 01 does, with "
            "initial_model(cfg, plan.weights, plan.edit)."
        )
    warnings, before = [], plan.start.recorded_edits
    if before and plan.start.saved:
        label = str(plan.folder.path)
        warnings.append(compare_edits(before.of_the_model, edits.of_the_model, label, strict=True))
        if before.training != edits.training:
            names = {name for name, _ in before.training.items() ^ edits.training.items()}
            warnings.append(f"since the run last saved, {', '.join(sorted(names))} has changed")
    elif before and not before.of_the_model.items() <= edits.of_the_model.items():
        warnings.append(
            f"{plan.cfg.init_from} was trained with edits that this run does not have, so its "
            "weights start out in another model than the one that they were trained in"
        )
    plan.folder.keep_sources(edited_sources(model, plan.edit, edits.training))
    return edits, warnings
