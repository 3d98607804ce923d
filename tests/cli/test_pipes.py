"""Piped text is UTF-8, whatever the system's code page."""

import os
import subprocess
import sys

import pytest

from tests.support.helpers import stdio, write_config

TEXT = "é 日本"


def call(tool, arguments):
    write_config(clients={"srv": stdio()})
    return subprocess.run(
        [sys.executable, "-m", "di_mcp", "call", tool, "-"],
        input=arguments,
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        timeout=100,
    )


def test_arguments_and_results():
    done = call("srv_echo", f'{{"text": "{TEXT}\\n\\u00e9"}}'.encode("utf-8-sig"))
    assert (done.returncode, done.stdout) == (0, f"{TEXT}\né\n".encode())


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [(f'{{"why": "{TEXT}"}}'.encode(), 1, TEXT), ('{"why": "é"}'.encode("cp1252"), 2, "are not UTF-8")],
    ids=["the tool's", "another encoding"],
)
def test_errors(arguments, status, said):
    done = call("srv_fail", arguments)
    assert (done.returncode, said in done.stderr.decode()) == (status, True)
