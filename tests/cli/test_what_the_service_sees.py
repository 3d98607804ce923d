"""`--container`, `--settings` and `--trace`, and the commands that take one client or one tool."""

import json
from pathlib import Path

import pytest

from tests.serving.conftest import Command
from tests.support.helpers import cli, eventually, journal, stdio, write_config
from tests.support.server import tool

SERVICE = """
from dependency_injector import containers
from di_mcp import MCPContainer

class App(containers.DeclarativeContainer):
    mcp = MCPContainer.nested()

def create():
    app = App()
    app.mcp.tool_filter.override(lambda info, tool: tool.name != "echo")
    app.mcp.caller_filter.override(lambda info, tool, context: tool.name != "order" or "role" in context)
    app.mcp.tools()
    return app

app = create()
"""
NOISY = """
import logging.config
from service import app

print("starting up")
file = {"class": "logging.FileHandler", "filename": "service.log"}
logging.config.dictConfig({"version": 1, "handlers": {"file": file}, "root": {"handlers": ["file"]}})
"""
ORDER = {
    "type": "object",
    "required": ["lines"],
    "properties": {
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "description": "What to buy."},
        "speed": {"enum": ["slow", "fast"], "default": "slow"},
    },
    "$defs": {
        "line": {"type": "object", "properties": {"count": {"type": ["integer", "null"], "minimum": 1}}}
    },
}


@pytest.fixture(autouse=True)
def _service():
    Path("service.py").write_text(SERVICE)
    shop = stdio(tools=["echo", "count", tool("order", inputSchema=ORDER)]) | {"env": {"KEY": "the-real-key"}}
    write_config(clients={"shop": shop, "other": stdio(tools=["x"], journal="other.log")})


def printed(*args, code=0):
    done = cli(*args)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) if "--json" in args else done.stdout + done.stderr


@pytest.mark.parametrize("name", ["service:app", "service:app.mcp", "service:create"])
def test_the_containers_overrides_apply(name):
    listed = printed("tools", "shop", "--all", "--container", name, "--json")
    assert {each["name"]: each["hidden_by"] for each in listed} == {
        "shop_count": None,
        "shop_echo": "tool_filter",
        "shop_order": "caller_filter",
    }
    assert journal("other.log") == []


def test_the_lock_pins_every_callers_tools_of_the_container():
    printed("lock", "--container", "service:app")
    assert ('"order"' in Path("mcp.lock").read_text(), '"echo"' in Path("mcp.lock").read_text()) == (
        True,
        False,
    )


def test_a_container_that_cannot_be_used_is_explained():
    assert "is no MCPContainer" in printed("check", "--container", "service:containers", code=2)
    assert "its own settings" in printed("check", "--container", "service:app", "--profile", "x", code=2)


def test_any_command_loads_with_a_subclass():
    Path("own.py").write_text("import di_mcp\nclass Own(di_mcp.MCPSettings):\n    team: str = ''")
    write_config(clients={"shop": stdio()}, team="sales")
    assert "team" in printed("call", "shop_count", code=2)
    assert printed("call", "shop_count", "--settings", "own:Own") == "1\n"


def test_check_asks_only_the_client_that_is_named():
    assert list(printed("check", "shop", "--json")) == ["shop"]
    assert "Did you mean 'shop'?" in printed("check", "shoq", code=2)
    assert journal("other.log") == []


def test_one_tool_is_shown_with_its_arguments():
    assert printed("tools", "shop_order").splitlines() == [
        "shop_order is order of the client shop.",
        "",
        "The order tool.",
        "lines\tarray of object\trequired\tWhat to buy.",
        "lines[].count\tinteger | null\toptional\t(minimum 1)",
        'speed\t"slow" | "fast"\tdefault "slow"\t',
    ]
    assert "Did you mean 'shop_order'?" in printed("tools", "shop_ordr", code=2)


def test_trace_shows_the_masked_messages_apart_from_the_result():
    done = cli("call", "shop_echo", "text=say the-real-key", "--trace")
    assert done.stdout == "say ***\n"
    assert [line.count("say ***") for line in done.stderr.splitlines() if "tools/call" in line] == [1, 1]


def test_the_services_printing_and_logging_leave_the_commands_output_alone():
    Path("noisy.py").write_text(NOISY)
    done = cli("check", "shop", "--container", "noisy:app", "--json", "--trace")
    assert json.loads(done.stdout)["shop"]["state"] == "ok"
    assert (done.stderr.count("starting up"), done.stderr.count("-> tools/list")) == (1, 1)
    assert Path("service.log").read_text() == ""


def test_serve_keeps_the_containers_overrides_and_follows_its_config():
    write_config(clients={"shop": stdio(tools=["echo", "count"])}, watch=True)
    host = Command("--container", "service:app")

    def listed():
        return [each["name"] for each in host.ask("tools/list")["result"]["tools"]]

    with host.process:
        assert listed() == ["shop_count"]
        write_config("next.yaml", clients={"new": stdio(tools=["echo", "count"])}, watch=True).replace(
            "mcp.yaml"
        )
        eventually(lambda: listed() == ["new_count"])
