"""Pins every public name and signature.

`python -m tests.test_public_api` writes public_api.txt again. released_api.txt is a copy of it that only a
release may replace: what it has may gain options, and never go.
"""

import ast
import enum
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

PINS = Path(__file__).with_name("public_api.txt")
RELEASED = PINS.with_name("released_api.txt")
INTEGRATIONS = ("asgi", "functions", "langchain", "model_apis", "openai_agents", "pydantic_ai", "server")
MODULES = ["di_mcp", "di_mcp.testing", *(f"di_mcp.integrations.{name}" for name in INTEGRATIONS)]
MADE_BY_US = {"EventStream", "SyncEventStream", "ToolCallback", "SyncToolCallback", "PendingCall"}
FOR_OUR_OWN_MODULES = {"handle"}
# What makes an object work in `with`, `for`, `await` and the like.
OPERATORS = re.compile(r"__(a?enter|a?exit|a?iter|a?next|await|call|len|contains|getitem|init)__")


def signature(function):
    """Return names, kinds and defaults. How annotations print differs between versions of Python."""
    found = inspect.signature(function)
    public = [
        each.replace(annotation=each.empty)
        for each in found.parameters.values()
        if not each.name.startswith("_")
    ]
    text = str(found.replace(parameters=public, return_annotation=found.empty))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def describe(name, value):
    if inspect.isfunction(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}{name}{signature(value)}"
    elif getattr(value, "_is_protocol", False) and "__call__" in vars(value):  # The type of a function.
        yield name
        yield from describe(f"{name}.__call__", value.__call__)
    elif inspect.isclass(value) and value.__module__.startswith("di_mcp"):
        yield from describe_class(name, value)
    else:
        yield name


@functools.cache
def set_on_self(kind):
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    assigned = [each for each in nodes if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)]
    return {each.attr for each in assigned if ast.unparse(each.value) == "self"} - FOR_OUR_OWN_MODULES


def describe_class(name, kind):
    bases = [
        base.__name__ for base in kind.__mro__[1:] if issubclass(base, Exception) and base is not Exception
    ]
    yield f"class {name}({', '.join(bases)})"
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("di_mcp"):
            members |= dict.fromkeys([*inspect.get_annotations(base), *set_on_self(base)]) | dict(vars(base))
    if issubclass(kind, BaseModel):
        members = {key: value for key, value in members.items() if not key.startswith(("model_", "__"))}
    if hasattr(kind, "cls_providers"):
        members = dict.fromkeys(kind.providers) | {"nested": vars(kind)["nested"]}
    if issubclass(kind, enum.Enum) or getattr(kind, "_is_protocol", False) or kind.__name__ in MADE_BY_US:
        members.pop("__init__", None)
    for key in sorted(members):
        if not key.startswith("_") or OPERATORS.fullmatch(key):
            yield from describe(f"{name}.{key}", getattr(members[key], "__func__", members[key]))


def public_api():
    modules = map(importlib.import_module, MODULES)
    return [
        line
        for module in modules
        for name in sorted(module.__all__)
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_the_public_api_is_the_pinned_one():
    assert public_api() == PINS.read_text().splitlines()


def parameters(text):
    """Return the names that can be given by position, in order, and each name's default."""
    found = ast.parse(f"def f({text.replace('<factory>', '...')}): pass").body[0].args
    positional = [each.arg for each in (*found.posonlyargs, *found.args)]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [each.arg for each in found.kwonlyargs]
    rest = {stars: "" for stars, given in (("*", found.vararg), ("**", found.kwarg)) if given}
    return positional, rest | {
        name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)
    }


def still_fits(old, new):
    """Tell whether a program that was written against the old line works with the new one."""
    (head, _, before), (new_head, _, after) = (line.removesuffix(")").partition("(") for line in (old, new))
    if head != new_head or ("(" in old) != ("(" in new):
        return False
    if head.startswith("class "):
        return set(filter(None, before.split(", "))) <= set(after.split(", "))
    (order, defaults), (new_order, new_defaults) = parameters(before), parameters(after)
    added = [new_defaults[name] for name in new_defaults.keys() - defaults.keys()]
    return order == new_order[: len(order)] and defaults.items() <= new_defaults.items() and None not in added


def test_all_that_was_released_is_still_there():
    today = {line.partition("(")[0]: line for line in public_api()}
    released = RELEASED.read_text().splitlines()
    assert [old for old in released if not still_fits(old, today.get(old.partition("(")[0], ""))] == []


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        ("f(a, *, b=1)", "f(a, c=2, *, b=1, d=3)", True),
        ("class E(B)", "class E(C, B)", True),
        ("name", "", False),
        ("f(a)", "async f(a)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a, b)", "f(b, a)", False),
        ("f(a=1)", "f(*, a=1)", False),
        ("f(*, a=1)", "f(*, a=2)", False),
        ("f(**keys)", "f()", False),
        ("class E(B)", "class E(C)", False),
    ],
)
def test_what_counts_as_a_break(old, new, fits):
    assert still_fits(old, new) == fits


if __name__ == "__main__":
    PINS.write_text("\n".join(public_api()) + "\n")
