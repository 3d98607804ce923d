"""Makes each `$ref` lead to a schema. Sound ones stay, and none is inlined or fetched."""

from collections.abc import Iterator
from itertools import count

from di_mcp.integrations.schemas.keywords import JSON, SCHEMA_MAPS, Cleaner, subschemas
from di_mcp.schemas import follow, is_pointer

_ROOT_ONLY = ("$defs", "$id", "$schema", "definitions")


def relink(root: JSON, cleaned: JSON, original: JSON, cleaner: Cleaner) -> None:
    """Copy into `$defs` each target that a repair has moved, and drop the references that never had one.

    Args:
        root: The schema to change.
        cleaned: The same, before its root was flattened and its arguments renamed.
        original: The server's schema.
    """
    waiting = list({id(node): node for node in subschemas(root)}.values())
    schemas = set(map(id, waiting))
    maps = {id(node[key]) for node in subschemas(original) for key in SCHEMA_MAPS.intersection(node)}
    plain = cleaner.limits.plain_refs
    copies: JSON = {}
    moved: dict[str, str] = {}
    free_names = (name for number in count(1) if (name := f"moved{number}") not in root.get("$defs", ()))
    while waiting:
        node = waiting.pop()
        if (reference := node.get("$ref")) is None or not (plain or is_pointer(reference)):
            continue
        target = follow(root, reference)
        is_schema = id(target) in schemas or (isinstance(target, bool) and not plain)
        is_escaped = "~" in reference or "%" in reference  # LangChain cannot follow these.
        if is_schema and target is follow(cleaned, reference) and not (plain and is_escaped):
            continue
        source = follow(original, reference)
        if reference not in moved and isinstance(source, dict) and id(source) not in maps:
            moved[reference] = name = next(free_names)
            copies[name] = cleaner.clean({key: source[key] for key in source if key not in _ROOT_ONLY})
            waiting += subschemas(copies[name])
        if reference in moved:
            node["$ref"] = f"#/$defs/{moved[reference]}"
        else:
            del node["$ref"]
    if copies:
        root["$defs"] = root.get("$defs", {}) | copies


def drop_siblings(root: JSON) -> None:
    """Leave only `description` and `default` beside a `$ref`, or drop the `$ref` if it has schemas there."""
    for node in subschemas(root):
        if "$ref" not in node:
            continue
        if any(inner is not node for inner in subschemas(node)):  # Other references may lead to them.
            del node["$ref"]
        else:
            for key in node.keys() - {"$ref", "default", "description"}:
                del node[key]


def break_loops(root: JSON) -> None:
    """Cut each loop that is required all the way round. No finite value fits one."""
    is_open: dict[int, bool] = {}
    for start in list(subschemas(root)):
        if id(start) in is_open:
            continue
        is_open[id(start)] = True
        path = [(start, _required_steps(root, start))]
        while path:
            node, steps = path[-1]
            name, inner = next(steps, (None, None))
            if inner is None:
                is_open[id(path.pop()[0])] = False
            elif id(inner) not in is_open:
                is_open[id(inner)] = True
                path.append((inner, _required_steps(root, inner)))
            elif is_open[id(inner)] and name is None:
                del node["$ref"]
            elif is_open[id(inner)]:
                node["required"] = [each for each in node["required"] if each != name]


def _required_steps(root: JSON, node: JSON) -> Iterator[tuple[str | None, JSON]]:
    """Yield each required property with its name, and the target of the `$ref` with none."""
    if isinstance(target := follow(root, node.get("$ref", "")), dict):
        yield None, target
    if isinstance(node.get("type"), list) and "null" in node["type"]:
        return
    for name in node.get("required", ()):
        if isinstance(inner := node.get("properties", {}).get(name), dict):
            yield name, inner
