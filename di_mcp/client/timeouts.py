"""What a `timeout` covers, and what is said when it expires."""

from typing import TypeVar

from di_mcp.config import ClientSettings
from di_mcp.errors import RequestTimeoutError, UsageError
from di_mcp.runtime import Timeout, descriptors

T = TypeVar("T")

# A step of a call gets this long, however little is left of the call's timeout.
SHORTEST_STEP = 0.25
_LONGEST_WAIT_FOR_LISTING = 1.0
_OUTCOME = "If it was sent, the outcome is unknown: it may have run."


class CallTimeout(float):
    """The seconds that a caller gave. As a number, it passes through every signature and interceptor.

    Attributes:
        spent: How many of them finding the tool has taken.
    """

    spent = 0.0


def shared(seconds: T) -> T | CallTimeout:
    """Return a timeout that the steps of one call can share. A wrong one is left to the step that uses it."""
    if isinstance(seconds, (int, float)) and seconds >= 0 and not isinstance(seconds, CallTimeout):
        return CallTimeout(seconds)
    return seconds


def call_timeout(seconds: object, client: str | None = None) -> CallTimeout:
    if isinstance(timeout := shared(seconds), CallTimeout):
        return timeout
    raise UsageError(f"the timeout {seconds!r} is no number of seconds.", client=client)


def seconds_left(given: object, client: str) -> tuple[float, float]:
    """Return a caller's timeout, and what is left of it."""
    whole = call_timeout(given, client)
    return float(whole), max(whole - whole.spent, min(whole, SHORTEST_STEP))


def longest_start(settings: ClientSettings) -> float:
    """Connecting has deadlines of its own: for room, for the server and for its change stream."""
    return 2 * settings.startup_timeout + 2


def listing_wait(seconds: float) -> float:
    """Return how long a call with that timeout waits for a new listing, if the old one has its tool."""
    return min(_LONGEST_WAIT_FOR_LISTING, seconds / 2)


def timed_out(client: str, timeout: Timeout, *, awaits_login: bool) -> RequestTimeoutError:
    if timeout.is_paused:
        when, key = "waiting for a person's answer", "`elicitation_timeout` in the config"
    else:
        when, key = f"after {timeout.seconds:g} s", "`timeout` in the config or for this call"
    fix = f"If it needs longer, raise {key}. {descriptors.advice()}".strip()
    if awaits_login:
        when, fix = f"{when}, while a login was pending,", f"Finish the login, and try again. {fix}"
    return RequestTimeoutError(
        f"{timeout.what} timed out {when} and was cancelled. {_OUTCOME}",
        client=client,
        fix=fix,
    )


def blocked(client: str, timeout: Timeout, stack: str) -> RequestTimeoutError:
    return RequestTimeoutError(
        f"{timeout.what} timed out after {timeout.seconds:g} s and was cancelled. {_OUTCOME}\n"
        f"di-mcp's I/O thread is held up:{stack}",
        client=client,
        fix="Log handlers, signal receivers and httpx hooks run on that thread, and must not block.",
    )
