"""The container: alone, nested and wired."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from dependency_injector import containers, providers
from dependency_injector.wiring import Provide, inject

import di_mcp
from di_mcp import MCPContainer, MCPSettings, health
from tests.support.helpers import (
    Heard,
    eventually,
    held_port,
    is_running,
    journal,
    names,
    run_python,
    stdio,
    write_config,
)


class App(containers.DeclarativeContainer):
    mcp = providers.Container(MCPContainer)
    support = providers.Factory(dict, tools=mcp.sync_toolsets.provided["support"])


@inject
def view(client=Provide[App.mcp.sync_clients.provided["my-server"]], tools=Provide[App.mcp.tools]):
    return client, tools


def test_it_finds_its_config_and_obeys_the_environment(monkeypatch):
    write_config(clients={"on": stdio(tools=["a"]), "off": {"command": "never-run"}})
    monkeypatch.setenv("DI_MCP_CLIENTS__OFF__ENABLED", "false")
    monkeypatch.setenv("DI_MCP_CLIENTS__ON__TOOLS__PREFIX", "env")
    container = MCPContainer()
    assert (names(container.sync_tools()), list(container.clients())) == (["env_a"], ["on"])
    with pytest.raises(di_mcp.UnknownNameError, match="'off': it is disabled"):
        container.clients()["off"]
    container.shutdown_resources()


def test_nested_and_wired_including_by_name():
    write_config(clients={"my-server": stdio(tools=["a", "b"])}, toolsets={"support": {"exclude": ["b"]}})
    app = App()
    app.mcp.name_prefix_generator.override(di_mcp.unprefixed_name)
    app.wire(modules=[sys.modules[__name__]], warn_unresolved=True)
    try:
        app.init_resources()
        assert names(app.support()["tools"]) == ["a"]
        client, tools = view()
        assert (client, tools) == (app.mcp.sync_clients()["my-server"], app.mcp.tools())
        assert client.is_alive
        assert health(app).ready
    finally:
        app.unwire()
        app.shutdown_resources()
    assert not client.is_alive


def test_resolving_every_provider_starts_nothing(make, tmp_path):
    threads = set(threading.enumerate())
    container = make({"srv": stdio(journal=tmp_path / "log") | {"required": True}})
    public = {name: provider() for name, provider in container.providers.items() if not name.startswith("_")}
    assert set(public) == {
        *(
            "settings",
            "events",
            "clients",
            "sync_clients",
            "tools",
            "sync_tools",
            "toolsets",
            "sync_toolsets",
        ),
        *("tool_filter", "name_prefix_generator", "meta_converter", "interceptors", "local_tools", "managed"),
        *("http_client_factory", "handlers", "caller_filter", "tenant_clients", "embedder"),
        *("approval_policy", "logins", "sync_logins", "connections", "sync_connections"),
    }
    assert set(threading.enumerate()) <= threads
    assert journal(tmp_path / "log") == []


def test_an_unknown_name_lists_the_known_ones(make):
    container = make({"github": stdio(), "files": stdio()}, toolsets={"support": {}})
    with pytest.raises(
        di_mcp.UnknownNameError, match=r"Did you mean 'github'\? The clients are: github, files"
    ):
        container.sync_clients()["githab"]
    with pytest.raises(KeyError, match="The toolsets are: support"):
        container.toolsets()["x"]
    assert container.clients().get("x") is None


def test_two_containers_never_affect_each_other(make, tmp_path):
    settings = MCPSettings(clients={"srv": stdio(journal=tmp_path / "log")})
    first, second = make(settings=settings), make(settings=settings)
    first.tool_filter.override(lambda info, tool: tool.name == "count")
    heard = Heard(second.events().tools_changed)
    assert [each.sync_tools().call("srv_count").text for each in (first, second)] == ["1", "1"]
    first.sync_tools().invalidate_cache()
    first.shutdown_resources()
    assert len(names(second.sync_tools())) > 1
    assert (heard.all, len(journal(tmp_path / "log", "tools/list"))) == ([], 2)


def test_racing_threads_get_one_of_everything(make):
    container = make({"srv": stdio()})
    with ThreadPoolExecutor(8) as pool:
        assert (
            len(set(pool.map(lambda _: container.sync_tools().call("srv_process").data["pid"], range(16))))
            == 1
        )


def test_init_starts_the_required_clients_side_by_side(make, web):
    together = threading.Barrier(3, timeout=20)

    def discover(request):
        together.wait()
        return {"supportedVersions": ["2026-07-28"]}

    clients = {
        name: {
            "url": web(results={"server/discover": discover}).url,
            "required": True,
            "protocol": "2026-07-28",
        }
        for name in "abc"
    }
    container = make(clients | {"lazy": stdio()})
    container.init_resources()
    assert [client.is_alive for client in container.clients().values()] == [True, True, True, False]


def test_a_failed_init_raises_and_leaves_nothing_running(make, web):
    def refuse_once_the_other_is_up(exchange):
        eventually(lambda: container.clients()["good"].is_alive)
        return exchange.respond(403)

    server = web()
    server.intercept = refuse_once_the_other_is_up
    container = make(
        {"good": stdio(journal="log") | {"required": True}, "bad": {"url": server.url, "required": True}}
    )
    container.clients()
    with pytest.raises(di_mcp.AuthError, match="'bad'"):
        container.init_resources()
    eventually(lambda: not is_running(journal("log")[0]["pid"]))


@pytest.mark.parametrize("initialised", [True, False])
def test_after_shutdown_calls_raise_until_the_next_init(make, initialised):
    threads = set(threading.enumerate())
    container = make(
        {"srv": stdio() | {"required": True}}, local_tools=[di_mcp.LocalTool(lambda: "here", name="f")]
    )
    if initialised:
        container.init_resources()
    tools = container.sync_tools()
    callback = tools.get_tool_callbacks()[0]
    pid = tools.call("srv_process").data["pid"]
    container.shutdown_resources()
    assert not is_running(pid)
    assert set(threading.enumerate()) <= threads
    client = container.sync_clients()["srv"]
    for attempt in (
        tools.get_tool_callbacks,
        callback.call,
        client.start,
        client.ping,
        lambda: tools.call("f"),
        lambda: container.managed().add(client),
    ):
        with pytest.raises(di_mcp.ClientClosedError, match="init_resources"):
            attempt()
    assert client.state == "closed"
    container.init_resources()
    assert (client.is_alive, tools.call("srv_count").text) == (True, "1")


def test_shutdown_works_from_a_loop_and_fails_the_calls_under_way(make):
    container = make({"srv": stdio()})

    async def main():
        begun = asyncio.Event()
        call = asyncio.create_task(container.tools().call("srv_hang", on_progress=lambda *_: begun.set()))
        await begun.wait()
        container.shutdown_resources()
        await call

    with pytest.raises(di_mcp.ClientClosedError):
        asyncio.run(main())


def test_what_it_gave_out_works_after_it_is_dropped():
    container = MCPContainer(settings=MCPSettings(clients={"srv": stdio()}))
    container.init_resources()
    tools, client = container.sync_tools(), container.sync_clients()["srv"]
    assert tools.call("srv_count").text == "1"
    del container
    gc.collect()
    assert tools.call("srv_count").text == "2"
    client.close()


def test_config_names_policies_by_import_string(make, tmp_path, monkeypatch):
    (tmp_path / "own_policies.py").write_text(
        "class OnlyA:\n    def __call__(self, info, tool): return tool.name != 'b'\n"
        "def ping() -> str: return 'pong'\nTOOLS = [ping]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    container = make(
        {"s": stdio(tools=["a", "b"])}, tool_filter="own_policies:OnlyA", local_tools=["own_policies:TOOLS"]
    )
    assert names(container.sync_tools()) == ["s_a", "ping"]
    with pytest.raises(di_mcp.ConfigError, match="tool_filter: cannot import 'own_policies:missing'"):
        make(tool_filter="own_policies:missing").tools()
    with pytest.raises(di_mcp.ConfigError, match=r"meta_converter must be a callable that .*, not list"):
        make(meta_converter="own_policies:TOOLS").tools()


class Thing:
    def __init__(self, name, log, *, alive=False, fails=False):
        self.name, self.log, self.is_alive, self.fails = name, log, alive, fails

    def start(self):
        self.is_alive = True
        self.log.append(f"start {self.name}")

    async def close(self):
        await asyncio.sleep(0)
        self.log.append(f"close {self.name}")
        if self.fails:
            raise OSError("stuck")


def test_managed_resources_close_in_reverse_unless_they_were_running(make, caplog):
    container, log = make(), []
    client = container.managed().add(di_mcp.MCPClient("own", **stdio()))
    for thing in (
        Thing("a", log),
        Thing("theirs", log, alive=True),
        Thing("b", log, fails=True),
        Thing("c", log),
    ):
        assert container.managed().add(thing) is thing
    assert (log, client.is_alive) == (["start a", "start b", "start c"], True)
    container.shutdown_resources()
    container.shutdown_resources()
    assert (log[3:], client.state) == (["close c", "close b", "close a"], "closed")
    assert "stuck" in caplog.text


def test_health_follows_the_required_clients_and_brings_them_back(make):
    container = make(
        {"srv": stdio() | {"required": True}, "down": {"url": f"http://127.0.0.1:{held_port()}/"}}
    )
    container.init_resources()
    names(container.sync_tools())
    report = health(container)
    assert (report.ready, report.clients["srv"].protocol_version) == (True, "2026-07-28")
    assert "cannot connect" in report.clients["down"].error
    lost = Heard(container.events().disconnected)
    with pytest.raises(di_mcp.OutcomeUnknownError):
        container.sync_tools().call("srv_die")
    lost.next()
    assert not health(container)
    eventually(lambda: container.clients()["srv"].is_alive)
    assert health(container)
    container.shutdown_resources()
    assert not health(container)


def test_a_stdio_service_imports_no_front_and_no_http():
    write_config(clients={"srv": stdio()})
    code = """
    import sys, di_mcp
    assert di_mcp.MCPContainer().sync_tools().call("srv_count").text == "1"
    unwanted = "di_mcp.cli di_mcp.integrations di_mcp.testing "
    unwanted += "httpx httptools typer rich jsonschema joserfc redis mcp"
    print([name for name in unwanted.split() if name in sys.modules])
    """
    assert run_python(code).stdout == "[]\n"
