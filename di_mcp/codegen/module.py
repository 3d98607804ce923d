"""Puts the generated module together."""

from importlib.resources import files

from di_mcp.codegen.classes import Block
from di_mcp.codegen.file import MARK
from di_mcp.codegen.methods import Method
from di_mcp.codegen.names import Names, class_names, member_names
from di_mcp.codegen.text import docstring, indented, literal
from di_mcp.tools.lock.file import Entry, Pins

# A formatter's changes would make `--check` call the file stale.
_HEAD = f'''{MARK}
# fmt: off
# ruff: noqa
# isort: skip_file
"""Typed classes for the tools of MCP servers."""'''


def render_module(pins: Pins) -> str:
    """Return the source. It depends on no order in `pins`, and on no exposed name."""
    names = Names(pins)
    # Shortest first, so that `shop` keeps SyncShopTools beside a client named `sync_shop`.
    stems = {client: names.new_client(client) for client in sorted(sorted(pins), key=len)}
    blocks = [
        block for client in sorted(pins) for block in _client(client, pins[client], stems[client], names)
    ]
    return "\n\n\n".join([_HEAD + _prelude(), *map("\n".join, blocks)]) + "\n"


def _prelude() -> str:
    source = files("di_mcp.codegen").joinpath("prelude.py").read_text(encoding="utf-8")
    _, _, after_docstring = source.split('"""', 2)
    return after_docstring.rstrip()


def _client(client: str, tools: dict[str, Entry], stem: str, names: Names) -> list[Block]:
    method_names = member_names(tools)
    methods = [
        Method(method_names[tool], tool, tools[tool], f"{stem} {tool}", names) for tool in sorted(tools)
    ]
    async_name, sync_name = class_names(stem)
    return [
        *(block for method in methods for block in method.types),
        _class(async_name, client, methods, is_async=True),
        _class(sync_name, client, methods, is_async=False),
    ]


def _class(name: str, client: str, methods: list[Method], *, is_async: bool) -> Block:
    base, provider = ("_Async", "ToolCallbackProvider") if is_async else ("_Sync", "SyncToolCallbackProvider")
    body = [
        *docstring(f"The tools of the client `{client}`, called through a `{provider}`."),
        "",
        f"_client = {literal(client)}",
    ]
    for method in methods:
        body += ["", *method.render(is_async=is_async)]
    return [f"class {name}({base}):", *indented(body)]
