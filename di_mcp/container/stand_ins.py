"""The seam for `di_mcp.testing`: transports that replace clients' servers."""

from collections.abc import Callable, Collection

from di_mcp.client.scope import StandIn
from di_mcp.errors import UnknownNameError, did_you_mean, list_names


class StandIns:
    """Apart from the hub, so that adding one does not build it and freeze the policies.

    Attributes:
        on_add: Set by the hub once it exists. It gets each later stand-in first, and may refuse it.
    """

    def __init__(self) -> None:
        self.by_client: dict[str, StandIn] = {}
        self.on_add: Callable[[str, StandIn], None] | None = None

    def add(self, client: str, stand_in: StandIn) -> None:
        if self.on_add is not None:
            self.on_add(client, stand_in)
        self.by_client[client] = stand_in


def check_configured(name: str, clients: Collection[str]) -> None:
    """A misspelt name would leave the test talking to the real server."""
    if name not in clients:
        raise UnknownNameError(
            f"There is no client {name!r} for the fake to replace.{did_you_mean(name, clients)}",
            fix=f"Use one of: {list_names(clients)}.",
        )
