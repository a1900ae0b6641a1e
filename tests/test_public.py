"""The public interface is what public.txt lists, so that it changes only on purpose."""

import importlib
import inspect
import re
from pathlib import Path

import typer

from tilewright import cli

ROOT = Path(__file__).parent.parent
LISTED = set((ROOT / "tests" / "public.txt").read_text().splitlines())
MODULES = [
    "tilewright",
    *(f"tilewright.{name}" for name in ["harness", "llm", "ops", "ranks", "sim", "timeline"]),
]
# Users get these from a function, and never call their constructors.
HANDED_OUT = {
    "Compiled",
    "DType",
    "Kernel",
    "LowBit",
    "Model",
    "Packed2to4",
    "Remark",
    "Span",
    "Tensor",
    "Tile",
}


def signature(function):
    whole = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in whole.parameters.values() if x.name != "self"]
    return re.sub(r"<[^,]*>", "...", str(whole.replace(parameters=bare, return_annotation=whole.empty)))


def offered():
    for module in map(importlib.import_module, MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def names():
    for name, x in offered():
        is_error = inspect.isclass(x) and issubclass(x, Exception)
        yield name + (signature(x) if callable(x) and not is_error and x.__name__ not in HANDED_OUT else "")


def attributes():
    for name, x in offered():
        for member in {*dir(x), *getattr(x, "__dataclass_fields__", ())} if inspect.isclass(x) else ():
            if member[0] != "_":
                found = getattr(x, member, None)
                is_method = inspect.isfunction(found) or inspect.ismethod(found)
                yield f"{name}.{member}" + (signature(found) if is_method else "")


def commands(command, path):
    if subcommands := getattr(command, "commands", None):
        for name in sorted(subcommands):
            yield from commands(subcommands[name], f"{path} {name}")
    else:
        yield " ".join([path, *(word for x in command.params for word in (*x.opts, *x.secondary_opts))])


def interface():
    return {*names(), *commands(typer.main.get_command(cli.app), "$ tilewright")}


def test_what_is_listed_still_exists():
    assert LISTED - interface() - set(attributes()) == set()


def test_what_is_offered_is_listed():
    assert interface() - LISTED == set()


def test_the_manual_imports_only_what_is_public():
    text = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    lines = re.findall(r"^from (tilewright\S*) import (.+)", text, re.MULTILINE)
    imported = {f"{module}.{name}" for module, listed in lines for name in listed.split(", ")}
    assert imported and imported - {*MODULES, *dict(offered())} == set()
