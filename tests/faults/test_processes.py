"""Children that crash, babble, hang or will not leave."""

import asyncio
import io
import json
import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import di_mcp
from tests.support import warm
from tests.support.helpers import Heard, eventually, is_running, journal, run_python, stdio

ERAS = pytest.mark.parametrize("era", ["modern", "legacy"])
# Windows has no name for SIGKILL, and takes its number for the exit status.
KILL = 9
KILLED = "exited with status 9" if sys.platform == "win32" else r"SIGKILL \(exit status -9\)"


@ERAS
def test_a_crash_fails_the_call_with_the_cause_and_the_next_call_heals(connect, tmp_path, era):
    client = connect(stdio(era, journal=tmp_path / "log"))
    connected, disconnected = Heard(client.events.connected), Heard(client.events.disconnected)
    assert client.call_tool("count").text == "1"
    with pytest.raises(di_mcp.OutcomeUnknownError, match=f"(?s)'srv'.*{KILLED}.*last words.*unknown"):
        client.call_tool("die")
    assert re.search(KILLED, str(disconnected.next()[1]["error"]))
    assert not client.is_alive
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: int(client.call_tool("count").text), range(8))) == list(range(1, 9))
    assert len(connected.all) == 2
    assert [entry["params"]["name"] for entry in journal(tmp_path / "log", "tools/call")].count("die") == 1


def test_a_crash_fails_every_pending_call(connect):
    client = connect(stdio())
    progress = Heard(client.events.progress)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(client.call_tool, "hang") for _ in range(3)]
        for _ in calls:
            progress.next()
        os.kill(client.call_tool("process").data["pid"], KILL)
        assert [type(call.exception()) for call in calls] == [di_mcp.OutcomeUnknownError] * 3


@pytest.mark.posix
def test_a_call_that_the_dying_server_never_read_goes_to_its_successor(make):
    container = make({"srv": stdio()})
    process = psutil.Process(container.sync_clients()["srv"].call_tool("process").data["pid"])
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)

    async def call_and_kill():
        client = container.clients()["srv"]
        call = asyncio.create_task(client.call_tool("count"))
        with pytest.raises(di_mcp.RequestTimeoutError):  # By its end, the call is in the pipe.
            await asyncio.create_task(client.ping(timeout=0.05))
        process.kill()
        return (await call).text

    assert asyncio.run(call_and_kill()) == "1"


def test_a_server_that_died_while_idle_is_replaced_by_the_next_call(connect):
    client = connect(stdio())
    for _ in range(5):
        pid = client.call_tool("process").data["pid"]
        os.kill(pid, KILL)
        eventually(lambda: not client.is_alive)
        assert client.call_tool("count").text == "1"


def test_tools_retry_sends_a_call_again(connect, tmp_path):
    client = connect(stdio(), tools={"retry": ["di*"]})
    assert client.call_tool("die", {"unless": str(tmp_path / "flag")}).text == "survived"


def test_a_tool_that_always_kills_is_retried_only_twice(connect, tmp_path):
    with pytest.raises(di_mcp.OutcomeUnknownError):
        connect(stdio(journal=tmp_path / "log"), tools={"retry": ["die"]}).call_tool("die")
    assert len(journal(tmp_path / "log", "tools/call")) == 3


def test_an_exit_is_noticed_while_a_grandchild_holds_the_pipes(connect):
    client = connect(stdio())
    grandchild = client.call_tool("spawn").data["grandchild"]
    with pytest.raises(di_mcp.OutcomeUnknownError, match=KILLED):
        client.call_tool("die")
    eventually(lambda: not is_running(grandchild))


def test_repeated_failures_fail_fast_and_then_heal(connect, tmp_path):
    script = tmp_path / "server.py"
    script.write_text("import sys; open('starts', 'a').write('x'); sys.exit('no database')")
    good = stdio()
    client = connect({"command": sys.executable, "args": ["-S", str(script), good["args"][-1]]})
    for _ in range(50):
        with pytest.raises(di_mcp.ConnectError, match=r"(?s)status 1.*no database") as caught:
            client.ping()
    assert "next attempt" in caught.value.__notes__[0]
    assert len((tmp_path / "starts").read_text()) < 10
    script.write_text(f"import runpy; runpy.run_path({good['args'][1]!r}, run_name='__main__')")

    def answers():
        try:
            return client.call_tool("count")
        except di_mcp.ConnectError:
            return None

    assert eventually(answers).text == "1"


@pytest.mark.parametrize(
    "quirk",
    [
        {"results": {"server/discover": "silence"}},
        {"exit_on": "server/discover"},
        {"results": {"server/discover": {"error": {"code": -32602, "message": "Invalid"}}}},
        {"results": {"server/discover": {}}},
        {"results": {"server/discover": {"supportedVersions": ["2025-06-18"]}}},
    ],
)
def test_any_way_of_not_taking_the_probe_leads_to_the_handshake(connect, quirk):
    client = connect(stdio("legacy", **quirk), startup_timeout=4)
    assert client.call_tool("count").text == "1"
    assert client.info.protocol_version.startswith("2025")


@ERAS
def test_a_server_that_starts_after_the_probes_time_still_connects(connect, tmp_path, era, monkeypatch):
    monkeypatch.setattr("di_mcp.client.sessions.factory.PROBE_TIMEOUT", 0.5)
    late = f"import runpy, time; time.sleep(1); runpy.run_path({stdio()['args'][1]!r}, run_name='__main__')"
    client = connect(
        {"command": sys.executable, "args": ["-c", late, json.dumps({"era": era, "journal": "log"})]}
    )
    assert client.call_tool("count").text == "1"
    assert (client.info.protocol_version == "2026-07-28") == (era == "modern")
    assert [entry["method"] for entry in journal(tmp_path / "log")][:2] == ["server/discover", "initialize"]


def test_a_pinned_revision_is_spoken_with_no_probe(connect, tmp_path):
    client = connect(stdio("legacy", journal=tmp_path / "log"), protocol="2025-03-26")
    client.start()
    assert (client.info.protocol_version, journal(tmp_path / "log")[0]["method"]) == (
        "2025-03-26",
        "initialize",
    )


@pytest.mark.parametrize(
    "results",
    [
        {
            "server/discover": {
                "error": {"code": -32022, "message": "", "data": {"supported": ["2030-01-01"]}}
            },
            "initialize": {"error": {"code": -32601, "message": "Method not found"}},
        },
        {"initialize": {"protocolVersion": "2030-01-01"}},
    ],
)
def test_no_shared_revision_is_said_so(connect, results):
    with pytest.raises(di_mcp.ProtocolError, match="speaks protocol 2030-01-01"):
        connect(stdio("legacy", results=results)).start()


def test_a_program_that_never_answers_times_out_with_its_output(connect):
    code = "import sys; print('Usage: serve --stdio', flush=True); sys.stdin.read()"
    with pytest.raises(
        di_mcp.ConnectError, match=r"(?s)not ready within 1 s.*Usage: serve --stdio.*startup_timeout"
    ):
        connect({"command": sys.executable, "args": ["-S", "-c", code]}, startup_timeout=1).start()


@pytest.mark.parametrize("banner", ["Listening...\n\n", '{"level": "info"}\n[1]\n', "Loading... ", "\ufeff"])
def test_noise_on_stdout_is_skipped(connect, banner):
    assert connect(stdio(banner=banner)).call_tool("count").text == "1"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"jsonrpc":"2.0","id":"$ID","result":{"content":[{"type":"text","text":"a"}]},"error":null}', "a"),
        ('{"id":$ID,"method":null,"result":{"content":"b"}}', "b"),
        ('[{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"type":"text","text":"batch"}]}}]', "batch"),
        ('{"id":$ID,"result":{"content":[{"type":"text","text":"half \\ud83d"}]}}\r', "half ?"),
        ('{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"type":"text","text":"caf\xe9"}]}}', "caf\ufffd"),
    ],
)
def test_replies_whose_meaning_is_clear_are_taken(connect, line, expected):
    assert connect(stdio()).call_tool("write", {"stdout": line + "\n", "reply": False}).text == expected


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        ('{"jsonrpc":"2.0","id":$ID,"result":{"content":[', di_mcp.ProtocolError, "not JSON-RPC"),
        ('{"jsonrpc":"2.0","id":$ID}', di_mcp.ProtocolError, "no result"),
        (
            '{"jsonrpc":"2.0","id":$ID,"result":' + "[" * 5000 + "]" * 5000 + "}",
            di_mcp.LimitError,
            "200 levels",
        ),
        (
            '{"jsonrpc":"2.0","id":$ID,"result":{"a":"' + "x" * 99_000 + '"}}',
            di_mcp.LimitError,
            "max_message_size",
        ),
        (
            '{"result":{"a":"' + "x" * 99_000 + '"},"jsonrpc":"2.0","id":$ID}',
            di_mcp.LimitError,
            "max_message_size",
        ),
    ],
    ids=["cut", "empty", "deep", "large", "large-id-last"],
)
def test_an_unreadable_reply_fails_its_own_call_and_no_other(connect, line, error, words):
    client = connect(stdio(), max_message_size=50_000)
    progress = Heard(client.events.progress)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(client.call_tool, "wait")
        progress.next()
        with pytest.raises(error, match=words):
            client.call_tool("write", {"stdout": line + "\n", "reply": False})
        client.call_tool("release")
        assert other.result().text == "released"


def test_stderr_is_drained_logged_and_masked(connect, caplog, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    caplog.set_level(logging.INFO, "di_mcp.server.srv")
    client = connect(stdio(), env={"API_TOKEN": "s3cr3t-value"})
    assert client.call_tool("write", {"stderr": "s3cr3t-value ", "times": 90_000}).text == "written"
    client.call_tool("write", {"stderr": "\n\x1b[31mred\n"})
    client.close()
    lines = [record.getMessage() for record in caplog.records if record.name == "di_mcp.server.srv"]
    assert set("".join(lines[:-1])) == {"*", " "}
    assert lines[-1] == "\\x1b[31mred"


def test_a_child_gets_a_short_environment_its_own_variables_and_no_shell(connect, monkeypatch, tmp_path):
    monkeypatch.setenv("PARENT_SECRET", "1")
    (tmp_path / "vars.env").write_text("FROM_FILE=a\nOwn=old\n")
    settings = stdio()
    settings["args"].append("$(touch owned); *")
    seen = connect(settings, env={"Own": "new"}, env_file="vars.env", cwd=tmp_path).call_tool("process").data
    own = "OWN" if sys.platform == "win32" else "Own"  # Python there puts every name in capitals.
    assert (seen["env"][own], seen["env"]["FROM_FILE"], seen["env"]["PATH"]) == (
        "new",
        "a",
        os.environ["PATH"],
    )
    assert "PARENT_SECRET" not in seen["env"]
    assert (seen["cwd"], seen["argv"]) == (str(tmp_path), ["$(touch owned); *"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"command": "no-such-program"}, r"'no-such-program' was not found on PATH \(/nowhere\)"),
        ({"command": "./server", "cwd": "missing"}, "missing does not exist"),
        ({"preset": "filesystem", "path": "."}, "Install Node.js"),
        ({"preset": "filesystem", "path": "missing"}, "missing does not exist"),
        ({"preset": "git", "path": "."}, "pip install mcp-server-git"),
    ],
)
def test_what_is_missing_is_named_with_its_fix(connect, settings, words):
    with pytest.raises(di_mcp.ConnectError, match=f"(?s)'srv'.*{words}"):
        connect(settings, env={"PATH": "/nowhere"}).start()


@pytest.mark.posix
def test_the_git_preset_falls_back_on_uvx(connect, tmp_path):
    server = stdio()["args"][1]
    uvx = tmp_path / "uvx"
    uvx.write_text(
        f"#!{sys.executable}\nimport runpy, sys\nsys.argv.insert(1, '{{}}')\n"
        f"runpy.run_path({server!r}, run_name='__main__')"
    )
    uvx.chmod(0o755)
    client = connect({"preset": "git", "path": "."}, env={"PATH": str(tmp_path)})
    assert client.call_tool("process").data["argv"] == ["mcp-server-git", "--repository", str(tmp_path)]


def test_closing_ends_a_stubborn_server_and_its_grandchild(connect):
    client = connect(stdio(stubborn=True))
    pids = client.call_tool("spawn").data
    client.close()
    assert [is_running(pid) for pid in pids.values()] == [False, False]


HOST = """
import json, os, signal, sys
from di_mcp import SyncMCPClient
client = SyncMCPClient(**json.loads(sys.argv[1]))
"""


def test_nothing_outlives_a_normal_exit_with_no_close():
    done = run_python(HOST + "print(client.call_tool('spawn').text)", json.dumps(stdio(stubborn=True)))
    assert [is_running(pid) for pid in json.loads(done.stdout).values()] == [False, False]
    assert done.stderr == ""


def test_nothing_outlives_a_killed_host():
    code = HOST + "print(client.call_tool('spawn').text, flush=True); os.kill(os.getpid(), 9)"
    done = subprocess.run(
        [sys.executable, "-c", code, json.dumps(stdio(stubborn=True))], capture_output=True, timeout=60
    )
    eventually(lambda: not any(map(is_running, json.loads(done.stdout).values())))


@pytest.mark.posix
def test_ctrl_c_interrupts_a_sync_call_and_cancels_it(tmp_path):
    code = HOST + (
        "client.events.progress.connect(lambda *_, **__: os.kill(os.getpid(), signal.SIGINT), weak=False)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try: client.call_tool('hang')\n"
        "except KeyboardInterrupt: print(client.call_tool('count').text)"
    )
    assert run_python(code, json.dumps(stdio(journal=tmp_path / "log"))).stdout == "1\n"
    cancellation = journal(tmp_path / "log", "notifications/cancelled")[0]
    assert cancellation["params"]["requestId"] == journal(tmp_path / "log", "tools/call")[0]["id"]


@pytest.mark.parametrize(
    "ending", ["sys.exit()", "os._exit(0)", "container.shutdown_resources(); sys.exit()"]
)
@pytest.mark.posix
def test_a_forked_child_reconnects_and_leaves_its_parents_connection_alone(way, ending):
    code = f"""
    import gc, json, os, sys, warnings
    from di_mcp import MCPContainer, MCPSettings
    warnings.simplefilter("ignore", DeprecationWarning)
    container = MCPContainer(settings=MCPSettings(clients={{"srv": json.loads(sys.argv[1])}}))
    tools, client, connections = container.sync_tools(), container.sync_clients()["srv"], []
    container.events().connected.connect(lambda name, **_: connections.append(name), weak=False)
    callback = next(each for each in tools.get_tool_callbacks() if each.name == "srv_echo")
    if os.fork() == 0:
        assert not client.is_alive
        gc.collect()
        print("child", callback.call({{"text": "ok"}}).text, len(connections), flush=True)
        {ending}
    assert os.wait()[1] == 0
    print("parent", callback.call({{"text": "ok"}}).text, len(connections))
    """
    done = run_python(code, json.dumps(way), imported=warm.COMMAND)
    assert (done.stdout, done.stderr) == ("child ok 2\nparent ok 1\n", "")


def test_it_works_with_no_uvloop_and_under_a_selector_loop_policy():
    code = """
    import asyncio, json, sys
    sys.modules["uvloop"] = None
    from di_mcp import MCPClient
    async def main():
        async with MCPClient(**json.loads(sys.argv[1])) as client:
            print((await client.call_tool("big", {"size": 300_000})).text.count("x"))
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop, debug=True) as runner:
        runner.run(main())
    """
    assert run_python(code, json.dumps(stdio())).stdout == "300000\n"


def test_a_server_that_dies_after_every_handshake_is_not_started_without_end(make, tmp_path):
    tools = make({"srv": stdio(exit_on="tools/list", journal=tmp_path / "log")}).sync_tools()
    assert [len(tools.get_tool_callbacks()) for _ in range(30)] == [0] * 30
    assert len(journal(tmp_path / "log", "server/discover")) < 15


def test_a_thread_that_outlives_the_main_one_can_use_local_tools():
    code = """
    import threading, di_mcp
    tools = di_mcp.SyncToolCallbackProvider(local_tools=[di_mcp.LocalTool(lambda: "late", name="f")])
    tools.call("f")
    threading.Thread(target=lambda: (threading.main_thread().join(), print(tools.call("f").text))).start()
    """
    assert run_python(code, imported=warm.LIBRARY).stdout == "late\n"


@pytest.mark.posix
def test_a_stream_of_the_parent_raises_in_a_forked_child():
    code = HOST + (
        "stream = client.listen()\n"
        "if os.fork(): os.wait()\n"
        "else:\n"
        "    try: next(stream)\n"
        "    except Exception as error: print(type(error).__name__)"
    )
    assert run_python(code, json.dumps(stdio()), imported=warm.LIBRARY).stdout == "UsageError\n"
