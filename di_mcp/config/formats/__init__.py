"""Readers of YAML, JSON, TOML and .env. Their errors give a line and never quote it."""

from pathlib import Path
from typing import Any

from di_mcp.config.formats.encoding import read_text
from di_mcp.config.problems import InvalidError
from di_mcp.config.tree import Source, Table


def read_documents(path: Path, source: Source) -> list[Table]:
    """Return the documents in a file: none if it is empty, and several only for YAML."""
    text = read_text(path)
    suffix = path.suffix.lower()
    documents: list[Any]
    if suffix == ".toml":
        from di_mcp.config.formats.toml import parse_toml

        documents = [parse_toml(text, source)]
    elif suffix in {".json", ".jsonc"} or (
        suffix not in {".yaml", ".yml"} and text.lstrip()[:1] in {"{", "/"}
    ):
        from di_mcp.config.formats.jsonc import parse_jsonc

        documents = [parse_jsonc(text, source)]
    else:
        from di_mcp.config.formats.yaml import parse_yaml

        documents = parse_yaml(text, source)
    if not all(isinstance(document, Table | None) for document in documents):
        raise InvalidError("must hold a mapping of keys to values.", fix="Start it with `clients:`.")
    return [document for document in documents if document]
