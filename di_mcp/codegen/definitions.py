"""Writes a tool's method and its classes: a TypedDict for what is sent, a pydantic model for what returns."""

import re
from collections.abc import Callable

from di_mcp.codegen.annotations import Choices, Member, ObjectType, SchemaTypes, union
from di_mcp.codegen.source_text import (
    MODEL_ATTRIBUTES,
    Names,
    docstring,
    indented,
    literal,
    member_names,
    tidy,
)
from di_mcp.tools.lock.file import Entry

Block = list[str]


class Method:
    """The source of the method that calls one tool.

    Args:
        stem: Begins the names of its types.

    Attributes:
        types: The classes that its signature needs.
    """

    def __init__(self, name: str, tool: str, entry: Entry, stem: str, names: Names) -> None:
        self._name = name
        self._tool = tool
        self._names = names
        self._needs_approval = bool(entry.get("needs_approval"))
        self._summary = tidy(entry.get("description") or entry.get("title") or "") or f"Call `{tool}`."
        self._returns, self._validator, result_types = _result(entry, f"{stem} result", names)
        inputs = SchemaTypes(entry.get("input_schema"), stem, names, is_input=True)
        self._arguments, self._takes_more = inputs.arguments()
        self._keywords = member_names(argument.key for argument in self._arguments)
        self.types = _innermost_first(inputs.classes, _typed_dict) + result_types

    def render(self, *, is_async: bool) -> Block:
        return [
            f"{'async ' if is_async else ''}def {self._name}(",
            *indented([f"{parameter}," for parameter in self._parameters()]),
            f") -> {self._returns}:",
            *indented(docstring(self._documentation())),
            *indented(self._body("await " if is_async else "")),
        ]

    def _parameters(self) -> list[str]:
        parameters = ["self", "*"]
        for key, choices, required, _ in self._arguments:
            annotation = " | ".join(choices if required else union((*choices, "Unset")))
            parameters.append(f"{self._keywords[key]}: {annotation}{'' if required else ' = UNSET'}")
        # No argument begins with an underscore, so these cannot clash with one.
        mappings = ["_extra", "_context", "_meta"] if self._takes_more else ["_context", "_meta"]
        parameters += [f"{name}: _Values = None" for name in mappings]
        parameters.append(f"_timeout: {self._names.builtin('float')} | None = None")
        if self._needs_approval:
            parameters.append(f"_approved: {self._names.builtin('bool')} = False")
        return parameters

    def _documentation(self) -> str:
        described = [
            f"    {self._keywords[argument.key]}: " + argument.description.replace("\n", "\n        ")
            for argument in self._arguments
            if argument.description
        ]
        return "\n".join([self._summary, "", "Args:", *described]) if described else self._summary

    def _body(self, wait: str) -> Block:
        entries = [f"{literal(each.key)}: {self._keywords[each.key]}," for each in self._arguments]
        if self._takes_more:
            entries.append("**(_extra or {}),")
        tool = literal(self._tool)
        lookup, start, end = [], f"self._call({tool}, {{", "}, _context, _meta, _timeout)"
        if self._needs_approval:  # The prelude's `_call` takes no approval.
            lookup = [
                f"_tool = {wait}self._provider.get_tool_callback(self._client, {tool}, context=_context)"
            ]
            start = "_tool.call(_given({"
            end = "}), context=_context, meta=_meta, timeout=_timeout, approved=_approved)"
        start = f"{'_result =' if self._validator else 'return'} {wait}{start}"
        call = lookup + ([start, *indented(entries), end] if entries else [start + end])
        return [*call, f"return self._fit({tool}, _result, {self._validator})"] if self._validator else call


def _result(entry: Entry, stem: str, names: Names) -> tuple[str, str | None, list[Block]]:
    """Return the result's annotation, the expression that validates it, and its classes."""
    if entry.get("output_schema") is None:
        return "ToolResult", None, []
    types = SchemaTypes(entry["output_schema"], stem, names, is_input=False)
    annotation = types.root_annotation()
    models = _innermost_first(types.classes, _model)
    if any(object_type.name == annotation for object_type in types.classes):
        return annotation, f"{annotation}.model_validate", models
    return annotation, f"TypeAdapter[{annotation}]({annotation}).validate_python", models


def _innermost_first(types: list[ObjectType], write: Callable[[ObjectType, set[str]], Block]) -> list[Block]:
    undefined = {object_type.name for object_type in types}
    blocks = []
    for object_type in reversed(types):
        blocks.append(write(object_type, undefined))
        undefined.remove(object_type.name)
    return blocks


def _typed_dict(object_type: ObjectType, undefined: set[str]) -> Block:
    def annotation(member: Member) -> str:
        inner = _annotation(member.choices, undefined)
        return inner if member.required else f"NotRequired[{inner}]"

    if all(key == name for key, name in member_names(member.key for member in object_type.members).items()):
        return _class(object_type, "TypedDict", lambda member: f"{member.key}: {annotation(member)}")
    entries = [f"{literal(member.key)}: {annotation(member)}," for member in object_type.members]
    return [f"{object_type.name} = TypedDict({literal(object_type.name)}, {{", *indented(entries), "})"]


def _model(object_type: ObjectType, undefined: set[str]) -> Block:
    names = member_names((member.key for member in object_type.members), MODEL_ATTRIBUTES)

    def declare(member: Member) -> str:
        name = names[member.key]
        choices = member.choices if member.required else union((*member.choices, "None"))
        declaration = f"{name}: {_annotation(choices, undefined)}"
        if name == member.key:
            return declaration if member.required else f"{declaration} = None"
        default = "" if member.required else "default=None, "
        return f"{declaration} = Field({default}alias={literal(member.key)})"

    return _class(object_type, "_Model", declare)


def _class(object_type: ObjectType, base: str, declare: Callable[[Member], str]) -> Block:
    body = [*docstring(object_type.description), ""] if object_type.description else []
    for member in object_type.members:
        body += [declare(member), *(docstring(member.description) if member.description else [])]
    return [f"class {object_type.name}({base}):", *indented(body)]


def _annotation(choices: Choices, undefined: set[str]) -> str:
    text = " | ".join(choices)
    refers_forward = not undefined.isdisjoint(re.split(r"[][,| ]+", text))
    return literal(text) if refers_forward else text
