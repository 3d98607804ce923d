"""A Flask application. In this folder: gunicorn --preload --workers 2 app:app"""

from dependency_injector.wiring import Provide, inject
from flask import Flask

from di_mcp import MCPContainer, SyncToolCallbackProvider

app = Flask(__name__)


@app.get("/greetings/<name>")
@inject
def greeting(name: str, tools: SyncToolCallbackProvider = Provide[MCPContainer.sync_tools]) -> dict[str, str]:
    return {"greeting": tools.call("demo_greet", {"name": name}).text}


container = MCPContainer()
container.wire(modules=[__name__])
container.init_resources()  # Optional: with it, a required server that is broken stops the start.
