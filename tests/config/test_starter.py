import pytest

from di_mcp.config import MCPSettings
from di_mcp.config.report import explain, other_hosts_files, write_starter
from di_mcp.errors import ConfigError


@pytest.mark.parametrize("name", ["mcp.yaml", "config/mcp.toml", "mcp.json"])
def test_the_starter_loads_and_imports_other_hosts_files(write, project, name):
    editor = write('{"servers": {"theirs": {"command": "x"}}}', ".vscode/mcp.json")
    write('{"theme": "dark"}', ".zed/settings.json")
    assert other_hosts_files(project) == [editor]
    target, schema = write_starter(project / name, [editor])
    assert schema.name in target.read_text()
    clients = MCPSettings.load().clients
    assert list(clients) == ["theirs", "demo"]
    assert (clients["demo"].command, clients["demo"].args) == ("di-mcp", ("demo-server",))


def test_the_starter_overwrites_nothing_unasked(write, project):
    schema = write("mine", "mcp.schema.json")
    [target] = write_starter(project / "mcp.yaml")
    with pytest.raises(ConfigError, match="exists already"):
        write_starter(target)
    assert schema.read_text() == "mine"
    assert write_starter(target, overwrite=True) == [target, schema]


def test_each_value_is_explained(write, setenv):
    path = write("defaults:\n  timeout: 5\nclients:\n  Git-Hub:\n    command: x\n    env: {myKey: v}")
    setenv(DI_MCP_CLIENTS__GIT_HUB__REQUIRED="yes")
    found = {item.path[2:]: item[1:] for item in explain(MCPSettings.load()) if item.path[0] == "clients"}
    prefix = "DI_MCP_CLIENTS__GIT_HUB__"
    assert found["timeout",] == (5, f"{path}:2", prefix + "TIMEOUT")
    assert found["env", "myKey"] == ("***", f"{path}:6", prefix + "ENV__myKey")
    assert found["required",] == (True, prefix + "REQUIRED", prefix + "REQUIRED")
    assert found["tools", "validate"] == (False, "default", prefix + "TOOLS__VALIDATE")
