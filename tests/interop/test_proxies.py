"""nginx before the official SDK's server, and tinyproxy as a forward proxy."""

import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import trustme

import di_mcp
from tests.support.helpers import PATIENCE, Heard, accepts, eventually, held_port, names

pytestmark = pytest.mark.interop

SDK_SERVER = """
import asyncio, collections, socket, sys
import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server, runs = MCPServer("official", log_level="CRITICAL"), collections.Counter()
gates = collections.defaultdict(asyncio.Event)

@server.tool()
async def wait(key: str, ctx: Context) -> str:
    runs[key] += 1
    await ctx.report_progress(0)
    await gates[key].wait()
    return "released"

@server.tool()
async def release(key: str) -> int:
    gates[key].set()
    return runs[key]

@server.tool()
async def grow(name: str, ctx: Context) -> None:
    server.add_tool(lambda: "grown", name=name)
    is_modern = ctx.protocol_version == "2026-07-28"
    await (ctx.notify_tools_changed() if is_modern else ctx.session.send_tool_list_changed())

config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""
NGINX = """
daemon off; pid nginx.pid; error_log stderr crit; events {{}}
http {{
    access_log off;
    {temporary}
    server {{
        listen 127.0.0.1:{port};
        proxy_http_version 1.1;
        proxy_buffering off;
        location /patient {{ proxy_pass {upstream}/mcp; }}
        location /hasty {{ proxy_pass {upstream}/mcp; proxy_read_timeout 1s; }}
    }}
}}
"""
ERAS = pytest.mark.parametrize("protocol", ["2026-07-28", "2025-11-25"])


def program(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    assert found, f"{name} is not installed"
    return found


@contextmanager
def started(command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            for each in [*psutil.Process(process.pid).children(), process]:
                each.kill()


@pytest.fixture(scope="module")
def nginx(tmp_path_factory):
    """Gives its process and its origin. Both programs inherit their sockets."""
    folder = tmp_path_factory.mktemp("nginx")
    with socket.create_server(("127.0.0.1", 0)) as back, socket.create_server(("127.0.0.1", 0)) as front:
        temporary = "".join(
            f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        port, upstream = front.getsockname()[1], f"http://127.0.0.1:{back.getsockname()[1]}"
        (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream, temporary=temporary))
        front.setblocking(False)
        command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with (
            started([sys.executable, "-c", SDK_SERVER, str(back.fileno())], pass_fds=[back.fileno()]),
            started(
                command, pass_fds=[front.fileno()], env=os.environ | {"NGINX": f"{front.fileno()};"}
            ) as proxy,
        ):
            with di_mcp.SyncMCPClient(url=f"http://127.0.0.1:{port}/patient") as client:
                client.ping()
            yield proxy, f"http://127.0.0.1:{port}"


@ERAS
def test_changes_come_through_nginx(make, nginx, protocol):
    container = make({"srv": {"url": f"{nginx[1]}/patient", "protocol": protocol}})
    tools, name = container.sync_tools(), f"new{protocol[:4]}"
    assert f"srv_{name}" not in names(tools)
    changed = Heard(container.events().tools_changed)
    tools.call("srv_grow", {"name": name})
    changed.next()
    assert tools.call(f"srv_{name}").text == "grown"


@ERAS
def test_a_call_that_nginx_times_out_is_not_sent_again(connect, nginx, protocol):
    client, key = connect({"url": f"{nginx[1]}/hasty", "protocol": protocol}), {"key": f"timeout {protocol}"}
    with pytest.raises(di_mcp.OutcomeUnknownError) as caught:
        client.call_tool("wait", key)
    assert (caught.value.may_have_run, isinstance(caught.value, TimeoutError)) == (True, False)
    assert client.call_tool("release", key).text == "1"


@ERAS
def test_listen_reports_the_gap_when_nginx_cuts_the_change_stream(connect, nginx, protocol):
    with connect({"url": f"{nginx[1]}/hasty", "protocol": protocol}).listen() as changes:
        assert next(changes)["method"] == "notifications/tools/list_changed"


@ERAS
def test_a_call_outlasts_a_reload_of_nginx(connect, nginx, protocol):
    (proxy, origin), key, begun = nginx, {"key": f"reload {protocol}"}, threading.Event()
    client = connect({"url": f"{origin}/patient", "protocol": protocol})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.call_tool, "wait", key, on_progress=lambda *_: begun.set())
        assert begun.wait(PATIENCE)
        workers = psutil.Process(proxy.pid).children()
        proxy.send_signal(signal.SIGHUP)
        eventually(
            lambda: all(not each.is_running() or "shutting down" in str(each.cmdline()) for each in workers)
        )
        client.ping()
        assert client.call_tool("release", key).text == "1"
        assert waiting.result().text == "released"


@pytest.fixture
def tinyproxy():
    port = held_port()
    Path("tinyproxy.conf").write_text(f"Port {port}\nListen 127.0.0.1\nBasicAuth app secret\n")
    with started([program("tinyproxy"), "-d", "-c", "tinyproxy.conf"]):
        eventually(lambda: accepts(port))
        yield f"http://app:secret@127.0.0.1:{port}"


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_plain_http_takes_a_new_connection_through_tinyproxy_each_time(connect, web, tinyproxy, era):
    client = connect({"url": web(era).url, "proxy": tinyproxy})
    assert [client.call_tool("count").text for _ in range(100)] == [str(n + 1) for n in range(100)]
    assert "tinyproxy" in client.call_tool("headers").data["via"]


def test_https_goes_through_one_tunnel(connect, web, tinyproxy):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    server = web(tls=context)
    settings = {"url": server.url, "tls": {"ca_bundle": "ca.pem"}, "change_stream": False}
    client = connect(settings, proxy=tinyproxy)
    assert [client.call_tool("count").text for _ in range(3)] == ["1", "2", "3"]
    assert len({each.client_address for each in server.exchanges}) == 1
    with pytest.raises(di_mcp.ConnectError, match="the proxy answered HTTP 40"):
        connect(settings, proxy=tinyproxy.replace("secret", "wrong")).start()
