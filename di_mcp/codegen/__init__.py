"""Writes a module of typed classes for pinned tools. docs/typed-classes.md describes what comes out."""

from importlib.resources import files
from pathlib import Path

from di_mcp.codegen.definitions import Block, Method
from di_mcp.codegen.source_text import Names, class_names, docstring, indented, literal, member_names
from di_mcp.errors import UsageError
from di_mcp.files import write_atomically
from di_mcp.tools.lock.file import Entry, Pins

# Users keep files that begin with this line, so it can never change.
_MARK = "# Written by `di-mcp generate`. Do not edit."
# A formatter's changes would make `--check` call the file stale.
_HEAD = f'''{_MARK}
# fmt: off
# ruff: noqa
# isort: skip_file
"""Typed classes for the tools of MCP servers."""'''


def is_current(path: Path, source: str) -> bool:
    """Tell whether the file holds exactly this source."""
    return _read(path) == source


def refuse_foreign_file(path: Path) -> None:
    """Raise UsageError if the path is a folder, or a file that `di-mcp generate` did not write."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder.", fix=f"Name a file: --output {path / 'mcp_tools.py'}")
    if path.exists() and not _read(path).startswith(_MARK):
        raise UsageError(
            f"{path} was not written by `di-mcp generate`, so it is left alone.",
            fix="Name another file with --output, or delete this one.",
        )


def write_module(path: Path, source: str) -> None:
    """Replace the file in one step, so that a reloading server never imports half of it."""
    refuse_foreign_file(path)
    if is_current(path, source):
        return
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, source)
    except OSError as error:
        raise _unusable(path, "written", error) from None


def _read(path: Path) -> str:
    """Return the text, whichever line ends a checkout gave it, or "" if there is no such file."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError as error:
        raise _unusable(path, "read", error) from None


def _unusable(path: Path, verb: str, error: OSError) -> UsageError:
    return UsageError(f"{path} cannot be {verb}: {error.strerror}.", fix="Name another file with --output.")


def render_module(pins: Pins) -> str:
    """Return the module's source. The order of `pins` and the tools' exposed names do not affect it."""
    names = Names(pins)
    # Shortest first, so that `shop` keeps SyncShopTools beside a client named `sync_shop`.
    stems = {client: names.new_client(client) for client in sorted(sorted(pins), key=len)}
    blocks = [
        block for client in sorted(pins) for block in _client(client, pins[client], stems[client], names)
    ]
    prelude = files("di_mcp.codegen").joinpath("prelude.py").read_text(encoding="utf-8")
    _, _, after_docstring = prelude.split('"""', 2)
    return "\n\n\n".join([_HEAD + after_docstring.rstrip(), *map("\n".join, blocks)]) + "\n"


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
