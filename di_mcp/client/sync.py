"""The blocking client."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack, overload

from pydantic import BaseModel

from di_mcp.client.client import ClientState, MCPClient
from di_mcp.client.handle import ClientHandle
from di_mcp.client.handlers import ConnectionInfo, Handlers
from di_mcp.client.spec import HTTPClientFactory
from di_mcp.client.streams import SyncEventStream
from di_mcp.config import ClientSettings
from di_mcp.config.keys import ClientKeys
from di_mcp.context import CallContext
from di_mcp.events import MCPEvents
from di_mcp.runtime import blocking, run_blocking


class SyncMCPClient:
    """The blocking twin of `MCPClient`, with the same methods. It also works inside a running loop.

    Args:
        client: The async client to share a connection with, or the name of a new one.
        *args: With a name as `client`, the settings.
        **kwargs: The keyword arguments of `MCPClient`.
    """

    @overload
    def __init__(self, client: MCPClient) -> None: ...

    @overload
    def __init__(
        self,
        client: str | None = None,
        settings: ClientSettings | None = None,
        *,
        name: str | None = None,
        events: MCPEvents | None = None,
        handlers: Handlers | None = None,
        http_client_factory: HTTPClientFactory | None = None,
        **keys: Unpack[ClientKeys],
    ) -> None: ...

    def __init__(self, client: MCPClient | str | None = None, *args: Any, **kwargs: Any) -> None:
        if not isinstance(client, MCPClient):
            client = MCPClient(*args, **kwargs) if client is None else MCPClient(client, *args, **kwargs)
        self.aio = client

    def __repr__(self) -> str:
        return repr(self.aio).replace("MCPClient", "SyncMCPClient", 1)

    @property
    def name(self) -> str:
        return self.aio.name

    @property
    def settings(self) -> ClientSettings:
        return self.aio.settings

    @property
    def events(self) -> MCPEvents:
        return self.aio.events

    @property
    def state(self) -> ClientState:
        return self.aio.state

    @property
    def is_alive(self) -> bool:
        return self.aio.is_alive

    @property
    def info(self) -> ConnectionInfo | None:
        return self.aio.info

    start = blocking(MCPClient.start)
    close = blocking(MCPClient.close)
    list_tools = blocking(MCPClient.list_tools)
    call_tool = blocking(MCPClient.call_tool)
    list_resources = blocking(MCPClient.list_resources)
    list_resource_templates = blocking(MCPClient.list_resource_templates)
    read_resource = blocking(MCPClient.read_resource)
    list_prompts = blocking(MCPClient.list_prompts)
    get_prompt = blocking(MCPClient.get_prompt)
    complete = blocking(MCPClient.complete)
    list_skills = blocking(MCPClient.list_skills)
    get_skill = blocking(MCPClient.get_skill)
    read_skill = blocking(MCPClient.read_skill)
    ping = blocking(MCPClient.ping)
    send = blocking(MCPClient.send)

    def listen(
        self, resources: Iterable[str] | str = (), *, context: CallContext | None = None
    ) -> SyncEventStream:
        """See `MCPClient.listen`. The stream is open when this returns."""
        return SyncEventStream(self.aio.listen(resources, context=context)).__enter__()

    def open_event_stream(
        self,
        request: Mapping[str, Any] | BaseModel | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        context: CallContext | None = None,
    ) -> SyncEventStream:
        """See `MCPClient.open_event_stream`. The stream is open when this returns."""
        return SyncEventStream(self.aio.open_event_stream(request, headers, context=context)).__enter__()

    def __enter__(self) -> Self:
        run_blocking(self.aio.__aenter__())
        return self

    def __exit__(self, *exc_info: object) -> None:
        run_blocking(self.aio.__aexit__())


def handle_of(client: object) -> ClientHandle | None:
    """Return None for anything but a real client, such as a mock that overrides one."""
    handle = getattr(getattr(client, "aio", client), "handle", None)
    return handle if isinstance(handle, ClientHandle) else None
