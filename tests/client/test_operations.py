"""The typed operations, over every transport and era."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import di_mcp
from tests.support.helpers import Heard


def test_describes_the_server(connect, way):
    client = connect(way)
    assert client.info is None
    client.start()
    info = client.info
    assert (info.name, info.server_info.name, info.instructions) == ("srv", "scripted", "Be brief.")
    assert info.capabilities.tools.list_changed
    client.ping()


def test_calls_tools_and_returns_failures_as_results(connect, way):
    client = connect(way)
    assert "echo" in [tool.name for tool in client.list_tools()]
    assert client.call_tool("echo", {"text": "é\u2028漢"}).text == "é\u2028漢"
    assert client.call_tool("fail").is_error
    with pytest.raises(di_mcp.ServerError) as caught:
        client.call_tool("nope")
    assert (caught.value.code, caught.value.data, caught.value.client) == (-32602, {"tool": "nope"}, "srv")


def test_reads_resources_and_prompts(connect, way):
    client = connect(way)
    assert [resource.uri for resource in client.list_resources()] == ["note://one"]
    assert [template.uri_template for template in client.list_resource_templates()] == ["note://{id}"]
    assert client.read_resource("note://two").contents[0].text == "Text of note://two"
    assert client.read_resource("note://bin").contents[0].blob == "AAEC"
    assert [prompt.name for prompt in client.list_prompts()] == ["greet"]
    assert client.get_prompt("greet", {"who": "all"}).messages[0].content.text == "Greet all"


def test_concurrent_calls_from_threads_and_tasks_never_cross(make, way):
    container = make({"srv": way})

    async def from_tasks():
        client = container.clients()["srv"]
        results = await asyncio.gather(*(client.call_tool("echo", {"text": f"t{n}"}) for n in range(50)))
        return [result.text for result in results]

    def from_thread(n):
        return container.sync_clients()["srv"].call_tool("echo", {"text": str(n)}).text

    with ThreadPoolExecutor(9) as pool:
        tasks = pool.submit(asyncio.run, from_tasks())
        assert list(pool.map(from_thread, range(50))) == [str(n) for n in range(50)]
        assert tasks.result() == [f"t{n}" for n in range(50)]


def test_progress_and_logs_reach_the_callback_and_the_signals(connect, way):
    client = connect(way)
    progress, log, seen = Heard(client.events.progress), Heard(client.events.log), []
    client.call_tool("report", on_progress=lambda *report: seen.append(report))
    assert seen == [(1, 2, "step 1"), (2, 2, "step 2")]
    assert [keywords["progress"] for _, keywords in progress.all] == [1, 2]
    assert log.next() == ("srv", {"tenant": None, "level": "info", "logger": "work", "data": {"done": True}})


@pytest.mark.parametrize("kind", ["tools", "prompts", "resources"])
def test_each_list_change_has_its_signal(connect, way, kind):
    client = connect(way)
    heard = Heard(getattr(client.events, f"{kind}_changed"))
    client.call_tool("announce", {"what": f"{kind}/list_changed"})
    assert heard.next() == ("srv", {"tenant": None})


def test_listen_delivers_updates_of_the_chosen_resources(connect, way):
    client = connect(way)
    heard = Heard(client.events.resource_updated)
    with client.listen(["note://one"]) as stream:
        client.call_tool("announce", {"what": "resources/updated", "uri": "note://one-more"})
        client.call_tool("announce", {"what": "resources/updated", "uri": "note://one"})
        assert next(stream)["params"]["uri"] == "note://one"
        client.call_tool("announce", {"what": "prompts/list_changed"})
        assert next(stream)["method"] == "notifications/prompts/list_changed"
    assert ("srv", {"tenant": None, "uri": "note://one"}) in heard.all
    assert list(stream) == []


def test_a_timeout_is_typed_and_leaves_the_client_usable(connect, way):
    client = connect(way)
    with pytest.raises(di_mcp.RequestTimeoutError, match=r"'hang' timed out after 0\.05 s") as caught:
        client.call_tool("hang", timeout=0.05)
    assert isinstance(caught.value, TimeoutError)
    assert client.call_tool("count").text == "1"


def test_a_32_mib_result_and_a_large_request_work(connect, way):
    client = connect(way)
    assert len(client.call_tool("big", {"size": 32 * 2**20}).text) == 32 * 2**20
    assert client.call_tool("echo", {"text": "y" * 3_000_000}).text == "y" * 3_000_000
