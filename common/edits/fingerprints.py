"""Tell stock code by a hash of its syntax, in which comments, annotations and layout do not count.

stock.json holds, by name, that hash for each function of the lesson and the value of each constant.
Code is stock if it matches, and so do the helpers and the constants that it names.
"""

import ast
import hashlib
import json
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ..config import RECIPES, Recipe

LIBRARY = str(__package__).removesuffix(".edits")  # common, or gptspeed.common once installed
MODEL_FILES = ("model", "qwen3", "lora")
TRAINING_FILES = (
    "faster",
    "loss",
    "optim",
    "muon",
    "data",
    "instructions",
    "short_text",
    "copying",
)
LESSON = MODEL_FILES + TRAINING_FILES
LESSON_MODULES = [f"{LIBRARY}.{stem}" for stem in LESSON]
BOOK = ("LayerNorm", "GELU", "FeedForward", "MultiHeadAttention", "TransformerBlock", "GPTModel")
TABLE = Path(__file__).with_name("stock.json")
PLAIN_VALUES = (bool, int, float, str, type(None))
WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "kind", "ctx", "is_lazy")


def edit_fingerprint(thing: Any, name: str = "") -> str:
    """Of all that is not stock in a function or class, and in what it uses. "" if all is stock.

    `name` is that under which it was found: even stock code is an edit in another's place.
    """
    marks = marks_of(thing, name, []) if name or thing is not None else ()
    changes = {(name, mark) for name, mark in marks if mark not in stock_table().get(name, [""])}
    return digest(sorted(changes)) if changes else ""


def marks_of(thing: Any, name: str, seen: list) -> Iterator[tuple[str, str]]:
    """Its name with its hash or value, and then those of its parts. Other things have "" for it."""
    thing, mark = _unwrap(thing), ""
    name, parts = name or getattr(thing, "__qualname__", ""), {}
    if _is_setting(thing):
        mark = repr(thing)
    elif isinstance(thing, FunctionType) and not is_library_code(thing):
        defaults = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
        mark = source_fingerprint(thing)
        parts = _used_by(thing) | {f"{name}({n})": value for n, value in enumerate(defaults)}
    elif isinstance(thing, partial):
        parts = {"": thing.func} | {str(n): a for n, a in enumerate(thing.args)} | thing.keywords
    elif isinstance(thing, type):
        parts = class_members(thing)
    elif callable(thing) and not is_library_code(type(thing)):  # it has a __call__ method
        parts = {"": type(thing)} | ({} if isinstance(thing, nn.Module) else _members(thing))
    yield name, mark
    if parts and not any(thing is other for other in seen):
        seen.append(thing)
        for its_name, part in parts.items():
            yield from marks_of(part, its_name, seen)


def _used_by(function: FunctionType) -> dict[str, Any]:
    """What it reads from its file, or from the function around it."""
    scope, used = dict(function.__globals__), {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            scope[name] = cell.cell_contents
    for name, _, attribute in (n.partition(".") for n in sorted(_read(function.__code__)[1])):
        value = scope.get(name)
        is_a_layer = isinstance(value, type) and issubclass(value, nn.Module)
        if is_a_layer and (_module_of(value) in LESSON_MODULES or name in BOOK):
            continue  # each of these is examined for itself
        if isinstance(value, ModuleType) and isinstance(vars(value).get(attribute), FunctionType):
            used[attribute] = vars(value)[attribute]  # such as F.cross_entropy
        elif name in scope:
            used[name] = value
    return used


def class_members(kind: type) -> dict[str, Any]:
    """Its own and its bases', by their names in the table, such as "GELU.forward"."""
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if not is_library_code(base):  # outside the lesson, only the book's classes can be stock
            owner = base.__name__ if base.__module__ in LESSON_MODULES else f"book {base.__name__}"
            found |= {f"{owner}.{name}": part for name, part in _members(base).items()}
        elif "forward" in vars(base):  # which a reader may have patched
            found[f"torch {base.__name__}.forward"] = vars(base)["forward"]
    return found


def _members(owner: Any) -> dict[str, Any]:
    """The functions and the settings that a class or an object holds itself."""
    parts = {name: _unwrap(value) for name, value in getattr(owner, "__dict__", {}).items()}
    return {
        name: part
        for name, part in parts.items()
        if (callable(part) and not name.startswith("__annotate") and not isinstance(part, type))
        or (name[0] != "_" and _is_setting(part))
    }


def lesson_parts() -> Iterator[tuple[str, str, Any]]:
    """The file, name and present value of each function, method and constant of the lesson."""
    yield "config", "RECIPES", RECIPES
    for stem, module in zip(LESSON, LESSON_MODULES, strict=True):
        for name, value in list(vars(import_module(module)).items()):
            home = _module_of(value := _unwrap(value))
            is_imported = home != module and (home in LESSON_MODULES or is_library_code(value))
            if isinstance(value, type) and home == module:
                yield from ((stem, f"{name}.{n}", part) for n, part in _members(value).items())
            elif (callable(value) and not is_imported) or (name.isupper() and _is_setting(value)):
                yield stem, name, value


def is_library_code(thing: Any) -> bool:
    """Whether it belongs to torch, to Python, or to this project outside its lesson files."""
    module = _module_of(thing)
    if module.startswith(f"{LIBRARY}."):
        return module not in LESSON_MODULES
    others = {"torch", "numpy", *sys.stdlib_module_names} - {"test", "code"}
    return module.partition(".")[0] in others


def _module_of(thing: Any) -> str:
    if isinstance(thing, FunctionType):  # a decorator can forge its __module__
        return thing.__globals__.get("__name__", "")
    return getattr(thing, "__module__", None) or ""


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_setting, value.items() if isinstance(value, dict) else value))
    return isinstance(value, (*PLAIN_VALUES, Recipe))


def _unwrap(thing: Any) -> Any:
    """The function inside a method, a property, or a decorator of torch's such as no_grad."""
    if isinstance(thing, staticmethod | classmethod | MethodType):
        return _unwrap(thing.__func__)
    if isinstance(thing, FunctionType) and "__wrapped__" in vars(thing) and is_library_code(thing):
        return _unwrap(vars(thing)["__wrapped__"])
    return thing.fget if isinstance(thing, property) else thing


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
        docstrings = [p for p in node if isinstance(p, ast.Expr) and type(p.value) is ast.Constant]
        return [_syntax(part, visited) for part in node if part not in docstrings]
    if not isinstance(node, ast.AST):
        return repr(node)
    visited.append(node)
    fields = [(name, part) for name, part in ast.iter_fields(node) if part not in (None, [])]
    kept = [[name, _syntax(part, visited)] for name, part in fields if name not in WITHOUT_EFFECT]
    return [type(node).__name__, kept]


@cache
def stock_table() -> dict[str, list[str]]:
    return json.loads(TABLE.read_bytes())
