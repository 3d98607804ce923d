"""What is known of one client after a lookup, and how that is put to someone who is not the operator."""

import re
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from di_mcp.config import oauth_of
from di_mcp.errors import (
    AuthError,
    ConfigError,
    ConnectError,
    ContextError,
    DuplicateToolNameError,
    ExchangeError,
    LockError,
    LoginRequiredError,
    MCPError,
    RateLimitedError,
    TokenStoreError,
)
from di_mcp.tools.exposure import ExposedTool, ExposedTools
from di_mcp.tools.index import NO_TOOLS
from di_mcp.tools.sources import ToolSource
from di_mcp.tools.tenants import LOOKUP_FAILURE

State = Literal["ready", "needs_login", "needs_credentials", "disabled", "failed"]

_TELL_OPERATOR = "Tell the operator of this service, whose log has the cause."
# What anyone may know of a failure of the operator's. The first type that fits counts.
_FOR_ANYONE: dict[type[Exception], tuple[str, str]] = {
    TokenStoreError: ("The stored logins cannot be used.", _TELL_OPERATOR),
    AuthError: ("The credentials for this server were not accepted.", _TELL_OPERATOR),
    RateLimitedError: ("The server has had too many requests.", "Try again later."),
    TimeoutError: ("The server did not answer in time.", "Check that it is running, or try again later."),
    ConnectError: ("The server cannot be reached.", _TELL_OPERATOR),
    LockError: ("Some of the server's tools have changed, and await a review.", _TELL_OPERATOR),
    ConfigError: ("The settings for this server cannot be used.", _TELL_OPERATOR),
    MCPError: ("The server's tools cannot be listed.", _TELL_OPERATOR),
}
_FOR_EXCHANGES = {
    "user_token": ("Your sign-in was not accepted for this server.", "Sign in again."),
    "provider": ("The sign-in service is unavailable.", "Try again later."),
    "settings": _FOR_ANYONE[ConfigError],
}


class ToolStatus(BaseModel):
    """One tool of a `ConnectionStatus`.

    Attributes:
        name: The exposed name.
        original_name: The server's name for it, which `tools.include` and `tools.exclude` take.
        hidden_by: The rule that hides it, such as "tools.exclude: delete_*", or None.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    original_name: str
    description: str
    needs_approval: bool
    hidden_by: str | None = None


class ConnectionStatus(BaseModel):
    """One client as one caller finds it. It is fit to be a response body.

    For a client of the operator's it holds no address, path or output of the server.

    Attributes:
        state: `needs_login` means that OAuth is on offer, and `needs_credentials` that a key is missing
            or was refused.
        is_tenants_own: Whether the caller's tenant defined it.
        server: The name and version that the server gave.
        tools: Those that were last listed, even if the server fails now.
        reason: What is wrong. A `ready` client has one if some of its tools are withheld or absent.
        fix: What to do about it.
    """

    model_config = ConfigDict(frozen=True)

    state: State
    is_tenants_own: bool
    server: str | None = None
    tools: list[ToolStatus] = []
    reason: str | None = None
    fix: str | None = None


class Finding(NamedTuple):
    """One client after a lookup, with its errors whole.

    Attributes:
        source: None if the client is disabled, or its definition cannot be used.
        failure: Why its tools could not be listed.
        clash: Another source exposes one of its tools' names.
        seconds: From the start of the lookup until its tools had come.
        has_key: It sends credentials that no person's login gives.
    """

    name: str
    is_tenants_own: bool
    source: ToolSource | None = None
    exposed: ExposedTools = NO_TOOLS
    failure: MCPError | None = None
    clash: MCPError | None = None
    seconds: float = 0.0
    has_key: bool = False

    @property
    def is_local(self) -> bool:
        return self.source is not None and self.source.settings is None

    @property
    def is_disabled(self) -> bool:
        return self.source is None and self.failure is None

    @property
    def problem(self) -> MCPError | None:
        return self.failure or self.exposed.absent or self.exposed.withheld or self.clash

    @property
    def server(self) -> str | None:
        info = self.exposed.info and self.exposed.info.server_info
        return f"{info.name} {info.version}".strip() if info else None

    def status(self, *, hidden: bool) -> ConnectionStatus:
        tools = [_tool_status(tool, None) for tool in self.exposed.tools]
        tools += [_tool_status(tool, rule) for tool, rule in self.exposed.hidden if hidden]
        state = self._state()
        reason, fix = self._explain(self.problem, state) if self.problem else (None, None)
        return ConnectionStatus(
            state=state,
            is_tenants_own=self.is_tenants_own,
            server=self.server,
            tools=tools,
            reason=reason,
            fix=fix,
        )

    def _state(self) -> State:
        failure = self.failure
        if self.is_disabled:
            return "disabled"
        if isinstance(failure, LoginRequiredError):
            return "needs_login"
        if isinstance(failure, ExchangeError):
            return "needs_credentials" if failure.fault == "user_token" else "failed"
        if isinstance(failure, AuthError) and failure.status in (401, 403):
            return "needs_login" if failure.offers_oauth and not self.has_key else "needs_credentials"
        is_unusable = self.clash or (self.exposed.withheld and not self.exposed.tools)
        return "failed" if failure or is_unusable else "ready"

    def _explain(self, problem: MCPError, state: State) -> tuple[str, str | None]:
        if isinstance(problem, ExchangeError):
            return _FOR_EXCHANGES[problem.fault]
        if self.is_tenants_own and self.name == LOOKUP_FAILURE:
            return "Your own servers could not be looked up.", _TELL_OPERATOR
        if state == "needs_login":
            return "This server needs a login.", self._how_to_log_in()
        reason, fix = next(words for kind, words in _FOR_ANYONE.items() if isinstance(problem, kind))
        if isinstance(problem, ContextError) or (self.is_tenants_own and self._is_tenants_affair(problem)):
            # Only a plain word gets a capital, and never a key or an address.
            reason = re.sub("^[a-z]+ ", lambda word: word[0].capitalize(), problem.reason)
            # A timeout's own fix names settings that only the operator has.
            fix = fix if isinstance(problem, TimeoutError) else problem.fix or "Check the server's own log."
        if state == "needs_credentials" and self.is_tenants_own:
            fix = "Give it a key that the server accepts, in `auth.bearer` or `headers`."
        return reason, fix

    def _how_to_log_in(self) -> str:
        settings = self.source and self.source.settings
        if (oauth := settings and oauth_of(settings)) and (oauth.per or self.is_tenants_own):
            return "Connect an account."
        return (
            "Save it with `auth: oauth`, and connect an account." if self.is_tenants_own else _TELL_OPERATOR
        )

    def _is_tenants_affair(self, problem: MCPError) -> bool:
        """The other errors of a tenant's client come from the operator's settings, store or code."""
        if (
            self.source is None
            or problem is self.exposed.absent
            or isinstance(problem, DuplicateToolNameError)
        ):
            return True
        return type(problem) is not MCPError and not isinstance(problem, ConfigError | TokenStoreError)


def _tool_status(tool: ExposedTool, rule: str | None) -> ToolStatus:
    return ToolStatus(
        name=tool.name,
        original_name=tool.original_name,
        description=tool.description,
        needs_approval=tool.needs_approval,
        hidden_by=rule,
    )
