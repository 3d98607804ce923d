import asyncio
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from dependency_injector import containers, providers

from di_mcp import (
    ConfigError,
    ConnectError,
    ContextError,
    DuplicateToolNameError,
    LimitError,
    LocalTool,
    MCPContainer,
    MCPSettings,
    OutcomeUnknownError,
    RequestTimeoutError,
    ServerError,
    SyncMCPClient,
    ToolArgumentsError,
    ToolError,
    ToolNotFoundError,
    UnknownNameError,
    UsageError,
    health,
    reload,
)
from di_mcp.testing import FakeServer, RecordedCall
from tests.support.helpers import held_port, is_running, names, stdio, write_config

URL = f"http://127.0.0.1:{held_port()}/mcp"


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def greet(name: str) -> str:
    return f"Hello, {name}"


@pytest.fixture
def fake(mcp_container, fake_mcp):
    write_config(clients={"srv": {"command": "no-such-program"}})
    return fake_mcp("srv", add, greet)


@pytest.fixture
def tools(mcp_container, fake):
    return mcp_container.sync_tools()


@pytest.mark.parametrize(
    "client",
    [
        {"command": "no-such-program"},
        {"command": "${PROGRAM}", "args": ["--key", "${KEY}"], "env": {"TOKEN": "${TOKEN}"}, "cwd": "${DIR}"},
        {"preset": "git", "path": "${REPOSITORY}", "env_file": "missing.env"},
        {"preset": "filesystem", "path": "missing"},
        {"url": URL, "headers": {"Authorization": "Bearer ${TOKEN}"}},
        {"url": "${ADDRESS}", "auth": {"bearer": "${TOKEN}"}},
        {"url": URL, "transport": "sse"},
        {"url": URL, "protocol": "2025-03-26"},
        {"url": URL, "protocol": "2026-07-28"},
    ],
)
def test_it_replaces_any_client_without_its_variables(mcp_container, fake_mcp, client, monkeypatch):
    for name in ("PROGRAM", "KEY", "TOKEN", "DIR", "REPOSITORY", "ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *args, **options: pytest.fail("a process"))
    write_config(clients={"srv": client | {"required": True}, "other": {"url": "${ADDRESS}"}})
    fake_mcp("srv", add, instructions="Be kind.")
    fake_mcp("other")
    mcp_container.http_client_factory.override(providers.Object(lambda settings: pytest.fail("the network")))
    mcp_container.init_resources()
    assert health(mcp_container).ready
    assert mcp_container.sync_tools().call("srv_add", {"a": 2}).data == 3
    assert mcp_container.sync_clients()["srv"].info.instructions == "Be kind."
    mcp_container.sync_clients()["srv"].ping()


def test_other_clients_and_other_keys_still_need_their_variables(mcp_container, fake_mcp):
    write_config(clients={"srv": {"url": URL, "timeout": "${UNSET_A}"}, "real": {"url": "${UNSET_B}"}})
    fake_mcp("srv")
    with pytest.raises(ConfigError, match=r"(?s)UNSET_A.*UNSET_B"):
        mcp_container.tools()


def test_filters_names_converters_and_later_overrides_are_real(mcp_container, fake_mcp):
    rules = {
        "tools": {"read_only": True, "prefix": "math"},
        "meta": {"forward": ["tenant"], "static": {"v": 1}},
    }
    write_config(clients={"srv": {"url": URL, **rules}})
    fake = fake_mcp("srv", greet, LocalTool(add, read_only=True), LocalTool(add, name="old", read_only=True))
    mcp_container.tool_filter.override(providers.Object(lambda info, tool: tool.name != "old"))
    tools = mcp_container.sync_tools()
    assert names(tools) == ["math_add"]
    tools.call("math_add", {"a": 1}, context={"tenant": "acme", "password": "kept"})
    with pytest.raises(ToolNotFoundError):
        tools.call("math_greet", {"name": "world"})
    assert fake.calls == [RecordedCall("add", {"a": 1}, {"tenant": "acme", "v": 1})]


def test_a_per_caller_client_stays_one(mcp_container, fake_mcp):
    headers = {"Authorization": "Bearer ${UNSET_TOKEN}", "X-Tenant": "${context:tenant}"}
    write_config(clients={"srv": {"url": URL, "headers": headers}})
    fake, tools = fake_mcp("srv", add), mcp_container.sync_tools()
    for tenant in ("acme", "globex"):
        tools.call("srv_add", {"a": 1}, context={"tenant": tenant})
    assert [call.headers for call in fake.calls] == [{"X-Tenant": "acme"}, {"X-Tenant": "globex"}]
    assert "acme" not in repr(fake.calls)
    with pytest.raises(ContextError):
        tools.call("srv_add", {"a": 1})


def test_it_survives_a_reload_and_a_restart(mcp_container, fake, tools):
    assert names(tools) == ["srv_add", "srv_greet"]
    write_config(clients={"srv": {"url": "${UNSET_ADDRESS}", "tools": {"prefix": "new"}}})
    reload(mcp_container)
    assert tools.call("new_add", {"a": 1}).data == 2
    mcp_container.shutdown_resources()
    mcp_container.init_resources()
    assert tools.call("new_add", {"a": 2}).data == 3


def test_it_goes_into_a_nested_container_that_loads_its_own_file():
    class App(containers.DeclarativeContainer):
        mcp = providers.Container(MCPContainer, settings=providers.Singleton(MCPSettings.load, "own.yaml"))

    write_config("own.yaml", clients={"srv": {"url": "${UNSET_ADDRESS}"}})
    app = App()
    FakeServer(add).install(app, "srv")
    assert app.mcp.sync_tools().call("srv_add", {"a": 1}).data == 2
    app.shutdown_resources()
    with pytest.raises(ConfigError, match="UNSET_ADDRESS"):
        App().mcp.tools()


def test_it_takes_over_from_a_running_server(make):
    container = make({"srv": stdio()})
    pid = container.sync_tools().call("srv_process").data["pid"]
    FakeServer(add).install(container, "srv")
    assert names(container.sync_tools()) == ["srv_add"]
    container.shutdown_resources()
    assert not is_running(pid)


def test_misspelt_names_are_errors(make, fake):
    early, late = make({"github": {"url": URL}}), make({"github": {"url": URL}})
    FakeServer().install(early, "githb")
    with pytest.raises(UnknownNameError, match="Did you mean 'github'"):
        early.tools()
    late.tools()
    with pytest.raises(UnknownNameError, match="Did you mean 'github'"):
        FakeServer().install(late, "githb")
    for action in (fake.fail, fake.hang, fake.crash, fake.remove_tool):
        with pytest.raises(UsageError, match="without the prefix"):
            action("srv_add")
    with pytest.raises(DuplicateToolNameError):
        FakeServer(lambda: 1, lambda: 2)


def test_changes_are_seen_by_the_very_next_lookup(fake, tools):
    for _ in range(50):
        assert names(tools) == ["srv_add", "srv_greet"]
        fake.add_tool(LocalTool(add, name="late"))
        assert names(tools) == ["srv_add", "srv_greet", "srv_late"]
        fake.remove_tool("late")


def test_it_fails_like_a_server(make):
    def broken():
        raise LookupError("no such issue")

    container = make({"srv": {"url": URL, "max_message_size": 2000}})
    fake, tools = FakeServer(add, greet, broken).install(container, "srv"), container.sync_tools()
    with pytest.raises(ToolError, match="no such issue"):
        tools.call("srv_broken")
    with pytest.raises(ToolError, match="a: Field required"):
        tools.call("srv_add")
    with pytest.raises(ToolArgumentsError):
        tools.call("srv_add", {"a": object()})
    with pytest.raises(LimitError):
        tools.call("srv_greet", {"name": "x" * 2000})
    with pytest.raises(ServerError, match="Unknown tool"):
        container.sync_clients()["srv"].call_tool("invented")
    assert [call.name for call in fake.calls] == ["broken", "add", "greet", "invented"]


def test_failures_on_demand(fake, tools):
    fake.fail("add", "Rate limited", times=2)
    fake.fail("greet", "Broken", code=-32000)
    for _ in range(2):
        with pytest.raises(ToolError, match="Rate limited"):
            tools.call("srv_add", {"a": 1})
        with pytest.raises(ServerError) as raised:
            tools.call("srv_greet", {"name": "world"})
        assert raised.value.code == -32000
    assert tools.call("srv_add", {"a": 1}).data == 2
    fake.recover()
    assert tools.call("srv_greet", {"name": "world"}).text == "Hello, world"


def test_a_hanging_call_times_out_or_goes_on_after_recover(fake, tools):
    fake.hang("add")
    with pytest.raises(RequestTimeoutError):
        tools.call("srv_add", {"a": 1}, timeout=0.05)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(tools.call, "srv_add", {"a": 2})
        fake.wait_for_calls(2)
        assert not call.done()
        fake.recover()
        assert call.result().data == 3
    with pytest.raises(TimeoutError, match="2 of 3"):
        fake.wait_for_calls(3, timeout=0)


def test_a_crash_fails_the_calls_under_way_and_the_next_reconnects(fake, tools):
    fake.hang("add", times=1)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(tools.call, "srv_add", {"a": 1})
        fake.wait_for_calls()
        fake.crash()
        assert isinstance(call.exception(), OutcomeUnknownError)
    for _ in range(20):
        fake.crash()
        assert tools.call("srv_add", {"a": 1}).data == 2
    assert len(fake.calls) == 21


def test_a_crash_in_a_call_is_retried_only_where_the_config_says_so(make):
    container = make({"srv": {"url": URL, "tools": {"retry": ["add"]}}})
    fake, tools = FakeServer(add, greet).install(container, "srv"), container.sync_tools()
    fake.crash("add", times=1)
    fake.crash("greet", times=1)
    assert tools.call("srv_add", {"a": 1}).data == 2
    with pytest.raises(OutcomeUnknownError):
        tools.call("srv_greet", {"name": "world"})
    assert [call.name for call in fake.calls] == ["add", "add", "greet"]


def test_an_outage_ends_at_once_with_recover(fake, tools):
    assert names(tools)
    fake.go_down()
    for _ in range(5):
        with pytest.raises(ConnectError, match="fake server is down"):
            tools.call("srv_add", {"a": 1})
    assert "srv" in tools.failures
    fake.recover()
    assert tools.call("srv_add", {"a": 1}).data == 2
    assert not tools.failures


@pytest.mark.anyio
async def test_functions_run_on_the_callers_loop_or_a_thread(mcp_container, fake):
    @fake.add_tool
    async def loop_id() -> int:
        return id(asyncio.get_running_loop())

    @fake.add_tool
    def has_loop() -> bool:
        return (
            asyncio._get_running_loop() is not None or threading.current_thread() is threading.main_thread()
        )

    tools = mcp_container.tools()
    assert (await tools.call("srv_loop_id")).data == id(asyncio.get_running_loop())
    assert (await tools.call("srv_has_loop")).data is False
    assert mcp_container.sync_tools().call("srv_has_loop").data is False


def test_a_disabled_client_stays_disabled(mcp_container, fake_mcp):
    Path("mcp.yaml").write_text("clients: {srv: {command: x, enabled: false}}")
    fake_mcp("srv", add)
    assert names(mcp_container.sync_tools()) == []


def test_a_fake_gives_a_client_with_no_container():
    def greet(name: str) -> str:
        return f"Hello, {name}"

    fake = FakeServer(greet)
    with SyncMCPClient(fake.client("own", headers={"X-User": "${context:user}"})) as client:
        assert client.call_tool("greet", {"name": "you"}, context={"user": "u1"}).text == "Hello, you"
        assert fake.calls[0].headers == {"X-User": "u1"}
        fake.go_down()
        for _ in range(5):
            with pytest.raises(ConnectError, match="'own'"):
                client.ping(context={"user": "u1"})
        fake.recover()
        client.ping(context={"user": "u1"})
