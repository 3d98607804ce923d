"""`invalidate`."""

import asyncio

from di_mcp.cli import output
from di_mcp.cli.options import OnlyClient, Target
from di_mcp.errors import ConfigError, UnknownNameError, did_you_mean, list_names


def invalidate(
    target: Target,
    client: OnlyClient = None,
) -> None:
    """Drop the tool cache of every worker, through Redis."""
    settings = target.settings()
    if not settings.redis_url:
        raise ConfigError("There is no way to reach the workers.", fix="Set `redis_url`, for them and here.")
    if client is not None and client not in settings.clients:
        hint = did_you_mean(client, settings.clients)
        raise UnknownNameError(
            f"There is no client {client!r}.{hint} The clients are: {list_names(settings.clients)}."
        )
    from di_mcp.container.bus import TOOLS_CHANGED, Bus

    bus = Bus(settings.redis_url.get_secret_value())
    heard = asyncio.run(bus.publish(TOOLS_CHANGED, {"clients": None if client is None else [client]}))
    output.text(f"Told {heard} {'process' if heard == 1 else 'processes'}.")
