"""The API as a user's type checker sees it."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import di_mcp
from di_mcp.config.keys import TenantClientKeys
from tests.support.helpers import MYPY, ROOT

USAGE = Path(__file__).with_name("usage.py")
CHECKERS = [
    pytest.param(MYPY, id="mypy"),
    pytest.param(["pyright", "--pythonpath", sys.executable], id="pyright", marks=pytest.mark.interop),
]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", CHECKERS)
def test_the_wrong_lines_and_no_others_are_rejected(checker):
    lines = USAGE.read_text().splitlines()
    Path("usage.py").write_text("\n".join(lines))
    quiet = {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1", "MYPYPATH": str(ROOT)}
    command = [sys.executable, "-m", *checker, "usage.py"]
    said = subprocess.run(command, capture_output=True, text=True, env=os.environ | quiet).stdout
    rejected = {lines[int(number) - 1] for number in re.findall(r"usage\.py:(\d+)[:\d -]+error", said)}
    assert rejected == {line for line in lines if line.endswith("# wrong")}, said


def keywords(function, rest):
    (keys,) = inspect.get_annotations(function)[rest].__args__
    return set(inspect.get_annotations(keys))


def test_the_typed_keywords_are_the_real_ones():
    assert keywords(di_mcp.MCPClient.__init__, "keys") == set(di_mcp.ClientSettings.model_fields)
    policies = set(inspect.signature(di_mcp.ToolCallbackProvider).parameters) - {"clients", "_handle"}
    assert keywords(di_mcp.SyncToolCallbackProvider.__init__, "policies") == policies
    assert keywords(di_mcp.MCPSettings.__init__, "values") == set(di_mcp.MCPSettings.model_fields) - {
        "import_"
    }
    assert set(TenantClientKeys.__annotations__) == set(di_mcp.TenantClientSettings.model_fields)
