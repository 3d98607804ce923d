"""Writes the classes of objects: a TypedDict for what is sent, a pydantic model for what comes back."""

import re
from collections.abc import Callable

from di_mcp.codegen.names import MODEL_ATTRIBUTES, member_names
from di_mcp.codegen.shapes import Choices, Member, Shape, union
from di_mcp.codegen.text import docstring, indented, literal

Block = list[str]


def typed_dicts(shapes: list[Shape]) -> list[Block]:
    return _innermost_first(shapes, _typed_dict)


def models(shapes: list[Shape]) -> list[Block]:
    return _innermost_first(shapes, _model)


def _innermost_first(shapes: list[Shape], write: Callable[[Shape, set[str]], Block]) -> list[Block]:
    undefined = {shape.name for shape in shapes}
    blocks = []
    for shape in reversed(shapes):
        blocks.append(write(shape, undefined))
        undefined.remove(shape.name)
    return blocks


def _typed_dict(shape: Shape, undefined: set[str]) -> Block:
    def annotation(member: Member) -> str:
        inner = _annotation(member.choices, undefined)
        return inner if member.required else f"NotRequired[{inner}]"

    if all(key == name for key, name in member_names(member.key for member in shape.members).items()):
        return _class(shape, "TypedDict", lambda member: f"{member.key}: {annotation(member)}")
    entries = [f"{literal(member.key)}: {annotation(member)}," for member in shape.members]
    return [f"{shape.name} = TypedDict({literal(shape.name)}, {{", *indented(entries), "})"]


def _model(shape: Shape, undefined: set[str]) -> Block:
    names = member_names((member.key for member in shape.members), MODEL_ATTRIBUTES)

    def declare(member: Member) -> str:
        name = names[member.key]
        choices = member.choices if member.required else union((*member.choices, "None"))
        declaration = f"{name}: {_annotation(choices, undefined)}"
        if name == member.key:
            return declaration if member.required else f"{declaration} = None"
        default = "" if member.required else "default=None, "
        return f"{declaration} = Field({default}alias={literal(member.key)})"

    return _class(shape, "_Model", declare)


def _class(shape: Shape, base: str, declare: Callable[[Member], str]) -> Block:
    body = [*docstring(shape.description), ""] if shape.description else []
    for member in shape.members:
        body += [declare(member), *(docstring(member.description) if member.description else [])]
    return [f"class {shape.name}({base}):", *indented(body)]


def _annotation(choices: Choices, undefined: set[str]) -> str:
    text = " | ".join(choices)
    refers_forward = not undefined.isdisjoint(re.split(r"[][,| ]+", text))
    return literal(text) if refers_forward else text
