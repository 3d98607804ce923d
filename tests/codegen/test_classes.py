import ast
import inspect
import sys
from pathlib import Path

import pytest
from dependency_injector import containers, providers

import di_mcp
from di_mcp import (
    ConnectError,
    MCPContainer,
    MCPSettings,
    RequestTimeoutError,
    ToolError,
    ToolNotFoundError,
    ToolResult,
    UsageError,
)
from tests.codegen.shop import ODD_KEYS, TOOLS
from tests.codegen.support import assert_mypy_accepts, generate, methods
from tests.support.helpers import stdio, write_config

SHOP = stdio(tools=TOOLS) | {"meta": {"forward": ["tenant"]}}
LINES = [{"sku": "tea", "count": 2}]
ODD_ARGUMENTS = [
    "self_",
    "class_",
    "a_b_3",
    "a_b",
    "a_b_2",
    "init__",
    "context_2",
    "context",
    "timeout",
    "meta",
]
ODD_ARGUMENTS += ["file_2", "file", "n_2fa", "n_", "str", "list", "json", "model_config", "register", "größe"]
ODD_ARGUMENTS += ["UNSET_"]


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    others = {name: stdio(tools=["echo"]) for name in ("sync_shop", "my-shop", "my_shop")}
    return generate(tmp_path_factory.mktemp("typed"), {"shop": SHOP, "bare": stdio(tools=[]), **others})


@pytest.fixture
def shop(typed, make):
    return typed.SyncShopTools(make({"shop": SHOP}).sync_tools())


@pytest.mark.anyio
async def test_the_async_class_is_injectable(typed):
    class App(containers.DeclarativeContainer):
        mcp = providers.Container(MCPContainer, settings=MCPSettings(clients={"shop": SHOP}))
        shop = providers.Factory(typed.ShopTools, mcp.tools)

    app = App()
    try:
        assert (await app.shop().order(lines=LINES, speed="fast")).lines[0].sku == "tea"
        assert (await app.shop().meta(_context={"tenant": "a"}, _meta={"b": 1})).data == {
            "tenant": "a",
            "b": 1,
        }
        with pytest.raises(RequestTimeoutError):
            await app.shop().hang(_timeout=0.05)
    finally:
        app.shutdown_resources()


def test_only_given_arguments_are_sent(typed, shop):
    result = shop.place_order(lines=LINES, speed="slow", gift=typed.UNSET)
    assert isinstance(result, ToolResult)
    assert (result.text, result.data) == ("place-order", {"lines": LINES, "speed": "slow"})
    assert shop.place_order(lines=[], speed="slow", note=None).data["note"] is None
    assert shop.free(_extra={"a": 1}).data == {"a": 1}


def test_context_meta_and_timeout_reach_the_call(shop):
    assert shop.meta(_context={"tenant": "a", "private": "b"}, _meta={"c": 1}).data == {"tenant": "a", "c": 1}
    with pytest.raises(RequestTimeoutError):
        shop.hang(_timeout=0.05)
    with pytest.raises(ToolError, match="It went wrong"):
        shop.fail()


def test_the_docstring_has_descriptions_and_defaults(typed):
    assert inspect.getdoc(typed.ShopTools.place_order) == (
        "Place an order.\n\nIt ships soon.\n\nArgs:\n    speed: How soon.\n    gift: (default: false)"
    )


def test_results_have_attributes(shop):
    order = shop.order(lines=[{"sku": "tea", "new": 1}], speed="fast", ship_to={"zip-code": "1", "class": 2})
    assert (order.ship_to.zip_code, order.ship_to.class_, order.note) == ("1", 2, None)
    assert order.lines[0].model_extra == {"new": 1}
    assert shop.tree(root={"children": [{"children": [{"leaf": 7}]}]}).root.children[0].children[0].leaf == 7
    assert shop.merged(a="x", b=1).model_dump() == {"a": "x", "b": 1}
    assert shop.either(kind="a", x=1).x == 1
    assert shop.raw(result={"content": [], "structuredContent": LINES})[0].count == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [([{"sku": "a", "count": "private"}], r"\$\.0\.count: .*integer"), (None, "no structured content")],
)
def test_a_result_that_does_not_fit_is_kept_in_the_error(shop, content, cause):
    with pytest.raises(ToolError, match=f"'shop': the tool 'raw' ran.*{cause}") as caught:
        shop.raw(result={"content": [{"type": "text", "text": "kept"}], "structuredContent": content})
    assert (caught.value.result.text, caught.value.result.data) == ("kept", content)
    assert "private" not in str(caught.value)
    assert caught.value.__context__ is None


def test_odd_names_are_mapped_back(shop):
    arguments = dict(zip(ODD_ARGUMENTS, ODD_KEYS, strict=True))
    wire = {key: key for key in ODD_KEYS}
    assert shop.odd_wire(**arguments).data == wire
    result = shop.odd(**arguments)
    assert result.model_dump(exclude_unset=True) == wire
    assert (result.class_, result.json_, result.list, result.n_) == ("class", "json", "list", "")
    expected = {"list": "list", "import_": "import", "init__": "__init__", "call": "_call"}
    expected |= {"get_x": "get_x", "get_x_2": "get.x", "ToolResult_": "ToolResult"}
    assert {name: getattr(shop, name)().text for name in expected} == expected


def test_clients_with_like_names_get_a_class_each(typed, make):
    classes = {"my-shop": "SyncMyShopTools", "my_shop": "SyncMyShop2Tools", "sync_shop": "SyncSyncShop2Tools"}
    for client, name in classes.items():
        provider = make({client: stdio(tools=["echo"])}).sync_tools()
        assert getattr(typed, name)(provider).echo(_extra={"text": client}).text == client
    assert methods(typed.BareTools) == {}


def test_odd_schemas_still_work(shop):
    given = {"anything": [1], "nested": [["a"]], "again": {"maybe": None}, "mixed": 2**70, "pair": ["a", 1]}
    assert shop.schemas(**given).model_dump(exclude_unset=True) == given
    assert "never" not in inspect.signature(shop.schemas).parameters
    assert shop.deep(next={"next": {}}).next.next.next is None


def test_a_deployment_may_change_the_exposed_names(typed, make, monkeypatch):
    write_config(
        clients={"other": stdio(tools=["list"], results={"tools/call": {"content": []}}), "shop": SHOP}
    )
    monkeypatch.setenv("DI_MCP_CLIENTS__SHOP__TOOLS__PREFIX", "store")
    monkeypatch.setenv("DI_MCP_CLIENTS__OTHER__TOOLS__PREFIX", "shop")
    provider = make(settings=MCPSettings.load()).sync_tools()
    assert provider.call("shop_list").text == ""
    assert typed.SyncShopTools(provider).list().text == "list"


def test_errors_name_the_cause(typed, make):
    filtered = make({"shop": SHOP | {"tools": {"exclude": ["list"]}}})
    with pytest.raises(ToolNotFoundError, match=r"'shop'.*'list'"):
        typed.SyncShopTools(filtered.sync_tools()).list()
    with pytest.raises(ConnectError, match="no-such-program"):
        typed.SyncShopTools(make({"shop": {"command": "no-such-program"}}).sync_tools()).list()
    with pytest.raises(UsageError, match="`sync_tools`"):
        typed.SyncShopTools(filtered.tools())
    with pytest.raises(UsageError, match="`tools`"):
        typed.ShopTools(filtered.sync_tools())


def test_the_file_imports_only_what_will_stay(typed):
    source = Path(typed.__file__).read_text(encoding="utf-8")
    imported = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for alias in node.names:
                imported.setdefault(getattr(node, "module", alias.name), set()).add(alias.name)
    foreign = {module for module in imported if module.partition(".")[0] not in sys.stdlib_module_names}
    assert foreign == {"di_mcp", "pydantic", "typing_extensions"}
    assert imported["di_mcp"] <= set(di_mcp.__all__)


USE = """
from typing import assert_type

from di_mcp import ToolCallbackProvider, ToolResult
from typed import ShopTools, SyncShopTools


async def use(shop: ShopTools, sync: SyncShopTools, provider: ToolCallbackProvider) -> None:
    order = await shop.order(lines=[{"sku": "a"}], speed="fast", note=None, ship_to={"zip-code": "1"})
    assert_type(order.lines[0].count, int | None)
    assert_type(sync.list(_timeout=1), ToolResult)
    assert_type(sync.raw(result=1)[0].sku, str)
    assert_type(sync.schemas(maybe=None).counts, dict[str, int] | None)
    sync.tree(root={"children": [{"children": [{"leaf": 1}]}]})

    order.absent  # type: ignore[attr-defined]
    SyncShopTools(provider)  # type: ignore[arg-type]
    sync.order(lines=[])  # type: ignore[call-arg]
    sync.order(lines=[], speed="fast", colour=1)  # type: ignore[call-arg]
    sync.order(lines=[], speed="warp")  # type: ignore[arg-type]
    sync.order(lines=[], speed="fast", gift=None)  # type: ignore[arg-type]
    sync.order(lines=[{"sku": 1}], speed="fast")  # type: ignore[typeddict-item]
    sync.order(lines=[], speed="fast", ship_to={"zip": "1"})  # type: ignore[arg-type]
    sync.tree(root={"children": [{"leaf": "a"}]})  # type: ignore[typeddict-item]
    await shop.merged(a=1, b=1)  # type: ignore[arg-type]
"""


def test_mypy_accepts_the_file_and_rejects_wrong_arguments(typed):
    use = Path(typed.__file__).with_name("use.py")
    use.write_text(USE)
    assert_mypy_accepts(typed.__file__, use)
