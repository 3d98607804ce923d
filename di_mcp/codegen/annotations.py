"""Turns schemas into annotations. What Python's types cannot say becomes `Any`."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from di_mcp.codegen.identifiers import Names
from di_mcp.codegen.schema_reader import Property, allows_extra_keys, definition_of, json_types, properties_of
from di_mcp.codegen.source_text import describe, is_encodable, literal
from di_mcp.redaction import MASK
from di_mcp.tools.schemas import Schema, flatten, members, variants

# References can make a small schema unfold into an annotation that Python cannot parse.
_DEEPEST = 30
_MOST_BRACKETS = 80
_MOST_CHOICES = 200

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_ANY = ("Any",)

# The members of a union.
Choices = tuple[str, ...]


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
        arguments = self._members(properties_of(flat, self._root), self._stem, 0)
        self._fill_classes()
        return arguments, allows_extra_keys(flat)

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
        return [
            Member(
                key,
                self._choices(schema, f"{owner} {key}", depth + 1),
                required,
                describe(flatten(schema, self._root)),
            )
            for key, schema, required in properties
        ]

    def _choices(self, schema: Any, hint: str, depth: int) -> Choices:
        schema, definition = definition_of(schema, self._root)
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
        return union(each for kind in json_types(flat) for each in self._of_type(kind, flat, hint, depth))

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
        properties = [each for each in properties_of(flat, self._root) if is_encodable(each.key)]
        if not properties:
            values = None if flat.get("patternProperties") else flat.get("additionalProperties")
            return (self._dict_of(self._choices(values, f"{hint} value", depth + 1)),)
        object_type = ObjectType(self._names.new_type(hint), describe(flat))
        self.classes.append(object_type)
        self._unfilled.append((object_type, properties, depth))
        # A TypedDict would refuse the further keys.
        return (
            (object_type.name, self._dict_of(_ANY))
            if self._is_input and allows_extra_keys(flat)
            else (object_type.name,)
        )

    def _dict_of(self, values: Choices) -> str:
        return f"{self._names.builtin('dict')}[{self._names.builtin('str')}, {' | '.join(values)}]"


def union(choices: Iterable[str]) -> Choices:
    unique = sorted(dict.fromkeys(choices), key=lambda choice: choice == "None")
    too_large = len(unique) > _MOST_CHOICES or sum(choice.count("[") for choice in unique) > _MOST_BRACKETS
    return _ANY if too_large or not unique or "Any" in unique else tuple(unique)
