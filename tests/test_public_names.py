"""Pins every public name, signature and flag in `public_names.txt`.

After an addition, rewrite that file with `python tests/test_public_names.py`.
"""

import argparse
import ast
import dataclasses
import enum
import inspect
import re
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

import tilegrad
from tilegrad import eager, xl
from tilegrad.eager._core.nodes import Node, RemovableHandle
from tilegrad_tools.main import COMMANDS

PINNED = Path(__file__).with_name("public_names.txt")

# The modules that these export are public too.
MODULES = """
    tilegrad tilegrad.enums tilegrad.ops tilegrad.optim tilegrad.poptorch_core tilegrad.profiling
    tilegrad.popdist tilegrad.popdist.poptorch tilegrad.eager tilegrad.xl tilegrad.xl.addons
    tilegrad.xl.addons.graph tilegrad.xl.addons.named_tensors tilegrad.xl.addons.variable_factory
"""
DUNDERS = re.compile(
    r"__([ri]?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)|neg|pos|abs"
    r"|invert|eq|ne|lt|le|gt|ge|bool|int|float|index|len|iter|next|contains|(get|set|del)item"
    r"|call|enter|exit|array|dlpack)__"
)


def unlisted():
    """What no `__all__` has: names that load on first use, and types that users are handed."""
    options = tilegrad.Options()
    groups = ("Distributed", "Jit", "Precision", "TensorLocations", "Training")
    dtypes = (eager.dtype, float)
    return {
        "tilegrad.AsynchronousDataAccessor": tilegrad.AsynchronousDataAccessor,
        "tilegrad.DataLoader": tilegrad.DataLoader,
        **{f"tilegrad.Options.{name}": type(getattr(options, name)) for name in groups},
        **{f"tilegrad.eager.{n}": x for n, x in vars(eager).items() if isinstance(x, dtypes)},
        "tilegrad.eager.<grad_fn>": Node,
        "tilegrad.eager.<handle>": RemovableHandle,
        "tilegrad.xl.transforms.autodiff.autodiff": xl.transforms.autodiff.autodiff,
    }


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("tilegrad")


def exported(module):
    """Its `__all__`, or else the functions and classes that it defines or passes on."""
    homes = module.__name__, module.__name__.replace("tilegrad.", "tilegrad.poptorch.")
    own = [n for n, x in vars(module).items() if callable(x) and x.__module__ in homes]
    return getattr(module, "__all__", [name for name in own if not name.startswith("_")])


def members(kind):
    """The public members that our own classes give it."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        found |= dict.fromkeys(getattr(base, "__dataclass_fields__", ())) | dict(vars(base))
    return {n: x for n, x in found.items() if not n.startswith("_") or DUNDERS.fullmatch(n)}


def shown(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    try:
        return repr(ast.literal_eval(repr(value)))
    except (SyntaxError, ValueError):
        return getattr(value, "__name__", "...")


def parameters(function, skip=0):
    listed = list(inspect.signature(function).parameters.values())
    listed = listed[skip:] if listed and listed[0].kind != listed[0].VAR_POSITIONAL else listed
    text = str(inspect.Signature([p.replace(annotation=p.empty, default=p.empty) for p in listed]))
    defaults = {p.name: f"={shown(p.default)}" for p in listed if p.default is not p.empty}
    return re.sub(r"\w+", lambda name: name[0] + defaults.get(name[0], ""), text)


def member_text(name, member):
    if isinstance(member, (property, cached_property)):
        return " property" + (", settable" if getattr(member, "fset", None) else "")
    if isinstance(member, (staticmethod, classmethod)):
        return parameters(member.__func__, isinstance(member, classmethod))
    if isinstance(member, enum.Enum):
        return f" = {member.value!r}"
    is_method = (inspect.isfunction(member) and not name.startswith("__")) or name == "__call__"
    return parameters(member, 1) if is_method else ""


def constructor(kind):
    if "__signature__" in vars(kind) and not issubclass(kind, enum.Enum):
        return parameters(kind)
    maker = next(base for base in kind.__mro__ if "__init__" in vars(base))
    return parameters(maker.__init__, 1) if is_ours(maker) else ""


@cache
def public():
    """Each dotted name, with its object and the rest of its line."""
    things, modules = unlisted(), {name: import_module(name) for name in MODULES.split()}
    while modules:
        path, things[path] = modules.popitem()
        for name in exported(things[path]):
            thing = getattr(things[path], name)
            (modules if inspect.ismodule(thing) else things)[f"{path}.{name}"] = thing
    homes = {}
    for path in sorted(things, key=lambda path: (path.count("."), path)):
        if inspect.isclass(things[path]):
            homes.setdefault(things[path], path)

    found = {}
    for path, thing in things.items():
        if inspect.ismodule(thing):
            found[path] = thing, " module"
        elif not inspect.isclass(thing):
            found[path] = thing, parameters(thing) if callable(thing) else ""
        elif homes[thing] != path:
            found[path] = thing, f" is {homes[thing]}"
        else:
            found |= class_lines(path, thing, homes)
    return found


def class_lines(path, kind, homes):
    """Members are left to the nearest public base, unless they differ from its."""
    base = next((base for base in kind.__mro__[1:] if base in homes), None)
    inherited = {n: member_text(n, x) for n, x in members(base).items()} if base else {}
    lines = {path: (kind, f"{constructor(kind)} class" + (f" of {homes[base]}" if base else ""))}
    for name, member in members(kind).items():
        if (text := member_text(name, member)) != inherited.get(name):
            lines[f"{path}.{name}"] = member, text
    return lines


def command_lines():
    lines = {"$tilegrad:--version": ""}
    for command, module in COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        lines[f"$tilegrad:{command}"] = ""
        for place, action in enumerate(parser._actions):
            facts = [
                *([] if action.option_strings else [f"position={place}"]),
                *(["required"] if action.option_strings and action.required else []),
                *([] if action.nargs is None else [f"nargs={action.nargs}"]),
                *([] if action.default is None else [f"default={action.default}"]),
            ]
            for flag in action.option_strings or [action.dest]:
                lines[f"$tilegrad:{command}:{flag}"] = "".join(f" {fact}" for fact in facts)
                lines |= {f"$tilegrad:{command}:{flag}={c}": "" for c in action.choices or ()}
    return lines


def present():
    return dict(sorted(({n: text for n, (_, text) in public().items()} | command_lines()).items()))


def only_adds_options(old, new):
    """Whether each call that fits the old line means the same by the new one."""

    def parsed(line):
        signature, _, rest = line.rpartition(")")
        given = ast.parse(f"def f{signature or '('}): ...").body[0].args
        ordered = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults
        pairs = zip([*ordered, *given.kwonlyargs], [*defaults, *given.kw_defaults], strict=True)
        named = {a.arg: default and ast.unparse(default) for a, default in pairs}
        return [a.arg for a in ordered], named, (rest, bool(given.vararg), bool(given.kwarg))

    (order, named, rest), (new_order, new_named, new_rest) = parsed(old), parsed(new)
    return (
        rest == new_rest
        and new_order[: len(order)] == order
        and all(name in new_named and named[name] in (None, new_named[name]) for name in named)
        and all(default for name, default in new_named.items() if name not in named)
    )


def differences(old, new):
    """The lines that break a caller, and those that only add something."""
    breaks = [f"{name}{old[name]} is gone" for name in old if name not in new]
    additions = [name + new[name] for name in new if name not in old]
    for name in (name for name in old if new.get(name, old[name]) != old[name]):
        kind = additions if only_adds_options(old[name], new[name]) else breaks
        kind.append(f"{name}{old[name]} became {name}{new[name]}")
    return breaks, additions


def test_public_names_and_signatures_are_the_pinned_ones():
    pinned = dict(re.findall(r"^([^ (\n]+)(.*)$", PINNED.read_text(), re.MULTILINE))
    breaks, additions = differences(pinned, present())
    assert not breaks, "\n  ".join(["These break users' code, so keep the old form:", *breaks])
    assert not additions, "\n  ".join(
        ["Nothing breaks. Pin these with `python tests/test_public_names.py`:", *additions]
    )


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("(a, b=1, d=2, *, c=0)", False),
        ("(a=0, b=1, c=0, *, d=None)", False),
        ("(a, d=2, b=1, *, c=0)", True),
        ("(a, b=2, *, c=0)", True),
        ("(a, b=1, *, c=0, d)", True),
        ("(x, b=1, *, c=0)", True),
        ("(a, *, b=1, c=0)", True),
        (" property", True),
    ],
)
def test_a_break_is_told_from_an_addition(new, breaks):
    found = differences({"f": "(a, b=1, *, c=0)"}, {"f": new})
    assert list(map(len, found)) == [breaks, not breaks]


def needs_docstring(path, thing):
    kinds = (property, cached_property, staticmethod, classmethod, type, ModuleType)
    return not path.endswith("__") and (isinstance(thing, kinds) or inspect.isfunction(thing))


def docstring(thing):
    """A method may inherit one and a class may not. What `dataclass` makes up is none."""
    if not inspect.isclass(thing):
        return inspect.getdoc(getattr(thing, "__func__", thing))
    text = thing.__doc__ or ""
    is_made_up = dataclasses.is_dataclass(thing) and text.startswith(f"{thing.__name__}(")
    return "" if is_made_up else text.strip()


def test_every_public_name_has_a_docstring():
    lacking = [n for n, (x, _) in public().items() if needs_docstring(n, x) and not docstring(x)]
    assert not lacking, "\n  ".join(["These have no docstring:", *sorted(lacking)])


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name}{text}\n" for name, text in present().items()))
