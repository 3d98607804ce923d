import functools
import gc
import re

import pytest

from di_mcp.config import ClientSettings, MCPSettings
from di_mcp.config.report import explain
from di_mcp.errors import ConfigError, MCPError

EVERY_PLACE = """
redis_url: redis://:hush-01@localhost
defaults: {env: {SHARED_TOKEN: hush-02}}
clients:
  program:
    command: run
    args: [--token, hush-03, --api-key=hush-04, "${PLAIN}", "postgres://me:hush-06@db/x",
           -e, DB_PASSWORD=hush-07, --header, "Authorization: Bearer hush-08",
           "serve --secret hush-09", --port, 8080]
    env: {ANYTHING: hush-10-long}
  line: {command: "run --password hush-11"}
  remote:
    url: https://me:hush-12@example.com/${PATH_TOKEN}/mcp?q=hush-14-long
    proxy: http://me:hush-15@proxy.example.com
    headers: {Authorization: Bearer hush-16}
    tls: {key_password: hush-17}
    meta: {static: {tag: "${META_SECRET}"}}
  basic: {url: "https://example.com", auth: {basic: {username: me, password: hush-19}}}
  oauth: {url: "https://example.com", auth: {oauth: {client_id: me, client_secret: hush-20}}}
  bearer: {url: "https://example.com", auth: {bearer: hush-21}}
"""


def test_no_secret_is_printed_and_each_is_masked_in_other_text(write, setenv):
    write(EVERY_PLACE)
    variables = {"PLAIN": "hush-05", "PATH_TOKEN": "hush-13", "META_SECRET": "hush-18"}
    setenv(**variables)
    loaded = MCPSettings.load(tool_filter=functools.partial(print, "hush-22"))
    for settings in (loaded, MCPSettings(clients=loaded.clients)):
        for text in (
            repr(settings),
            str(settings),
            settings.model_dump_json(),
            repr(list(explain(settings))),
        ):
            assert "hush" not in text
            assert "8080" in text
    for secret in [*re.findall(r"hush-[\w-]+", EVERY_PLACE), *variables.values()]:
        assert str(MCPError(f"the server said {secret}.")) == "the server said ***.", secret
    assert loaded.clients["program"].args[:2] == ("--token", "hush-03")


def test_plain_values_stay_readable_in_errors():
    env = {"PATH": "/usr/local/bin:/usr/bin", "DEBUG": "true", "MAX_TOKENS": "128000", "MODE": "fast"}
    client = ClientSettings(command="x", env=env)
    text = " ".join(client.child_environment().values())
    assert str(MCPError(text)) == text


def test_an_env_files_secrets_are_masked_while_the_settings_live(write):
    client = ClientSettings(command="x", env_file=write("API_KEY=from-the-file", "child.env"))
    client.child_environment()
    assert str(MCPError("from-the-file")) == "***"
    del client
    gc.collect()
    assert str(MCPError("from-the-file")) == "from-the-file"


@pytest.mark.parametrize(
    "keys",
    [
        {"url": "htp://me:hush@example.com"},
        {"url": "https://example.com", "headers": {"Authorization": "hush\n"}},
        {"url": "https://example.com", "headers": {"Authorization: Bearer hush": None}},
        {"url": "https://example.com", "auth": "hush"},
        {"command": "x", "env": ["TOKEN=hush"]},
        {"command": "x --token 'hush"},
    ],
)
def test_a_bad_value_is_never_echoed(keys):
    with pytest.raises(ConfigError) as caught:
        ClientSettings(**keys)
    assert "hush" not in repr(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("secret", ["hush-one hush-two", "hush'-one", 'hush"-o"ne '])
def test_a_variable_inside_a_command_is_one_masked_argument(write, setenv, secret):
    write("clients:\n  a:\n    command: ${RUN} --with ${VALUE} last")
    setenv(RUN="npx -y", VALUE=secret)
    client = MCPSettings.load().clients["a"]
    assert (client.command, client.args) == ("npx", ("-y", "--with", secret, "last"))
    assert "hush" not in repr(client)


@pytest.mark.parametrize("argument", ["--pwd=hush-one", "Server=db;Pwd=hush-one", "MYSQL_PWD=hush-one"])
def test_pwd_names_a_password(argument):
    assert "hush" not in repr(ClientSettings(command="run", args=[argument]))


def test_a_key_in_the_query_needs_https():
    with pytest.raises(ConfigError, match="allow_insecure_http"):
        ClientSettings(url="http://example.com/mcp?api_key=hush-one")
    assert ClientSettings(url="http://example.com/mcp?region=eu").transport == "http"
