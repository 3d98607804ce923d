"""`di-mcp serve`, as a process."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import httpx
import psutil
import pytest
from mcp import Client, StdioServerParameters

from tests.serving.hosts import Changes, Command, Person, listed, question, text_of
from tests.support import warm
from tests.support.helpers import cli, eventually, is_running, run_python, stdio, write_config

pytestmark = pytest.mark.anyio
SERVE = ["-m", "di_mcp", "serve"]


def on_stdio(*args):
    return StdioServerParameters(**warm.server(*SERVE, *args), cwd=Path.cwd())


OPTIONS = ["--toolset", "some", "--context", "team=blue"]


def write_toolset(path="mcp.yaml"):
    settings = stdio("legacy") | {"tools": {"approval": ["echo"]}, "meta": {"forward": ["team"]}}
    clients = {"s": settings, "other": stdio(), "down": {"command": "no-such-program"}}
    write_config(path, clients=clients, toolsets={"some": {"clients": ["s", "down"]}})


@pytest.fixture(scope="module")
def shared_url(tmp_path_factory):
    """The address, with its token, of a command that serves the toolset for all the tests here."""
    folder = tmp_path_factory.mktemp("served")
    write_toolset(folder / "mcp.yaml")
    served = Command(*OPTIONS, "--port", "0", cwd=folder)
    with served.process:
        try:
            yield served.url()
        finally:
            served.process.kill()


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_official_client_uses_it(request, transport, mode):
    write_toolset()
    server = on_stdio(*OPTIONS) if transport == "stdio" else request.getfixturevalue("shared_url")
    person, changes, reports = Person(approve=True), Changes(), []

    async def note(progress, total, message):
        reports.append(progress)

    async with (
        Client(server, mode=mode, elicitation_callback=person, message_handler=changes.on_message) as host,
        changes.listen(host),
    ):
        assert host.protocol_version == {"auto": "2026-07-28", "legacy": "2025-11-25"}[mode]
        assert {name.partition("_")[0] for name in await listed(host)} == {"s"}
        assert (await host.call_tool("s_meta")).structured_content["team"] == "blue"
        assert await text_of(host, "s_echo", {"text": "approved"}) == "approved"
        assert (await host.call_tool("s_ask", question())).structured_content["action"] == "accept"
        assert len(person.asked) == 2
        # Over HTTP, the other call could be another host's.
        assert await is_asked_while_another_call_runs(host) == (transport == "stdio")
        await host.call_tool("s_report", progress_callback=note)
        assert reports == [1, 2]
        await host.call_tool("s_add_tool", {"name": "new"})
        await changes.next()
        assert "s_new" in await listed(host)
        await text_of(host, "s_die", fails=True)  # So the next host of a shared command gets a new server.


def status_of(url, token=None):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "h", "version": "1"}}
    headers = {"accept": "application/json, text/event-stream"}
    return httpx.post(
        url,
        json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello},
        headers=headers | ({"authorization": f"Bearer {token}"} if token else {}),
        verify=False,  # It is plain HTTP, and the certificates are slow to load.
    ).status_code


def test_its_port_demands_the_token_that_it_prints(shared_url):
    url, token = shared_url.split("?token=")
    assert [status_of(url), status_of(url, "other"), status_of(f"{url}?token=other")] == [401] * 3
    assert [status_of(url, token), status_of(shared_url)] == [200] * 2


@pytest.mark.posix
def test_a_token_from_the_environment_is_demanded_and_not_printed(command, monkeypatch):
    write_config(clients={})
    monkeypatch.setenv("DI_MCP_SERVE_TOKEN", "PLANTED-token")
    served = command("--port", 0)
    url = served.url()
    assert (status_of(url), status_of(url, "PLANTED-token")) == (401, 200)
    served.process.send_signal(signal.SIGINT)
    assert "PLANTED" not in url + served.end()[2]


async def is_asked_while_another_call_runs(host):
    waiting = anyio.Event()

    async def has_begun(*report):
        waiting.set()

    async with anyio.create_task_group() as group:
        group.start_soon(partial(host.call_tool, "s_wait", progress_callback=has_begun))
        await waiting.wait()
        answer = (await host.call_tool("s_ask", question())).structured_content
        await host.call_tool("s_release")
    return answer["action"] == "accept"


async def test_it_watches_the_config_and_keeps_its_other_handlers():
    Path("policies.py").write_text("handlers = {'roots': ['file:///work']}")
    keys = {"watch": True, "handlers": "policies:handlers"}
    write_config(clients={"s": stdio(tools=["echo"])}, **keys)
    changes = Changes()
    client = Client(on_stdio(), message_handler=changes.on_message, elicitation_callback=Person())
    async with client as host, changes.listen(host):
        write_config("next.yaml", clients={"t": stdio(tools=["ask"])}, **keys).replace("mcp.yaml")
        await changes.next()
        assert await listed(host) == ["t_ask"]
        assert "file:///work" in await text_of(host, "t_ask", {"method": "roots/list"})
        assert "accept" in await text_of(host, "t_ask", question())


NOISY = """
import atexit, os
print("at import")
atexit.register(print, "at exit")

def noisy() -> str:
    os.write(1, b"in a call")
    return "quiet"
"""


@pytest.mark.parametrize("ending", ["stdin", "stdout", pytest.param("SIGINT", marks=pytest.mark.posix)])
def test_only_the_protocol_is_on_stdout_and_the_servers_end_with_it(command, ending):
    Path("noise.py").write_text(NOISY)
    write_config(
        clients={"s": stdio("legacy") | {"timeout": "10m"}, "down": {"command": "no-such-program"}},
        local_tools=["noise:noisy"],
        shutdown_grace=0 if ending == "SIGINT" else "10m",  # A host that has gone is not waited for.
    )
    served = command()
    assert served.ask("tools/call", name="noisy")["result"]["content"][0]["text"] == "quiet"
    pid = served.ask("tools/call", name="s_process")["result"]["structuredContent"]["pid"]
    assert "requestState" in served.ask("tools/call", name="s_ask", arguments=question())["result"]
    assert served.ask("tools/call", name="s_hang")["method"] == "notifications/progress"
    if ending == "stdout":  # The host has died, so the last answer has no reader.
        served.process.stdout.close()
        served.process.stdout = Path(os.devnull).open()  # noqa: SIM115 - the fixture closes it
    if ending == "SIGINT":
        served.process.send_signal(signal.SIGINT)
    else:
        served.process.stdin.close()
    code, rest, log = served.end()
    assert (code, is_running(pid)) == (0, False), log
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in rest.splitlines())
    assert all(each in log for each in ("at import", "in a call", "at exit", "no-such-program"))
    assert "Traceback" not in log


SLOW = """
import pathlib, time

def slow() -> str:
    pathlib.Path("begun").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "x" * 1_000_000
"""


@pytest.mark.posix
def test_sigterm_lets_a_call_finish_within_the_grace(command):
    Path("slow.py").write_text(SLOW)
    write_config(local_tools=["slow:slow"], shutdown_grace="1m")  # No server's end delays the exit.
    served = command()
    served.send("tools/call", name="slow")
    eventually(Path("begun").exists)
    served.process.terminate()
    eventually(lambda: "has been shut down" in json.dumps(served.ask("tools/call", name="none")))
    Path("go").touch()
    assert len(served.receive()["result"]["content"][0]["text"]) == 1_000_000
    assert served.end()[0] == 0


@pytest.mark.parametrize("ending", ["stdin", pytest.param("SIGTERM", marks=pytest.mark.posix)])
def test_a_host_that_has_stopped_reading_does_not_hold_up_the_end(command, ending):
    write_config(clients={"s": stdio()})
    served = command()
    pid = served.ask("tools/call", name="s_process")["result"]["structuredContent"]["pid"]
    served.send("tools/call", name="s_big", arguments={"size": 1_000_000})
    served.process.stdout.read(1)
    if ending == "stdin":
        served.process.stdin.close()
    else:
        served.process.terminate()
    code, _, log = served.end()
    assert (code, is_running(pid), log) == (0, False, "")


@pytest.mark.posix
def test_http_is_for_loopback_alone_and_ends_quietly(command, shared_url):
    write_config(clients={"s": stdio()})
    served = command("--port", 0, python=[sys.executable])
    url, process = served.url(), psutil.Process(served.process.pid)
    assert [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"] == ["127.0.0.1"]
    assert status_of(url.partition("?")[0], shared_url.partition("?token=")[2]) == 401  # Each has its own.
    opening = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "", "version": ""}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": opening}
    with httpx.Client(headers={"accept": "application/json, text/event-stream"}, timeout=30) as http:
        for era in ({}, {"mcp-protocol-version": "2026-07-28"}):
            assert (
                http.post(url, json=body, headers=era | {"origin": "https://example.com"}).status_code == 403
            )
            assert http.post(url, json=body, headers=era | {"host": "example.com"}).status_code == 421
        session = {"mcp-session-id": http.post(url, json=body).headers["mcp-session-id"]}
        children = process.children()
        with http.stream("GET", url, headers=session):
            served.process.terminate()
            code, out, log = served.end()
    assert (code, out, "Traceback" in log) == (0, "", False)
    assert children
    eventually(lambda: not any(is_running(each.pid) for each in children))


# Runs `serve` with each of several arguments in one process, since starting one takes most of the time.
IN_TURN = """
import sys
from di_mcp.cli.app import app
for args in sys.argv[1:]:
    try:
        app(["serve", *args.split()])
    except SystemExit as end:
        print(f"<exit {end.code}>", file=sys.stderr)
"""


def test_what_cannot_be_served_ends_the_command():
    write_config(clients={"down": {"command": "no-such-program", "required": True}})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_python(
            IN_TURN,
            f"--port {port}",
            "--toolset none --port 0",
            "",
            imported=warm.SERVERS,
            stdin=subprocess.DEVNULL,
        )
    said, codes = zip(*re.findall(r"(?s)(.*?)<exit (\d)>", done.stderr), strict=True)
    assert (codes, done.stdout) == (("2", "2", "1"), "")
    in_use = "" if sys.platform == "win32" else "Address already in use."  # Windows has its own words.
    assert f"Cannot listen on port {port}: {in_use}" in said[0]
    assert "'none'" in said[1]
    assert "Error: Client 'down'" in said[2]


def assert_refused(code, log):
    assert code == 2, log
    assert "Error: Client 'again': it leads back to `di-mcp serve`" in log
    assert "clients.again.enabled: false" in log


# It passes on only what Windows needs. It also counts its starts, and stops a chain that nothing else has.
WRAPPER = f"""
import os, pathlib, subprocess, sys
env = {{name: os.environ[name] for name in ("SYSTEMROOT", "USERPROFILE") if name in os.environ}}
with open("starts", "a") as starts:
    starts.write("x")
if len(pathlib.Path("starts").read_text()) < 4:
    subprocess.run([sys.executable, *{SERVE}, *sys.argv[1:]], env=env)
"""


def through_wrapper(*args):
    Path("wrapper.py").write_text(WRAPPER)
    return {"command": sys.executable, "args": [Path("wrapper.py").absolute(), *args]}


@pytest.mark.parametrize("protocol", ["2026-07-28", "2025-11-25"])
def test_an_imported_entry_for_itself_is_refused_through_a_script(protocol):
    Path("elsewhere").mkdir()
    entry = through_wrapper("-c", "../mcp.yaml") | {"cwd": "elsewhere"}
    write_config("host.json", mcpServers={"again": entry})
    write_config(**{"import": "host.json"}, clients={"again": {"protocol": protocol}})
    done = cli("serve")
    assert_refused(done.returncode, done.stderr)
    assert Path("elsewhere/starts").read_text() == "x"


def test_a_circle_of_two_configs_is_cut_where_it_closes():
    write_config("inner.yaml", clients={"again": through_wrapper() | {"protocol": "2026-07-28"}})
    inner = through_wrapper("-c", "inner.yaml") | {"protocol": "2026-07-28", "required": True}
    write_config(clients={"inner": inner})
    done = cli("serve")
    assert (done.returncode, Path("starts").read_text()) == (1, "xx")
    assert "Error: Client 'inner'" in done.stderr


def test_no_auth_serves_without_a_token_and_its_own_port_is_refused(command):
    write_config(clients={"s": stdio()}, watch=True)
    served = command("--port", 0, "--no-auth")
    url = served.url()
    assert status_of(url) == 200
    again = {"url": url.replace("127.0.0.1", "localhost")}
    write_config("next.yaml", clients={"again": again}, watch=True).replace("mcp.yaml")

    def has_ended():
        with suppress(httpx.TransportError):
            status_of(url)  # To give their instructions, it connects its clients.
        return served.process.poll() is not None

    eventually(has_ended)
    code, _, log = served.end()
    assert_refused(code, log)


def test_it_may_serve_the_serving_of_another_config_once_its_own_entry_is_switched_off(command):
    write_config("inner.yaml", clients={"s": stdio()})
    write_config("host.json", mcpServers={"again": {"command": sys.executable, "args": SERVE}})
    inner = warm.server(*SERVE, "-c", "inner.yaml")
    write_config(**{"import": "host.json"}, clients={"inner": inner, "again": {"enabled": False}})
    served = command()
    assert served.ask("tools/call", name="inner_s_count")["result"]["content"][0]["text"] == "1"
    served.process.stdin.close()
    assert served.end()[0] == 0


def test_only_serving_needs_the_sdk():
    done = run_python('import sys; sys.modules["mcp"] = None' + IN_TURN, "--help", "", encoding="utf-8")
    assert re.fullmatch(r"(?s)<exit 0>.*Serving needs the 'serve' extra.*<exit 2>\n", done.stderr)
