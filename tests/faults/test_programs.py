"""Which program a `command` starts, and how its arguments reach it."""

import os
import sys
from pathlib import Path

import pytest

import di_mcp
from tests.support.helpers import SERVER, stdio, write_config

WINDOWS = sys.platform == "win32"
windows_only = pytest.mark.skipif(not WINDOWS, reason="It needs Windows.")

RUN = f'"{sys.executable}" -S "{SERVER}" {{}}'
AWKWARD = [
    *("https://h/?a=1&b=2", "p%40ss%20", "%PATH%", "!PATH!", "pkg@^1.2", "f(x)", "", "é 日本"),
    *('{"a": "b & c"}', '"&echo x>ran&"', "a|b<c", "C:\\a b\\", 'a\\"b'),
]
# What a batch file of npm's starts. Python stands in for node.
SCRIPT = (
    f"import runpy, sys; sys.argv.insert(1, '{{}}'); runpy.run_path({str(SERVER)!r}, run_name='__main__')"
)


def script(folder, *words, name="tool", before=""):
    """Write a script that starts the server with these words and then its own arguments."""
    path = Path(folder, f"{name}.cmd" if WINDOWS else name).absolute()
    path.parent.mkdir(exist_ok=True)
    line = " ".join([RUN, *words])
    path.write_text(f"@echo off\n{before}\n{line} %*\n" if WINDOWS else f'#!/bin/sh\nexec {line} "$@"\n')
    path.chmod(0o755)
    return path


def received(client):
    return client.call_tool("process").data["argv"]


@pytest.mark.parametrize("cwd", [None, "."])
def test_a_program_in_the_current_folder_does_not_replace_the_one_on_path(connect, cwd):
    script(".", "here")
    path = os.pathsep + str(script("bin", "on-path").parent)
    assert received(connect({"command": "tool"}, cwd=cwd, env={"PATH": path})) == ["on-path"]
    with pytest.raises(di_mcp.ConnectError, match="'tool' was not found on PATH"):
        connect({"command": "tool"}, cwd=cwd, env={"PATH": os.pathsep}).start()


@pytest.mark.parametrize("settings", [{"command": "bin/tool"}, {"command": "tool", "env": {"PATH": "bin"}}])
def test_a_relative_folder_starts_at_cwd(connect, settings):
    Path("work").mkdir()
    script("bin", "ours")
    script("work/bin", "the-servers")
    assert received(connect(settings, cwd="work")) == ["the-servers"]


@pytest.mark.parametrize(
    ("folder", "args"),
    [
        ("bin", ["-y", "a b", "--c=d"]),
        ("bin", AWKWARD),
        ("R&D", ["a"]),
        ("a,b", ["a"]),
        ("bin", ["x" * 9000]),
    ],
    ids=["plain", "awkward", "ampersand", "comma", "long"],
)
def test_arguments_reach_a_script_as_they_were_written(connect, folder, args):
    assert received(connect({"command": str(script(folder)), "args": args})) == args
    assert not Path("ran").exists()


@windows_only
class TestOnWindows:
    def test_the_names_of_variables_have_no_case(self, make, monkeypatch):
        monkeypatch.setenv("Tools", str(script("bin").parent))
        env = {"Path": '"${Tools}";${Path}', "temp": "C:\\mine"}
        settings = di_mcp.MCPSettings.load(write_config(clients={"srv": {"command": "tool", "env": env}}))
        seen = make(settings=settings).sync_clients()["srv"].call_tool("process").data["env"]
        assert (seen["PATH"], seen["TEMP"]) == (f'"{os.environ["TOOLS"]}";{os.environ["PATH"]}', "C:\\mine")

    def test_a_batch_file_is_told_to_pass_over_the_current_folder_too(self, connect):
        assert "NODEFAULTCURRENTDIRECTORYINEXEPATH" in connect(stdio()).call_tool("process").data["env"]

    def test_a_file_that_windows_cannot_start_is_passed_over(self, connect):
        for name in ("tool", "tool.js"):
            Path(name).touch()
        path = f"{Path.cwd()};{script('bin', 'batch').parent}"
        assert received(connect({"command": "tool", "env": {"PATH": path}})) == ["batch"]

    @pytest.mark.parametrize(
        ("target", "text"),
        [
            (
                "node_modules/npm/bin/npx-cli.js",
                'SET "NODE_EXE=node"\n"%NODE_EXE%" "%NPX_CLI_JS%" %*',
            ),
            (
                "lib/cli.js",
                'SET dp0=%~dp0\nSET "_prog=node"\nendLocal & "%_prog%"  "%dp0%\\lib\\cli.js" %*',
            ),
            ("lib/cli.js", '@node "%~dp0lib\\cli.js" %*'),
        ],
        ids=["npx", "package", "one-line"],
    )
    def test_arguments_reach_the_script_behind_npms_batch_files(self, connect, target, text):
        Path("R&D", target).parent.mkdir(parents=True)
        Path("R&D", target).write_text(SCRIPT)
        Path("R&D/npx.cmd").write_text(text)
        node = Path("node.cmd").absolute()
        node.write_text(f'@"{sys.executable}" -S %*')
        settings = {"command": "R&D/npx", "args": AWKWARD, "env": {"PATH": str(node.parent)}}
        assert received(connect(settings)) == AWKWARD

    def test_a_batch_file_that_does_more_runs_whole_with_plain_arguments(self, connect):
        client = connect({"command": str(script("bin", before="set MODE=on")), "args": ["a (b)"]})
        seen = client.call_tool("process").data
        assert (seen["argv"], seen["env"]["MODE"]) == (["a (b)"], "on")

    @pytest.mark.parametrize(
        ("folder", "before", "arg"),
        [
            *(("bin", "set MODE=on", arg) for arg in ("a&b", "%PATH%", "!a!", "^", '"', "a)", "a|b", "a>b")),
            ("R&D", "set MODE=on", "a"),
            ("bin", "", "a\nb"),
        ],
    )
    def test_what_cannot_arrive_is_refused_and_the_fix_works(self, connect, folder, before, arg):
        with pytest.raises(di_mcp.ConnectError, match=r"(?s)'srv'.*tool\.cmd is a batch file.*Fix: Make the"):
            connect({"command": str(script(folder, before=before)), "args": [arg]}).start()
        assert received(connect(stdio(), args=[*stdio()["args"], arg])) == [arg]

    @pytest.mark.parametrize(
        "line", ["cmd /c other %*", "call other %*", "tool %*", 'other "%*"', "other %1"]
    )
    def test_a_batch_file_that_has_its_arguments_read_again_is_refused(self, connect, line):
        script("bin", name="other").with_name("tool.cmd").write_text(f"@{line}")
        path = f"{Path('bin').absolute()};{os.environ['PATH']}"
        with pytest.raises(di_mcp.ConnectError, match="is a batch file"):
            connect({"command": "tool", "args": ["a&b"], "env": {"PATH": path}}).start()

    @pytest.mark.parametrize(
        "settings",
        [
            {"command": "cmd", "args": ["/c", "tool", "a&b", "p%40"]},
            {"command": "C:\\Windows\\System32\\CMD.EXE", "args": ["/d", "/v:off", "/C", "tool a&b p%40"]},
            {"command": "cmd /c tool a&b p%40"},
        ],
    )
    def test_cmd_c_starts_the_program_with_no_shell(self, connect, settings):
        script(".", "here")
        assert received(connect(settings, env={"PATH": str(script("bin").parent)})) == ["a&b", "p%40"]

    @pytest.mark.parametrize(
        "args", [["cd", "bin", "&&", "tool"], ["tool 2>nul"], ["tool", "%Temp%"], ["tool", "a^&b"], []]
    )
    def test_cmd_c_with_a_shells_command_is_refused(self, connect, args):
        with pytest.raises(di_mcp.ConnectError, match=r"(?s)'srv'.*through a shell.*`cwd` for cd"):
            connect({"command": "cmd", "args": ["/c", *args]}).start()
