"""The command line, as a subprocess with its output piped."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, cli, held_port, stdio, write_config
from tests.support.server import tool

TYPED = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "s": {"type": "string"},
        "i": {"$ref": "#/$defs/count"},
        "n": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "b": {"type": "boolean"},
        "l": {"type": "array", "items": {"type": "integer"}},
        "o": {"type": "object"},
        "any": {},
    },
    "$defs": {"count": {"type": "integer"}},
}


def output_of(*args, code=0, **options):
    done = cli(*args, **options)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return json.loads(done.stdout) if "--json" in args else done.stdout


@pytest.fixture
def config():
    tools = [
        "echo",
        "meta",
        "fail",
        "report",
        "hidden",
        tool("typed", inputSchema=TYPED, description="[red]A\x1b[2J\nMore"),
    ]
    write_config(
        clients={"s": stdio(tools=tools) | {"tools": {"exclude": ["hid*"]}, "meta": {"forward": ["tenant"]}}}
    )


def test_the_demo_tells_the_whole_story_whatever_the_environment_holds():
    told = output_of("demo", env=os.environ | {"DI_MCP_CLIENTS__OTHER__TIMEOUT": "5"})
    for line in (
        "demo_greet, demo_add, demo_learn\n",
        "Hello, world! (tenant: acme)",
        "Bonjour, world!",
        "sent for: demo",
        "demo_multiply\n",
        "-> 42",
    ):
        assert line in told
    assert "\x1b" not in told


def test_the_shipped_config_works():
    assert output_of("call", "demo_add", "a=2", "b=3", cwd=ROOT) == "5\n"


@pytest.mark.usefixtures("config")
def test_tools():
    assert output_of("tools", "--json")[0] == {
        "name": "s_echo",
        "client": "s",
        "original_name": "echo",
        "description": "The echo tool.",
        "input_schema": {"type": "object", "properties": {}},
    }
    assert output_of("tools", "--all").splitlines()[-2:] == [
        "s_typed\ts\t[red]A\\x1b[2J\t",
        "s_hidden\ts\tThe hidden tool.\ttools.exclude: hid*",
    ]


@pytest.mark.usefixtures("config")
def test_call_converts_by_the_schema():
    result = output_of(
        "call", "s_typed", "s=007", "i=7", "n=1.5", "b=false", "l=1,2", 'o={"a": "x=y"}', "any=[1]", "--json"
    )
    assert result["structuredContent"] == {
        "s": "007",
        "i": 7,
        "n": 1.5,
        "b": False,
        "l": [1, 2],
        "o": {"a": "x=y"},
        "any": [1],
    }


def test_call_follows_a_reference_through_lists_and_escapes():
    properties = {
        "a/b c": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "zip": {"$ref": "#/properties/a~1b%20c/anyOf/0"},
    }
    write_config(clients={"s": stdio(tools=[tool("t", inputSchema=TYPED | {"properties": properties})])})
    assert output_of("call", "s_t", "zip=12345", "--json")["structuredContent"] == {"zip": "12345"}


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize(
    "args",
    [
        ["call", "s_echo", "text=As postgres"],
        ["call", "call_tool", "name=s_echo", 'arguments={"text": "As postgres"}', "--toolset", "all"],
        ["read", "note://postgres"],
        ["prompt", "greet", "who=postgres"],
    ],
    ids=["call", "call_tool", "read", "prompt"],
)
def test_a_password_that_is_only_a_word_is_masked_in_its_servers_results(args, form):
    write_config(
        clients={"s": stdio() | {"env": {"PASSWORD": "postgres"}}}, toolsets={"all": {"search": True}}
    )
    printed = str(output_of(*args, *form))
    assert "***" in printed
    assert "postgres" not in printed


def test_a_short_password_that_occurs_in_base64_leaves_it_whole():
    image = {"type": "image", "mimeType": "image/png", "data": "AAAAwordAAAA"}
    results = {
        "tools/call": {"content": [image], "structuredContent": {"data": "word"}},
        "resources/read": {"contents": [{"uri": "note://bin", "blob": image["data"]}]},
    }
    write_config(clients={"s": stdio(results=results) | {"env": {"PASSWORD": "word"}}})
    called = output_of("call", "s_echo", "--json")
    assert (called["content"], called["structuredContent"]) == ([image], {"data": "***"})
    assert output_of("read", "note://bin", "--json")["contents"][0]["blob"] == image["data"]


def test_a_short_password_is_masked_in_text_that_only_stands_where_base64_would():
    def rows(password):
        link = f"https://cdn.example/a.png?key={password}"
        return {"image": {"type": "image", "data": link}, "file": {"uri": "a", "blob": f"key = {password}"}}

    results = {"tools/call": {"content": [], "structuredContent": rows("s3cr3t")}}
    write_config(clients={"s": stdio(results=results) | {"env": {"PASSWORD": "s3cr3t"}}})
    assert output_of("call", "s_echo", "--json")["structuredContent"] == rows("***")


def test_a_tenants_password_is_masked_in_its_servers_results(web):
    theirs = {"crm": {"url": web().url, "auth": {"bearer": "postgres"}}}
    Path("servers.py").write_text(f"def of_tenant(tenant): return {theirs!r}")
    write_config(tenant_clients="servers:of_tenant", tenants={"allow": ["127.0.0.1"]})
    assert output_of("call", "crm_echo", "text=As postgres", "--context", "tenant_id=acme") == "As ***\n"


def test_logging_out_imports_none_of_the_policies_for_tools():
    single = ["tool_filter", "caller_filter", "name_prefix_generator", "meta_converter", "embedder"]
    write_config(
        clients={"s": {"url": f"http://127.0.0.1:{held_port()}/mcp", "auth": {"oauth": {}}}},
        **dict.fromkeys(single, "absent:policy"),
        **dict.fromkeys(["interceptors", "local_tools"], ("absent:policy",)),
    )
    assert output_of("logout", "s") == "Nobody was logged in to s.\n"


@pytest.mark.usefixtures("config")
def test_call_takes_json_stdin_and_context():
    assert output_of("call", "s_echo", '{"text": "a=b\\tc"}') == "a=b\tc\n"
    assert output_of("call", "s_echo", "-", input='{"text": "piped"}') == "piped\n"
    assert output_of("call", "s_meta", "--context", "tenant=t", "--context", "other=o") == '{"tenant": "t"}\n'


@pytest.mark.usefixtures("config")
@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["call", "s_fail"], 1, "It went wrong"),
        (["call", "s_ecko"], 2, "Did you mean 's_echo'"),
        (["call", "s_echo", "{oops"], 2, "not valid JSON"),
        (["call", "s_typed", "i=many"], 2, "must be of type integer"),
        (["call", "s_typed", "anyy=1"], 2, "Did you mean 'any'"),
        (["tools", "--context", "hunter2"], 2, "key=value"),
        (["tools", "--config", "missing.yaml"], 2, "missing.yaml"),
        (["invalidate"], 2, "redis_url"),
    ],
)
def test_failures_have_their_exit_code_and_no_traceback(args, code, words):
    done = cli(*args)
    assert (done.returncode, done.stdout) == (code, "")
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.usefixtures("config")
def test_a_failed_tool_as_json_and_with_verbose():
    assert output_of("call", "s_fail", "--json", code=1)["isError"] is True
    assert "Traceback" in cli("call", "s_fail", "--verbose").stderr


def test_check_reports_each_client_with_cause_and_fix():
    clients = {
        "good": stdio("legacy", tools=["a"]),
        "typo": stdio(tools=["a"]) | {"tools": {"include": ["b"]}},
        "down": {"url": f"http://127.0.0.1:{held_port()}/mcp", "required": True},
        "missing": {"command": "no-such-program"},
        "off": {"command": "x", "enabled": False},
    }
    write_config(clients=clients)
    report = output_of("check", "--json", code=1)
    assert {name: each["state"] for name, each in report.items()} == {
        "good": "ok",
        "typo": "failed",
        "down": "failed",
        "missing": "failed",
        "off": "disabled",
    }
    assert (report["good"]["protocol"], report["good"]["tools"]) == ("2025-11-25", 1)
    assert "Fix: Install it" in output_of("check", code=1)
    assert output_of("tools", code=1).startswith("good_a\t")
    write_config(clients={"good": clients["good"]})
    assert output_of("check").startswith("good\tok\t2025-11-25\tscripted 1\t1\t")


def test_config_masks_and_explains():
    write_config(
        clients={"r": {"url": "https://example.com/mcp?key=hunter2", "headers": {"X-Key": "hunter2"}}}
    )
    write_config("mcp.prod.yaml", clients={"r": {"timeout": "2m"}})
    shown = output_of("config", "--profile", "prod", "--json")
    assert {"transport": "http", "enabled": True, "timeout": 120}.items() <= shown["clients"]["r"].items()
    explained = output_of("config", "--explain", env=os.environ | {"DI_MCP_CLIENTS__R__REQUIRED": "1"})
    assert "clients.r.required\ttrue\tDI_MCP_CLIENTS__R__REQUIRED" in explained
    assert "mcp.yaml:1\tDI_MCP_CLIENTS__R__URL" in explained
    assert "hunter2" not in explained + json.dumps(shown)


def test_config_explains_the_source_that_a_subclass_adds():
    write_config(clients={"r": {"url": "https://example.com/mcp"}})
    Path("app.py").write_text(
        "from di_mcp import MCPSettings\n"
        "def vault(): return {'clients': {'r': {'auth': {'bearer': 'hunter2'}}}}\n"
        "class Settings(MCPSettings):\n"
        "    settings_customise_sources = staticmethod(lambda cls, **usual: (vault, *usual.values()))\n"
    )
    explained = output_of("config", "--explain", "--settings", "app:Settings")
    assert "clients.r.auth.bearer\t***\tvault\t" in explained
    for name, message in (("app:vault", "not a subclass of MCPSettings"), ("app:Missing", "cannot import")):
        done = cli("config", "--settings", name)
        assert (done.returncode, message in done.stderr) == (2, True)


def test_with_no_config_init_is_suggested_and_writes_one_that_works():
    assert "di-mcp init" in cli("tools").stderr
    write_config(".mcp.json", mcpServers={"theirs": stdio(tools=["a"])})
    assert "Found .mcp.json" in output_of("init")
    assert output_of("call", "demo_greet", "name=you") == "Hello, you!\n"
    assert json.loads(output_of("schema")) == json.loads(Path("mcp.schema.json").read_text())
    output_of("init", code=2)
    output_of("init", "--import", "--force")
    assert output_of("call", "theirs_a") == "a\n"


def test_resources_and_prompts():
    nothing = {"resources/list": {"resources": []}, "resources/templates/list": {}, "prompts/list": {}}
    write_config(clients={"s": stdio(), "empty": stdio(results=nothing)})
    assert output_of("resources") == "note://one\ts\tone\ttext/plain\nnote://{id}\ts\tnotes\t\n"
    assert output_of("resources", "s", "--json")["resources"] == [
        {"uri": "note://one", "name": "one", "mimeType": "text/plain", "client": "s"}
    ]
    assert output_of("read", "note://one") == "Text of note://one"
    assert output_of("read", "s", "note://bin") == "\x00\x01\x02"
    output_of("read", "note://unlisted", code=2)
    assert output_of("prompts", "--json")["prompts"][0]["name"] == "greet"
    assert output_of("prompt", "greet", "who=all") == "user: Greet all\n"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["tools"], ["Starting s", "Description", "[red]A\\x1b[2J"]),
        (["call", "s_report"], ["s_report", "step 2", "100%", "reported"]),
    ],
)
@pytest.mark.posix
def test_a_terminal_gets_tables_and_live_status(args, words):
    tools = ["report", tool("typed", description="[red]A\x1b[2J")]
    write_config(clients={"s": stdio(tools=tools, wait_for_file="go")})
    ours, theirs = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [sys.executable, "-m", "di_mcp", *args], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ):
        os.close(theirs)
        screen = b""
        with (
            os.fdopen(ours, "rb", buffering=0) as terminal,
            suppress(OSError),
        ):  # Linux ends a terminal with EIO.
            while chunk := terminal.read(4096):
                screen += chunk
                if words[0].encode() in screen:
                    Path("go").touch()
    assert [word for word in words if word not in screen.decode()] == []
    assert b"\x1b[2J" not in screen
