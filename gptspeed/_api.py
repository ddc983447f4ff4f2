"""What `import gptspeed` offers."""

import gc
import json
import os
import threading
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .common.commands.answering import answer_all, with_progress
from .common.commands.conversation import Conversation
from .common.commands.inference import LoadedModel, inference_precision, open_model, score
from .common.commands.judging import Exam
from .common.distributed import World, one_process
from .common.edits.stock import undo_outdated_swaps
from .common.flags.arguments import fraction, non_negative, path, whole
from .common.flags.config_file import as_words
from .common.flags.options import TEMPLATES
from .common.flags.parser import build_parser, given_flags, options_from
from .common.formats.export import export
from .common.formats.metrics import read_metrics, read_summary
from .common.formats.runfolder import RunFolder
from .common.generate import Sampling, generate_text
from .common.measure.evaluate import Score
from .common.model import GPTModel
from .common.precision import select_device
from .common.support.errors import UserError, explain, explained
from .common.support.storage import cache_folder, checksum, write_text
from .common.text.chat.messages import Unusable, messages_of
from .common.text.chat.template import tuned_with
from .common.text.request import DataRequest
from .common.text.tokenizer import END_OF_TEXT

Location = str | os.PathLike
Text = str | Sequence[str]  # one document, or several
Edit = Callable[[GPTModel], object] | Location  # the function, or its file
_RECORD_FLAGS = ("prompt_field", "answer_field", "system")
_ONE_AT_A_TIME = threading.RLock()  # the random generator and TF32 belong to the whole process


@dataclass(frozen=True)
class Result:
    folder: Path
    val_loss: float  # the last
    losses: list[float] = field(repr=False)  # of training, a step each
    val_losses: dict[int, float] = field(repr=False)  # by step
    summary: dict = field(repr=False)  # summary.json


def train(
    *,
    text: Text | None = None,
    val_text: Text | None = None,
    edit: Edit | None = None,
    **flags: Any,
) -> Result:
    """Run 01's loop in this process. `train(data="my.txt", n_layers=2, compile=False)` is
    `01_opt_single_gpu.py --data my.txt --n-layers 2 --no-compile`."""
    script = import_module("gptspeed.ch05_training_speed.01_opt_single_gpu")
    with _restoring_tf32_and_explaining(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        parser = build_parser("train")
        given = given_flags(parser, as_words(_in_files(flags, text, val_text), parser))
        given |= {} if edit is None else {"edit": _edit(edit)}
        options = replace(options_from(given, parser, "train"), from_python=True)
        try:
            with one_process(options.device) as world:
                folder = script.train(options, world)
        except SystemExit as stop:  # it has saved
            raise KeyboardInterrupt if stop.code == 130 else stop from None
        finally:  # a notebook keeps the traceback, and with it the lock of a run that failed early
            for claimed in list(RunFolder.claimed):
                claimed.release()
    gc.collect()  # the next call may need this model's memory
    lines, summary = read_metrics(folder), read_summary(folder)
    losses = [line["train_loss"] for line in lines if "train_loss" in line]
    by_step = {line["step"]: line["val_loss"] for line in lines if "val_loss" in line}
    return Result(folder, summary["val_loss"], losses, by_step, summary)


def experiment(
    *tries: str, text: Text | None = None, val_text: Text | None = None, **flags: Any
) -> dict:
    """`experiment("--edit idea.py", seeds=5, data="my.txt")` is
    `experiment.py --try "--edit idea.py" --seeds 5 --data my.txt`. Returns its JSON."""
    if callable(flags.get("edit")) or not all(isinstance(words, str) for words in tries):
        raise UserError(
            'Give each arm as a str of flags, such as "--edit idea.py". Every run has a process of '
            "its own, so an edit must be in a file."
        )
    script = import_module("gptspeed.scripts.experiment")
    with _restoring_tf32_and_explaining():
        words = as_words(_in_files(flags, text, val_text), script.experiment_parser())
        return script.main([*words, *(f"--try={arm}" for arm in tries)])


class Model(LoadedModel):
    @contextmanager
    def _running(self) -> Iterator[None]:
        with _restoring_tf32_and_explaining():
            self.precision.apply()
            undo_outdated_swaps(self.module)  # it may have been edited since it was loaded
            yield

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int = 50,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 123,
        stop_at_end: bool = False,
    ) -> str:
        """The prompt and its continuation, as sample.py prints them."""
        if not isinstance(prompt, str):
            raise UserError(f"prompt must be a str, not a {type(prompt).__name__}.")
        sampling = replace(_sampling(temperature, top_k, top_p, seed), stop_at_end=stop_at_end)
        count = _checked("max_new_tokens", max_new_tokens, whole(0))
        with self._running():
            start = self.module, self.tokenizer, prompt
            return prompt + "".join(generate_text(*start, count, sampling, self.precision))

    def chat(
        self,
        message: str | Sequence[dict[str, str]],
        max_new_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 123,
        template: str | None = None,
        system: str | None = None,
        thinking: bool | None = None,
    ) -> str:
        """The answer to one message, or to a list of {"role": ..., "content": ...} dicts."""
        turns = [{"role": "user", "content": message}] if isinstance(message, str) else message
        are_turns = isinstance(turns, Sequence) and turns and all(map(_is_a_turn, turns))
        if not are_turns or turns[-1]["role"] != "user":
            raise UserError(
                "message must be a str, or a list of dicts that each have a role and a content. "
                "The last role must be user."
            )
        drawing = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        habits = {"template": template, "system": system, "thinking": thinking}
        with self._running():
            chat = _conversation(self, max_new_tokens, **habits, **drawing)
            return "".join(chat.answer(list(turns)))

    def answer(self, prompts: Iterable, max_new_tokens: int = 256, **settings: Any) -> list[str]:
        """The answer to each prompt, record or list of messages. It takes the settings of `chat`,
        and gives the same answers, but faster."""
        if isinstance(prompts, str | dict) or not isinstance(prompts, Iterable):
            raise UserError("prompts must be a list. For one prompt, use chat or [prompt].")
        own_fields, questions = tuned_with(self.tokenizer).get("prompt_field", ()), []
        for number, prompt in enumerate(prompts):
            record = {"prompt": prompt} if isinstance(prompt, str) else prompt
            has_own = isinstance(record, dict) and record.keys() >= set(own_fields)
            request = DataRequest(prompt_field=own_fields if has_own else ())
            try:
                questions.append(messages_of(record, request, to_answer=True))
            except Unusable as reason:
                raise UserError(f"prompts[{number}] is among records that {reason}.") from None
        with self._running():
            lines = answer_all(_conversation(self, max_new_tokens, **settings), questions, ())
            return [line["answer"] for line in with_progress(lines, len(questions))]

    def judge(
        self, instructions: Location | Iterable, max_new_tokens: int = 256, **flags: Any
    ) -> dict:
        """Answer the records, and score that as evaluate.py does. The texts are under "answers"."""
        with self._running():
            args = _parsed(flags, ("encoding", *_RECORD_FLAGS), instructions=instructions)
            chat = _conversation(self, max_new_tokens, system=args.system)
            exam = Exam(DataRequest.from_flags(args), chat, generate=False, out=None)
            return exam.sit(chat) | {"answers": exam.given[0]}

    def evaluate(
        self,
        data: Location | Sequence[Location] | None = None,
        context_length: int | None = None,
        *,
        text: Text | None = None,
        task: str | None = None,
        **flags: Any,
    ) -> Score | dict:
        """Score the whole of some files or of a text. Or score a task, whose file is `data`."""
        allowed: tuple = () if task else ("encoding", "text_field", "max_tokens", "instructions")
        allowed += _RECORD_FLAGS if "instructions" in flags else ()
        if data is None and text is None and task is None and "instructions" not in flags:
            raise UserError("evaluate needs something to score. Give data, text or task.")
        with self._running():
            args = _parsed(
                flags, allowed, text, data=data, task=task, context_length=context_length
            )
            if task and len(args.data or ()) > 1:
                raise UserError("A task's examples come from one file. Give only that as data.")
            return score(self, args, World(self.device), [])

    def export(
        self,
        to: str,
        out: Location,
        *,
        overwrite: bool = False,
        force: bool = False,
        allow_missing_edits: bool = False,
        dtype: str = "fp32",
    ) -> str:
        """Write the weights that `module` has now, as convert.py does. Returns how to open them."""
        if to not in ("hf", "gguf", "peft", "book"):
            raise UserError(f"to must be 'hf', 'gguf', 'peft' or 'book', not {to!r}.")
        with _restoring_tf32_and_explaining():
            how: dict = {"allow_missing_edits": allow_missing_edits, "force": force, "dtype": dtype}
            opened = self.module, self.tokenizer
            return export(self.source, to, _location("out", out), overwrite, **how, opened=opened)


def load(
    model: Location,
    *,
    device: str = "auto",
    precision: str = "auto",
    n_heads: int | None = None,
    tokenizer: str | None = None,
    edit: Edit | None = None,
    allow_missing_edits: bool = False,
) -> Model:
    """A run folder, best.pt, gpt2, a Hugging Face folder or a .pth file."""
    with _restoring_tf32_and_explaining(), torch.random.fork_rng(devices=[]):
        _location("model", model)
        where, _ = select_device(str(device))
        chosen, name = inference_precision(where, str(precision)), os.fspath(model)
        heads = None if n_heads is None else _checked("n_heads", n_heads, whole(1))
        options = heads, tokenizer and str(tokenizer), edit and _edit(edit), allow_missing_edits
        return Model(*open_model(name, chosen, where, *options), chosen, where, name)


def _conversation(model: Model, max_new_tokens: int, **settings: Any) -> Conversation:
    template, system, thinking = (settings.pop(n, None) for n in ("template", "system", "thinking"))
    if template not in (None, *TEMPLATES):
        raise UserError(f"template must be one of {', '.join(TEMPLATES)}, not {template!r}.")
    if not isinstance(system, str | None) or not isinstance(thinking, bool | None):
        raise UserError("system must be a str, and thinking True or False.")
    count = _checked("max_new_tokens", max_new_tokens, whole(0))
    return Conversation(model, count, _sampling(**settings), template, system, thinking)


def _parsed(flags: dict, allowed: tuple, text: Text | None = None, **more: Any) -> Namespace:
    """Keywords are checked as the training scripts' flags of the same names are."""
    if others := [name for name in flags if name not in allowed]:
        raise UserError(f"This call has no use for {others[0]}. Leave it out.")
    parser = build_parser("train")
    return parser.parse_args(as_words(_in_files(flags | more, text), parser))


def _in_files(flags: dict, text: Text | None, val_text: Text | None = None) -> dict:
    """Texts and records from memory become files in the cache, so that a run can be resumed."""
    flags = dict(flags)
    for name in ("instructions", "val_data"):
        value = flags.get(name)
        if isinstance(value, Iterable) and not isinstance(value, str | dict | os.PathLike):
            items = list(value)
            are_records = any(isinstance(item, dict | list) for item in items)
            flags[name] = _cached(_as_json_lines(items), ".jsonl") if are_records else items
    for name, value in (("data", text), ("val_data", val_text)):
        if value is not None and flags.get(name) is not None:
            raise UserError(f"Give {name} or {name.replace('data', 'text')}, not both.")
        if value is not None:
            flags[name] = _cached(_as_one_text(value), ".txt")
    return flags


def _as_one_text(text: Text) -> str:
    documents = [text] if isinstance(text, str) else text
    if not isinstance(documents, Sequence) or not all(isinstance(d, str) for d in documents):
        raise UserError("text must be a str, or a list of them with one for each document.")
    if not any(document.strip() for document in documents):
        raise UserError("text is empty. Give some text.")
    return END_OF_TEXT.join(documents)


def _as_json_lines(items: list) -> str:
    records = ({"messages": item} if isinstance(item, list) else item for item in items)
    with explained("A record is not JSON", "Give texts, numbers and lists.", TypeError, ValueError):
        return "".join(f"{json.dumps(record)}\n" for record in records)


def _cached(text: str, suffix: str) -> Path:
    text = text.encode(errors="replace").decode()
    file = cache_folder("texts-v1") / f"{checksum(text)[:16]}{suffix}"
    write_text(file, text)
    return file


def _sampling(
    temperature: float = 0, top_k: Any = 0, top_p: float = 1, seed: int = 123
) -> Sampling:
    return Sampling(
        _checked("temperature", temperature, non_negative),
        _checked("top_k", top_k or 0, whole(0)),
        _checked("top_p", top_p, fraction),
        _checked("seed", seed, whole(-(2**63), 2**64 - 1)),
    )


def _is_a_turn(turn: object) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(k), str) for k in ("role", "content"))


def _edit(edit: Any) -> Callable | Path:
    return edit if callable(edit) else _location("edit", edit)


def _location(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise UserError(f"{name} must be a path or a name, not {value!r}.")
    return path(os.fspath(value))


def _checked(name: str, value: object, as_a_flag: Callable[[str], Any]) -> Any:
    try:
        return as_a_flag(str(value))
    except ArgumentTypeError as error:
        raise UserError(f"{name} {error}.") from None
    except ValueError:
        raise UserError(f"{name} cannot be {value!r}. Give a number of the right kind.") from None


@contextmanager
def _restoring_tf32_and_explaining() -> Iterator[None]:
    """Leave TF32 as it was, and raise whatever the caller can mend as a UserError."""
    with _ONE_AT_A_TIME:
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:  # it was set by the newer switch, which this one cannot read
            before = "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
        try:
            yield
        except Exception as error:
            if not isinstance(error, UserError) and (message := explain(error)):
                raise UserError(message) from error
            raise
        finally:
            torch.set_float32_matmul_precision(before)
