import os
import textwrap

import pytest

from di_mcp.config import MCPSettings
from di_mcp.errors import ConfigError


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty current folder, and no variable of ours."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("DI_MCP_")]:
        monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture
def write(project):
    def write(text, name="mcp.yaml"):
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    return write


@pytest.fixture
def setenv(monkeypatch):
    def setenv(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return setenv


@pytest.fixture
def refusal():
    """Load, and return the message of the error, which must have no cause that could hold a value."""

    def refusal(*paths, **options):
        with pytest.raises(ConfigError) as caught:
            MCPSettings.load(*paths, **options)
        assert caught.value.__cause__ is None
        return str(caught.value)

    return refusal
