import os

import pytest

from di_mcp.config import MCPSettings

ONE = "clients: {a: {command: x}}"


def test_each_layer_wins_over_those_before(write, setenv):
    def timeout(**overrides):
        return MCPSettings.load(**overrides).clients["a"].timeout

    write(ONE + "\ndefaults: {timeout: 1}")
    assert timeout() == 1
    write("clients: {a: {command: x, timeout: 2}}", "base.yaml")
    write("import: base.yaml\ndefaults: {timeout: 1}")
    assert timeout() == 2
    write("import: base.yaml\nclients: {a: {timeout: 3}}")
    assert timeout() == 3
    write("[clients.a]\ntimeout = 4", "second.toml")
    setenv(DI_MCP_CONFIG=f"mcp.yaml{os.pathsep}second.toml")
    assert timeout() == 4
    write("clients: {a: {timeout: 5}}", "mcp.prod.yaml")
    setenv(DI_MCP_PROFILE="prod")
    assert timeout() == 5
    write("6\n", "secrets/clients__a__timeout")
    setenv(DI_MCP_SECRETS_DIR="secrets")
    assert timeout() == 6
    write("UNRELATED=1\nDI_MCP_CLIENTS__A__TIMEOUT=7", ".env")
    assert timeout() == 7
    setenv(DI_MCP_CLIENTS__A__TIMEOUT="8")
    assert timeout() == 8
    assert timeout(clients={"a": {"timeout": 9}}) == 9


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mcp.yml", ONE),
        ("config/mcp.json", '{"clients": {"a": {"command": "x"}}}'),
        ("pyproject.toml", '[project]\nname = "p"\n[tool.di-mcp.clients.a]\ncommand = "x"'),
    ],
)
def test_the_config_is_found(write, name, text):
    path = write(text, name)
    settings = MCPSettings.load()
    assert settings.clients["a"].cwd == path.parent
    assert settings.lock.path == path.parent / "mcp.lock"


def test_finding_none_or_two_is_an_error(write, refusal, project):
    assert all(part in refusal() for part in ("di-mcp init", str(project / "config"), "pyproject.toml"))
    assert "nope.yaml: no such file" in refusal("nope.yaml")
    write(ONE)
    write(ONE, "mcp.prod.yaml")
    assert "Profiles here: prod" in refusal(profile="prd")
    write("", "mcp.toml")
    assert "both mcp.yaml and mcp.toml" in refusal()


def test_paths_start_from_the_file_that_holds_them(write, project):
    write("clients: {a: {preset: git, path: ../repo}, b: {command: ./run}}", "shared/base.yaml")
    write("", "shared/run")
    write("import: [../shared/base.yaml]\nclients: {a: {env_file: a.env}, b: {cwd: .}}", "config/mcp.yaml")
    a, b = MCPSettings.load().clients.values()
    assert (a.path, a.cwd, a.env_file) == (project / "repo", project / "shared", project / "config/a.env")
    assert (b.command, b.cwd) == (str(project / "shared/run"), project / "config")


def test_defaults_reach_only_the_clients_that_they_fit(write):
    write("""
        defaults: {headers: {X-Team: blue}, env: {A: b}, auth: {bearer: shared}}
        clients:
          program: {command: x}
          remote: {url: "https://example.com", headers: {x-team: red}, auth: oauth}
          bare: {url: "https://example.com", headers: {X-Team: null}, auth: null}
    """)
    program, remote, bare = MCPSettings.load().clients.values()
    assert (program.child_environment(), program.headers, program.auth) == ({"A": "b"}, {}, None)
    assert (remote.render_headers({}), remote.env, remote.auth.bearer) == ({"X-Team": "red"}, {}, None)
    assert (bare.headers, bare.auth) == ({}, None)


def test_null_removes_a_client_but_an_empty_section_removes_nothing(write):
    write("clients: {a: {command: x}, b: {command: y}}")
    write("clients:\n  # a: {}\n", "mcp.empty.yaml")
    assert list(MCPSettings.load(profile="empty", clients={"b": None}).clients) == ["a"]


def test_variables_come_from_every_source_and_are_expanded_once(write, setenv):
    write("""
        clients:
          a:
            command: x
            args: ["${A}", "${B}", "${C}", "${file:d.txt}", "${E:-${B}!}", "${F:-f}",
                   "$${A} $A", "${input:g-h}"]
          b: {url: "https://example.com", headers: {X: "${A}"}}
    """)
    write("B=from-dotenv", ".env")
    write("from-folder\n", "secrets/c")
    write("${B}\n", "d.txt")
    setenv(A="${B}${context:x}", F="", DI_MCP_SECRETS_DIR="secrets", DI_MCP_INPUT_G_H="g")
    a, b = MCPSettings.load().clients.values()
    assert a.args == (
        "${B}${context:x}",
        "from-dotenv",
        "from-folder",
        "${B}",
        "from-dotenv!",
        "f",
        "${A} $A",
        "g",
    )
    assert (b.context_keys, b.render_headers({})) == (frozenset(), {"X": "${B}${context:x}"})


@pytest.mark.parametrize(
    "override", [{"enabled": False}, {"command": "fake"}, {"url": "https://example.com", "headers": None}]
)
def test_values_that_are_not_used_need_no_variables(write, refusal, override):
    write("clients: {a: {url: '${NO_URL}', headers: {X: '${NO_TOKEN}'}}}")
    assert "NO_URL is not set" in refusal()
    assert MCPSettings.load(clients={"a": override}).clients["a"].headers == {}


def test_import_cycles_are_refused_and_diamonds_are_not(write, refusal):
    write("import: [left.yaml, right.yaml]")
    write("import: base.yaml\nclients: {a: {timeout: 2}}", "left.yaml")
    write("import: base.yaml", "right.yaml")
    write("clients: {a: {command: x, timeout: 1}}", "base.yaml")
    assert MCPSettings.load().clients["a"].timeout == 2
    write("import: mcp.yaml", "base.yaml")
    assert "base.yaml:1: import: the imports form a cycle" in refusal()


def test_the_environment_can_name_imports(write, setenv):
    write(ONE, "other.yaml")
    setenv(DI_MCP_IMPORT="other.yaml")
    assert list(MCPSettings.load().clients) == ["a"]


@pytest.mark.posix
def test_reloading_reads_the_same_files_from_anywhere(write, project, monkeypatch):
    write("import: base.yaml\nclients: {a: {env: {T: '${file:token}'}}}")
    write(ONE, "base.yaml")
    write("old", "real-token")
    (project / "token").symlink_to("real-token")
    settings = MCPSettings.load()
    assert {project / name for name in ("mcp.yaml", "base.yaml", "token", ".env")} <= set(
        settings.source_files
    )
    monkeypatch.chdir(project.parent)
    write("new", "real-token")
    assert settings.reloaded().clients["a"].child_environment() == {"T": "new"}
