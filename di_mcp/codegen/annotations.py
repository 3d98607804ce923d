"""Reads schemas, and turns them into annotations. What Python's types cannot say becomes `Any`."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from di_mcp.codegen.source_text import Names, describe, is_encodable, literal
from di_mcp.redaction import MASK
from di_mcp.schemas import Schema, entries, flatten, follow, members, named_types, variants

# References can make a small schema unfold into an annotation that Python cannot parse.
_DEEPEST = 30
_MOST_BRACKETS = 80
_MOST_CHOICES = 200

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_ANY = ("Any",)

# The members of a union.
Choices = tuple[str, ...]
_SHAPING = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "properties", "required", "items", "enum", "const", "nullable"}
)


class Property(NamedTuple):
    key: str
    schema: Any
    required: bool


class Member(NamedTuple):
    """An argument of a tool, or a field of an object."""

    key: str
    choices: Choices
    required: bool
    description: str


@dataclass
class ObjectType:
    """An object that needs a class."""

    name: str
    description: str
    members: list[Member] = field(default_factory=list)


class SchemaTypes:
    """Makes the annotations for a tool's input or output schema, and collects the classes that they need.

    Args:
        stem: Begins the name of each class.

    Attributes:
        classes: The objects met so far, outermost first.
    """

    def __init__(self, root: Any, stem: str, names: Names, *, is_input: bool) -> None:
        self.classes: list[ObjectType] = []
        self._root = root
        self._stem = stem
        self._names = names
        self._is_input = is_input
        # By id. The schema is kept too, so that no other can get its id.
        self._known: dict[int, tuple[Any, Choices]] = {}
        # A class is named at once and filled later, which is how it can contain itself.
        self._unfilled: deque[tuple[ObjectType, list[Property], int]] = deque()

    def arguments(self) -> tuple[list[Member], bool]:
        """Return the root's properties, and whether it expects others too."""
        flat = flatten(self._root, self._root)
        arguments = self._members(_properties_of(flat, self._root), self._stem, 0)
        self._fill_classes()
        return arguments, _allows_extra_keys(flat)

    def root_annotation(self) -> str:
        """Return the root's annotation."""
        choices = self._choices(self._root, self._stem, 0)
        self._fill_classes()
        return " | ".join(choices)

    def _fill_classes(self) -> None:
        while self._unfilled:
            object_type, properties, depth = self._unfilled.popleft()
            object_type.members = self._members(properties, object_type.name, depth)

    def _members(self, properties: list[Property], owner: str, depth: int) -> list[Member]:
        made = []
        for key, schema, required in properties:
            choices = self._choices(schema, f"{owner} {key}", depth + 1)
            made.append(Member(key, choices, required, describe(flatten(schema, self._root))))
        return made

    def _choices(self, schema: Any, hint: str, depth: int) -> Choices:
        schema, definition = _definition_of(schema, self._root)
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return _ANY
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, _ANY  # For a list or a union that contains itself.
            flat = flatten(schema, self._root)
            hint = f"{self._stem} {definition}" if definition and depth else hint
            choices = self._translate(flat, hint, depth)
            nullable = ("None",) if flat.get("nullable") is True else ()
            self._known[id(schema)] = schema, union(choices + nullable)
        return self._known[id(schema)][1]

    def _translate(self, flat: Schema, hint: str, depth: int) -> Choices:
        if values := ([flat["const"]] if "const" in flat else members(flat, "enum")):
            return self._values(values)
        if variants(flat) and not flat.get("properties"):
            possible = (variant for variant in variants(flat) if variant is not False)
            choices = union(each for one in possible for each in self._choices(one, hint, depth + 1))
            if choices != _ANY:
                return choices
        return union(each for kind in _json_types(flat) for each in self._of_type(kind, flat, hint, depth))

    def _values(self, values: list[Any]) -> Choices:
        exact, others = set(), set()
        for value in values:
            if isinstance(value, str) and MASK not in value and is_encodable(value):
                exact.add(literal(value))
            elif isinstance(value, int):
                exact.add(repr(value))
            elif isinstance(value, str | float):
                others.add(self._names.builtin(type(value).__name__))
            else:
                others.add("None" if value is None else "Any")
        # Sorted, because some servers build `enum` from a set.
        return (*([f"Literal[{', '.join(sorted(exact))}]"] if exact else []), *sorted(others))

    def _of_type(self, kind: str, flat: Schema, hint: str, depth: int) -> Choices:
        if kind in _SCALARS:
            return (self._names.builtin(_SCALARS[kind]),)
        if kind == "array":
            items = None if "prefixItems" in flat else flat.get("items")
            item = " | ".join(self._choices(items, f"{hint} item", depth + 1))
            return (f"{self._names.builtin('list')}[{item}]",)
        if kind == "object":
            return self._object(flat, hint, depth)
        return ("None",) if kind == "null" else _ANY

    def _object(self, flat: Schema, hint: str, depth: int) -> Choices:
        properties = [each for each in _properties_of(flat, self._root) if is_encodable(each.key)]
        if not properties:
            values = None if flat.get("patternProperties") else flat.get("additionalProperties")
            return (self._dict_of(self._choices(values, f"{hint} value", depth + 1)),)
        object_type = ObjectType(self._names.new_type(hint), describe(flat))
        self.classes.append(object_type)
        self._unfilled.append((object_type, properties, depth))
        if self._is_input and _allows_extra_keys(flat):  # A TypedDict would refuse the further keys.
            return object_type.name, self._dict_of(_ANY)
        return (object_type.name,)

    def _dict_of(self, values: Choices) -> str:
        return f"{self._names.builtin('dict')}[{self._names.builtin('str')}, {' | '.join(values)}]"


def union(choices: Iterable[str]) -> Choices:
    unique = sorted(dict.fromkeys(choices), key=lambda choice: choice == "None")
    too_large = len(unique) > _MOST_CHOICES or sum(choice.count("[") for choice in unique) > _MOST_BRACKETS
    return _ANY if too_large or not unique or "Any" in unique else tuple(unique)


def _definition_of(schema: Any, root: Any) -> tuple[Any, str]:
    """Return what a mere reference stands for, and the name of that definition if it has one."""
    name, seen = "", set()
    while isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        shaping = _SHAPING & schema.keys()
        if shaping == {"$ref"}:
            name = str(schema["$ref"]).rpartition("/")[2].lstrip("#")
            schema = follow(root, schema["$ref"])
        elif shaping == {"allOf"} and len(members(schema, "allOf")) == 1:
            schema = schema["allOf"][0]
        else:
            break
    return schema, name


def _properties_of(flat: Schema, root: Any) -> list[Property]:
    """Return an object's properties, required ones first. Those of its variants are optional."""
    choices: dict[str, list[Any]] = {}
    for variant in variants(flat):
        for key, schema in entries(flatten(variant, root), "properties").items():
            choices.setdefault(key, []).append(schema)
    schemas = {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in choices.items()}
    required = {key for key in members(flat, "required") if isinstance(key, str) and MASK not in key}
    found = [
        Property(key, schema, key in required)
        for key, schema in (dict.fromkeys(required, True) | schemas | entries(flat, "properties")).items()
        if schema is not False
    ]
    # Sorted, because the lock file does not keep the server's order.
    return sorted(found, key=lambda each: (not each.required, each.key))


def _json_types(flat: Schema) -> list[str]:
    """Return the types that a schema names, or else the one that its keywords suggest."""
    suggested = ["object"] if entries(flat, "properties") else ["array"] if "items" in flat else []
    return sorted(named_types(flat)) or suggested


def _allows_extra_keys(flat: Schema) -> bool:
    """Tell whether an object takes keys beyond its properties. One that lists properties must say so."""
    more = flat.get("additionalProperties", "properties" not in flat)
    return more is not False or bool(flat.get("patternProperties"))
