"""Readers of YAML, JSON, TOML, .properties and .env. Their errors give a line and never quote it."""

from pathlib import Path
from typing import Any

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.filesystem import read_text
from di_mcp.config.tree import Source, Table

# What comes along with text that is copied from a web page, and is hard to see.
_PASTED = {
    "```": "Remove the lines with ```.",
    "\u00a0": "Replace the no-break spaces on that line with plain ones.",
    "\u201c": "Replace the curly quotes on that line with plain ones.",
}


def read_documents(path: Path, source: Source) -> list[Table]:
    """Return the documents in a file: none if it is empty, and several only for YAML and .properties."""
    text = read_text(path)
    try:
        documents = _parse(text, path.suffix.lower(), source)
    except InvalidError as error:
        line = "".join(text.split("\n")[error.line - 1 : error.line])
        error.fix = next((fix for mark, fix in _PASTED.items() if mark in line), error.fix)
        raise
    if not all(isinstance(document, Table | None) for document in documents):
        raise InvalidError("must hold a mapping of keys to values.", fix="Start it with `clients:`.")
    return [document for document in documents if document]


def _parse(text: str, suffix: str, source: Source) -> list[Any]:
    if suffix == ".toml":
        from di_mcp.config.sources.formats.toml import parse_toml

        return [parse_toml(text, source)]
    if suffix == ".properties":
        from di_mcp.config.sources.formats.properties import parse_properties

        return parse_properties(text, source)
    # A mounted Docker config may have no suffix, and VS Code's JSON may start with a comment.
    if suffix in {".json", ".jsonc"} or (suffix not in {".yaml", ".yml"} and text.lstrip()[:1] in {"{", "/"}):
        from di_mcp.config.sources.formats.jsonc import parse_jsonc

        return [parse_jsonc(text, source)]
    from di_mcp.config.sources.formats.yaml import parse_yaml

    return parse_yaml(text, source)
