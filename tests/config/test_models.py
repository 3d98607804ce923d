import copy
import pickle

import pytest
from pydantic import SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from di_mcp.config import ClientSettings, MCPSettings, ToolSettings
from di_mcp.errors import ConfigError

URL = "https://example.com/mcp"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs one of command, url and preset"),
        ({"command": "x", "url": URL}, "both command and url"),
        ({"command": " "}, "command: is blank"),
        ({"url": ""}, "url: is blank"),
        ({"url": "example.com/mcp"}, "absolute https or http URL"),
        ({"url": "https://example.com:port/"}, "absolute https or http URL"),
        ({"url": URL, "transport": "stdio"}, "transport: does not go with a url"),
        ({"url": URL, "env": {"A": "b"}}, "env: has no effect"),
        ({"preset": "git"}, "needs a path"),
        ({"preset": "gti", "path": "."}, "Did you mean 'git'"),
        ({"command": "x", "timeout": 0}, "more than 0"),
        ({"command": "x", "timeout": "soon"}, "500ms"),
        ({"command": "x", "timeout": float("nan")}, "500ms"),
        ({"command": "x", "tools": {"incude": []}}, "tools.incude: unknown key. Did you mean 'include'"),
        ({"command": "x", "args": ["${context:user}"]}, "args: ${context:...} works only"),
        ({"url": URL, "headers": {"X A": "b"}}, "not a valid header name"),
        ({"url": URL, "headers": {"A": "b\nc"}}, "line break"),
        ({"url": URL, "headers": {"a": "b", "A": "c"}}, "twice"),
        ({"url": URL, "auth": {"bearer": "t", "oauth": True}}, "exactly one"),
        ({"url": URL, "auth": {"provider": "no colon"}}, "package.module:attribute"),
    ],
)
def test_bad_keys_raise_our_error(keys, message):
    with pytest.raises(ConfigError) as caught:
        ClientSettings(**keys)
    assert message in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    "keys",
    [
        {"url": "http://example.com", "auth": "oauth"},
        {"url": "http://me:pw@example.com"},
        {"url": "http://example.com", "headers": {"Cookie": "a=b"}},
        {"url": "http://example.com", "headers": {"X-User": "${context:user}"}},
    ],
)
def test_credentials_over_plain_http_need_consent_unless_on_loopback(keys):
    with pytest.raises(ConfigError, match="allow_insecure_http"):
        ClientSettings(**keys)
    assert ClientSettings(**keys, allow_insecure_http=True).transport == "http"
    assert ClientSettings(**{**keys, "url": keys["url"].replace("example.com", "[::1]")}).transport == "http"


def test_durations_and_sizes_take_units():
    client = ClientSettings(command="x", timeout="500ms", startup_timeout="2m", max_message_size="1.5 KiB")
    assert (client.timeout, client.startup_timeout, client.max_message_size) == (0.5, 120, 1536)


def test_headers_and_bearer_are_filled_from_the_context():
    client = ClientSettings(
        url=URL,
        headers={"X-Who": "${context:org}/${context:user}", "X-Fixed": SecretStr("${context:no}")},
        auth={"bearer": "${context:token}"},
    )
    assert client.context_keys == {"org", "user", "token"}
    assert client.auth is None
    assert client.render_headers({"org": "${context:user}", "user": "u", "token": "t"}) == {
        "X-Who": "${context:user}/u",
        "X-Fixed": "${context:no}",
        "Authorization": "Bearer t",
    }


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("npx -y server 'two words'", ["npx", "-y", "server", "two words"]),
        (r"C:\Program Files\node\node.exe", [r"C:\Program Files\node\node.exe"]),
        (r"C:\Program Files\node.exe C:\a\b.js", [r"C:\Program Files\node.exe", r"C:\a\b.js"]),
        (" python ", ["python"]),
        ("./my server", ["./my server"]),
    ],
)
def test_a_command_may_hold_its_arguments(write, command, words):
    write("", "my server")
    client = ClientSettings(command=command)
    assert [client.command, *client.args] == words


def test_the_env_file_is_read_when_asked(write, project):
    client = ClientSettings(command="x", env_file=project / "child.env", env={"B": 2})
    with pytest.raises(ConfigError, match=r"child\.env: no such file"):
        client.child_environment()
    write("A=${HOME}\nB=1\n", "child.env")
    assert client.child_environment() == {"A": "${HOME}", "B": "2"}


def test_settings_in_code_take_defaults_and_nothing_from_outside(write, setenv):
    write("clients: {other: {command: x}}")
    setenv(DI_MCP_CLIENTS__A__TIMEOUT="1")
    by_hand = ClientSettings(command="x", tools=ToolSettings(validate=True))
    settings = MCPSettings(clients={"a": by_hand}, defaults={"timeout": 5, "tools": {"prefix": ""}})
    assert list(settings.clients) == ["a"]
    assert settings.clients["a"] == ClientSettings(
        command="x", timeout=5, tools={"validate": True, "prefix": ""}
    )
    assert settings.reloaded() is settings


def test_settings_can_be_a_field_of_an_applications_settings(setenv):
    class App(BaseSettings):
        model_config = SettingsConfigDict(env_prefix="APP_", env_nested_delimiter="__")
        mcp: MCPSettings

    setenv(APP_MCP__CLIENTS__A__URL=URL, APP_MCP__DEFAULTS__TIMEOUT="3s")
    assert App().mcp.clients["a"] == ClientSettings(url=URL, timeout=3)
    setenv(APP_MCP__CLIENTS__A__URL="nonsense")
    with pytest.raises(ConfigError, match=r"clients\.a\.url"):
        App()


def test_copies_are_equal_and_a_changed_secret_is_not(write, setenv):
    write("clients: {a: {url: 'https://example.com', headers: {X-Key: '${KEY}', X-User: '${context:u}'}}}")
    setenv(KEY="first-secret")
    settings = MCPSettings.load()
    assert settings.clients["a"].context_keys == {"u"}
    for twin in (copy.copy(settings), copy.deepcopy(settings), pickle.loads(pickle.dumps(settings))):
        assert twin == settings == twin.reloaded()
    setenv(KEY="second-secret")
    assert settings.reloaded() != settings


def test_policies_are_kept_as_given_and_never_imported():
    settings = MCPSettings(tool_filter="not.installed:check", local_tools=[len], meta_converter="all")
    assert (settings.tool_filter, settings.local_tools) == ("not.installed:check", (len,))
    with pytest.raises(ConfigError, match="Did you mean 'allow_list'"):
        MCPSettings(meta_converter="allowlist")


@pytest.mark.parametrize(
    ("word", "is_on"),
    [
        *((word, True) for word in ("true", "Yes", "on", "y", "1")),
        *((word, False) for word in ("false", "NO", "off", "n", "0")),
    ],
)
def test_every_switch_takes_the_same_words(write, setenv, word, is_on):
    auth = f"oauth: {word}" if is_on else f"oauth: {word}, bearer: token"
    write(f"clients: {{a: {{url: '{URL}', lazy: {word}, auth: {{{auth}}}}}}}")
    setenv(DI_MCP_TOOLSETS__T__SEARCH=word)
    settings = MCPSettings.load()
    client = settings.clients["a"]
    assert [client.lazy, bool(client.auth.oauth), bool(settings.toolsets["t"].search)] == [is_on] * 3
