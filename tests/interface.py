"""Describe a checkout's public names, signatures and flags, to compare one release with the next.

python tests/interface.py CHECKOUT > tests/released/VERSION/interface.json
"""

import argparse
import ast
import importlib
import inspect
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

TRAINING = ("orig", "train", "ddp", "fsdp")


def parameters(function):
    """`name=` has a default, `*name` and `**name` collect."""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception class
        return ""
    return " ".join(
        stars.get(p.kind, "") + p.name + "=" * (p.default is not p.empty) for p in found
    )


def defined_names(path):
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(member, ast.FunctionDef):
                    yield f"{node.name}.{member.name}"
        elif isinstance(node, ast.Assign):
            yield from (n.id for n in ast.walk(node.targets[0]) if isinstance(n, ast.Name))


def public_names(path):
    return [name for name in defined_names(path) if "._" not in f".{name}"]


def describe(module, name):
    value = importlib.import_module(module)
    for part in name.split("."):
        value = getattr(value, part)
    return parameters(value) if inspect.isroutine(value) or inspect.isclass(value) else None


def flags(root, commands):
    """The flags of the training scripts and of these commands, with their choices."""
    from common.options import build_parser

    parsers = {name: build_parser(name) for name in TRAINING}
    for name in [name for name in commands if name not in TRAINING]:

        def capture(parser, *args, name=name):
            parsers[name] = parser
            raise InterruptedError

        with mock.patch.object(argparse.ArgumentParser, "parse_args", capture):
            try:
                runpy.run_path(str(root / "scripts" / f"{name}.py"))["main"]()
            except InterruptedError:
                continue
    return {
        name: {f: " ".join(a.choices or ()) for a in parser._actions for f in a.option_strings}
        for name, parser in parsers.items()
    }


if __name__ == "__main__":
    root = Path(sys.argv[1])
    sys.path.insert(0, str(root))
    names = {}
    for path in sorted(root.glob("common/[!_]*.py")):
        module = f"{path.parent.name}.{path.stem}"
        names[module] = {name: describe(module, name) for name in public_names(path)}
    for script in root.glob("ch05_training_speed/0*.py"):  # a reader's copy must go on running
        for node in ast.walk(ast.parse(script.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("common."):
                imported = {a.name: describe(node.module, a.name) for a in node.names}
                names.setdefault(node.module, {}).update(imported)
    methods = [name for name in public_names(root / "gptspeed" / "_api.py") if "." in name]
    api = [*importlib.import_module("gptspeed").__all__, *methods]
    names["gptspeed"] = {name: describe("gptspeed", name) for name in api}
    commands = sorted({path.stem for path in root.glob("scripts/*.py")} - {"bootstrap", "cli"})
    print(json.dumps({"names": names, "flags": flags(root, commands)}, indent=1))
