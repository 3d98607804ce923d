"""Servers that others wrote: the official Python SDK's, and mcp-server-git."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import di_mcp
from di_mcp import SyncMCPClient, SyncToolCallbackProvider
from tests.support import warm
from tests.support.helpers import ROOT, Heard, held_port, names

SDK_SERVER = str(ROOT / "tests/support/sdk_server.py")


@pytest.mark.parametrize(
    ("kind", "protocol"),
    [
        *((kind, protocol) for kind in ("stdio", "http") for protocol in ("auto", "2025-11-25")),
        ("json", "auto"),
        ("sse", "auto"),
    ],
)
def test_the_official_sdks_server(listening, make, kind, protocol):
    settings = warm.server(SDK_SERVER)
    if kind != "stdio":
        port = held_port()
        listening([*warm.python(warm.SERVERS), SDK_SERVER, kind, str(port)], port)
        settings = {"url": f"http://127.0.0.1:{port}/{'sse' if kind == 'sse' else 'mcp'}"}
    container = make({"sdk": settings | {"protocol": protocol, "meta": {"forward": ["tenant_id"]}}})
    tools, client, progress = container.sync_tools(), container.sync_clients()["sdk"], []
    assert names(tools) == ["sdk_add", "sdk_tenant", "sdk_grow"]
    assert client.info.protocol_version == (
        "2026-07-28" if protocol == "auto" and kind != "sse" else "2025-11-25"
    )
    assert tools.call("sdk_add", {"a": 1, "b": 2}).data == {"total": 3}
    assert (
        tools.call(
            "sdk_tenant", context={"tenant_id": "t"}, on_progress=lambda *report: progress.append(report)
        ).text
        == "t"
    )
    assert progress == ([] if kind == "json" else [(1, 1, None)])
    with pytest.raises(di_mcp.ToolError):
        tools.call("sdk_add", {"a": "x"})
    assert client.read_resource("note://a").contents[0].text == "Note a"
    assert client.get_prompt("review", {"code": "x"}).messages[0].content.text == "Review x"
    changed = Heard(container.events().tools_changed)
    tools.call("sdk_grow")
    changed.next()
    assert names(tools)[-1] == "sdk_new"


def test_the_git_preset_by_hand(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    subprocess.run(["git", "init", "-q"], check=True)
    Path("new.txt").touch()
    with SyncMCPClient(preset="git", path=tmp_path) as git:
        tools = SyncToolCallbackProvider([git], include=["git_status", "git_log"])
        assert names(tools) == ["git_git_status", "git_git_log"]
        assert "new.txt" in tools.call("git_git_status", {"repo_path": str(tmp_path)}).text
