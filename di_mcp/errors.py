"""The exception tree. docs/errors.md lists it."""

import difflib
import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from di_mcp.redaction import printable, redact

if TYPE_CHECKING:
    from mcp_types import ElicitRequestParams

    from di_mcp.tool_result import ToolResult

_URL_ELICITATION_REQUIRED = -32042
# With these JSON-RPC codes, a server refuses a request before it starts on it.
_REFUSAL_CODES = frozenset(
    {-32700, -32600, -32601, -32602, -32020, -32021, -32022, _URL_ELICITATION_REQUIRED}
)
_MOST_COMPARED = 1000
_Error = TypeVar("_Error", bound="MCPError")

OUTCOME_UNKNOWN = "The outcome is unknown: the request may have run, and was not sent again."
MAY_HAVE_BEEN_SENT = "If it was sent, the outcome is unknown: it may have run."
# A gateway answers with these when it has lost the server, which may have had the request by then.
GATEWAY_STATUSES = (502, 503, 504)


class MCPError(Exception):
    """The root of every error that di-mcp raises.

    Attributes:
        reason: What went wrong, with known secrets masked.
        client: The name of the client concerned, if there is one.
        fix: What to do about it, if that is known.
        may_have_run: On the error of a tool call, False only if the tool surely did not run.
        turn: If the error ended a model's turn, that `Turn`, with the result of each call.
    """

    may_have_run = False
    turn: Any = None

    def __init__(self, reason: str, *, client: str | None = None, fix: str | None = None) -> None:
        self.reason = printable(redact(reason, is_ours=True))
        self.client = client
        self.fix = fix and printable(redact(fix, is_ours=True))
        subject = "" if client is None else f"Client {client!r}: "
        super().__init__(subject + self.reason + (f"\nFix: {self.fix}" if fix else ""))

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        # Task queues pickle errors, and the default would call __init__ with the finished message.
        return _rebuild, (type(self), self.args), self.__dict__

    def copy(self) -> Self:
        """Return the same error with no traceback, so that it can be raised to another waiter."""
        return _recast(self, type(self))


class ConfigError(MCPError):
    """The settings, or a policy that they name, cannot be used."""


class NewerLockError(ConfigError):
    """A later di-mcp wrote the file, so writing over it could lose something."""


class UnknownNameError(ConfigError, KeyError):
    """No client or toolset has that name."""


class MissingExtraError(ConfigError, ImportError):
    """A feature needs an extra that is not installed."""


class DuplicateToolNameError(ConfigError):
    """Two tools would be exposed under one name."""


class UsageError(MCPError):
    """di-mcp was called in a way that cannot work."""


class ContextError(UsageError):
    """The call's context lacks a value that the client needs, or holds one that cannot be sent."""


class ClientClosedError(MCPError):
    """The client, or its container, was closed on purpose."""


class TransportError(MCPError):
    """The exchange with the server failed below the level of MCP."""

    may_have_run = True


class ConnectError(TransportError):
    """The server could not be started or reached. The request was not delivered."""

    may_have_run = False


class StartupTimeoutError(ConnectError, TimeoutError):
    """The server was not ready within `startup_timeout`."""


class ConnectionGoneError(ConnectError):
    """The process or session ended before it took the request, so a new one may be given it."""

    _refusal: dict[str, Any] | None = None  # The JSON-RPC message that said so, if there was one.


class UnreachableError(ConnectError):
    """No connection could be made. A session on the server may well have survived."""


class OutcomeUnknownError(TransportError):
    """The request was sent and no usable answer came, so it may have run."""


class CallInterruptedError(ClientClosedError, OutcomeUnknownError):
    """A close or a shutdown cut the call off, so it may have run."""

    may_have_run = True


class StateLostError(MCPError):
    """The caller's session or process has ended, and what earlier calls set up with it. Nothing was sent."""


class RequestTimeoutError(OutcomeUnknownError, TimeoutError):
    """No answer came before the deadline."""


class HTTPStatusError(TransportError):
    """The server answered with an HTTP error and no JSON-RPC body.

    Attributes:
        status: The HTTP status code.
    """

    def __init__(
        self, reason: str, *, status: int, client: str | None = None, fix: str | None = None
    ) -> None:
        super().__init__(reason, client=client, fix=fix)
        self.status = status
        self.may_have_run = _may_follow_a_run(status)


class RateLimitedError(HTTPStatusError):
    """The server answered with HTTP 429.

    Attributes:
        retry_after: How many seconds it asked to wait, or None if it did not say.
    """

    def __init__(self, reason: str, *, retry_after: float | None = None, client: str | None = None) -> None:
        when = "later" if retry_after is None else f"in {math.ceil(retry_after)} s"
        super().__init__(reason, status=429, client=client, fix=f"Try again {when}.")
        self.retry_after = retry_after


class GatewayError(HTTPStatusError, OutcomeUnknownError):
    """A tool call was answered with an HTTP status that may follow a run, such as a gateway's 504."""


class ProtocolError(TransportError):
    """The server sent something that is not MCP."""


class UnreadableReplyError(ProtocolError, OutcomeUnknownError):
    """A tool call was answered with something that is not MCP, so it may have run."""


class NotOfferedError(ProtocolError):
    """The server asked for something that we did not advertise."""


class OldSSEServerError(ProtocolError):
    """A POST opened the stream of an HTTP+SSE server."""


class LimitError(TransportError):
    """A message, a listing or a queue went past its bound."""


class ReplyLimitError(LimitError, OutcomeUnknownError):
    """The answer to a tool call went past a bound, so it may have run."""


class AuthError(MCPError):
    """Credentials could not be obtained, or the server refused them.

    Attributes:
        status: The HTTP status code of the refusal, if there was one.
        offers_oauth: The refusal said where to log in with OAuth.
    """

    offers_oauth = False
    _is_outage = False

    def __init__(
        self, reason: str, *, status: int | None = None, client: str | None = None, fix: str | None = None
    ) -> None:
        super().__init__(reason, client=client, fix=fix)
        self.status = status


class GrantRefusedError(AuthError):
    """A login or a grant was refused.

    Attributes:
        code: OAuth's `error`, such as "invalid_grant".
    """

    code: str | None = None
    _is_about_scope = False
    _is_about_user = False
    _is_definite = False
    _claims: str | None = None


class ExchangeError(AuthError):
    """A user's token could not be traded for one that the server takes. No other credentials were tried.

    Attributes:
        fault: What has to change: the user's token, the settings, or the identity provider's health.
        code: OAuth's `error`, if the exchange was refused.
        claims: Entra ID's claims challenge, to be passed to the user's next sign-in.
    """

    fault: Literal["user_token", "settings", "provider"] = "settings"
    code: str | None = None
    claims: str | None = None


class LoginRequiredError(AuthError):
    """A person has to log in to this client's server."""


class TokenStoreError(AuthError):
    """The OAuth token store cannot be read or written."""


class StoreDownError(TokenStoreError):
    """The store cannot be reached for now. Calls go on without it where they can."""


class UnreadableEntryError(TokenStoreError):
    """One entry is damaged. Only a logout may remove it."""


class ServerError(MCPError):
    """The server answered with a JSON-RPC error.

    Attributes:
        code: The JSON-RPC error code.
        message: The server's message.
        data: The error's `data` member, or None.
        status: The HTTP status that it came with, if that was an error too.
    """

    def __init__(
        self,
        message: str,
        *,
        code: int,
        data: Any = None,
        status: int | None = None,
        client: str | None = None,
    ) -> None:
        http = f" (HTTP {status})" if status and status >= 300 else ""
        urls = _urls_to_visit(data) if code == _URL_ELICITATION_REQUIRED else []
        fix = f"Have the user open {' and '.join(urls)}, and call again." if urls else None
        super().__init__(
            f"the server answered with error {code}{http}: {redact(message)}", client=client, fix=fix
        )
        self.status = status
        self.code = code
        self.message = redact(message)
        self.data = data
        self.may_have_run = _may_follow_a_run(status) if status else code not in _REFUSAL_CODES


class GatewayServerError(ServerError, OutcomeUnknownError):
    """A tool call's JSON-RPC error came with a gateway's status, so the tool's own outcome is unknown."""


class ToolNotFoundError(MCPError):
    """The provider exposes no tool of that name.

    Attributes:
        text_for_model: Says the same of a hidden tool as of one that does not exist.
    """

    text_for_model = "There is no such tool."


class ToolArgumentsError(MCPError):
    """The arguments are not a JSON object, or do not fit the tool's schema. Nothing was sent."""


class ToolRefusedError(MCPError):
    """An interceptor refused the call."""


class ApprovalRequiredError(ToolRefusedError):
    """The tool needs a person's yes, and the call had none. Nothing was sent."""


class InputRequiredError(MCPError):
    """The server has a question for a person, and the client's `elicitation` is `pause`.

    Attributes:
        questions: The parameters of each question, by the key that its answer must have.
        state: Text to pass as `resume`, in any worker. It holds no credential.
    """

    def __init__(
        self,
        reason: str,
        *,
        questions: "dict[str, ElicitRequestParams]",
        state: str,
        client: str | None = None,
        fix: str | None = None,
    ) -> None:
        super().__init__(reason, client=client, fix=fix)
        self.questions = questions
        self.state = state


class ToolError(MCPError):
    """The tool ran and failed.

    Attributes:
        result: What the tool returned.
    """

    may_have_run = True

    def __init__(
        self, reason: str, *, result: "ToolResult", client: str | None = None, fix: str | None = None
    ) -> None:
        super().__init__(reason, client=client, fix=fix)
        self.result = result


class LockError(MCPError):
    """A server's tools differ from the lock file."""


class SkillError(MCPError):
    """The server offers no skills, or a skill's entry cannot be used."""


class SkillVerificationError(SkillError):
    """A skill's file is not what its entry says, so it was not returned."""


def before_sending(error: MCPError) -> MCPError:
    """Return the error of a tool call that was not sent. It may be a listing's error."""
    if type(error) is OutcomeUnknownError:
        reason = f"the call was not sent, since a request that it needs failed: {error.reason}"
        return ConnectError(reason.replace(OUTCOME_UNKNOWN, "").strip(), client=error.client)
    if isinstance(error, CallInterruptedError):
        return ClientClosedError("the client was closed before the call was sent.", client=error.client)
    if isinstance(error, RequestTimeoutError) and MAY_HAVE_BEEN_SENT in error.reason:
        reason = error.reason.replace(MAY_HAVE_BEEN_SENT, "The call was not sent.")
        error = RequestTimeoutError(reason, client=error.client, fix=error.fix)
    error.may_have_run = False
    return error


def after_sending(error: MCPError) -> MCPError:
    """Return the error of a tool call that may have run, as a type that does not say otherwise."""
    if isinstance(error, ConnectError | ClientClosedError | StateLostError) and not error.may_have_run:
        kind = CallInterruptedError if isinstance(error, ClientClosedError) else OutcomeUnknownError
        return kind(f"the tool started, but its outcome is unknown: {error.reason}", client=error.client)
    if type(error) in _WITH_UNKNOWN_OUTCOME:
        error = _recast(error, _WITH_UNKNOWN_OUTCOME[type(error)])
    elif isinstance(error, ServerError) and error.status in GATEWAY_STATUSES:
        error = _recast(error, GatewayServerError)
    error.may_have_run = True
    return error


_WITH_UNKNOWN_OUTCOME: dict[type[MCPError], type[MCPError]] = {
    HTTPStatusError: GatewayError,
    RateLimitedError: GatewayError,
    ProtocolError: UnreadableReplyError,
    LimitError: ReplyLimitError,
}


def wait_demanded_by(error: BaseException) -> float:
    """Return the seconds that a server asked to wait when it refused a request, or 0."""
    return getattr(error, "retry_after", None) or 0.0


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known name, or "" if none is near."""
    nearest = difflib.get_close_matches(name, list(itertools.islice(known, _MOST_COMPARED)), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def list_names(names: Iterable[str], limit: int = 30) -> str:
    """Join names for a message, leaving out the tail of a long list."""
    everything = list(names)
    rest = f" and {len(everything) - limit} more" if len(everything) > limit else ""
    return (", ".join(name[:256] for name in everything[:limit]) or "none") + rest


def _urls_to_visit(data: Any) -> list[str]:
    asked = data.get("elicitations") if isinstance(data, dict) else None
    urls = (
        [each.get("url") for each in asked[:10] if isinstance(each, dict)] if isinstance(asked, list) else []
    )
    return [
        url
        for url in urls
        if isinstance(url, str) and len(url) <= 4096 and url.startswith(("https://", "http://"))
    ]


def _may_follow_a_run(status: int) -> bool:
    """303 says that the request was handled. 501 and 505 refuse its form."""
    return status == 303 or status < 300 or (status >= 500 and status not in (501, 505))


def _recast(error: MCPError, kind: type[_Error]) -> _Error:
    twin: _Error = _rebuild(kind, error.args)
    twin.__dict__.update(error.__dict__)
    return twin


def _rebuild(kind: type[MCPError], args: tuple[Any, ...]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    return error
