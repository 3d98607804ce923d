"""Makes a server's text safe as Python source: valid and unique identifiers, literals and docstrings."""

import itertools
import json
import keyword
import re
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from di_mcp.config.text import children
from di_mcp.schemas import members

_LONGEST_TYPE_NAME = 80
_BUILTINS = frozenset({"bool", "dict", "float", "int", "list", "str"})
# What the generated classes use, so that no member or type may hide it.
_RESERVED = frozenset(
    {
        *keyword.kwlist,
        *("self", "builtins", "Any", "Callable", "Enum", "Literal", "Mapping", "NotRequired", "TypeVar"),
        *("TypedDict", "BaseModel", "ConfigDict", "Field", "TypeAdapter", "ValidationError"),
        *("SyncToolCallback", "SyncToolCallbackProvider", "ToolCallback", "ToolCallbackProvider"),
        *("MCPError", "ToolError", "ToolNotFoundError", "ToolResult", "UsageError", "UNSET", "Unset"),
    }
)
# Spelled out, since `dir(BaseModel)` would make the output depend on the version of pydantic.
MODEL_ATTRIBUTES = frozenset(
    {
        *("Config", "construct", "copy", "dict", "from_orm", "json", "mro", "parse_file", "parse_obj"),
        *("parse_raw", "register", "schema", "schema_json", "update_forward_refs", "validate"),
        *("model_computed_fields", "model_config", "model_construct", "model_copy", "model_dump"),
        *("model_dump_json", "model_extra", "model_fields", "model_fields_set", "model_json_schema"),
        *("model_parametrized_name", "model_post_init", "model_rebuild", "model_validate"),
        *("model_validate_json", "model_validate_strings"),
    }
)
_INDENT = "    "
# Not `str.isprintable`: what it says of a new emoji depends on the version of Python.
_INVISIBLE = frozenset({"Cc", "Cf", "Co", "Cs", "Zl", "Zp", "Zs"})


class Names:
    """Hands out the class names of one generated module.

    Args:
        pins: Any of its keys may become a method, an argument or a field, and so hide a name of the module.
    """

    def __init__(self, pins: Any) -> None:
        possible_members = {_identifier(word) for word in _words(pins)}
        self._hidden_builtins = _BUILTINS & possible_members
        self._taken = {*_RESERVED, *possible_members}
        self._client_classes: set[str] = set()

    def builtin(self, name: str) -> str:
        """Spell a built-in type so that it also works beside a tool named `list`."""
        return f"builtins.{name}" if name in self._hidden_builtins else name

    def new_type(self, hint: str) -> str:
        """Return an unused class name. It has no underscore, so no renamed member can have it."""
        name = next(name for name in _numbered(_camel_case(hint), "") if name not in self._taken)
        self._taken.add(name)
        return name

    def new_client(self, client: str) -> str:
        """Return the stem of a client's two classes. No annotation uses them, so a member may hide them."""
        for stem in _numbered(_camel_case(client), ""):
            if self._client_classes.isdisjoint(class_names(stem)):
                break
        self._client_classes.update(class_names(stem))
        self._taken.update(class_names(stem))
        return stem


def class_names(stem: str) -> tuple[str, str]:
    return f"{stem}Tools", f"Sync{stem}Tools"


def member_names(originals: Iterable[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """Name the methods, arguments or fields of one scope. None begins with an underscore."""
    wanted = {}
    for original in originals:
        name = _identifier(original)
        wanted[original] = f"{name}_" if name in _RESERVED or name in reserved else name
    # A name that is fine as it is never gives way to one that had to change.
    given = {original: name for original, name in wanted.items() if original == name}
    taken = set(given)
    for original in sorted(wanted.keys() - given.keys()):
        given[original] = next(name for name in _numbered(wanted[original], "_") if name not in taken)
        taken.add(given[original])
    return given


def _identifier(text: str) -> str:
    # Python compares identifiers in NFKC. Leading underscores mean privacy, mangling or magic.
    normal = unicodedata.normalize("NFKC", text)
    name = "".join(char if _may_continue(char) else "_" for char in normal).lstrip("_")
    return name if name.isidentifier() else f"n_{name}"


def _may_continue(char: str) -> bool:
    return f"a{char}".isidentifier() and char.isprintable()


def _camel_case(text: str) -> str:
    joined = "".join(word[:1].upper() + word[1:] for word in _identifier(text).split("_"))
    return unicodedata.normalize("NFKC", _identifier(joined).replace("_", ""))[:_LONGEST_TYPE_NAME]


def _numbered(stem: str, separator: str) -> Iterator[str]:
    yield stem
    for number in itertools.count(2):
        yield f"{stem.removesuffix(separator)}{separator}{number}"


def _words(document: Any) -> Iterator[str]:
    """Yield every key of a JSON document, and every name that it lists as required."""
    waiting = [document]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield from value
        yield from (name for name in members(value, "required") if isinstance(name, str))
        waiting += children(value)


def literal(text: str) -> str:
    """Return a string literal on one line."""
    return '"' + _spell_out(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def docstring(text: str) -> list[str]:
    """Return the lines of a docstring. They must be indented, or mypy would obey a `# mypy:` line."""
    lines = [_docstring_line(line) for line in text.replace("\r\n", "\n").strip().split("\n")]
    if len(lines) == 1:
        return [f'"""{lines[0]}"""']
    return [f'"""{lines[0]}', *lines[1:], '"""']


def describe(schema: dict[str, Any]) -> str:
    """Return a schema's description and its default, as prose."""
    description = schema.get("description")
    parts = [tidy(description)] if isinstance(description, str) else []
    if schema.get("default") is not None:
        parts.append(f"(default: {json.dumps(schema['default'], sort_keys=True, ensure_ascii=False)})")
    return " ".join(parts).strip()


def tidy(text: str) -> str:
    """Remove the indentation that a description kept from its author's source code."""
    first, _, rest = text.replace("\r\n", "\n").strip().partition("\n")
    return f"{first}\n{textwrap.dedent(rest)}".strip()


def indented(lines: list[str]) -> list[str]:
    return [line and _INDENT + line for line in lines]


def is_encodable(text: str) -> bool:
    """Say whether the text is free of lone surrogates, which pydantic and mypy cannot store."""
    return not re.search("[\ud800-\udfff]", text)


def _docstring_line(line: str) -> str:
    shown = _spell_out(line.expandtabs(4).rstrip())
    shown = re.sub(r"^( *)>>>", r"\1> > >", shown)  # doctest would run it.
    return re.sub(r'"(?="|$)', r'\\"', shown.replace("\\", "\\\\"))


def _spell_out(text: str) -> str:
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char) in _INVISIBLE else char
        for char in text
    )
