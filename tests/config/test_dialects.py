import json
from pathlib import Path

import pytest

from di_mcp.config import ClientSettings, MCPSettings

URL = "https://example.com/mcp"
RUN = {"command": "run"}


def servers(entry, root="mcpServers", **others):
    return json.dumps({root: {"s": entry}, **others})


# The file's name, its text, and the same client in our keys. TOKEN is "t0ken".
CASES = {
    "claude desktop is literal": (
        "claude_desktop_config.json",
        servers({**RUN, "args": ["${TOKEN}"], "env": {"N": 0.2}}, globalShortcut=""),
        {**RUN, "args": ["${TOKEN}"], "env": {"N": "0.2"}},
    ),
    "claude code": (
        ".mcp.json",
        servers({**RUN, "args": ["${TOKEN}", "${NO:-d}", "$TOKEN"], "timeout": 900}),
        {**RUN, "args": ["t0ken", "d", "$TOKEN"], "timeout": 0.9},
    ),
    "claude code plugin": (
        ".mcp.json",
        json.dumps(
            {"s": {"type": "streamable-http", "url": URL, "oauth": {"clientId": "c", "scopes": "a b"}}}
        ),
        {"url": URL, "auth": {"oauth": {"client_id": "c", "scopes": ["a", "b"]}}},
    ),
    "cursor": (
        ".cursor/mcp.json",
        servers({"command": "run ${env:TOKEN} ${LEFT} a${/}b"}),
        {**RUN, "args": ["t0ken", "${LEFT}", str(Path("a/b"))]},
    ),
    "vs code": (
        ".vscode/mcp.json",
        servers(
            {**RUN, "args": ["${input:my-id}", "${input:other}"], "env": {"GONE": None}},
            "servers",
            inputs=[{"id": "my-id", "default": "unused"}, {"id": "other", "default": "declared"}],
        ),
        {**RUN, "args": ["given", "declared"]},
    ),
    "older vs code": (".vscode/settings.json", json.dumps({"mcp": {"servers": {"s": RUN}}, "a.b": 1}), RUN),
    "windsurf": (
        "mcp_config.json",
        servers({"serverUrl": URL, "headers": {"X": "${env:TOKEN}"}, "disabledTools": ["rm"]}),
        {"url": URL, "headers": {"X": "t0ken"}, "tools": {"exclude": ["rm"]}},
    ),
    "cline": (
        "cline_mcp_settings.json",
        servers({"type": "streamableHttp", "url": URL, "timeout": 1800, "disabled": True, "autoApprove": []}),
        {"url": URL, "timeout": 1800, "enabled": False},
    ),
    "roo": (
        ".roo/mcp.json",
        servers({**RUN, "timeout": 3600, "disabled": False, "alwaysAllow": ["x"]}),
        {**RUN, "timeout": 3600},
    ),
    "gemini": (
        ".gemini/settings.json",
        servers(
            {"httpUrl": URL, "headers": {"X": "$TOKEN ${TOKEN}"}, "timeout": 500, "includeTools": ["a"]},
            mcp={"allowed": ["another"]},
        ),
        {
            "url": URL,
            "headers": {"X": "t0ken t0ken"},
            "timeout": 0.5,
            "tools": {"include": ["a"]},
            "enabled": False,
        },
    ),
    "codex program": (
        ".codex/config.toml",
        """model = "m"
        [mcp_servers.s]
        command = "run"
        env = {A = "${TOKEN}"}
        env_vars = ["TOKEN", {name = "NOT_SET"}]
        startup_timeout_ms = 9
        startup_timeout_sec = 1.5
        enabled_tools = []""",
        {**RUN, "env": {"A": "${TOKEN}", "TOKEN": "t0ken"}, "startup_timeout": 1.5, "tools": {"include": []}},
    ),
    "codex remote": (
        "config.toml",
        f'[mcp_servers.s]\nurl = "{URL}"\nbearer_token_env_var = "TOKEN"\nenv_http_headers = {{X = "TOKEN"}}',
        {"url": URL, "headers": {"Authorization": "Bearer t0ken", "X": "t0ken"}},
    ),
    "old zed": (
        ".zed/settings.json",
        servers(
            {"command": {"path": "run", "args": ["a"]}, "settings": {}, "enabled": False}, "context_servers"
        ),
        {**RUN, "args": ["a"], "enabled": False},
    ),
    "opencode": (
        "opencode.json",
        servers(
            {
                "type": "local",
                "command": ["run", "a b"],
                "environment": {"T": "{env:TOKEN}"},
                "timeout": 5000,
            },
            "mcp",
            tools={"s_rm*": False, "other_*": False, "bash": False},
        ),
        {**RUN, "args": ["a b"], "env": {"T": "t0ken"}, "timeout": 5, "tools": {"exclude": ["rm*"]}},
    ),
    "opencode allow list": (
        "opencode.json",
        servers({"type": "remote", "url": URL, "oauth": False}, "mcp", tools={"s_*": False, "s_get": True}),
        {"url": URL, "tools": {"include": ["get"]}},
    ),
    "continue": (
        ".continue/mcpServers/s.yaml",
        """name: Mine\nmcpServers:\n- name: s\n  url: https://example.com/sse\n  connectionTimeout: 2000
  requestOptions: {headers: {X: "${{ secrets.TOKEN }}"}}""",
        {
            "url": "https://example.com/sse",
            "transport": "sse",
            "startup_timeout": 2,
            "headers": {"X": "t0ken"},
        },
    ),
    "spring": (
        "application.yml",
        """other: ${NOT_SET}\nspring:\n  ai.mcp.client:\n    type: SYNC\n    requestTimeout: 1500
    streamable-http.connections:\n      s: {url: "${NOT_SET:https://example.com/mcp/}"}
---\nspring.config.activate.on-profile: test\nspring.ai.mcp.client.enabled: false""",
        {"url": URL, "timeout": 1.5},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_another_hosts_file_means_the_same_as_ours(write, setenv, project, caplog, case):
    name, text, keys = CASES[case]
    setenv(TOKEN="t0ken", DI_MCP_INPUT_MY_ID="given")
    expected = ClientSettings(**keys, **({"cwd": project} if "command" in keys else {}))
    assert MCPSettings.load(write(text, name)).clients == {"s": expected}
    keeps_a_variable = case in ("claude desktop is literal", "claude code", "codex program")
    assert ["passes on as plain text" in each for each in caplog.messages] == [True] * keeps_a_variable


def test_our_keys_and_variables_refine_an_import(write, setenv, project):
    write(servers({**RUN, "args": ["${workspaceFolder}/x"], "envFile": ".env.local"}), ".cursor/mcp.json")
    write("import: ../.cursor/mcp.json\nclients: {s: {tools: {read_only: true}}}", "config/mcp.yaml")
    setenv(DI_MCP_CLIENTS__S__TIMEOUT="3")
    assert MCPSettings.load().clients["s"] == ClientSettings(
        **RUN,
        args=[f"{project}/x"],
        env_file=project / ".env.local",
        cwd=project,
        timeout=3,
        tools={"read_only": True},
    )


def test_claude_codes_switches_are_read_from_its_settings(write):
    path = write(json.dumps({"mcpServers": {"a": {"url": "${NOT_SET}"}, "b": RUN}}), ".mcp.json")
    write(
        '{"disabledMcpjsonServers": ["a"], "permissions": {"deny": ["mcp__b__rm"]}}', ".claude/settings.json"
    )
    a, b = MCPSettings.load(path).clients.values()
    assert (a.enabled, a.transport, b.enabled, b.tools.exclude) == (False, "http", True, ("rm",))


@pytest.mark.parametrize(
    ("entry", "warning"),
    [
        ({**RUN, "arg": []}, "arg is not a key that di-mcp reads, and is ignored. Did you mean 'args'?"),
        ({"url": URL, "headersHelper": "touch ran"}, "headersHelper is not supported"),
        ({**RUN, "timeout": 30}, "is read as 30s"),
        ({**RUN, "timeout": 30000}, "is read as 30000ms"),
    ],
)
def test_what_is_ignored_or_guessed_is_a_warning(write, caplog, project, entry, warning):
    MCPSettings.load(write(servers(entry), "other.json"))
    assert warning in caplog.text
    assert "other.json:1: client 's'" in caplog.text
    assert not (project / "ran").exists()


@pytest.mark.parametrize("override", [{"enabled": False}, {"sandboxEnabled": None}, {"url": URL}])
def test_a_sandbox_is_refused_until_that_is_dealt_with(write, refusal, override):
    path = write(servers({**RUN, "sandboxEnabled": True}, "servers"), ".vscode/mcp.json")
    assert "would run unconfined" in refusal(path)
    assert list(MCPSettings.load(path, clients={"s": override}).clients) == ["s"]


def test_a_missing_input_names_its_variable(write, refusal):
    assert "DI_MCP_INPUT_API_KEY" in refusal(write(servers({"url": "${input:api-key}"}, "servers"), "x.json"))


@pytest.mark.parametrize(
    ("rule", "hidden"),
    [
        ("mcp__my_db__drop", {"my.db": ("drop",)}),
        ("mcp__my", {"my": ("*",)}),
        ("mcp__*", {"my": ("*",), "my.db": ("*",)}),
        ("Bash(*)", {}),
    ],
)
def test_claude_codes_deny_rules_name_servers_as_it_does(write, rule, hidden):
    write(json.dumps({"permissions": {"deny": [rule]}}), ".claude/settings.json")
    settings = MCPSettings.load(write(json.dumps({"mcpServers": {"my": RUN, "my.db": RUN}}), ".mcp.json"))
    assert {name: c.tools.exclude for name, c in settings.clients.items() if c.tools.exclude} == hidden


def test_opencodes_globs_name_servers_as_it_does(write):
    path = write(json.dumps({"mcp": {"my.db": RUN}, "tools": {"my_db_drop": False}}), "opencode.json")
    assert MCPSettings.load(path).clients["my.db"].tools.exclude == ("drop",)


def test_claude_codes_own_file_has_servers_and_switches_for_this_project(write, project):
    projects = {
        project.as_posix(): {"mcpServers": {"here": RUN}, "disabledMcpServers": ["s"]},
        "/elsewhere": {"mcpServers": {"there": RUN}},
    }
    settings = MCPSettings.load(write(servers(RUN, projects=projects), ".claude.json"))
    assert {name: client.enabled for name, client in settings.clients.items()} == {"s": False, "here": True}
    assert list(MCPSettings.load(write(json.dumps({"projects": projects}), ".claude.json")).clients) == [
        "here"
    ]


def test_zeds_shared_timeout_lies_beneath_a_servers_own(write):
    document = {"context_server_timeout": 5, "context_servers": {"a": RUN, "b": {**RUN, "timeout": 9}}}
    clients = MCPSettings.load(write(json.dumps(document), "settings.json")).clients
    assert (clients["a"].timeout, clients["b"].timeout) == (5, 9)


def test_a_deny_list_of_one_name_adds_to_the_other(write):
    path = write(servers({**RUN, "excludeTools": "drop", "disabledTools": ["rm"]}), "other.json")
    assert MCPSettings.load(path).clients["s"].tools.exclude == ("drop", "rm")


@pytest.mark.parametrize(
    "entry", [{"type": "ws", "url": "ws://example.com"}, {"url": "example.com/mcp"}, {**RUN, "timeout": 0}]
)
def test_a_server_that_we_cannot_use_can_be_switched_off(write, refusal, entry):
    assert "clients.s" in refusal(write(servers(entry), "other.json"))
    assert not MCPSettings.load("other.json", clients={"s": {"enabled": False}}).clients["s"].enabled
    assert not MCPSettings.load(write(servers({**entry, "disabled": True}), "off.json")).clients["s"].enabled


@pytest.mark.parametrize(("named", "transport"), [({}, "http"), ({"type": "sse"}, "sse")])
def test_a_guessed_transport_goes_with_its_url(write, setenv, named, transport):
    path = write(servers({"url": "https://example.com/sse", **named}), "other.json")
    setenv(DI_MCP_CLIENTS__S__URL=URL)
    assert MCPSettings.load(path).clients["s"].transport == transport


def test_our_own_file_with_clients_forgotten_is_not_taken_for_another_hosts(write, refusal):
    write("files: {command: server, tools: {read_only: true}}")
    assert "files: unknown key" in refusal()


@pytest.mark.parametrize(("switch", "warnings"), [(False, 0), (0, 0), (True, 1), (1, 1), ("yes", 1)])
def test_a_switch_under_auth_is_not_sent_as_a_token(write, caplog, switch, warnings):
    path = write(servers({"url": URL, "auth": switch}), "other.json")
    assert MCPSettings.load(path).clients["s"] == ClientSettings(url=URL)
    assert len(caplog.messages) == warnings


def test_a_proxy_beside_a_command_is_ignored_like_the_other_remote_keys(write, caplog):
    path = write(servers({**RUN, "requestOptions": {"proxy": "http://proxy.example.com"}}), "other.json")
    assert MCPSettings.load(path).clients["s"].proxy is None
    assert "proxy does not go with its transport, and is ignored." in caplog.text
