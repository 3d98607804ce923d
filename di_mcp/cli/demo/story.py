"""The demo: each step does what it shows."""

import inspect
import os
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from dependency_injector import containers, providers
from rich.syntax import Syntax

from di_mcp.cli import output
from di_mcp.cli.options import Target
from di_mcp.config import MCPSettings
from di_mcp.container import MCPContainer
from di_mcp.tools.provider import SyncToolCallbackProvider

_CONFIG = """\
clients:
  demo:
    command: di-mcp
    args: [demo-server]
    env: {GREETING: Hello}
    meta: {forward: [tenant_id]}
"""
_TOOLSET = "toolsets:\n  everything: {search: true}\n"
_OVERRIDE = "DI_MCP_CLIENTS__DEMO__ENV__GREETING"


class Greeter:
    def __init__(self, tools: SyncToolCallbackProvider) -> None:
        self.tools = tools

    def greet(self, name: str, tenant: str) -> str:
        context = {"tenant_id": tenant, "session": "stays here"}
        return self.tools.call("demo_greet", {"name": name}, context=context).text


class App(containers.DeclarativeContainer):
    mcp = MCPContainer.nested()
    greeter = providers.Factory(Greeter, tools=mcp.sync_tools)


def demo(target: Target) -> None:
    """Show what di-mcp does, on a bundled server. It needs no network and no config."""
    if target != Target():
        output.note("The demo brings its own config. Try yours with `di-mcp check`.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mcp.yaml")
        path.write_text(_CONFIG + _TOOLSET)
        _step("1. Declare a client in a config file, mcp.yaml")
        _code(_CONFIG, "yaml")

        with _application(path) as app:
            _step("2. Inject its tools into a service")
            _code(inspect.getsource(Greeter) + "\n" + inspect.getsource(App), "python")
            with output.starting(app.mcp.clients().values(), app.mcp.events()):
                names = _tool_names(app)
            _result(f"The server runs as a subprocess, and the service sees: {names}")

            _step("3. Call a tool with metadata. Only the keys in meta.forward leave the process")
            _greet(app)

        _step("4. Override any key through the environment")
        _code(f"{_OVERRIDE}=Bonjour", "bash")
        with _application(path, **{_OVERRIDE: "Bonjour"}) as app:
            _greet(app)

            _step("5. The server adds a tool, and the tools_changed signal refreshes the cache")
            _grow(app)

            _step("6. With hundreds of tools, let the model search for the few that it needs")
            _search(app)
    _step("Next: `di-mcp init` writes a config, and `di-mcp tools` lists what it offers")


@contextmanager
def _application(path: Path, **variables: str) -> Iterator[App]:
    # The user's own DI_MCP_ variables are meant for their config, and would not fit this one.
    outer_environment = os.environ.copy()
    try:
        for name in [name for name in os.environ if name.upper().startswith("DI_MCP_")]:
            del os.environ[name]
        os.environ.update(variables)
        with chdir(path.parent):
            settings = MCPSettings.load(path)
    finally:
        os.environ.clear()
        os.environ.update(outer_environment)
    app = App()
    app.mcp.settings.override(settings)
    try:
        yield app
    finally:
        app.shutdown_resources()


def _greet(app: App) -> None:
    _code('app.greeter().greet("world", tenant="acme")', "python")
    _result(app.greeter().greet("world", tenant="acme"))


def _grow(app: App) -> None:
    tools, heard = app.greeter().tools, list[str]()
    _result(f"Before: {_tool_names(app)}")
    with app.mcp.events().tools_changed.connected_to(heard.append):
        _code('tools.call("demo_learn")', "python")
        _result(tools.call("demo_learn").text)
    _result(f"tools_changed was sent for: {', '.join(heard)}")
    _result(f"After: {_tool_names(app)}")
    _code('tools.call("demo_multiply", {"a": 6, "b": 7})', "python")
    _result(tools.call("demo_multiply", {"a": 6, "b": 7}).text)


def _search(app: App) -> None:
    _code(_TOOLSET, "yaml")
    tools = app.mcp.sync_toolsets()["everything"]
    _result(f"The model is offered only: {', '.join(each.name for each in tools.get_tool_callbacks())}")
    _code('tools.call("search_tools", {"query": "adding numbers"})', "python")
    best = tools.call("search_tools", {"query": "adding numbers"}).data["tools"][0]
    _result(f"Best: {best['name']}. {best['description']}")
    _code(f'tools.call("call_tool", {{"name": "{best["name"]}", "arguments": {{"a": 2, "b": 3}}}})', "python")
    _result(tools.call("call_tool", {"name": best["name"], "arguments": {"a": 2, "b": 3}}).text)


def _tool_names(app: App) -> str:
    return ", ".join(callback.name for callback in app.greeter().tools.get_tool_callbacks())


def _step(title: str) -> None:
    output.text(f"\n{title}", "bold cyan")


def _code(source: str, language: str) -> None:
    indented = "\n".join(f"   {line}".rstrip() for line in source.splitlines())
    if output.out.is_terminal:
        output.out.print(Syntax(indented, language, theme="ansi_dark", word_wrap=True), soft_wrap=False)
    else:
        output.text(indented)


def _result(text: str) -> None:
    output.text(f"   -> {text}", "green")
