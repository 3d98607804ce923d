"""The schema, the example and the reference keep up with the models."""

import re
from pathlib import Path

import jsonschema
import yaml

from di_mcp.config import MCPSettings
from di_mcp.config.report import explain, schema_text
from di_mcp.config.sources.env_overrides import CONTROLS
from tests.config.keys import all_keys

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "config" / "example.yaml"


def test_the_shipped_schema_is_current():
    shipped = (ROOT / "config" / "mcp.schema.json").read_text()
    assert shipped == schema_text(), "run: di-mcp schema > config/mcp.schema.json"


def test_the_schema_accepts_what_files_may_hold_and_refuses_typos():
    validator = jsonschema.Draft202012Validator(yaml.safe_load(schema_text()))
    validator.validate(yaml.safe_load(EXAMPLE.read_text()))
    validator.validate({"$schema": "x", "clients": {"a": {"enabled": "${ON}", "auth": "oauth"}, "b": None}})
    assert not validator.is_valid({"clients": {"a": {"comand": "x"}}})
    assert not validator.is_valid({"clients": {"a": {"enabled": "maybe"}}})


def test_the_example_sets_every_key():
    given = {item.path for item in explain(MCPSettings.load(EXAMPLE)) if item.source != "default"}
    for key in all_keys():
        pattern = re.sub("NAME|KEY", "[^.]+", ".".join(key.path))
        assert any(re.fullmatch(pattern, ".".join(path)) for path in given), key.path


def test_the_reference_lists_every_key_and_variable():
    listed = set(re.findall(r"(?m)^\| `([\w.]+)`", (ROOT / "docs" / "settings.md").read_text()))
    keys = {re.sub(r"^clients\.NAME\.|\.KEY$", "", ".".join(key.path)) for key in all_keys()}
    assert keys | {f"DI_MCP_{name}" for name in CONTROLS} <= listed
