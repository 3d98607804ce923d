"""npm's server-filesystem and server-everything."""

import os
from pathlib import Path

import pytest

import di_mcp
from di_mcp import Handlers
from tests.support.helpers import Heard, held_port, names

pytestmark = pytest.mark.interop
HERE = Path(__file__).parent


def test_the_filesystem_preset(make, npm_bin, tmp_path):
    (tmp_path / "note.txt").write_text("héllo")
    # npx takes the pinned package that is installed in its folder.
    preset = {"preset": "filesystem", "path": tmp_path, "cwd": HERE, "env": {"npm_config_offline": "true"}}
    tools = make({"files": preset | {"tools": {"read_only": True, "validate": True}}}).sync_tools()
    assert "files_write_file" not in names(tools)
    assert tools.call("files_read_text_file", {"path": str(tmp_path / "note.txt")}).text == "héllo"
    with pytest.raises(di_mcp.ToolError, match="ENOENT"):
        tools.call("files_read_text_file", {"path": str(tmp_path / "missing")})


@pytest.fixture
def serve(npm_bin, listening):
    port = held_port()
    command = ["node", "--require", HERE.parent / "support/loopback.cjs", npm_bin / "mcp-server-everything"]
    return port, lambda kind: listening([*command, kind], port, env=os.environ | {"PORT": str(port)})


@pytest.mark.parametrize("kind", ["stdio", "streamableHttp", "sse"])
def test_server_everything(make, npm_bin, serve, kind, tmp_path):
    port, start = serve
    settings = {"command": str(npm_bin / "mcp-server-everything")}
    if kind != "stdio":
        start(kind)
        settings = {"url": f"http://127.0.0.1:{port}/{'sse' if kind == 'sse' else 'mcp'}"}
    handlers = Handlers(
        elicitation=lambda info, params: {"action": "accept", "content": {"name": "elicited"}},
        sampling=lambda info, params: {
            "role": "assistant",
            "model": "m",
            "content": {"type": "text", "text": "sampled"},
        },
        roots=[tmp_path],
    )
    container = make({"e": settings}, handlers=handlers)
    tools, client, progress = container.sync_tools(), container.sync_clients()["e"], []
    assert tools.call("e_echo", {"message": "hi"}).text == "Echo: hi"
    assert "image" in [block.type for block in tools.call("e_get-tiny-image").content]
    assert "temperature" in tools.call("e_get-structured-content", {"location": "Chicago"}).data
    tools.call(
        "e_trigger-long-running-operation",
        {"duration": 0.1, "steps": 2},
        on_progress=lambda *report: progress.append(report[:2]),
    )
    assert progress == [(1, 2), (2, 2)]
    assert "sampled" in tools.call("e_trigger-sampling-request", {"prompt": "x"}).text
    assert "elicited" in tools.call("e_trigger-elicitation-request").text
    assert tmp_path.as_uri() in tools.call("e_get-roots-list").text
    uri = client.list_resources()[0].uri
    assert client.read_resource(uri).contents[0].text
    assert client.list_resource_templates()
    assert "Oslo" in client.get_prompt("args-prompt", {"city": "Oslo"}).messages[0].content.text
    completed = client.complete(
        {"type": "ref/prompt", "name": "completable-prompt"}, {"name": "department", "value": "E"}
    )
    assert completed.completion.values == ["Engineering"]
    with client.listen(uri) as updates:
        tools.call("e_toggle-subscriber-updates")
        assert next(update for update in updates if "uri" in update["params"])["params"]["uri"] == uri
        tools.call("e_toggle-subscriber-updates")


def test_a_tool_that_demands_a_task_simply_returns(connect, npm_bin):
    client = connect({"command": str(npm_bin / "mcp-server-everything")})
    assert "bees" in client.call_tool("simulate-research-query", {"topic": "bees"}).text


def test_a_restart_of_the_server_is_healed(connect, serve):
    port, start = serve
    process = start("streamableHttp")
    client = connect({"url": f"http://127.0.0.1:{port}/mcp"})
    client.start()
    lost = Heard(client.events.disconnected)
    process.kill()
    lost.next()
    start("streamableHttp")
    assert client.call_tool("echo", {"message": "again"}).text == "Echo: again"
