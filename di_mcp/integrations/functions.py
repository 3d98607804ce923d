"""A provider's tools as plain functions, for any framework that makes tools of functions."""

import inspect
import json
import keyword
import operator
import re
from collections import Counter
from collections.abc import Collection, Coroutine, Mapping, Sequence, Set
from copy import deepcopy
from functools import reduce
from types import GenericAlias
from typing import Annotated, Any, Protocol, TypeVar, overload

from pydantic import BaseModel, WithJsonSchema

from di_mcp.client.arguments import as_json
from di_mcp.context import NAMES_A_REQUEST, AmbientContext, CallContext, current_context
from di_mcp.errors import UsageError, list_names
from di_mcp.integrations.adapter import ProviderAdapter
from di_mcp.runtime import run_blocking
from di_mcp.schemas import DATA_KEYWORDS, entries, flatten, follow, named_types, variants
from di_mcp.tools.exposure import ToolDefinition
from di_mcp.tools.provider import SyncToolCallbackProvider, ToolCallbackProvider

__all__ = ["as_functions"]

JSON = dict[str, Any]
Told_co = TypeVar("Told_co", covariant=True)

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

# A few references can stand for a huge schema. Past these bounds, only a target's type is kept.
_MOST_COPIED_CHARACTERS = 50_000
_MOST_LEVELS = 30

_MAPS = frozenset({"dependencies", "dependentSchemas", "patternProperties", "properties"})
_ABOUT_REFERENCES = frozenset({"definitions", "discriminator"})  # Beside those that start with `$`.

_LONGEST_NAME = 64
_RESERVED_FUNCTIONS = frozenset({"final_answer", "transfer_to_agent"})  # smolagents and Google ADK.
# Frameworks fill in such an argument themselves, or hide it from the model.
_RESERVED_PARAMETERS = frozenset(
    {"args", "cls", "kwargs", "self"}
    | {"agent"}  # Strands.
    | {"input_stream", "tool_context"}  # Google ADK.
    | {"callbacks", "config", "run_manager"}  # LangChain.
    | {"sanitize_inputs_outputs"}  # smolagents.
    | {"Config", *dir(BaseModel)}  # Most make a Pydantic model of the signature.
)


class ToolFunction(Protocol[Told_co]):
    """What a type checker knows of a function. Its signature is known only at run time."""

    __name__: str
    input_schema: dict[str, Any]

    def __call__(self, /, *values: Any, **named: Any) -> Told_co: ...


@overload
def as_functions(
    provider: SyncToolCallbackProvider, *, context: CallContext | None = None
) -> list[ToolFunction[str]]: ...
@overload
def as_functions(
    provider: ToolCallbackProvider, *, context: CallContext | None = None
) -> Coroutine[Any, Any, list[ToolFunction[Coroutine[Any, Any, str]]]]: ...
def as_functions(
    provider: SyncToolCallbackProvider | ToolCallbackProvider, *, context: CallContext | None = None
) -> Any:
    """Return the tools as they are now, as functions that return what a model is to be told.

    Each has a signature, annotations, a docstring and `input_schema`. An argument that has its default
    is not sent. A call that needs approval is refused.

    Args:
        provider: With an async one, await the result; the functions are then async too.
        context: Adds to the `tool_context`. The functions keep both, and serve that caller in any thread.
            If neither names a caller, each call takes the `tool_context` around it.

    Raises:
        UsageError: The `tool_context` names another caller than `context`. A function raises it too, when
            it is called inside another caller's `tool_context`.
    """
    adapter = ProviderAdapter(provider, None, "mark")
    if not isinstance(context, Mapping | None):
        raise UsageError(
            f"`context` is {type(context).__name__}, not a mapping.",
            fix='Pass one such as {"tenant_id": ...}.',
        )
    _check_same_caller(context or {})
    # Read now: the result may be awaited in another block.
    owner = dict(current_context(context))
    if isinstance(provider, SyncToolCallbackProvider):
        return run_blocking(_functions(adapter, owner, blocking=True))
    return _functions(adapter, owner, blocking=False)


async def _functions(adapter: ProviderAdapter, owner: CallContext, *, blocking: bool) -> list[Any]:
    with AmbientContext(owner):
        offered = await adapter.offers(owner)
    names = _identifiers([tool.name for tool, _ in offered], _RESERVED_FUNCTIONS, "tool")

    def function_for(tool: ToolDefinition, schema: JSON) -> Any:
        declaration = _Declaration(names[tool.name], tool.description, schema)

        async def call(*values: Any, **named: Any) -> str:
            arguments, context = _plain(declaration.arguments(values, named)), _context_of_call(owner)
            with AmbientContext(context):  # Or the block around the call would add its values.
                return (await adapter.reply(tool, arguments, context)).flagged_text

        def call_blocking(*values: Any, **named: Any) -> str:
            return run_blocking(call(*values, **named))

        return declaration.put_on(call_blocking if blocking else call)

    return [function_for(*offer) for offer in offered]


def _context_of_call(owner: CallContext) -> CallContext:
    """Return the owner's values. Only what names the request comes from the block around the call."""
    around = current_context()
    if all(map(NAMES_A_REQUEST.match, owner)):
        return {**owner, **around}
    _check_same_caller(owner)
    return {**owner, **{key: value for key, value in around.items() if NAMES_A_REQUEST.match(key)}}


def _check_same_caller(owner: CallContext) -> None:
    """Whichever of two callers won, one of them would get what belongs to the other."""
    around = current_context()
    shared = [key for key in owner if key in around and not NAMES_A_REQUEST.match(key)]
    if differing := [key for key in shared if owner[key] != around[key]]:
        raise UsageError(
            f"These functions are for one caller, and the `tool_context` names another: "
            f"they differ in {list_names(differing)}. Nothing was sent.",
            fix="Call as_functions for each caller, outside any other caller's `tool_context`.",
        )


def _plain(value: Any) -> Any:
    """Return as JSON whatever a framework has made of the model's arguments."""
    if isinstance(value, BaseModel):  # Its defaults are not the model's words.
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if isinstance(value, Mapping):
        return as_json({key: _plain(each) for key, each in value.items()})
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        return list(map(_plain, value))
    return as_json(value)


class _Declaration:
    """A tool's arguments as a function's parameters, and the way back."""

    def __init__(self, name: str, description: str, schema: JSON) -> None:
        self._name = name
        self._description = description
        self._schema = schema
        schemas, required = _Inliner(schema).arguments()
        names = _identifiers(schemas, _RESERVED_PARAMETERS, "arg")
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

    def put_on(self, function: Any) -> Any:
        """Make a function that takes any arguments look like the tool, and return it."""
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
        return function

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


class _Inliner:
    """Gives each argument a schema that stands alone. Pydantic fails on a `$ref` that it did not make."""

    def __init__(self, root: JSON) -> None:
        self._root = root
        self._room = _MOST_COPIED_CHARACTERS

    def arguments(self) -> tuple[dict[str, JSON], list[str]]:
        """Return each argument's schema, and the names of the required ones."""
        flat = flatten(self._root, self._root)  # The root may be a reference too.
        properties, required = entries(flat, "properties"), dict.fromkeys(flat["required"])
        copies = {name: self._copy(properties.get(name), (), 0) for name in properties | required}
        schemas = {name: each if isinstance(each, dict) else {} for name, each in copies.items()}
        return schemas, list(required)

    def _copy(self, node: Any, above: tuple[str, ...], level: int) -> Any:
        if isinstance(node, list):
            return [self._copy(each, above, level + 1) for each in node]
        if not isinstance(node, dict):
            return node
        copy = self._target(node.get("$ref"), above, level)
        for key, value in node.items():
            if key in DATA_KEYWORDS:
                if '"$ref"' not in json.dumps(value):  # Pydantic would follow it even there.
                    copy[key] = deepcopy(value)
            elif key in _MAPS and isinstance(value, dict):
                inner = {name: self._copy(each, above, level + 1) for name, each in value.items()}
                copy[key] = copy.get(key, {}) | inner
            elif key == "required" and isinstance(value, list):
                copy[key] = [*copy.get(key, ()), *(each for each in value if each not in copy.get(key, ()))]
            elif not key.startswith("$") and key not in _ABOUT_REFERENCES:
                copy[key] = self._copy(value, above, level + 1)
        return copy

    def _target(self, reference: Any, above: tuple[str, ...], level: int) -> JSON:
        if not isinstance(target := follow(self._root, reference), dict):
            return {}
        outline = {"type": deepcopy(target["type"])} if "type" in target else {}
        if outline.get("type") == "array":
            outline["items"] = {}  # Some APIs refuse an array without them.
        if reference in above:
            return outline | {"description": "Recursive: it has the same form as the value that holds it."}
        if self._room <= 0 or level > _MOST_LEVELS:
            return outline
        self._room -= len(json.dumps(target))
        copy: JSON = self._copy(target, (*above, reference), level + 1)
        return copy


def _identifiers(names: Collection[str], reserved: frozenset[str], prefix: str) -> dict[str, str]:
    """Give each name an identifier of its own. A name that is fine stays, whatever the others are."""
    chosen = {name: _identifier(name, reserved, prefix) for name in names}
    taken = {name for name in names if chosen[name] == name}
    clashes: Counter[str] = Counter()
    for name in sorted(chosen.keys() - taken):  # Sorted, so that the server's order changes no name.
        stem = chosen[name]
        while chosen[name] in taken:
            clashes[stem] += 1
            suffix = f"_{clashes[stem] + 1}"
            chosen[name] = stem[: _LONGEST_NAME - len(suffix)].rstrip("_") + suffix
        taken.add(chosen[name])
    return chosen


def _identifier(name: str, reserved: frozenset[str], prefix: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_") or prefix  # Pydantic has no field `_id`.
    if plain[0].isdigit():
        plain = f"{prefix}_{plain}"
    return f"{plain}_" if keyword.iskeyword(plain) or plain in reserved else plain[:_LONGEST_NAME]
