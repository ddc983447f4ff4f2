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
BOOK = ("LayerNorm", "GELU", "FeedForward", "MultiHeadAttention", "TransformerBlock", "GPTModel")
TABLE = Path(__file__).with_name("stock.json")
PLAIN_VALUES = (bool, int, float, str, type(None))
WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "kind", "ctx", "is_lazy")
DEBUGGING = "debugging"  # the fingerprint of code that has only gained an assert or a print


def edit_fingerprint(thing: Any, place: str = "") -> str:
    """Of all that is not stock in a function or class, and in what it uses. "" if all is stock.

    `place` is where it was found, such as "model.future", if something else may have stood there.
    """
    found = set(_changes(thing, place, []))
    return digest(sorted(found - {DEBUGGING})) if found - {DEBUGGING} else "".join(found)


def _changes(thing: Any, place: str, seen: list) -> Iterator[str]:
    thing, expected = _unwrap(thing), stock_table().get(place)
    if _is_setting(thing):
        yield from [f"{place.rpartition('.')[2]} = {thing!r}"] if repr(thing) != expected else []
        return
    if expected and place_of(thing) != place:  # even stock code is an edit in another's place
        yield getattr(thing, "__qualname__", type(thing).__name__)
    if any(thing is other for other in seen):
        return
    seen.append(thing)
    parts: dict[str, Any] = {}
    if isinstance(thing, FunctionType) and not is_library_code(thing):
        yield from _changes_in_function(thing, seen)
    elif isinstance(thing, partial):
        parts = {str(n): part for n, part in enumerate([thing.func, *thing.args])} | thing.keywords
    elif isinstance(thing, type):
        for base in (base for base in reversed(thing.__mro__) if not is_library_code(base)):
            parts |= {f"{place_of(base)}.{name}": part for name, part in members(base).items()}
    elif callable(thing) and not is_library_code(type(thing)):  # it has a __call__ method
        parts = {"class": type(thing)} | members(thing)
    for name, part in parts.items():
        yield from _changes(part, name, seen)


def _changes_in_function(function: FunctionType, seen: list) -> Iterator[str]:
    place, scope = place_of(function), dict(function.__globals__)
    module, (outer, is_inner, _) = place.partition(".")[0], place.partition(".<locals>")
    if is_inner and outer in stock_table():  # it is part of the function around it
        yield from _changes(lesson_part(outer), outer, seen)
        return
    syntax, names, attributes = _read(function.__code__)
    if syntax != (expected := stock_table().get(place, "")):
        without_checks = syntax.partition("+")[0]
        yield DEBUGGING if without_checks == expected.partition("+")[0] else without_checks
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            yield from () if without_checks == expected else _changes(default, "", seen)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            scope[name] = cell.cell_contents
    for name in names & scope.keys():
        value = scope[name]
        if isinstance(value, ModuleType):
            for used in filter(inspect.isfunction, map(vars(value).get, attributes)):
                yield from _changes(used, "", seen)
        elif not (isinstance(value, type) and issubclass(value, nn.Module) and place_of(value)):
            yield from _changes(value, f"{module}.{name}", seen)  # a layer is examined for itself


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


def lesson_part(place: str) -> Any:
    """What stands at such a place now, or None."""
    stem, *names = place.split(".")
    part: Any = import_module(f"{LIBRARY}.{stem}")
    for name in names:
        part = getattr(part, "__dict__", {}).get(name)
    return part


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


def class_hash(kind: type) -> str:
    """Of the syntax of any class, even one in a notebook. "" if it has no source."""
    parts = members(kind)
    methods = {name: part for name, part in parts.items() if isinstance(part, FunctionType)}
    if not any(linecache.getlines(method.__code__.co_filename) for method in methods.values()):
        return ""
    hashes = dict.fromkeys(parts) | {name: source_fingerprint(f) for name, f in methods.items()}
    return digest([[base.__name__ for base in kind.__bases__], sorted(hashes.items())])


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _read(code: CodeType) -> tuple[str, set[str], set[str]]:
    """The hash of a function's syntax, the outer names that it reads, and its attributes' names."""
    compiled, definitions = _parse("".join(linecache.getlines(code.co_filename)))
    found = definitions.get((code.co_firstlineno, code.co_name))
    # A file that has changed since its import cannot vouch for the code that is running.
    if found and (code in compiled or not Path(code.co_filename).is_file()):
        return _summary(*found)
    inner = _with_inner(code)
    values = [value for part in inner for value in part.co_consts if type(value) is not CodeType]
    names = [name for part in inner for name in (*part.co_names, *part.co_freevars)]
    return digest([[part.co_code for part in inner], values, names]), set(names), set(names)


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
def _summary(*definitions: Any) -> tuple[str, set[str], set[str]]:
    first = definitions[0]
    nodes: list = []
    is_lambda = isinstance(first, ast.Lambda)
    parts = list(definitions) if is_lambda else [first.decorator_list, first.args, first.body]
    syntax = digest(_syntax(parts, nodes))
    checks = [ast.unparse(node) for node in ast.walk(first) if _is_a_check(node)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    # What it assigns or appends to is a variable, and not a setting.
    names -= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names -= {node.arg for node in nodes if isinstance(node, ast.arg)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    names -= {ast.unparse(node.value) for node in attributes if node.attr == "append"}
    return f"{syntax}+{digest(checks)}" if checks else syntax, names, {a.attr for a in attributes}


def _syntax(node: Any, visited: list) -> Any:
    """The tree as nested lists. Unlike ast.dump's text, they are the same in every Python."""
    if isinstance(node, list):
        return [_syntax(n, visited) for n in node if not (_is_a_docstring(n) or _is_a_check(n))]
    if not isinstance(node, ast.AST):
        return repr(node)
    visited.append(node)
    fields = [(name, part) for name, part in ast.iter_fields(node) if part not in (None, [])]
    kept = [[name, _syntax(part, visited)] for name, part in fields if name not in WITHOUT_EFFECT]
    return [type(node).__name__, kept]


def _is_a_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_a_check(node: Any) -> bool:
    """An assert or a print that assigns nothing, and calls no in-place method such as mul_."""
    is_print = isinstance(node, ast.Expr) and ast.unparse(node).startswith("print(")
    if not (is_print or isinstance(node, ast.Assert)):
        return False
    return not any(sign in ast.unparse(node) for sign in (":=", "_("))


@cache
def stock_table() -> dict[str, str]:
    return json.loads(TABLE.read_bytes())


def current_table() -> dict[str, str]:
    """What stock.json would hold if the lesson, as it is now, were declared to be stock."""
    book = import_module("llms_from_scratch.ch04")
    parts: dict[str, Any] = {"config.RECIPES": RECIPES}
    for stem in LESSON:
        for name, value in vars(import_module(f"{LIBRARY}.{stem}")).items():
            place = f"{stem}.{name}"
            if isinstance(value, type) and place_of(value) == place:
                parts |= {f"{place}.{method}": part for method, part in members(value).items()}
            elif place_of(_unwrap(value)) == place or (name.isupper() and _is_setting(value)):
                parts[place] = _unwrap(value)
    return {
        place: source_fingerprint(part) if callable(part) else repr(part)
        for place, part in parts.items()
    } | {f"book.{name}": class_hash(getattr(book, name)) for name in BOOK}
