"""A subclass chooses its sources in the way of pydantic-settings."""

import copy
import logging
import pickle

import pytest
from pydantic import model_validator
from pydantic_settings import (
    EnvSettingsSource,
    JsonConfigSettingsSource,
    NestedSecretsSettingsSource,
    PydanticBaseSettingsSource,
    YamlConfigSettingsSource,
)

from di_mcp.config import ClientSettings, MCPSettings
from di_mcp.config.report import explain
from di_mcp.errors import ConfigError, MCPError
from di_mcp.testing.install import without_server_variables

URL = "https://example.com/mcp"
WIKI = f"clients: {{wiki: {{url: '{URL}', timeout: 1}}}}"


class Vault(PydanticBaseSettingsSource):
    def __init__(self, settings_cls, answer):
        super().__init__(settings_cls)
        self.answer = answer

    def get_field_value(self, field, field_name):
        return None, field_name, False

    def __call__(self):
        return self.answer(self.current_state) if callable(self.answer) else self.answer


def choosing(choose):
    """Return a subclass whose sources are `choose(the class, the usual sources)`."""

    class AppSettings(MCPSettings):
        @classmethod
        def settings_customise_sources(cls, settings_cls, **sources):
            return choose(settings_cls, super().settings_customise_sources(settings_cls, **sources))

    return AppSettings


def with_vault(answer, place=0):
    return choosing(lambda cls, usual: (*usual[:place], Vault(cls, answer), *usual[place:]))


def wiki(**keys):
    return {"clients": {"wiki": keys}}


def source_of(settings, *path):
    return next(item.source for item in explain(settings) if item.path == ("clients", *path))


@pytest.mark.parametrize("place", range(6))
def test_the_first_source_wins_and_is_named(write, setenv, place):
    keys = ["timeout", "startup_timeout", "max_callers", "max_concurrency", "max_message_size"]
    write(f"clients: {{wiki: {{url: '{URL}', max_message_size: 1}}}}")
    write("1", "secrets/clients__wiki__max_concurrency")
    write("DI_MCP_CLIENTS__WIKI__MAX_CALLERS=1", ".env")
    setenv(DI_MCP_SECRETS_DIR="secrets", DI_MCP_CLIENTS__WIKI__STARTUP_TIMEOUT="1")
    settings = with_vault(wiki(**dict.fromkeys(keys, 2)), place).load(**wiki(timeout=1))
    assert [getattr(settings.clients["wiki"], key) for key in keys] == [1] * place + [2] * (5 - place)
    assert [key for key in keys if source_of(settings, "wiki", key) == "Vault"] == keys[place:]


def test_the_hooks_arguments_are_our_sources_and_the_files_stay(write, setenv):
    class AppSettings(MCPSettings):
        @classmethod
        def settings_customise_sources(
            cls, settings_cls, init_settings, env_settings, dotenv_settings, file_secret_settings
        ):
            return env_settings, Vault(settings_cls, wiki(max_callers=2, max_concurrency=2)), init_settings

    write(WIKI)
    write("DI_MCP_CLIENTS__WIKI__REQUIRED=true", ".env")
    setenv(DI_MCP_CLIENTS__WIKI__MAX_CALLERS="3", WATCH="true")
    settings = AppSettings.load(**wiki(max_concurrency=4))
    assert settings.clients["wiki"] == ClientSettings(url=URL, timeout=1, max_callers=3, max_concurrency=2)
    assert not settings.watch


def test_a_reload_asks_again_and_the_constructor_does_not_ask():
    answer = wiki(url=URL, timeout=2)
    settings_class = with_vault(answer)
    settings = settings_class.load()
    answer["clients"]["wiki"]["timeout"] = 3
    assert [each.clients["wiki"].timeout for each in (settings, settings.reloaded())] == [2, 3]
    assert settings_class().clients == {}


def test_its_text_is_final_and_its_secrets_are_masked(setenv):
    setenv(NAME="expanded")
    remote = {"url": URL, "auth": {"bearer": "hush-${NAME}"}, "headers": {"X-User": "${context:user}"}}
    program = {"command": "x", "args": ("${NAME}", "${context:user}")}
    settings = with_vault({"clients": {"remote": remote, "program": program}}).load()
    assert settings.clients["program"].args == program["args"]
    assert settings.clients["remote"].auth.bearer.get_secret_value() == "hush-${NAME}"
    assert settings.clients["remote"].context_keys == {"user"}
    assert "hush" not in f"{settings!r} {list(explain(settings))} {MCPError('hush-${NAME}')}"


def test_it_can_replace_a_server_and_the_variables_that_that_needed(write):
    write("clients: {wiki: {command: x, env: {TOKEN: '${UNSET_TOKEN}'}}}")
    assert with_vault(wiki(url=URL)).load().clients["wiki"] == ClientSettings(url=URL)


@pytest.mark.parametrize("place", [0, 5])
def test_a_variable_reaches_a_client_that_it_declares(setenv, place):
    setenv(DI_MCP_CLIENTS__GIT_HUB__TIMEOUT="5s")
    clients = with_vault({"clients": {"Git-Hub": {"url": URL}}}, place).load().clients
    assert clients == {"Git-Hub": ClientSettings(url=URL, timeout=5)}


def test_it_sees_what_the_stronger_sources_gave(write, setenv):
    def answer(state):
        return {
            "clients": {
                name: {"tools": {"prefix": state["client_info"]["name"]}} for name in state["clients"]
            }
        }

    write(WIKI)
    setenv(DI_MCP_CLIENT_INFO__NAME="shop")
    assert with_vault(answer, 5).load().clients["wiki"].tools.prefix == "shop"


def test_stock_sources_work_and_two_of_a_kind_both_count(write, setenv):
    write(WIKI)
    write("clients: {wiki: {timeout: 2}}", "first.yaml")
    write("clients: {wiki: {timeout: 3, max_callers: 3}}", "second.yaml")
    write("hush-token", "mounted/clients__wiki__auth__bearer")
    setenv(APP_CLIENTS__WIKI__REQUIRED="true")
    settings = choosing(
        lambda cls, usual: (
            EnvSettingsSource(cls, env_prefix="APP_", env_nested_delimiter="__"),
            NestedSecretsSettingsSource(usual[3], secrets_dir="mounted", secrets_nested_delimiter="__"),
            YamlConfigSettingsSource(cls, "first.yaml"),
            YamlConfigSettingsSource(cls, "second.yaml"),
            *usual,
        )
    ).load()
    assert settings.clients["wiki"] == ClientSettings(
        url=URL, timeout=2, max_callers=3, required=True, auth={"bearer": "hush-token"}
    )
    assert source_of(settings, "wiki", "required") == "EnvSettingsSource"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (wiki(url=URL, timeout="hush"), "Vault: clients.wiki.timeout: must be"),
        (wiki(url=URL, tmeout="hush"), "Vault: clients.wiki.tmeout: unknown key"),
        ({"import": "hush.yaml"}, "Vault: import: this source cannot name files"),
        ({1: "hush"}, "Vault: a key is not text"),
        (None, "Vault: failed with AttributeError"),
        (lambda state: int("hush"), "Vault: failed with ValueError"),
    ],
)
@pytest.mark.parametrize("place", [0, 5])
def test_errors_name_it_and_hold_no_value(answer, message, place):
    with pytest.raises(ConfigError, match=message) as caught:
        with_vault(answer, place).load()
    assert "hush" not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_source_that_fails_while_it_is_built_is_a_config_error(write):
    write('{"redis_url": hush}', "broken.json")
    with pytest.raises(ConfigError, match=r"AppSettings\.settings_customise_sources: failed with") as caught:
        choosing(lambda cls, usual: (JsonConfigSettingsSource(cls, "broken.json"), *usual)).load()
    assert caught.value.__context__ is None


def test_its_own_config_error_is_raised_as_it_is():
    def answer(state):
        raise ConfigError("The vault is sealed.")

    with pytest.raises(ConfigError, match=r"^The vault is sealed\.$"):
        with_vault(answer).load()


def test_a_subclasss_fields_and_validators_get_the_merged_values(write, setenv):
    class AppSettings(MCPSettings):
        region: str = "us"

        @model_validator(mode="before")
        @classmethod
        def add_the_timeout(cls, values):
            return values | {"region": f"{values['region']}-{values['clients']['wiki']['timeout']}"}

    write(WIKI)
    setenv(DI_MCP_REGION="eu", DI_MCP_DEFAULTS__TIMEOUT="9")
    assert AppSettings.load().region == "eu-1"


def test_the_debug_log_of_pydantic_settings_shows_no_value(write, setenv, caplog):
    write("clients: {a: {command: x, env: {TOKEN: hush-one}}}")
    setenv(PYDANTIC_SETTINGS_DEBUG="1", DI_MCP_REDIS_URL="redis://:hush-two@localhost")
    with caplog.at_level(logging.DEBUG):
        assert MCPSettings.load().redis_url
    assert "hush" not in caplog.text


def test_clients_load_without_their_servers_variables_also_at_a_reload(write, refusal):
    write("clients: {a: {url: '${UNSET_URL}', headers: {X: '${UNSET_KEY}', Y: kept}}}")
    names = {"a"}
    with without_server_variables(names):
        settings = MCPSettings.load()
    assert list(settings.clients["a"].headers) == ["Y"]
    assert pickle.loads(pickle.dumps(settings)).reloaded() == copy.deepcopy(settings).reloaded() == settings
    assert "UNSET_URL is not set" in refusal()

    write("clients: {b: {preset: git, path: '${UNSET_PATH}'}}")
    with pytest.raises(ConfigError, match="UNSET_PATH"):
        settings.reloaded()
    names.add("b")
    assert settings.reloaded().clients["b"].preset == "git"
    write("clients: {b: {command: x, timeout: '${UNSET_TIMEOUT}'}}")
    with pytest.raises(ConfigError, match="UNSET_TIMEOUT"):
        settings.reloaded()


def test_a_masked_url_has_no_password_query_value_or_secret_variable(write, setenv):
    write("clients: {a: {url: 'https://me:hush@example.com/${PATH_TOKEN}?q=hush'}}")
    setenv(PATH_TOKEN="hush-path")
    dumped = MCPSettings.load().clients["a"].model_dump(mode="json")
    assert dumped["url"] == "https://me:***@example.com/***?q=***"


def test_loading_skips_a_subclasss_own_constructor(write):
    class Own(MCPSettings):
        def __init__(self, clients=None):
            super().__init__(clients=clients or {"built_in": {"command": "x"}})

    write("clients: {from_file: {command: x}}")
    assert (list(Own.load().reloaded().clients), list(Own().clients)) == (["from_file"], ["built_in"])
