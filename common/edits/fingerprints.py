"""One hash of a function's syntax, in which comments, annotations and layout do not count.

stock.json holds that hash for each function of the lesson, and the value of each constant. Code is
stock if it matches, and so do the helpers and the constants that it names.
"""

import ast
import hashlib
import inspect
import json
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ..config import RECIPES, Recipe

LIBRARY = str(__package__).removesuffix(".edits")  # common, or gptspeed.common once installed
MODEL_FILES = ("model", "qwen3", "lora")
LESSON = (*MODEL_FILES, "faster", "loss", "optim", "muon", "data", "instructions", "short_text")
TABLE = Path(__file__).with_name("stock.json")
PLAIN_VALUES = (bool, int, float, str, type(None))
WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "kind", "ctx", "is_lazy")


def edit_fingerprint(thing: Any, place: str = "") -> str:
    """Of all that is not stock in a function or class, and in what it uses. "" if all is stock.

    `place` is where it was found, such as "qwen3.rotate", if something else may have stood there.
    """
    changes = [] if thing is None and not place else sorted(set(_changes(thing, place, [])))
    return digest(changes) if changes else ""


def _changes(thing: Any, place: str, seen: list) -> Iterator[str]:
    thing, expected = _unwrap(thing), stock_table().get(place)
    if _is_setting(thing):
        if repr(thing) != expected:
            yield f"{place.rpartition('.')[2]} = {thing!r}"
        return
    if expected and place_of(thing) != place:  # even stock code is an edit in another's place
        yield getattr(thing, "__qualname__", type(thing).__name__)
    if any(thing is other for other in seen):
        return
    seen.append(thing)
    parts: dict[Any, Any] = {}
    if isinstance(thing, FunctionType) and not is_library_code(thing):
        parts = _used_by(thing)
        if (own := source_fingerprint(thing)) != stock_table().get(place_of(thing)):
            yield own
            parts |= dict(enumerate(thing.__defaults__ or ())) | (thing.__kwdefaults__ or {})
    elif isinstance(thing, partial):
        parts = dict(enumerate([thing.func, *thing.args])) | thing.keywords
    elif isinstance(thing, type):
        for base in (base for base in reversed(thing.__mro__) if not is_library_code(base)):
            parts |= {f"{place_of(base)}.{name}": part for name, part in members(base).items()}
    elif callable(thing) and not is_library_code(type(thing)):  # it has a __call__ method
        parts = {"class": type(thing)} | members(thing)
    for name, part in parts.items():
        yield from _changes(part, str(name), seen)


def _used_by(function: FunctionType) -> dict:
    """What it reads from its file, or from the function around it, by place."""
    scope, file, used = dict(function.__globals__), place_of(function).partition(".")[0], {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            scope[name] = cell.cell_contents
    for name, _, attribute in (name.partition(".") for name in _read(function.__code__)[1]):
        value = scope.get(name)
        is_our_layer = isinstance(value, type) and issubclass(value, nn.Module) and place_of(value)
        if isinstance(value, ModuleType) and inspect.isfunction(vars(value).get(attribute)):
            used[f"{name}.{attribute}"] = vars(value)[attribute]  # such as F.cross_entropy
        elif name in scope and not is_our_layer:  # each layer of a model is examined for itself
            used[f"{file}.{name}"] = value
    return used


def members(owner: Any) -> dict[str, Any]:
    """The functions and the settings that a class or an object holds itself."""
    parts = {name: _unwrap(value) for name, value in getattr(owner, "__dict__", {}).items()}
    return {
        name: part
        for name, part in parts.items()
        if (callable(part) and not name.startswith("__annotate") and not isinstance(part, type))
        or (name[0] != "_" and _is_setting(part))
    }


def place_of(thing: Any) -> str:
    """Where in the lesson a function or class was defined, such as "model.GELU.forward". Or ""."""
    stem = _module_of(thing).removeprefix(f"{LIBRARY}.")
    is_ours = stem in LESSON and stem != _module_of(thing)
    return f"{stem}.{getattr(thing, '__qualname__', '')}" if is_ours else ""


def is_library_code(thing: Any) -> bool:
    """Whether it belongs to torch, to Python, or to this project outside its lesson files."""
    module = _module_of(thing)
    if module.startswith(f"{LIBRARY}."):
        return not place_of(thing)
    others = {"torch", "numpy", *sys.stdlib_module_names} - {"test", "code"}
    return module.partition(".")[0] in others


def _module_of(thing: Any) -> str:
    if isinstance(thing, FunctionType):  # a decorator can forge its __module__
        return thing.__globals__.get("__name__", "")
    return getattr(thing, "__module__", None) or ""


def _is_setting(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_setting(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return isinstance(value, (*PLAIN_VALUES, Recipe))


def _unwrap(thing: Any) -> Any:
    """The function inside a method, a property, or a decorator of torch's such as no_grad."""
    if isinstance(thing, property):
        return thing.fget
    if isinstance(thing, staticmethod | classmethod) or inspect.ismethod(thing):
        return _unwrap(thing.__func__)
    if isinstance(thing, FunctionType) and "__wrapped__" in vars(thing) and is_library_code(thing):
        return _unwrap(vars(thing)["__wrapped__"])
    return thing


def source_fingerprint(function: FunctionType | FrameType) -> str:
    return _read(function.f_code if isinstance(function, FrameType) else function.__code__)[0]


def file_fingerprint(path: Path) -> str:
    return digest(_syntax(ast.parse(path.read_bytes()), []))


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _read(code: CodeType) -> tuple[str, set[str]]:
    """The hash of a function's syntax, and the outer names that it reads."""
    compiled, definitions = _parse("".join(linecache.getlines(code.co_filename)))
    found = definitions.get((code.co_firstlineno, code.co_name))
    # A file that has changed since its import cannot vouch for the code that is running.
    if found and (code in compiled or not Path(code.co_filename).is_file()):
        return _summary(*found)
    values = [value for part in _with_inner(code) for value in (*part.co_consts, *part.co_names)]
    plain = [value for value in values if not isinstance(value, CodeType)]
    return digest([code.co_code, plain]), {*code.co_names, *code.co_freevars}


@cache
def _parse(source: str) -> tuple[set[CodeType], dict[tuple[int, str], list]]:
    """A file's compiled functions, and their syntax by first line and name."""
    try:
        tree, compiled = ast.parse(source), compile(source, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return set(), {}
    definitions: dict[tuple[int, str], list] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            definitions.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            definitions[first, node.name] = [node]
    return set(_with_inner(compiled)), definitions


def _with_inner(code: CodeType) -> list[CodeType]:
    inner = (value for value in code.co_consts if isinstance(value, CodeType))
    return [code, *(part for value in inner for part in _with_inner(value))]


@cache
def _summary(*definitions: Any) -> tuple[str, set[str]]:
    first, is_lambda = definitions[0], isinstance(definitions[0], ast.Lambda)
    nodes: list = []
    parts = list(definitions) if is_lambda else [first.decorator_list, first.args, first.body]
    syntax = digest(_syntax(parts, nodes))
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    # What it is given, assigns or appends to is a variable, and not a setting.
    variables = {node.arg for node in nodes if isinstance(node, ast.arg)}
    variables |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    variables |= {name.removesuffix(".append") for name in names if name.endswith(".append")}
    return syntax, {name for name in names if name.partition(".")[0] not in variables}


def _syntax(node: Any, visited: list) -> Any:
    """The tree as nested lists. Unlike ast.dump's text, they are the same in every Python."""
    if isinstance(node, list):
        return [_syntax(part, visited) for part in node if not _is_a_docstring(part)]
    if not isinstance(node, ast.AST):
        return repr(node)
    visited.append(node)
    fields = [(name, part) for name, part in ast.iter_fields(node) if part not in (None, [])]
    kept = [[name, _syntax(part, visited)] for name, part in fields if name not in WITHOUT_EFFECT]
    return [type(node).__name__, kept]


def _is_a_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def stock_table() -> dict[str, str]:
    return json.loads(TABLE.read_bytes())


def lesson_parts() -> dict[str, Any]:
    """Each function, method and constant of the lesson, as it is now, by place."""
    parts: dict[str, Any] = {"config.RECIPES": RECIPES}
    for stem in LESSON:
        for name, value in vars(import_module(f"{LIBRARY}.{stem}")).items():
            place, value = f"{stem}.{name}", _unwrap(value)
            if isinstance(value, type) and place_of(value) == place:
                parts |= {f"{place}.{method}": part for method, part in members(value).items()}
            elif place in stock_table() or place_of(value) == place or name.isupper():
                parts[place] = value
    return {place: part for place, part in parts.items() if callable(part) or _is_setting(part)}
