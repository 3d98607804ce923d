"""Runs the manual's examples: each page in a folder of its own, its blocks in order.

A block with title="NAME" is written to that file. Untitled Python and sh blocks are run, and untitled
YAML must load as a config. A block after the line `<!-- not run -->` is left out.
"""

import importlib
import os
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest

import di_mcp
from tests.support import warm
from tests.support.helpers import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r'^(<!-- not run -->\n+)?```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL
)


def blocks_of(page):
    found = BLOCK.findall(page.read_text("utf-8"))
    return [
        block[1:] for block in found if not block[0] and (block[2] or block[1] in {"python", "sh", "yaml"})
    ]


def case_of(page):
    marks = [pytest.mark.posix] if any(block[0] == "sh" for block in blocks_of(page)) else []
    return pytest.param(page, id=page.relative_to(ROOT).as_posix(), marks=marks)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", [case_of(page) for page in PAGES if blocks_of(page)])
def test_the_examples_run(page, programs, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", programs, prepend=os.pathsep)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for language, title, code in blocks_of(page):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(code, "utf-8")
        elif language == "yaml":
            Path("example_config.yaml").write_text(code, "utf-8")
            with monkeypatch.context() as variables:
                for name in re.findall(r"\$\{([A-Z_]+)\}", code):
                    variables.setenv(name, "example-value")
                di_mcp.MCPSettings.load("example_config.yaml")
        else:
            Path("example_script").write_text(code, "utf-8")
            runner = ["bash", "-euo", "pipefail"] if language == "sh" else warm.python(warm.SERVERS)
            done = subprocess.run(
                [*runner, "example_script"],
                capture_output=True,
                text=True,
                stdin=subprocess.DEVNULL,
                timeout=200,
            )
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*/tox$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    assert f"\n{command}\n" in (ROOT / ".ci/run").read_text("utf-8")


def test_every_error_signal_and_command_is_in_the_manual():
    errors = [name for name in di_mcp.__all__ if name.endswith("Error")]
    commands = re.findall(r"^│ ([a-z]+) ", cli("--help").stdout, re.MULTILINE)
    assert "check" in commands
    for page, names in {"errors": errors, "signals": vars(di_mcp.MCPEvents()), "cli": commands}.items():
        manual = (ROOT / f"docs/{page}.md").read_text("utf-8")
        assert [name for name in names if f"| `{name}" not in manual] == []


def test_a_time_or_a_size_stands_only_on_the_pages_for_them():
    measure = re.compile(r"\d (?:m?s|seconds?|min|minutes?|hours?|[KMG]iB)\b")
    allowed = {"README.md", "settings.md", "limits.md", "timeouts.md", "performance.md"}
    lines = [
        line for page in PAGES if page.name not in allowed for line in page.read_text("utf-8").splitlines()
    ]
    assert list(filter(measure.search, lines)) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning:typer")  # An old one, beside a new click.
def test_every_error_that_can_be_raised_can_be_imported():
    for module in pkgutil.walk_packages(di_mcp.__path__, "di_mcp."):
        if not module.name.endswith((".windows", ".posix", ".__main__")):
            importlib.import_module(module.name)

    def below(kind):
        return [each for child in kind.__subclasses__() for each in (child, *below(child))]

    ours = [kind for kind in below(di_mcp.MCPError) if kind.__module__.startswith("di_mcp")]
    assert [kind for kind in ours if getattr(di_mcp, kind.__name__, None) is not kind] == []
