"""The coding agent example on the real filesystem and git servers, with a scripted model."""

import asyncio
import os
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.integrations.loops import Failed, Seen, pydantic_ai_model
from tests.support.helpers import ROOT

pytestmark = pytest.mark.interop

TEST = """import unittest
from calc import add

class Add(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(2, 3), 5)
"""


def test_it_reads_edits_tests_and_commits(npm_bin, tmp_path, monkeypatch):
    def git(*args):
        return subprocess.run(
            ["git", *args], cwd=repository, check=True, capture_output=True, text=True
        ).stdout

    repository = tmp_path / "scratch"
    repository.mkdir()
    calc, outside = repository / "calc.py", tmp_path / "outside.txt"
    calc.write_text("def add(a, b):\n    return a - b\n")
    outside.write_text("private")
    (repository / "test_calc.py").write_text(TEST)
    git("init")
    git("config", "user.name", "Test")
    git("config", "user.email", "test@example.com")
    git("add", ".")
    git("-c", "commit.gpgsign=false", "commit", "-m", "Start")

    monkeypatch.setenv("WORKSPACE", str(repository))
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    # From this folder npx finds the pinned server, and has no need of the network.
    monkeypatch.setenv("DI_MCP_CLIENTS__FILES__CWD", str(npm_bin.parents[1]))
    monkeypatch.setenv(
        "DI_MCP_CLIENTS__FILES__ENV", '{"npm_config_offline": "true", "npm_config_update_notifier": "false"}'
    )
    script = [
        ("run_tests", {}),
        ("files_read_text_file", {"path": str(outside)}),
        ("files_read_text_file", {"path": str(calc)}),
        ("files_edit_file", {"path": str(calc), "edits": [{"oldText": "a - b", "newText": "a + b"}]}),
        ("run_tests", {}),
        ("git_add", {"repo_path": str(repository), "files": ["calc.py"]}),
        ("git_commit", {"repo_path": str(repository), "message": "Fix add"}),
    ]
    seen, children = Seen(), set(psutil.Process().children(recursive=True))
    work = runpy.run_path(str(ROOT / "docs/examples/coding_agent/agent.py"))["work"]

    assert asyncio.run(work(pydantic_ai_model(script, seen), "Make the tests pass")) == "done"

    before, refused, source, _, after, *_ = seen.results
    assert "FAILED" in before
    assert isinstance(refused, Failed)
    assert "a - b" in source
    assert after.strip().endswith("OK")
    assert git("log", "--format=%s").splitlines() == ["Fix add", "Start"]
    assert git("status", "--porcelain") == ""
    assert seen.schemas[0]["run_tests"]["properties"] == {}
    assert not {"git_reset", "files_move_file"} & seen.schemas[0].keys()
    assert set(psutil.Process().children(recursive=True)) <= children
