"""Opens every connection to the Redis of `redis_url`, which may be one server or any node of a cluster.

A cluster's node names the node that has a key, and the command is sent there. So each command may name only
one key. redis-py's client for clusters is not used, since it would have to be chosen in advance.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qs

from di_mcp.errors import ConfigError, MCPError
from di_mcp.extras import needs_extra

with needs_extra("redis", "`redis_url`"):
    import redis
    import redis.asyncio
    from redis.backoff import NoBackoff
    from redis.exceptions import AskError, NoPermissionError

TIMEOUT = 3.0
FAILURES = (redis.RedisError, OSError)
# A key that is being moved takes two.
_MAX_REDIRECTS = 3
_ASYNC_CONNECTIONS = 8
# redis-py takes these from a URL as text, and fails only when it uses them.
_NEED_OBJECTS = {"connection_class", "credential_provider", "redis_connect_func", "retry", "retry_on_error"}
_NO_SENTINEL = "di-mcp does not use Sentinel. Set `redis_url` to an address that leads to the primary."


def database_of(url: str) -> int:
    """Return the URL's database number. Raise a ConfigError if redis-py could not connect with the URL."""
    if "sentinel" in url.partition(":")[0].lower():
        raise ConfigError("redis_url names a Redis Sentinel.", fix=_NO_SENTINEL)
    if names := sorted(_NEED_OBJECTS.intersection(parse_qs(url.partition("?")[2]))):
        raise ConfigError(f"redis_url has the option {names[0]!r}, which no URL can set.", fix="Remove it.")
    try:
        for library in (redis, redis.asyncio):  # Neither connects yet.
            library.ConnectionPool(**_options(library, url)).make_connection()
    except TypeError as error:
        problem = f"has an option that redis-py lacks: {str(error).rpartition(' argument ')[2]}"
    except (ValueError, redis.RedisError) as error:  # Other texts may quote a piece of the password.
        problem = f"cannot be used: {error}" if str(error).startswith("Invalid") else "is no Redis URL."
    else:
        return int(_options(redis, url).get("db", 0))
    raise ConfigError(
        f"redis_url {problem}", fix="Write it as redis://host:6379/0, or with rediss:// for TLS."
    )


def fix_for(error: Exception) -> str:
    """Return what to do about a failure of Redis."""
    if "Sentinel" in str(error) or str(error).startswith("unknown command"):
        return f"Check that `redis_url` is no Sentinel's: {_NO_SENTINEL}"
    if isinstance(error, NoPermissionError):
        return "Give the Redis user the keys and channels `di-mcp:*`, and that command."
    return "Check `redis_url`."


@contextmanager
def connected(url: str, outage: type[MCPError], contents: str) -> Iterator[Any]:
    """Give a blocking connection for one use. A failure in the block is raised as an `outage`."""
    try:
        with _BlockingRedis(_options(redis, url)) as connection:
            yield connection
    except FAILURES as error:
        cause = str(error).partition(", with args")[0]  # Redis quotes the command, and so a token.
        raise outage(f"Redis, which keeps {contents}, cannot be used: {cause}", fix=fix_for(error)) from None


class _BlockingRedis(redis.Redis):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(connection_pool=redis.ConnectionPool(**options))
        self.auto_close_connection_pool = True
        self._options = options

    def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except AskError as redirect:
            reply: Any = redirect
        for _ in range(_MAX_REDIRECTS):
            if isinstance(reply, AskError):
                with _BlockingRedis(_at_node(self._options, reply)) as node:
                    reply = _asking(node, args, options).execute(raise_on_error=False)[1]
        return _unless_error(reply)


class AsyncRedis(redis.asyncio.Redis):
    """A few connections to each node, for one event loop. Close it with `aclose`."""

    def __init__(self, url: str, *, retries: int, node: AskError | None = None) -> None:
        options = _options(redis.asyncio, url, retries) | {"max_connections": _ASYNC_CONNECTIONS}
        pool = redis.asyncio.BlockingConnectionPool(**(_at_node(options, node) if node else options))
        super().__init__(connection_pool=pool)
        self._open_node = functools.partial(AsyncRedis, url, retries=retries)
        self._nodes: dict[tuple[str, int], AsyncRedis] = {}

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except AskError as redirect:
            reply: Any = redirect
        for _ in range(_MAX_REDIRECTS):
            if isinstance(reply, AskError):
                if (address := (reply.host, reply.port)) not in self._nodes:
                    self._nodes[address] = self._open_node(node=reply)
                reply = (await _asking(self._nodes[address], args, options).execute(raise_on_error=False))[1]
        return _unless_error(reply)

    async def check_is_no_sentinel(self) -> None:
        """A Sentinel lets anyone subscribe, so only publishing shows that nothing would ever arrive."""
        with suppress(NoPermissionError):
            await self.publish("di-mcp:hello", "")

    async def aclose(self, close_connection_pool: bool | None = None) -> None:  # noqa: FBT001
        for each in (self, *self._nodes.values()):
            await each.connection_pool.disconnect()


def _options(library: Any, url: str, retries: int = 0) -> dict[str, Any]:
    retry = library.retry.Retry(NoBackoff(), retries)
    ours = {"socket_connect_timeout": TIMEOUT, "socket_timeout": TIMEOUT, "retry": retry}
    return {**ours, **library.connection.parse_url(url), "decode_responses": False}


def _at_node(options: dict[str, Any], redirect: AskError) -> dict[str, Any]:
    return options | {"host": redirect.host or options["host"], "port": redirect.port}


def _asking(node: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return a pipeline of ASKING and the command. An error that it raises itself would quote a token."""
    return node.pipeline(transaction=False).execute_command("ASKING").execute_command(*args, **options)


def _unless_error(reply: Any) -> Any:
    if isinstance(reply, redis.RedisError):
        raise reply
    return reply
