"""Other hosts' variables, placeholders and folders, and their files that declare no servers."""

import json
import sys

import pytest

from di_mcp.config import ClientSettings, MCPSettings

URL = "https://example.com/mcp"
RUN = {"command": "run"}


def enabled(settings):
    return [name for name, client in settings.clients.items() if client.enabled]


def test_opencodes_second_format(write, setenv, project, caplog):
    setenv(TOKEN="t0ken")
    write("fr0m-file", ".opencode/key")
    servers = {
        "a": {
            "type": "local",
            "command": ["run", "{env:TOKEN}", "{file:key}"],
            "timeout": {"execution": 500},
        },
        "b": {"type": "remote", "url": URL, "timeout": {"startup": 2000}, "codemode": False},
        "c": {"type": "local", "command": ["{env:NOT_SET}"], "disabled": True},
    }
    mcp = {
        "timeout": {"startup": 45000, "execution": 600000},
        "servers": servers,
        "old": {"type": "remote", "url": URL},
    }
    settings = MCPSettings.load(write(json.dumps({"mcp": mcp}), ".opencode/opencode.json"))
    a, b = settings.clients["a"], settings.clients["b"]
    assert a == ClientSettings(
        **RUN, args=["t0ken", "fr0m-file"], cwd=project, timeout=0.5, startup_timeout=45
    )
    assert b == ClientSettings(url=URL, timeout=600, startup_timeout=2)
    assert (enabled(settings), caplog.messages) == (["a", "b", "old"], [])


def test_opencodes_limit_on_lists_is_named(write, caplog):
    mcp = {"timeout": {"catalog": 1}, "servers": {"a": {**RUN, "timeout": {"catalog": 1}}}}
    assert MCPSettings.load(write(json.dumps({"mcp": mcp}), "x.json")).clients["a"].timeout == 60
    assert ["timeout.catalog is not applied" in message for message in caplog.messages] == [True, True]


def test_an_opencode_server_may_be_called_servers(write):
    path = write(json.dumps({"mcp": {"servers": {"type": "local", "command": ["run"]}}}), "opencode.json")
    assert enabled(MCPSettings.load(path)) == ["servers"]


@pytest.mark.parametrize(
    ("target", "keys"),
    [
        ("https://example.com", {"url": URL}),
        ("${NOT_SET:https://example.com/mcp}", {"url": URL}),
        ("https://example.com/a?login", {"url": "https://example.com/a?login"}),
        ("https://example.com/sse", {"url": "https://example.com/sse", "transport": "sse"}),
        ("uvx a 'b c'", {"command": "uvx", "args": ["a", "b c"]}),
        ("@scope/server .", {"command": "npx", "args": ["@scope/server", "."]}),
    ],
)
def test_fast_agents_target(write, project, target, keys):
    path = write(f'mcp: {{servers: {{s: {{target: "{target}"}}}}}}', "fastagent.config.yaml")
    assert MCPSettings.load(path).clients["s"] == ClientSettings(
        **keys, cwd=project if "args" in keys else None
    )


def test_mcp_agents_secrets_file_refines_its_servers(write, setenv, refusal):
    setenv(TOKEN="t0ken")
    path = write("mcp: {servers: {s: {command: run, env: {A: '${TOKEN}', B: b}}}}", "mcp_agent.config.yaml")
    write("mcp: {servers: {s: {env: {B: secret}}, gone: {env: {}}}}", "mcp_agent.secrets.yaml")
    [client] = MCPSettings.load(path).clients.values()
    assert client.child_environment() == {"A": "t0ken", "B": "secret"}
    write("mcp:\n servers:\n  s: {env: 5}", "mcp_agent.secrets.yaml")
    assert "mcp_agent.secrets.yaml:3: clients.s.env" in refusal(path)


def test_goose(write, setenv, project, caplog):
    setenv(TOKEN="t0ken")
    text = f"""
        extensions:
          a: {{type: stdio, cmd: run, envs: {{A: a}}, env_keys: [TOKEN], timeout: 3000, bundled: null}}
          b: {{type: streamable_http, uri: "{URL}", headers: {{X: "${{TOKEN}}"}}, envs: {{}}, env_keys: []}}
    """
    assert MCPSettings.load(write(text, "config.yaml")).clients == {
        "a": ClientSettings(**RUN, env={"A": "a", "TOKEN": "t0ken"}, timeout=3000, cwd=project),
        "b": ClientSettings(url=URL, headers={"X": "t0ken"}),
    }
    assert caplog.messages == []


# The file, its root, a variable in it, and where we look for its value.
UNFILLED = [
    ("librechat.yaml", "mcpServers", "{{MY_KEY}}", "DI_MCP_INPUT_MY_KEY"),
    ("x.yaml", "mcpServers", "{{LIBRECHAT_USER_ID}}", "DI_MCP_INPUT_LIBRECHAT_USER_ID"),
    (".mcp.json", "mcpServers", "${user_config.key}", "DI_MCP_INPUT_USER_CONFIG_KEY"),
    ("x.json", "mcpServers", "${{ secrets.KEY }}", "DI_MCP_INPUT_SECRETS_KEY"),
    (".cursor/mcp.json", "mcpServers", "${config:a.b}", "DI_MCP_INPUT_CONFIG_A_B"),
    (".vscode/mcp.json", "servers", "${workspaceFolder:api}", "DI_MCP_INPUT_WORKSPACEFOLDER_API"),
    (".vscode/mcp.json", "servers", "${fileDirname}", "DI_MCP_INPUT_FILEDIRNAME"),
    ("opencode.json", "mcp.servers", "{env:NOT_SET}", "NOT_SET"),
    ("fastagent.config.yaml", "mcp.servers", "${NOT_SET}", "NOT_SET"),
]


@pytest.mark.parametrize(("name", "root", "reference", "variable"), UNFILLED)
def test_a_variable_with_no_value_costs_its_server(write, setenv, caplog, name, root, reference, variable):
    document = {"s": {"url": URL, "headers": {"X": f"hunter2 {reference}"}}, "t": RUN}
    for key in reversed(root.split(".")):
        document = {key: document}
    path = write(json.dumps(document), name)
    assert enabled(MCPSettings.load(path)) == ["t"]
    [warning] = caplog.messages
    assert "clients.s.headers.X" in warning
    assert f"The server is skipped. Set {variable}" in warning
    assert "hunter2" not in warning
    assert enabled(MCPSettings.load(path, clients={"s": {"headers": {"X": "mine"}}})) == ["s", "t"]
    setenv(**{variable: "given"})
    assert MCPSettings.load(path).clients["s"].render_headers({}) == {"X": "hunter2 given"}


def test_braces_that_are_no_hosts_variable_stay(write):
    args = ["{{.Names}}", "{{name}}", "{id}", "${A##*/}"]
    path = write(json.dumps({"mcpServers": {"s": {**RUN, "args": args}}}), "x.json")
    assert list(MCPSettings.load(path).clients["s"].args) == args


@pytest.mark.parametrize(("platform", "value"), [("win32", "t0ken t0ken"), ("linux", "%TOKEN% t0ken")])
def test_gemini_expands_percent_signs_on_windows(write, setenv, monkeypatch, platform, value):
    setenv(TOKEN="t0ken")
    path = write(
        json.dumps({"mcpServers": {"s": {**RUN, "env": {"A": "%TOKEN% $TOKEN"}}}}), ".gemini/settings.json"
    )
    MCPSettings.load(path)  # so that no module is imported for the wrong platform
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert MCPSettings.load(path).clients["s"].child_environment() == {"A": value}


PLACEHOLDERS = [
    {"type": "http", "url": ""},
    {"url": " "},
    {"url": None},
    {"url": "${NOT_SET:-}"},
    {"url": "YOUR_URL_HERE"},
    {"serverUrl": "<your url>"},
    {"command": "", "args": []},
    {"command": []},
    {"command": "<path to the server>"},
    {"command": "", "url": ""},
]


@pytest.mark.parametrize("entry", PLACEHOLDERS)
def test_a_placeholder_costs_only_its_server(write, caplog, entry):
    write(json.dumps({"mcpServers": {"s": entry, "t": RUN}}), ".mcp.json")
    write("import: .mcp.json\nclients: {s: {timeout: 5}}\ntoolsets: {both: {clients: [s, t]}}")
    assert enabled(MCPSettings.load()) == ["t"]
    [warning] = caplog.messages
    assert ".mcp.json:1: clients.s." in warning
    assert "is only a placeholder. The server is skipped." in warning


def test_a_placeholder_can_be_filled_in(write, setenv, caplog):
    path = write(json.dumps({"mcpServers": {"s": {"url": "", "headers": {"X": "y"}}}}), ".mcp.json")
    setenv(DI_MCP_CLIENTS__S__URL=URL)
    assert MCPSettings.load(path).clients["s"] == ClientSettings(url=URL, headers={"X": "y"})
    assert caplog.messages == []


def test_a_required_server_and_our_own_file_may_hold_no_placeholder(write, refusal):
    path = write('{"mcpServers": {"s": {"url": ""}}}', ".mcp.json")
    assert "clients.s.url: is only a placeholder" in refusal(path, clients={"s": {"required": True}})
    assert "clients.s.url: is blank" in refusal(write("clients: {s: {url: ''}}"))


@pytest.mark.parametrize("entry", [{"command": "", "url": URL}, {**RUN, "url": ""}])
def test_a_blank_beside_the_other_kind_of_server_is_nothing(write, caplog, entry):
    assert enabled(MCPSettings.load(write(json.dumps({"mcpServers": {"s": entry}}), "x.json"))) == ["s"]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".gemini/settings.json", '{"theme": "dark", "tools": {"sandbox": true}}'),
        (".gemini/settings.json", '{"mcp": {"allowed": ["a"]}}'),
        (".claude/settings.json", '{"statusLine": {"type": "command", "command": "status"}}'),
        (".vscode/mcp.json", '{"inputs": []}'),
        (".zed/settings.json", '{"agent_servers": {"a": {"command": "run"}}}'),
        ("opencode.json", '{"$schema": "https://opencode.ai/config.json", "model": "m"}'),
        ("fastagent.config.yaml", "mcp: {name: a, defaults: {protocol_mode: auto}}"),
        ("config.toml", 'model = "m"'),
        ("claude_desktop_config.json", '{"globalShortcut": ""}'),
        ("application.properties", "server.port=80"),
    ],
)
def test_a_hosts_settings_without_servers_say_so(write, refusal, name, text):
    path = write(text, name)
    assert refusal(path).startswith(f"{path}: declares no servers.")


@pytest.mark.parametrize("text", ['{"mcpServers": {}}', '{"mcp": {}}', '{"spring": {"profiles": {}}}'])
def test_an_empty_list_of_servers_is_a_warning(write, caplog, text):
    assert MCPSettings.load(write(text, "x.json")).clients == {}
    assert "x.json: declares no servers." in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mcp.yaml", "wach: true"),
        ("other.yaml", "clinets: {a: {command: x}}"),
    ],
)
def test_a_key_that_we_do_not_know_is_still_named(write, refusal, name, text):
    assert "unknown key" in refusal(write(text, name))


@pytest.mark.parametrize(
    "name",
    [
        ".claude/mcp.json",
        ".kiro/settings/mcp.json",
        ".amazonq/mcp.json",
        ".github/mcp.json",
        ".ai/mcp/mcp.json",
        ".new-host/settings.json",
        ".cursor/.mcp.json",
    ],
)
def test_programs_run_in_the_project(write, project, name):
    path = write(json.dumps({"mcpServers": {"s": {**RUN, "args": ["${CLAUDE_PROJECT_DIR}"]}}}), f"app/{name}")
    client = MCPSettings.load(path).clients["s"]
    assert (client.cwd, client.args) == (project / "app", (str(project / "app"),))


@pytest.mark.parametrize(
    "keys",
    [
        {"target": "production"},
        {"cmd": "other"},
        {"uri": "docs://x"},
        {"envs": ["A"]},
        {"env_keys": ["PATH"]},
        {"access_token": "t0ken"},
        {"availableTools": [{"name": "a"}]},
        {"tools": ["Search the web"]},
        {"tools": "many"},
        {"tools": 12},
        {"toolsEnabled": True},
        {"toolsEnabled": 1},
        {"hideTools": 0},
        {"disabledAutoApproveTools": ["a"]},
    ],
)
@pytest.mark.parametrize("server", [RUN, {"url": URL}])
def test_a_key_that_its_host_does_not_read_changes_nothing(write, caplog, server, keys):
    plain = MCPSettings.load(write(json.dumps({"mcpServers": {"s": server}}), ".mcp.json"))
    assert MCPSettings.load(write(json.dumps({"mcpServers": {"s": server | keys}}), ".mcp.json")) == plain
    [warning] = caplog.messages
    assert f"client 's': {next(iter(keys))} is " in warning


def test_fast_agents_long_form_wins_over_its_target(write):
    path = write(f"mcp: {{servers: {{s: {{target: run, url: '{URL}'}}}}}}", "fastagent.config.yaml")
    assert MCPSettings.load(path).clients["s"] == ClientSettings(url=URL)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"args": ["${command:login --token hunter2}"]}, "holds ${command:login...}"),
        ({"args": ["{env:TOKEN:-hunter2}"]}, "Set DI_MCP_INPUT_ENV_TOKEN,"),
        ({"Authorization: Bearer hunter2": ""}, "Authorization:... is not a key"),
    ],
)
def test_a_warning_names_no_more_than_a_name(write, caplog, keys, named):
    MCPSettings.load(write(json.dumps({"mcpServers": {"s": RUN | keys}}), "x.json"))
    assert named in caplog.text
    assert "hunter2" not in caplog.text.lower()


@pytest.mark.parametrize(
    ("keys", "ours"),
    [({"oauth": {"tokenUrl": URL}}, "token_endpoint"), ({"oauth_resource": "api://a"}, "resource")],
)
def test_an_oauth_key_that_is_not_applied_names_ours(write, caplog, keys, ours):
    path = write(json.dumps({"mcpServers": {"s": {"url": URL} | keys}}), "x.json")
    assert MCPSettings.load(path).clients["s"] == ClientSettings(url=URL)
    assert f"set `auth.oauth.{ours}` in your own file" in caplog.text


@pytest.mark.parametrize(
    ("read", "ignored"),
    [
        ("mcpServers", "servers"),
        ("mcpServers", "mcp.servers"),
        ("mcpServers", "mcp"),
        ("mcpServers", "extensions"),
        ("servers", "mcp_servers"),
        ("mcp_servers", "context_servers"),
    ],
)
def test_servers_under_a_second_root_are_named(write, caplog, read, ignored):
    document = {"b": RUN}
    for key in reversed(ignored.split(".")):
        document = {key: document}
    assert list(MCPSettings.load(write(json.dumps({**document, read: {"a": RUN}}), "x.json")).clients) == [
        "a"
    ]
    [warning] = caplog.messages
    assert f"x.json:1: {ignored} is ignored, since this file is read from {read}." in warning


@pytest.mark.parametrize(
    "other",
    [
        {"servers": {}},
        {"mcp": {"allowed": ["a"]}},
        {"extensions": {"b": {"on": 1}}},
        {"statusLine": {"type": "command", "command": "status"}},
        {"author": {"name": "Ann", "url": URL}, "repository": {"type": "git", "url": URL}},
        {"agent_servers": {"b": RUN}, "lsp": {"b": RUN}},
    ],
)
def test_a_second_root_without_servers_is_no_warning(write, caplog, other):
    assert enabled(MCPSettings.load(write(json.dumps({"mcpServers": {"a": RUN}, **other}), "x.json"))) == [
        "a"
    ]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"b": RUN}, "b"),
        ({"b": {"type": "http", "url": URL}}, "b"),
        ({"powers": {"mcpServers": {"b": RUN}}}, "powers.mcpServers"),
        ({"amp.mcpServers": {"b": {"url": URL}}}, "amp.mcpServers"),
        ({"remote_mcps": [{"name": "b", "url": URL}]}, "remote_mcps"),
        ({"agents": [{"mcpServers": {"b": RUN}}]}, "agents.mcpServers"),
        (
            {"customizations": {"vscode": {"mcp": {"servers": {"b": RUN}}}}},
            "customizations.vscode.mcp.servers",
        ),
    ],
)
@pytest.mark.parametrize("root", ["mcpServers", "servers", "context_servers"])
def test_servers_outside_any_root_are_named(write, caplog, root, other, named):
    assert enabled(MCPSettings.load(write(json.dumps({root: {"a": RUN}} | other), "x.json"))) == ["a"]
    [warning] = caplog.messages
    assert f"x.json:1: {named} is ignored, since this file is read from {root}." in warning


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ({"other.mcpServers": {"a": RUN}}, "other.mcpServers"),
        ({"powers": {"mcpServers": {"a": {"url": URL}}}}, "powers.mcpServers"),
        ({"mcp": {"stdio_servers": [{"name": "a", **RUN}]}}, "mcp.stdio_servers"),
        ({"name": "bundle", "server": {"type": "node", "mcp_config": RUN}}, "server.mcp_config"),
    ],
)
def test_a_file_whose_only_servers_are_elsewhere_says_where(write, refusal, document, named):
    assert f"has servers under {named}, where" in refusal(write(json.dumps(document), "settings.json"))


@pytest.mark.parametrize("kind", ["packages", "remotes"])
@pytest.mark.parametrize("wrapped", ["ENTRY", '{"server": ENTRY}', '{"servers": [{"server": ENTRY}]}'])
def test_a_registrys_entry_is_called_that(write, refusal, kind, wrapped):
    entry = {"name": "com.example/wiki", "repository": {"url": URL}, kind: [{"url": URL}]}
    message = refusal(write(wrapped.replace("ENTRY", json.dumps(entry)), "server.json"))
    assert "server.json: is a registry's entry" in message
    assert "Under `clients`, give a `url`" in message


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        (".config/Code/User/mcp.json", "current"),
        ("Library/Application Support/Claude/claude_desktop_config.json", "current"),
        ("AppData/Roaming/Code/User/globalStorage/cline/settings/cline_mcp_settings.json", "current"),
        (".aws/amazonq/mcp.json", "current"),
        (".claude.json", "current"),
        (".config/editor/.mcp.json", ".config/editor"),
        (".dotfiles/.mcp.json", ".dotfiles"),
        (".work/app/.cursor/mcp.json", ".work/app"),
    ],
)
def test_programs_of_a_users_own_file_run_in_the_current_folder(write, setenv, project, name, folder):
    setenv(HOME=str(project / "home"), USERPROFILE=str(project / "home"))
    client = MCPSettings.load(write(json.dumps({"mcpServers": {"s": RUN}}), f"home/{name}")).clients["s"]
    assert client.cwd == (project if folder == "current" else project / "home" / folder)


@pytest.mark.parametrize(
    ("kind", "ours"),
    [
        ("bearer_token", {"auth": {"bearer": "t0ken"}}),
        ("api_key", {"headers": {"X-API-Key": "t0ken"}}),
        ("authorization", {"headers": {"Authorization": "t0ken"}}),
    ],
)
def test_litellms_variables_and_credentials(write, setenv, refusal, caplog, kind, ours):
    entry = {"url": URL, "auth_type": kind, "auth_value": "os.environ/TOKEN", "static_headers": {"X": "y"}}
    path = write(json.dumps({"model_list": [], "mcp_servers": {"s": entry}}), "config.yaml")
    assert "the variable TOKEN is not set" in refusal(path)
    setenv(TOKEN="t0ken")
    headers = {"X": "y"} | ours.get("headers", {})
    assert MCPSettings.load(path).clients["s"] == ClientSettings(url=URL, **ours | {"headers": headers})
    assert caplog.messages == []


@pytest.mark.parametrize("keys", [{"auth_type": "basic", "auth_value": "a:b"}, {"auth_value": "t0ken"}])
def test_a_credential_that_is_not_sent_is_named(write, caplog, keys):
    MCPSettings.load(write(json.dumps({"mcp_servers": {"s": {"url": URL} | keys}}), "config.yaml"))
    [warning] = caplog.messages
    assert "auth_type is not supported, so the server may refuse this client" in warning


@pytest.mark.parametrize(
    ("name", "text", "form"),
    [
        ("mcp.yaml", "os.environ/HUNTER2", "os.environ/NAME"),
        ("mcp.yaml", "Bearer $HUNTER2", "$NAME"),
        ("mcp.yaml", "{env:HUNTER2}", "{env:NAME}"),
        ("x.json", "$env:HUNTER2", "$NAME"),
        ("x.json", "%HUNTER2%", "%NAME%"),
        ("x.json", "{{ env.HUNTER2 }}", "{{NAME}}"),
        ("x.json", "{{ .Env.HUNTER2 }}", "{{NAME}}"),
        ("x.json", "{{ env_var('HUNTER2') }}", "{{NAME}}"),
        ("x.json", "Bearer $(cat HUNTER2)", "$(...)"),
        ("x.json", "Bearer $my_HUNTER2", "$NAME"),
        ("x.json", "env(HUNTER2)", "env.NAME"),
        ("x.json", "os.getenv('HUNTER2')", "os.environ/NAME"),
        ("x.json", "process.env.HUNTER2", "env.NAME"),
        ("x.json", "COPILOT_MCP_HUNTER2", "COPILOT_MCP_NAME"),
        (".cursor/mcp.json", "${HUNTER2}", "${NAME}"),
        ("claude_desktop_config.json", "${env:HUNTER2}", "${NAME}"),
    ],
)
@pytest.mark.parametrize("key", ["env.A", "headers.A", "args"])
def test_a_variable_in_another_syntax_is_named_by_its_form(write, caplog, name, text, form, key):
    entry = {"env.A": RUN | {"env": {"A": text}}, "headers.A": {"url": URL, "headers": {"A": text}}}
    servers = {"s": entry.get(key, RUN | {"args": [text]})}
    servers["off"] = servers["s"] | {"enabled": False}
    MCPSettings.load(write(json.dumps({"clients" if name == "mcp.yaml" else "mcpServers": servers}), name))
    [warning] = caplog.messages
    assert f"clients.s.{key}: holds a variable of the form {form}," in warning
    assert "HUNTER2" not in warning


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "sh", "args": ["-c", "run $HOME"]},
        {**RUN, "args": ["$${KEPT}", "{{.Names}}", "^a$", "5$"], "env": {"A": "pa$SWORD", "B": "${DOLLARS}"}},
        {"url": f"{URL}/%C3%A9ABC%20", "headers": {"A": "${context:user_id}"}},
    ],
)
def test_what_only_resembles_a_variable_is_no_warning(write, setenv, caplog, entry):
    setenv(DOLLARS="$SECRET")
    MCPSettings.load(write(json.dumps({"clients": {"s": entry}})))
    assert caplog.messages == []


BRIDGE = {"command": "npx", "args": ["mcp-remote", URL, "--header", "X:${KEY}"], "env": {"KEY": "t0ken"}}


@pytest.mark.parametrize(
    "name",
    ["claude_desktop_config.json", "mcp.json", ".mcp.json", ".gemini/settings.json", ".cursor/mcp.json"],
)
def test_a_variable_of_the_entrys_own_env_is_left_to_its_program(write, project, caplog, name):
    client = MCPSettings.load(write(json.dumps({"mcpServers": {"s": BRIDGE}}), name)).clients["s"]
    assert (list(client.args), client.child_environment()) == (BRIDGE["args"], BRIDGE["env"])
    assert caplog.messages == []


def test_only_an_unset_variable_in_a_hosts_arguments_is_left_to_the_program(write, setenv, refusal):
    assert "write $${KEY}" in refusal(write(json.dumps({"clients": {"s": BRIDGE}})))
    path = write(json.dumps({"mcpServers": {"s": BRIDGE | {"env": {"KEY": "${KEY}"}}}}), ".mcp.json")
    assert "clients.s.env.KEY: the variable KEY is not set" in refusal(path)
    setenv(KEY="set")
    assert MCPSettings.load(path).clients["s"].args[-1] == "X:set"
