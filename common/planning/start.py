"""Find the weights, the tokenizer and the edit with which a run starts, and check that it may."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..building.architectures import edit_for_weights, edits_in, meta_model
from ..building.edit_file import Edit, load_edit
from ..building.token_rows import TABLES, new_rows, set_rows
from ..edits import record
from ..edits.fingerprints import file_fingerprint
from ..edits.record import BY_NAME, COPIES, FUNCTION, Edits, differences
from ..flags.options import Options
from ..formats import bases
from ..formats.checkpoint import Checkpoint
from ..formats.peft_format import widen_adapters
from ..formats.runfolder import RunFolder
from ..formats.weights import add_base_weights, checksum_of, load_pretrained, merged
from ..model import GPTModel
from ..support.errors import UserError, some_of
from ..text.chat.dataset import InstructionSet, tuned_on
from ..text.chat.template import with_template
from ..text.learn import learn_tokenizer
from ..text.request import DataRequest
from ..text.tokenizer import load_tokenizer
from .values import Plan, Start


def choose_start(options: Options, request: DataRequest, vocab_size: int | None) -> Start:
    """`vocab_size` is that of a tokenizer to be learnt from the text, if one is."""
    if options.init_from:
        start = _from_a_stored_model(options.init_from, options)
    else:
        edit, name = load_edit(options.edit), options.tokenizer or "gpt2"  # its faults show first
        tokenizer = learn_tokenizer(request, vocab_size) if vocab_size else load_tokenizer(name)
        start = Start(tokenizer=tokenizer, edit=edit)
    if not request.instructions:
        return start
    tokenizer = with_template(start.tokenizer, options.template, options.system)
    return replace(start, tokenizer=tokenizer)


def _from_a_stored_model(name: str, options: Options) -> Start:
    stored = load_pretrained(name, options.n_heads, options.tokenizer)
    start = Start(tokenizer=stored.tokenizer, weights=stored.weights, recorded_edits=stored.edits)
    if options.lora and stored.base_record and not options.edit:  # go on with the same adapters
        cfg = widen_adapters(stored.cfg, stored.weights, options.lora, options.seed or 0)
        return replace(start, loaded=cfg, base=stored.base_record | {"asked_rank": options.lora})
    cfg, base = merged(stored).cfg, None  # it changes the weights in place
    if options.allow_missing_edits:
        edit = edit_for_weights(cfg, stored.weights, stored.edits, options.edit, name, False, True)
    else:  # a missing edit is only warned of, if the weights fit without it
        edit = load_edit(options.edit, stored.edits)
    if edit and stored.edits and not _is_its_edit(edit, stored.edits, name, options.edit):
        # Another edit than the stored one comes after the weights, if they load without it.
        edit.before_weights &= set(stored.weights) != set(meta_model(cfg).state_dict())
    # An edit may change the frozen weights, so then a checkpoint keeps them all.
    if options.lora and not edit:
        tokenizer = options.tokenizer and stored.tokenizer.name
        base = {"name": name, "tokenizer": tokenizer, "sha256": checksum_of(stored.weights)}
    return replace(start, loaded=replace(cfg, lora_rank=options.lora or 0), edit=edit, base=base)


def ready_for(records: InstructionSet, start: Start) -> Start:
    """A new run's start, which remembers how the records are put, and knows their tokens."""
    start = replace(start, tokenizer=tuned_on(records, start.tokenizer))
    used = np.unique(records.corpus.tokens).tolist()
    if not start.weights or not (rows := new_rows(start.weights, start.tokenizer, used)):
        return start
    set_rows(start.weights, rows)
    names = some_of([start.tokenizer.spellings[token] for token in rows[TABLES[0]]])
    records.notes.append(f"the model was never trained on {names}, so each gets a new embedding")
    earlier = (start.base or {}).get("rows", {})
    rows = {table: earlier.get(table, {}) | rows[table] for table in TABLES}
    return replace(start, base=start.base and start.base | {"rows": rows})


def _is_its_edit(edit: Edit, recorded: Edits, model: str, given: object) -> bool:
    if recorded.code.get(FUNCTION) != BY_NAME:
        return recorded.code.get(FUNCTION) == edit.fingerprint
    run = Path(model) if Path(model).is_dir() else Path(model).parent
    copies = [file_fingerprint(copy) for copy in (run / COPIES).glob("*.py")]
    return not (copies and isinstance(given, Path)) or file_fingerprint(given) in copies


def resumed_start(options: Options, saved: Checkpoint) -> Start:
    own, given = saved.tokenizer, options.tokenizer
    if given and given != own.name and load_tokenizer(given).fingerprint != own.fingerprint:
        raise UserError(
            f"Cannot resume {options.out}: --tokenizer was {own.name} and is now {given}. "
            "Leave it out, or choose another --out."
        )
    stored, label = (saved.cfg.model, saved.weights, saved.edits), str(options.out)
    edit = edit_for_weights(*stored, options.edit, label, True, options.allow_missing_edits)
    add_base_weights(saved, Path(str(options.out)).expanduser())
    start = Start(tokenizer=own, loaded=saved.cfg.model, weights=saved.weights, saved=saved)
    return replace(start, recorded_edits=saved.edits, edit=edit, base=saved.base)


def protect_base_models(plan: Plan) -> None:
    """Refuse a run that would replace a LoRA run's base model, or whose own base will not last."""
    out, options, base = plan.folder.path, plan.options, plan.base
    step = plan.saved.step if plan.saved else 0
    changed = [out / name for name in bases.CHECKPOINTS]
    later = (file for file in out.glob("step-*.pt") if file.stem[5:].isdecimal())
    changed += [file for file in later if int(file.stem[5:]) > step]
    if base and not step:
        bases.refuse_own_source(out, changed, [base["name"]])
        path = bases.model_path(base["name"])
        is_replaced = path.is_dir() or path.name in bases.CHECKPOINTS
        if is_replaced and RunFolder(bases.run_folder_of(path), plan.world).is_in_use():
            raise UserError(
                f"{path} is still being trained, and LoRA needs a base model that stays as it is. "
                "Wait for that run to end, or give --init-from one of its step-N.pt files."
            )
    if base:
        bases.remember_run(out)
    if step < plan.cfg.steps and not options.force and out.is_dir() and any(out.iterdir()):
        bases.refuse_what_runs_need(out, changed, own_run=out)


def record_edits(plan: Plan, model: GPTModel) -> tuple[Edits, list[str]]:
    """Returns the run's edits, and warnings where they are not those that its weights had."""
    edits = edits_in(model)
    edits.training.update(record.training_edits(plan.cfg.optimizer == "muon"))
    if plan.edit and FUNCTION not in edits.code:
        raise UserError(
            "This script does not apply --edit. Build its model as today's 01 does, with "
            "initial_model(cfg, plan.weights, plan.edit)."
        )
    warnings, before = [], plan.recorded_edits
    if before and plan.saved:
        how = str(plan.folder.path), True, plan.options.allow_missing_edits
        warnings.append(record.compare_edits(before.of_the_model, edits.of_the_model, *how))
        added = edits.training.keys() - before.training.keys()
        if names := sorted({*differences(before.training, edits.training), *added}):
            warnings.append(f"since the run last saved, {', '.join(names)} has changed")
    elif before and differences(before.of_the_model, edits.of_the_model):
        warnings.append(
            f"{plan.cfg.init_from} was trained with edits that this run does not have, so its "
            "weights start out in another model than the one that they were trained in"
        )
    function = plan.edit.function if plan.edit else None
    plan.folder.keep_sources(record.edited_sources(model, function, edits))
    return edits, warnings
