"""The manual's Streamlit page, run again as a visitor's clicks would."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, run_python
from tests.test_docs import blocks_of

pytestmark = pytest.mark.interop

CLICKS = """
import psutil
from streamlit.testing.v1 import AppTest

page = AppTest.from_file("{path}", default_timeout=60).run()
for name in ("one", "two"):
    print(page.text_input[0].set_value(name).run().markdown[0].value)
print(sum("demo-server" in each.cmdline() for each in psutil.Process().children()))
"""


def test_reruns_share_one_server(monkeypatch):
    ((_, title, code),) = blocks_of(ROOT / "docs/integrations/notebooks.md")
    Path(title).write_text(code)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("STREAMLIT_BROWSER_GATHER_USAGE_STATS", "false")
    assert run_python(CLICKS.format(path=Path(title).absolute())).stdout == "Hello, one!\nHello, two!\n1\n"
