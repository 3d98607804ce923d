"""Gives each argument a schema that stands alone. Pydantic fails on a `$ref` that it did not make."""

import json
from copy import deepcopy
from typing import Any

from di_mcp.json_pointer import follow
from di_mcp.tools.schemas import entries, flatten

JSON = dict[str, Any]

# A few references can stand for a huge schema. Past these bounds, only a target's type is kept.
_MOST_COPIED_CHARACTERS = 50_000
_MOST_LEVELS = 30

_MAPS = frozenset({"dependencies", "dependentSchemas", "patternProperties", "properties"})
_DATA = frozenset({"const", "default", "enum", "examples"})
_ABOUT_REFERENCES = frozenset({"definitions", "discriminator"})  # Beside those that start with `$`.


class Inliner:
    """Copies parts of one tool's schema, with each reference replaced by what it leads to."""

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
            if key in _DATA:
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
