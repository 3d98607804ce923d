"""Pins every public name and signature. A released line of public_api.txt may gain options, and never go.

`python -m tests.test_public_api` writes the file again.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

from pydantic import BaseModel

PINS = Path(__file__).with_name("public_api.txt")
INTEGRATIONS = ("asgi", "langchain", "model_apis", "openai_agents", "pydantic_ai")
MODULES = ["di_mcp", "di_mcp.testing", *(f"di_mcp.integrations.{name}" for name in INTEGRATIONS)]
MADE_BY_US = {"EventStream", "SyncEventStream", "ToolCallback", "SyncToolCallback"}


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
    elif inspect.isclass(value) and value.__module__.startswith("di_mcp"):
        yield from describe_class(name, value)
    else:
        yield name


def describe_class(name, kind):
    bases = [
        base.__name__ for base in kind.__mro__[1:] if issubclass(base, Exception) and base is not Exception
    ]
    yield f"class {name}({', '.join(bases)})"
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("di_mcp"):
            members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    if issubclass(kind, BaseModel):
        members = {key: value for key, value in members.items() if not key.startswith(("model_", "__"))}
    if hasattr(kind, "cls_providers"):
        members = dict.fromkeys(kind.providers)
    if kind.__name__ == "MCPEvents":
        members |= vars(kind())
    if issubclass(kind, enum.Enum) or getattr(kind, "_is_protocol", False) or kind.__name__ in MADE_BY_US:
        members.pop("__init__", None)
    for key in sorted(members):
        if not key.startswith("_") or key == "__init__":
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


if __name__ == "__main__":
    PINS.write_text("\n".join(public_api()) + "\n")
