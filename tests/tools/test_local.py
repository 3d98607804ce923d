"""Plain functions as tools."""

import asyncio
import datetime
import functools
import threading
from typing import Annotated, Literal

import mcp_types
import pytest
from dependency_injector.wiring import Provide
from pydantic import BaseModel, Field

import di_mcp
from di_mcp import LocalTool, SyncToolCallbackProvider, ToolCallbackProvider, current_context
from tests.support.helpers import names, stdio


class Item(BaseModel):
    sku: str


def order(
    item: Item,
    count: Annotated[int, Field(gt=0)] = 1,
    /,
    *,
    schema: Literal["a", "b"] = "a",
    day: datetime.date | None = None,
):
    """Order an item.

    It ships the next day.

    Args:
        item: What to order.
        count: How many.
    """
    return {"sku": item.sku, "count": count, "schema": schema, "day": day}


async def whoami() -> str:
    return current_context()["user"]


def local(*functions):
    return SyncToolCallbackProvider(local_tools=functions)


def test_the_schema_comes_from_the_signature_and_the_docstring():
    (callback,) = local(order).get_tool_callbacks()
    schema = callback.input_schema
    assert (callback.name, callback.client_name, callback.description) == (
        "order",
        "local",
        "Order an item.\n\nIt ships the next day.",
    )
    assert (list(schema["properties"]), schema["required"]) == (["item", "count", "schema", "day"], ["item"])
    assert schema["properties"]["count"] == {
        "type": "integer",
        "default": 1,
        "exclusiveMinimum": 0,
        "description": "How many.",
    }
    assert callback.call({"item": {"sku": "x"}, "day": "2026-01-02"}).data == {
        "sku": "x",
        "count": 1,
        "schema": "a",
        "day": "2026-01-02",
    }


def test_wrong_arguments_are_listed():
    with pytest.raises(di_mcp.ToolArgumentsError, match=r"- item: Field required\n- count: .*\n- extra: "):
        local(order).call("order", {"count": 0, "extra": 1})


def test_what_a_partial_binds_cannot_be_overridden():
    def read(path: str, root: str):
        return f"{root}/{path}"

    tools = local(functools.partial(read, root="/safe"))
    assert tools.call("read", {"path": "a"}).text == "/safe/a"
    with pytest.raises(di_mcp.ToolArgumentsError):
        tools.call("read", {"path": "a", "root": "/"})


@pytest.mark.parametrize(
    ("value", "text", "data"),
    [
        (None, "", None),
        ("a", "a", None),
        (5, "5", 5),
        (Item(sku="é"), '{"sku": "é"}', {"sku": "é"}),
        ([mcp_types.ImageContent(data="AA==", mime_type="image/png")], "[image: image/png]", None),
    ],
)
def test_return_values(value, text, data):
    result = local(LocalTool(lambda: value, name="f")).call("f")
    assert (result.text, result.data) == (text, data)


def test_an_exception_is_a_failed_tool():
    with pytest.raises(di_mcp.ToolError, match="ZeroDivisionError") as caught:
        local(LocalTool(lambda: 1 / 0, name="f")).call("f")
    assert caught.value.result.is_error


def test_they_mix_with_servers_tools_and_toolsets(make):
    toolsets = {"mine": {"clients": ["local"]}, "theirs": {"clients": ["s"]}, "safe": {"read_only": True}}
    container = make({"s": stdio(tools=["a"])}, toolsets=toolsets)
    container.local_tools.override([order, LocalTool(whoami, read_only=True)])
    assert names(container.sync_tools()) == ["s_a", "order", "whoami"]
    assert [names(each) for each in container.sync_toolsets().values()] == [
        ["order", "whoami"],
        ["s_a"],
        ["whoami"],
    ]
    assert container.sync_tools().call("whoami", context={"user": "u"}).text == "u"


@pytest.mark.anyio
async def test_a_sync_function_does_not_block_the_loop_and_has_a_deadline():
    gate = threading.Event()
    tools = ToolCallbackProvider(local_tools=[LocalTool(lambda: gate.wait(30), name="wait")])
    call = asyncio.create_task(tools.call("wait"))
    with pytest.raises(di_mcp.RequestTimeoutError):
        await tools.call("wait", timeout=0.01)
    gate.set()
    assert (await call).data is True


def test_unusable_functions_are_refused():
    def opaque(lock: threading.Thread):
        raise AssertionError

    with pytest.raises(di_mcp.ConfigError, match="'opaque' has no JSON schema"):
        local(opaque)
    with pytest.raises(di_mcp.DuplicateToolNameError, match="'order'"):
        local(order, order)


def test_injected_parameters_are_not_offered_to_the_model():
    def look(query: str, typed: Annotated[str, Provide["key"]], key: str = Provide["key"]):
        raise AssertionError

    (callback,) = local(look).get_tool_callbacks()
    assert list(callback.input_schema["properties"]) == ["query"]
