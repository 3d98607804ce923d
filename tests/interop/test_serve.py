"""`di-mcp serve`, with the official TypeScript client as its host."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import held_port, stdio, write_config

pytestmark = pytest.mark.interop
TOOLS = ["raw", "fail", "ask", "wait", "release", "add_tool"]


@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_typescript_client_uses_it(npm_bin, listening, monkeypatch, transport, mode, version):
    write_config(clients={"s": stdio(tools=TOOLS) | {"tools": {"approval": ["ask"]}}})
    target = [sys.executable, "-m", "di_mcp", "serve"]
    if transport == "http":
        port = held_port()
        monkeypatch.setenv("DI_MCP_SERVE_TOKEN", "made-up-token")
        listening([*target, "--port", str(port)], port)
        target = [f"http://127.0.0.1:{port}/mcp?token=made-up-token"]
    host = ["node", Path(__file__).with_name("host.mjs"), mode, *target]
    done = subprocess.run(host, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "version": version,
        "instructions": "Instructions of the MCP server 's':\nBe brief.",
        "tools": [f"s_{name}" for name in sorted(TOOLS)],
        "image": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}],
        "failed": True,
        "asked": ["Run the tool 's_ask' with these arguments?", "Who?"],
        "answer": {"action": "accept", "content": {"name": "Ann"}},
        "progress": [0],
        "added": ["s_new"],
    }
