"""Writes the method of one tool."""

from di_mcp.codegen.classes import Block, models, typed_dicts
from di_mcp.codegen.names import Names, member_names
from di_mcp.codegen.shapes import Shapes, union
from di_mcp.codegen.text import docstring, indented, literal, tidy
from di_mcp.tools.lock.file import Entry


class Method:
    """One tool.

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
        inputs = Shapes(entry.get("input_schema"), stem, names, is_input=True)
        self._arguments, self._takes_more = inputs.arguments()
        self._keywords = member_names(argument.key for argument in self._arguments)
        self.types = typed_dicts(inputs.classes) + result_types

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
        entries += ["**(_extra or {}),"] if self._takes_more else []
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
    shapes = Shapes(entry["output_schema"], stem, names, is_input=False)
    annotation = shapes.whole()
    if any(shape.name == annotation for shape in shapes.classes):
        return annotation, f"{annotation}.model_validate", models(shapes.classes)
    return annotation, f"TypeAdapter[{annotation}]({annotation}).validate_python", models(shapes.classes)
