"""`reload` and `watch`."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import di_mcp
from di_mcp import MCPContainer, MCPSettings, reload
from tests.support.helpers import Heard, eventually, is_running, names, stdio, write_config

SERVER = stdio(tools=["process"])


@pytest.fixture
def load(make):
    return lambda path="mcp.yaml", **settings: make(settings=MCPSettings.load(write_config(path, **settings)))


def pids(tools):
    return {each.client_name: each.call().data["pid"] for each in tools.get_tool_callbacks()}


def test_only_what_changed_is_touched_and_injected_objects_follow(load):
    container = load(
        clients=dict.fromkeys(("same", "changed", "removed", "renamed"), SERVER),
        toolsets={"set": {"clients": ["same"]}},
    )
    tools, clients, toolset = (
        container.sync_tools(),
        container.sync_clients(),
        container.sync_toolsets()["set"],
    )
    before, changed, removed = pids(tools), clients["changed"], clients["removed"]
    old_callback = tools.get_tool_callbacks()[3]
    heard = Heard(container.events().tools_changed)
    new = {
        "added": SERVER,
        "same": SERVER,
        "changed": SERVER | {"env": {"NEW": "1"}},
        "renamed": SERVER | {"tools": {"prefix": "p"}, "timeout": 5},
    }
    write_config(clients=new, toolsets={"set": {"clients": ["added"]}})
    assert reload(container) is container.settings()
    assert list(container.settings().clients) == list(clients) == list(new)
    assert sorted(name for name, _ in heard.all) == ["added", "changed", "removed", "renamed"]
    assert (names(tools), names(toolset)) == (
        ["added_process", "same_process", "changed_process", "p_process"],
        ["added_process"],
    )
    assert [name for name, pid in pids(tools).items() if before.get(name) == pid] == ["same", "renamed"]
    assert changed.call_tool("process").data["env"]["NEW"] == "1"
    assert old_callback.call().data["pid"] == before["renamed"]
    eventually(lambda: not is_running(before["changed"]) and not is_running(before["removed"]))
    with pytest.raises(di_mcp.ClientClosedError, match="removed from the settings"):
        removed.start()
    write_config(clients={"removed": SERVER})
    reload(container)
    assert removed.call_tool("count").text == "1"
    assert names(toolset) == []


@pytest.mark.parametrize("what_follows", ["removed", "changed"])
def test_a_call_under_way_finishes_first(load, web, what_follows):
    server = web("legacy")
    container = load(clients={"srv": {"url": server.url}})
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(container.sync_tools().call, "srv_wait")
        server.wait_for(lambda: server.requests("tools/call"))
        write_config(clients={"srv": {"url": server.url + "?v=2", "enabled": what_follows == "changed"}})
        reload(container)
        assert len(server.sessions) == 1
        server.gate.set()
        assert call.result().text == "released"
    server.wait_for(lambda: not server.sessions)


@pytest.mark.parametrize(
    "broken",
    ["", "clients: [", "clients: {srv: {comand: x}}", "tool_filter: nowhere:f", "lock: {mode: enforce}"],
)
def test_invalid_settings_are_reported_and_change_nothing(load, broken):
    container = load(clients={"srv": SERVER})
    before, settings = pids(container.sync_tools()), container.settings()
    Path("mcp.yaml").write_text(broken)
    with pytest.raises(di_mcp.ConfigError):
        reload(container)
    assert (pids(container.sync_tools()), container.settings()) == (before, settings)


def test_policies_in_the_config_follow_and_overrides_stay():
    write_config(clients={"srv": stdio(tools=["a", "b"])})
    container = MCPContainer()
    container.tool_filter.override(lambda info, tool: tool.name == "a")
    assert names(container.sync_tools()) == ["srv_a"]
    write_config(clients={"srv": stdio(tools=["a", "b"])}, name_prefix_generator="none")
    reload(container)
    assert names(container.sync_tools()) == ["a"]
    container.shutdown_resources()


def prefixed(prefix):
    return {"watch": True, "clients": {"srv": stdio(tools=["a"]) | {"tools": {"prefix": prefix}}}}


def test_watching_follows_writes_and_atomic_saves_and_outlasts_a_bad_file(load, caplog):
    tools = load(**prefixed("one")).sync_tools()
    assert names(tools) == ["one_a"]
    write_config(**prefixed("two"))
    eventually(lambda: names(tools) == ["two_a"])
    Path("mcp.yaml").write_text("clients: [")
    eventually(lambda: "old ones stay in force" in caplog.text)
    assert names(tools) == ["two_a"]
    write_config("draft", **prefixed("three")).replace("mcp.yaml")
    eventually(lambda: names(tools) == ["three_a"])


@pytest.mark.posix
def test_watching_follows_a_kubernetes_symlink_swap(make):
    def publish(version):
        Path(f"..{version}").mkdir()
        write_config(f"..{version}/mcp.yaml", **prefixed(version))
        Path("..next").symlink_to(f"..{version}")
        Path("..next").replace("..data")

    publish("one")
    Path("mcp.yaml").symlink_to("..data/mcp.yaml")
    tools = make(settings=MCPSettings.load()).sync_tools()
    assert names(tools) == ["one_a"]
    for version in ("two", "three"):
        publish(version)
        eventually(lambda version=version: names(tools) == [f"{version}_a"])


def test_watching_starts_with_no_client_and_outlasts_an_emptied_file(load, caplog):
    container = load(watch=True)
    tools = container.sync_tools()
    assert names(tools) == []
    write_config(**prefixed("new"))
    eventually(lambda: names(tools) == ["new_a"])
    Path("mcp.yaml").write_text("")
    eventually(lambda: "The config is empty" in caplog.text)
    assert names(tools) == ["new_a"]
    write_config(**prefixed("later"))
    eventually(lambda: names(tools) == ["later_a"])


def test_a_new_env_file_or_handler_reconnects_and_a_policy_class_keeps_its_state(load, tmp_path, monkeypatch):
    Path("reloaded_policies.py").write_text(
        "import di_mcp\n"
        "ROOTS = di_mcp.Handlers(roots=[])\n"
        "class Counting:\n"
        "    calls = 0\n"
        "    def __call__(self, info, tool, context):\n"
        "        self.calls += 1\n"
        "        return {'calls': self.calls}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    Path("vars").write_text("A=1")
    settings = {
        "clients": {"s": stdio("legacy") | {"env_file": "vars"}},
        "meta_converter": "reloaded_policies:Counting",
    }
    container = load(**settings)
    tools = container.sync_tools()
    assert tools.call("s_process").data["env"]["A"] == "1"
    Path("vars").write_text("A=2")
    reload(container)
    second = tools.call("s_process").data
    write_config(**settings, handlers="reloaded_policies:ROOTS")
    reload(container)
    assert (second["env"]["A"], tools.call("s_process").data["pid"] != second["pid"]) == ("2", True)
    assert tools.call("s_meta").data == {"calls": 4}


def test_a_log_file_beside_the_config_does_not_feed_itself(load, caplog):
    caplog.set_level(logging.DEBUG)
    tools = load(watch=True).sync_tools()
    assert names(tools) == []
    for prefix in ("one", "two"):
        Path("app.log").write_text(prefix)
        write_config(**prefixed(prefix))
        eventually(lambda prefix=prefix: names(tools) == [f"{prefix}_a"])
    assert [each.message for each in caplog.records if each.name.startswith("watchfiles")] == []
