"""What a framework reads of a function: its name, signature, annotations, docstring and `input_schema`."""

import inspect
import json
import operator
import re
from copy import deepcopy
from functools import reduce
from types import GenericAlias
from typing import Annotated, Any

from pydantic import WithJsonSchema

from di_mcp.integrations.functions.inlining import JSON, Inliner
from di_mcp.integrations.functions.names import parameter_names
from di_mcp.tools.schemas import named_types, variants

# Gemini's SDK checks each argument with `isinstance`, against one member of the union after the other.
# So there is no `Any` or `Literal`, a number may be an `int`, and the list comes last.
_TYPES: dict[str, Any] = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "object": dict,
    "null": None,
    "array": list,
}
_KINDS_OF_VALUES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}

# The default of an optional argument for which `None` is a value. Frameworks make JSON of it.
_LEFT_OUT = "(not given)"

# In a server's text, these would make a framework's parser drop the rest, or miss our own `Args:`.
_HEADING = re.compile(
    r"(^[ \t]*(?:args|arguments|attributes|examples?|except(?:ions)?|param(?:s|eters)?|yields)"
    r"|returns|raises|\(choices):",
    re.IGNORECASE | re.MULTILINE,
)
_FIELD = re.compile(r"^[ \t]*(?=[:@]\w)", re.MULTILINE)
_UNDERLINE = re.compile(r"(?<=\w)\n[ \t]*-{3,}[ \t]*$", re.MULTILINE)


class Declaration:
    """A tool's arguments as a function's parameters, and the way back."""

    def __init__(self, name: str, description: str, schema: JSON) -> None:
        self._name = name
        self._description = description
        self._schema = schema
        schemas, required = Inliner(schema).arguments()
        names = parameter_names(schemas)
        self._original = {new: old for old, new in names.items()}
        self._defaults = {name: _default(schemas[name]) for name in schemas.keys() - required}
        in_order = sorted(schemas, key=self._defaults.__contains__)  # Python wants the required ones first.
        self._parameters = {names[old]: schemas[old] for old in in_order}

    def arguments(self, values: tuple[Any, ...], named: JSON) -> JSON:
        """Return a call's arguments under the tool's names. What is missing or unknown is for it to judge."""
        placed = dict(zip(self._parameters, values, strict=False))
        if len(placed) < len(values) or not placed.keys().isdisjoint(named):
            raise TypeError(f"{self._name}() got too many arguments, or one of them twice")
        given = {self._original.get(name, name): value for name, value in (placed | named).items()}
        # Many frameworks pass the default for what the model left out.
        return {name: value for name, value in given.items() if (name, value) not in self._defaults.items()}

    def put_on(self, function: Any) -> None:
        """Make a function that takes any arguments look like the tool."""
        parameters, annotations, lines = [], {}, []
        for name, schema in self._parameters.items():
            default = self._defaults.get(self._original[name], inspect.Parameter.empty)
            plain, text = _python_type(schema, nullable=default is None), self._explained(name)
            # The text is first, since Haystack takes whatever stands there as the description.
            annotations[name] = Annotated[plain, text, WithJsonSchema(_for_pydantic(schema))]
            parameters.append(
                inspect.Parameter(
                    name,
                    inspect.Parameter.POSITIONAL_OR_KEYWORD,
                    default=default,
                    # As text, like a postponed annotation: only then does Gemini's SDK unwrap `Annotated`.
                    annotation=inspect.formatannotation(plain),
                )
            )
            lines.append(f"\n    {name}: {_without_headings(text)}")
        summary = _without_headings(inspect.cleandoc(self._description)).strip() or self._name
        function.__name__ = function.__qualname__ = self._name
        function.__doc__ = f"{summary}\n\nArgs:{''.join(lines)}" if lines else summary
        function.__signature__ = inspect.Signature(parameters, return_annotation=str)
        function.__annotations__ = annotations | {"return": str}
        function.input_schema = self._input_schema()

    def _explained(self, name: str) -> str:
        """Return one line on a parameter, with all that its Python type does not say."""
        schema, original = self._parameters[name], self._original[name]
        rest = {key: value for key, value in schema.items() if key not in ("description", "title", "type")}
        if _item_type(schema) and len(rest["items"]) == 1:
            del rest["items"]
        parts = [
            " ".join(schema.get("description", "").split()),
            f"(The tool calls it {json.dumps(original)}.)" if original != name else "",
            f"Schema: {json.dumps(rest, ensure_ascii=False, separators=(',', ':'))}" if rest else "",
        ]
        return " ".join(filter(None, parts)) or name  # smolagents refuses a parameter with no text.

    def _input_schema(self) -> JSON:
        if list(self._original) == list(self._original.values()):
            return self._schema
        # Its references and its rules about several arguments may speak of the old names.
        required = [name for name in self._parameters if self._original[name] not in self._defaults]
        schema: JSON = {"type": "object", "properties": deepcopy(self._parameters), "required": required}
        if isinstance(others := self._schema.get("additionalProperties"), bool):
            schema["additionalProperties"] = others
        return schema


def _default(schema: JSON) -> str | None:
    """Return what stands for leaving an argument out. The tool's own default would look like a choice."""
    is_null_a_value = "null" in _kinds(schema) and schema.get("default", _LEFT_OUT) is not None
    return _LEFT_OUT if is_null_a_value else None


def _for_pydantic(schema: JSON) -> JSON:
    """Frameworks change this in place, and write the signature's default over the tool's."""
    copy = deepcopy(schema)
    if (default := copy.pop("default", None)) is not None:
        told = f"Default: {json.dumps(default, ensure_ascii=False)}"
        copy["description"] = f"{copy.get('description', '')} {told}".strip()
    return copy


def _python_type(schema: JSON, *, nullable: bool) -> Any:
    """Return a type that takes every value that the schema does. The tool checks the rest."""
    kinds = _kinds(schema) | ({"null"} if nullable else set())
    if kinds <= {"null"}:  # smolagents has no type for it.
        kinds = set(_TYPES)
    types = _TYPES | ({"array": GenericAlias(list, item)} if (item := _item_type(schema)) else {})
    return reduce(operator.or_, (each for kind, each in types.items() if kind in kinds))


def _item_type(schema: JSON) -> Any:
    """Return the type of a list's items, if they have just one."""
    items = schema.get("items")
    kind = items.get("type") if isinstance(items, dict) and "prefixItems" not in schema else None
    return _TYPES.get(kind) if isinstance(kind, str) else None


def _kinds(schema: Any) -> set[str]:
    """Return the JSON types that a value may have."""
    if not isinstance(schema, dict):
        return set(_TYPES)
    if kinds := named_types(schema):
        return kinds
    if options := variants(schema):
        return set().union(*map(_kinds, options))
    if parts := schema.get("allOf"):
        return min(map(_kinds, parts), key=len)
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    if values and all(type(each) in _KINDS_OF_VALUES for each in values):
        return {_KINDS_OF_VALUES[type(each)] for each in values}
    return set(_TYPES)


def _without_headings(text: str) -> str:
    return _HEADING.sub(r"\1 -", _FIELD.sub("- ", _UNDERLINE.sub("", text)))
