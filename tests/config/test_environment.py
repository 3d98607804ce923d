import json
import random
import string
import sys
from functools import reduce

import pytest

from di_mcp.config import ClientSettings, MCPSettings
from di_mcp.errors import ConfigError
from tests.config.keys import all_keys

URL = "https://example.com/mcp"


@pytest.mark.parametrize("name", ["Git-Hub", "git.hub", "Git Hub", "git__hub", "Gït/Hub"])
def test_a_variable_reaches_the_declared_client(write, setenv, name):
    write(f"clients: {{{name}: {{command: x}}, git: {{command: y}}}}")
    setenv(DI_MCP_CLIENTS__GIT_HUB__TIMEOUT="5")
    assert {key: client.timeout for key, client in MCPSettings.load().clients.items()} == {name: 5, "git": 60}


def test_a_variable_reaches_a_client_declared_in_code(setenv):
    setenv(DI_MCP_CLIENTS__GIT_HUB__TIMEOUT="5")
    assert MCPSettings.load(clients={"Git-Hub": {"url": URL}}).clients["Git-Hub"].timeout == 5


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("DI_MCP_CLIENTS__A_B__TIMEOUT", "1", "ambiguous: A_B matches 'a-b' and 'a.b'"),
        ("DI_MCP_CLIENTS__GITHUB__TIMOUT", "1", "Did you mean DI_MCP_CLIENTS__GITHUB__TIMEOUT?"),
        ("DI_MCP_CLIENTS__GITHUB__TOOLS_PREFIX", "x", "Did you mean DI_MCP_CLIENTS__GITHUB__TOOLS__PREFIX?"),
        ("DI_MCP_CLIENT__GITHUB__URL", URL, "Did you mean DI_MCP_CLIENTS__GITHUB__URL?"),
        ("DI_MCP_TIMEOUT", "1", "Did you mean DI_MCP_DEFAULTS__TIMEOUT?"),
        ("DI_MCP_PROFIL", "x", "Did you mean DI_MCP_PROFILE?"),
        ("DI_MCP_CLIENTS__GITHB__ENABLED", "false", "Did you mean 'github'?"),
        ("DI_MCP_CLIENTS__GITHUB__ARGS", "--tags a,b", "as JSON"),
        ("DI_MCP_CLIENTS__GITHUB__ARGS__0", "x", "Set the whole value"),
        ("DI_MCP_CLIENTS__GITHUB__ENV", "{oops", "JSON syntax error"),
        ("DI_MCP_CLIENTS__GITHUB__TIMEOUT", "soon", "clients.github.timeout: must be"),
    ],
)
def test_a_bad_variable_is_named(write, setenv, refusal, name, value, message):
    write("clients: {a-b: {command: x}, a.b: {command: x}, github: {command: x}}")
    setenv(**{name: value})
    assert f"{name}: " in refusal()
    assert message in refusal()


def test_a_client_can_be_declared_by_the_environment_alone(setenv):
    setenv(
        DI_MCP_CLIENTS__NEW_ONE__COMMAND="run",
        DI_MCP_CLIENTS__NEW_ONE__ARGS='["a,b", 1.10]',
        DI_MCP_CLIENTS__NEW_ONE__ENV__my__Var="${kept}",
        DI_MCP_CLIENTS__NEW_ONE__TOOLS__INCLUDE="get_*, list_*",
        DI_MCP_CLIENTS='{"Exact.Name": {"command": "x"}}',
        DI_MCP_CLIENTS__EXACT_NAME__TOOLS__INCLUDE="",
    )
    assert MCPSettings.load().clients == {
        "Exact.Name": ClientSettings(command="x", tools={"include": []}),
        "new_one": ClientSettings(
            command="run",
            args=["a,b", "1.10"],
            env={"MY__VAR" if sys.platform == "win32" else "my__Var": "${kept}"},
            tools={"include": ["get_*", "list_*"]},
        ),
    }


def test_a_program_becomes_a_url_and_back(write, setenv):
    write("clients: {a: {command: x, args: [y], env: {T: '${TOKEN}'}, transport: stdio, timeout: 5}}")
    write(f"DI_MCP_CLIENTS__A__URL={URL}\nDI_MCP_CLIENTS__A__HEADERS__X=y", ".env")
    assert MCPSettings.load().clients["a"] == ClientSettings(url=URL, headers={"X": "y"}, timeout=5)
    setenv(DI_MCP_CLIENTS__A__TRANSPORT="stdio", TOKEN="t")
    assert MCPSettings.load().clients["a"].args == ("y",)


def test_one_layer_cannot_set_keys_of_both_kinds(write, setenv, refusal):
    write("clients: {a: {command: x}}")
    setenv(DI_MCP_CLIENTS__A__URL=URL, DI_MCP_CLIENTS__A__ARGS="y")
    assert "clients.a.args: has no effect on a client with a url" in refusal()


def test_a_url_becomes_a_program(write, setenv):
    write(f"clients: {{a: {{url: '{URL}', transport: sse, auth: oauth}}}}")
    setenv(DI_MCP_CLIENTS__A__COMMAND="run --fast")
    client = MCPSettings.load().clients["a"]
    assert (client.transport, client.command, client.args, client.url) == ("stdio", "run", ("--fast",), None)


@pytest.mark.parametrize(("command", "args"), [("/bin/other", ("old",)), ("/bin/other new", ("new",))])
def test_a_later_command_keeps_the_arguments_unless_it_has_its_own(write, setenv, command, args):
    write("clients: {a: {command: x, args: [old]}}")
    setenv(DI_MCP_CLIENTS__A__COMMAND=command)
    assert MCPSettings.load().clients["a"].args == args


def test_a_later_kind_of_auth_replaces_the_earlier(write, setenv):
    write(
        f"clients: {{a: {{url: '{URL}', auth: {{token_file: t}}, headers: {{authorization: '${{UNSET}}'}}}}}}"
    )
    setenv(DI_MCP_CLIENTS__A__AUTH__BEARER="abc")
    assert MCPSettings.load().clients["a"] == ClientSettings(url=URL, auth={"bearer": "abc"})


def test_headers_and_variables_keep_their_declared_spelling(write, setenv):
    write("clients: {a: {url: 'https://a', headers: {X-API-key: old}}, b: {command: x, env: {myVar: old}}}")
    setenv(
        DI_MCP_CLIENTS__A__HEADERS__X_API_KEY="new",
        DI_MCP_CLIENTS__A__HEADERS__X_TRACE_ID="1",
        DI_MCP_CLIENTS__B__ENV__MYVAR="new",
        DI_MCP_CLIENTS__B__ENV__API_KEY="k",
    )
    a, b = MCPSettings.load().clients.values()
    assert a.render_headers({}) == {"X-API-key": "new", "X-Trace-Id": "1"}
    assert b.child_environment() == {"myVar": "new", "API_KEY": "k"}


def test_other_prefixes_and_kubernetes_do_not_interfere(write, setenv):
    write("clients: {a: {command: x}}")
    setenv(
        DI_MCP_SERVICE_HOST="10.0.0.1",
        DI_MCP_SERVICE_PORT_HTTP="80",
        DI_MCP_PORT="tcp://10.0.0.1:80",
        DI_MCP_REDIS_PORT_6379_TCP_ADDR="10.0.0.2",
        DI_MCP_CLIENTS__A__TIMEOUT="1",
        DI_MCP_B_CLIENTS__A__TIMEOUT="2",
        DI_MCP_B_CONFIG="mcp.yaml",
    )
    prefixes = ("DI_MCP_", "DI_MCP_B_", "OTHER_", None)
    assert [MCPSettings.load(env_prefix=prefix).clients["a"].timeout for prefix in prefixes] == [1, 2, 60, 60]


def random_text(rng, key):
    word = "".join(rng.choices(string.ascii_letters + string.digits + "-_.", k=rng.randint(1, 9)))
    if "enum" in key.schema:
        return rng.choice(key.schema["enum"])
    if key.schema.get("type") == "boolean":
        return rng.choice(["true", "false", "yes", "no", "on", "off"])
    if key.schema.get("type") == "integer" or key.path[-1] in ("max_message_size", "max_memory"):
        return str(rng.randint(1, 10**6))
    if key.schema.get("type") == ["string", "number"]:
        return f"{rng.randint(1, 999)}{rng.choice(['', '.5', 'ms', 's', 'm'])}"
    if key.path[-1].endswith(("url", "_uri", "_endpoint", "proxy", "issuer", "resource")):
        return f"https://example.com/{word}"
    if key.schema == {"type": "string"}:
        return f"module{rng.randint(0, 99)}:name"
    return rng.choice([word, "no", "1.10", "010", "12:30", "2025-06-18", "true", "7", "a,b", "a#b"])


def oauth_surroundings(key, text):
    oauth = {"client_id": "app"}
    if key == "identity_provider" or text == "token_exchange":
        oauth |= {"grant": "token_exchange", "identity_provider": {"token_endpoint": URL}, "assertion": "jwt"}
    elif key.startswith("assertion") or text == "jwt_bearer":
        oauth |= {"grant": "jwt_bearer"} | ({"assertion": "jwt"} if key == "grant" else {})
    elif key.endswith("_endpoint"):
        oauth["issuer"] = URL
    elif text == "client_credentials":
        oauth["client_secret"] = "secret"
    return oauth


def surroundings(path, text):
    """Return the other keys that a file needs for `path` to be valid."""
    key = path[2] if path[0] == "clients" else None
    if key and "oauth" in path:
        return {"url": URL, "auth": {"oauth": oauth_surroundings(path[4], text)}}
    if key in {"preset", "path"}:
        return {"preset": "git", "path": "."}
    if key in {"command", "env", "env_file", "cwd"}:
        return {"command": "x"}
    return {
        "url": URL,
        **({"auth": {"basic": {"username": "u", "password": "p"}}} if "basic" in path else {}),
    }


@pytest.mark.parametrize("seed", range(3))
def test_any_scalar_key_set_by_a_variable_equals_the_same_key_in_a_file(write, monkeypatch, seed):
    rng = random.Random(seed)
    scalars = [key for key in all_keys() if key.schema.get("type") not in ("array", "object")]
    assert len(scalars) > 50
    for key in scalars:
        name = rng.choice(["Git-Hub", "git.hub", "Git Hub"])
        path = [
            {"NAME": name, "KEY": "Entry" if "headers" in key.path else "entry"}.get(k, k) for k in key.path
        ]
        path[-1] = "ENTRY" if path[-2:] == ["env", "entry"] else path[-1]
        text = "sse" if path[-1] == "transport" else random_text(rng, key)
        write(json.dumps({"clients": {name: surroundings(path, text)}, "toolsets": {name: {}}}), "base.json")
        write(
            "".join(f"{'  ' * depth}{part}:\n" for depth, part in enumerate(path)).rstrip() + f" {text}",
            "one.yaml",
        )
        from_file = MCPSettings.load("base.json", "one.yaml")
        with monkeypatch.context() as patch:
            patch.setenv(
                "DI_MCP_" + "__".join("GIT_HUB" if part == name else part.upper() for part in path), text
            )
            assert MCPSettings.load("base.json") == from_file, (path, text)


def test_a_variable_can_declare_a_per_caller_header(setenv):
    setenv(
        DI_MCP_CLIENTS__WIKI__URL="https://wiki.example.com/mcp",
        DI_MCP_CLIENTS__WIKI__AUTH__BEARER="${context:token}",
        DI_MCP_CLIENTS__WIKI__HEADERS='{"X-Tenant": "${HOME}-${context:tenant}"}',
    )
    headers = MCPSettings.load().clients["wiki"].render_headers({"token": "t", "tenant": "n"})
    assert headers == {"Authorization": "Bearer t", "X-Tenant": "${HOME}-n"}


@pytest.mark.parametrize("text", ["drop_*, [rw]m", '["drop_*", "[rw]m"]'])
def test_a_list_of_globs_reads_the_same_through_a_files_variable(write, setenv, text):
    write("clients:\n  a:\n    command: x\n    tools:\n      exclude: ${HIDE}")
    setenv(HIDE=text)
    assert MCPSettings.load().clients["a"].tools.exclude == ("drop_*", "[rw]m")


def test_args_replace_those_inside_the_command(write, setenv):
    write("clients: {a: {command: npx -y old}, b: {command: /my apps/run, args: [old]}}")
    setenv(DI_MCP_CLIENTS__A__ARGS="new", DI_MCP_CLIENTS__B__ARGS="new")
    found = [(client.command, client.args) for client in MCPSettings.load().clients.values()]
    assert found == [("npx", ("new",)), ("/my apps/run", ("new",))]


def test_the_profile_is_read_in_any_case_like_the_other_variables(write, setenv):
    write("clients: {a: {command: x}}")
    write("clients: {a: {enabled: false}}", "mcp.prod.yaml")
    setenv(di_mcp_profile="prod")
    assert not MCPSettings.load().clients["a"].enabled


def test_a_relative_program_starts_from_where_it_was_written(write, setenv, project):
    write("clients: {a: {command: ./serve --fast, cwd: work}, b: {command: x}}", "config/mcp.yaml")
    beside, here = write("", "config/serve"), write("", "serve")
    setenv(DI_MCP_CLIENTS__B__COMMAND="./serve")
    a, b = MCPSettings.load().clients.values()
    assert (a.command, a.args, b.command, b.cwd) == (str(beside), ("--fast",), str(here), project / "config")


@pytest.mark.parametrize(
    "key",
    [
        "redis_url",
        "token_keys",
        "watch",
        "clients.a.timeout",
        "clients.a.headers.x",
        "clients.a.tls.key_password",
        "clients.a.auth.oauth.client_secret",
        "clients.a.tools.rename.old",
        "clients.b.env.NAME",
        "clients.b",
    ],
)
def test_null_in_a_variable_is_as_if_the_key_were_not_there(write, setenv, key):
    remote = {
        "url": "https://example.com",
        "timeout": 5,
        "headers": {"x": "y"},
        "tls": {"key_password": "hush"},
        "auth": {"oauth": {"client_id": "app", "client_secret": "hush", "issuer": "https://example.com"}},
        "tools": {"rename": {"old": "new"}},
    }
    clients = {"a": remote, "b": {"command": "x", "env": {"NAME": "value"}}}
    document = {"redis_url": "redis://example.com", "token_keys": "k" * 32, "watch": True, "clients": clients}
    whole = write(json.dumps(document), "whole.yaml")
    *parents, last = key.split(".")
    del reduce(dict.get, parents, document)[last]
    expected = MCPSettings.load(write(json.dumps(document)))
    setenv(**{"DI_MCP_" + key.upper().replace(".", "__"): "null"})
    assert MCPSettings.load(whole) == expected


@pytest.mark.parametrize(("word", "digit"), [("true", "1"), ("false", "0")])
@pytest.mark.parametrize(
    "key", ["WATCH", "TOOLSETS__ALL__SEARCH", "CLIENTS__A__ENABLED", "CLIENTS__A__AUTH__OAUTH__RESOURCE"]
)
def test_a_digit_switches_a_key_as_its_word_does(write, setenv, key, word, digit):
    write("clients: {a: {url: 'https://example.com', auth: oauth}}")
    setenv(**{f"DI_MCP_{key}": word})
    expected = MCPSettings.load()
    setenv(**{f"DI_MCP_{key}": digit})
    assert MCPSettings.load() == expected


@pytest.mark.parametrize(
    "keys", [{"url": "https://${context:team}.example.com"}, {"command": "x ${context:team}"}]
)
def test_a_context_value_in_an_address_names_the_ways_out(write, refusal, keys):
    with pytest.raises(ConfigError, match="`tenant_clients`"):
        MCPSettings(clients={"a": keys})
    assert "`tenant_clients`" in refusal(write(json.dumps({"clients": {"a": keys}})))
