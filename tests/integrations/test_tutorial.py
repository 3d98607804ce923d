"""The tutorial's agent, with the real SDK and the real git server. Only the model's API is a mock."""

import os
import subprocess
from pathlib import Path

from tests.support import warm
from tests.support.helpers import ROOT, run_python
from tests.test_docs import blocks_of


def test_the_agent_answers_from_the_tools_result(web, programs, monkeypatch):
    def answer(exchange):
        *_, last = exchange.message["messages"]
        call = {"type": "tool_use", "id": "1", "name": "repo_git_status", "input": {"repo_path": "."}}
        is_first = isinstance(last["content"], str)
        assert call["name"] in [each["name"] for each in exchange.message["tools"]]
        content = call if is_first else {"type": "text", "text": str(last["content"][0]["content"])}
        return exchange.respond(
            200, {"content": [content], "stop_reason": "tool_use" if is_first else "end_turn"}
        )

    api = web()
    api.intercept = answer
    for _, title, code in blocks_of(ROOT / "docs/index.md"):
        if title:
            Path(title).write_text(code)
    subprocess.run(["git", "init", "-q"], check=True)
    monkeypatch.setenv("PATH", programs, prepend=os.pathsep)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.origin)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "only-for-this-test")
    printed = run_python("import agent", imported=warm.COMMAND).stdout
    assert ("Untracked files" in printed, "mcp.yaml" in printed) == (True, True)
