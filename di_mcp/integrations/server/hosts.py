"""Tells hosts apart, and puts a question to the host whose call caused it and to no other."""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

import mcp_types as types
from mcp import MCPError as RPCError
from mcp.server import ServerRequestContext
from mcp.server.request_state import authenticated_principal
from pydantic import SecretStr, ValidationError

from di_mcp.client import ConnectionInfo
from di_mcp.client.caller import context_text
from di_mcp.client.results import wire_form
from di_mcp.context import NAMES_A_REQUEST, CallContext
from di_mcp.errors import ContextError
from di_mcp.redaction import excerpt, redact_data

logger = logging.getLogger("di_mcp.integrations")

Request = ServerRequestContext[Any]
Question = types.ElicitRequestFormParams | types.ElicitRequestURLParams

ANSWER_TIMEOUT = 15 * 60.0
NO_ANSWER = types.ElicitResult(action="cancel")


class CallerId(NamedTuple):
    """A request's tenant, whom the SDK has authenticated, and the context values that can name a caller."""

    tenant: str
    principal: str | None
    values: frozenset[tuple[str, object]]


def caller_of(request: Request, context: CallContext, tenant_key: str) -> CallerId:
    # A request's id or a database session names no caller, since it differs each time.
    values = frozenset(
        (key, value)
        for key, value in context.items()
        if isinstance(value, str | int | UUID | SecretStr) and not NAMES_A_REQUEST.match(key)
    )
    return CallerId(tenant_text(context.get(tenant_key)), authenticated_principal(request), values)


def tenant_text(tenant: object) -> str:
    """Return "" for a value that names no tenant."""
    try:
        return context_text("tenant", tenant)
    except ContextError:
        return ""


class Host(ABC):
    """A host, as one of its calls reaches it.

    Attributes:
        request: The request that is waiting for the call's result.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self._loop = asyncio.get_running_loop()

    def can_ask(self, question: Question) -> bool:
        capabilities = self.request.session.client_capabilities
        if capabilities is None or (offered := capabilities.elicitation) is None:
            return False
        if question.mode == "url":
            return offered.url is not None
        return offered.form is not None or offered.url is None  # Naming neither means forms.

    async def ask(self, question: Question) -> types.ElicitResult:
        """Return the person's answer, or a cancellation if none comes. Any loop may call this."""
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                asking = asyncio.run_coroutine_threadsafe(self._ask(question), self._loop)
                return await asyncio.wrap_future(asking)
        except (RPCError, TimeoutError, ValidationError) as error:
            logger.warning("The host did not answer a question: %s", excerpt(repr(error)))
            return NO_ANSWER

    @abstractmethod
    async def _ask(self, question: Question) -> types.ElicitResult: ...


class HandshakeHost(Host):
    """Up to 2025-11-25, a question is a request of ours, sent on the call's own stream."""

    def can_ask(self, question: Question) -> bool:
        return self.request.session.can_send_request and super().can_ask(question)

    async def _ask(self, question: Question) -> types.ElicitResult:
        session, call = self.request.session, self.request.request_id
        if isinstance(question, types.ElicitRequestFormParams):
            return await session.elicit_form(question.message, question.requested_schema, call)
        name = question.elicitation_id or secrets.token_urlsafe()
        return await session.elicit_url(question.message, question.url, name, call)


# It says who is calling, as an application's variables may. So its name lacks the prefix of our own.
_host_of_call: ContextVar[Host | None] = ContextVar("served_host_of_call", default=None)


async def ask_host(info: ConnectionInfo, params: Question) -> types.ElicitResult:
    """An elicitation handler that passes a server's question on to the host whose call caused it.

    The answer is `cancel` if that host cannot ask, or if the question cannot be traced to a served call.

    Args:
        info: The client whose server asks.
        params: The question.
    """
    return await _pass_on(_host_of_call.get(), info, params)


class RunningCalls:
    """Notes whose calls are under way, for the elicitation handlers."""

    def __init__(self) -> None:
        self._clients: dict[Host, str] = {}

    @contextmanager
    def call(self, host: Host, client: str) -> Iterator[None]:
        token = _host_of_call.set(host)
        self._clients[host] = client
        try:
            yield
        finally:
            del self._clients[host]
            _host_of_call.reset(token)

    async def ask_only_host(self, info: ConnectionInfo, params: Question) -> types.ElicitResult:
        """Like `ask_host`, where all calls are one host's. Any call to the server can carry the question."""
        calling = (host for host, client in reversed(self._clients.copy().items()) if client == info.name)
        return await _pass_on(_host_of_call.get() or next(calling, None), info, params)


async def _pass_on(host: Host | None, info: ConnectionInfo, question: Question) -> types.ElicitResult:
    if host is not None and host.can_ask(question):
        # A handler runs in the scope of the asking connection's secrets.
        masked = redact_data(wire_form(question)) | {"_meta": None, "task": None}
        return await host.ask(question.model_validate(masked))
    reason = "the host cannot ask it" if host else "it cannot be traced to one host's call"
    logger.warning("Client %r: the server's question is cancelled, since %s", info.name, reason)
    return NO_ANSWER
