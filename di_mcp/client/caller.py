"""Whose connection a call goes on, and what it sends for that caller."""

import hashlib
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import SecretStr

from di_mcp.config import ClientSettings, credential_keys, is_worth_masking, oauth_of, secret_or_suspect
from di_mcp.context import CallContext
from di_mcp.errors import ContextError
from di_mcp.redaction import Secrets, SecretScope

# The values of the context keys that tell a client's callers apart. Empty where all share one connection.
CallerKey = tuple[str, ...]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]")
NAMES_A_REQUEST = re.compile(
    r"(?i)(x.)?(request|correlation|trace|span|idempotency)(.?(id|key|parent|state))?$"
)


class Tenant(NamedTuple):
    """The owner of a client that is not the operator's.

    Attributes:
        key: The context key that names it.
        value: As the application gave it.
        allow: The hosts and networks that the operator lets it reach.
    """

    key: str
    text: str
    value: Any
    allow: tuple[str, ...]


class Selection(NamedTuple):
    """Some callers of some clients, or with None of all. It has digests, since a value may be a token."""

    digests: Mapping[str, str]
    clients: list[str] | None

    @classmethod
    def of(cls, values: CallContext, clients: list[str] | None) -> "Selection":
        return cls({key: _digest(context_text(key, value)) for key, value in values.items()}, clients)


class Callers:
    """Tells one client's callers apart. This is the only place that knows what does.

    Attributes:
        varying: The context keys whose values may change from call to call on one connection.
        token_keys: Those of them that may carry a credential, which any may that does not name a request.
    """

    def __init__(self, client: str, settings: ClientSettings, tenant: Tenant | None) -> None:
        self._client = client
        self._settings = settings
        self._tenant = tenant
        user = oauth.per if (oauth := oauth_of(settings)) else None
        in_env = credential_keys(settings) - settings.context_keys
        keys = {
            *(settings.per or settings.context_keys),
            *in_env,
            *filter(None, [user, tenant and tenant.key]),
        }
        self._keys = tuple(sorted(keys))
        self.varying = tuple(sorted(settings.context_keys - keys))
        self.token_keys = tuple(key for key in self.varying if not NAMES_A_REQUEST.match(key))

    def is_named_by(self, context: CallContext) -> bool:
        return all(key in context for key in self._keys + self.varying)

    def key_of(self, context: CallContext) -> CallerKey:
        """Text is taken unchecked, for speed. No connection has a key that `values_in` refuses."""
        key: CallerKey = ()
        for name in self._keys:
            value = context.get(name)
            key += (value if type(value) is str else context_text(name, value, self._client),)
        return key

    def values_in(self, context: CallContext) -> dict[str, str]:
        """Return all that the client needs of a call's context, or raise a ContextError."""
        values = {key: context_text(key, context.get(key), self._client) for key in self._keys + self.varying}
        if self._tenant and values[self._tenant.key] != self._tenant.text:
            raise ContextError(
                "it belongs to another tenant than the call. Nothing was sent.", client=self._client
            )
        return values

    def is_selected(self, key: CallerKey, selection: Selection) -> bool:
        values = dict(zip(self._keys, key, strict=False))
        return all(
            name in values and _digest(values[name]) == each for name, each in selection.digests.items()
        )

    def credentials_in(self, context: CallContext) -> "Credentials":
        """Their secrets are masked in the current scope. A tenant called "acme" is none."""
        values = self.values_in(context)
        sent = {key: values[key].strip() for key in credential_keys(self._settings)}
        secrets = Secrets(
            secret_or_suspect(self._uses_of(key), value)
            for key, value in sent.items()
            if is_worth_masking(self._uses_of(key), value)
        )
        return Credentials(values, tuple(self._settings.render_headers(sent).items()), secrets)

    def _uses_of(self, key: str) -> str:
        templates = {**self._settings.headers, **self._settings.env}
        return " ".join([key, *(name for name in templates if key in templates[name].context_keys)])


class Credentials(NamedTuple):
    values: dict[str, str]
    headers: tuple[tuple[str, str], ...]
    secrets: Secrets


_of_this_call: ContextVar[tuple["Caller", Credentials] | None] = ContextVar(
    "di_mcp_credentials", default=None
)


class Caller:
    """The caller of one connection.

    Attributes:
        latest: Those of its latest call, which background work uses.
        secrets: What is masked in all that this connection says.
    """

    def __init__(self, callers: Callers, context: CallContext, secrets: SecretScope) -> None:
        self.key = callers.key_of(context)
        self.secrets = SecretScope(secrets)
        self._callers = callers
        with self.secrets.entered():
            self.latest = callers.credentials_in(context)

    @property
    def has_fixed_credentials(self) -> bool:
        """Whether they are one caller's, and cannot get better."""
        return bool(self.key) and not self._callers.token_keys

    def enter(self, context: CallContext) -> bool:
        """Have this task work for a call with that context. Return whether the call brings a new token."""
        self.secrets.enter()
        return self._take_credentials(context) if self._callers.varying else False

    def headers(self) -> tuple[tuple[str, str], ...]:
        own = _of_this_call.get()
        return (own[1] if own and own[0] is self else self.latest).headers

    def _take_credentials(self, context: CallContext) -> bool:
        before = self.latest
        for key in self._callers.varying:
            if context.get(key) != before.values[key]:
                self.latest = self._callers.credentials_in(context)
                break
        _of_this_call.set((self, self.latest))
        return before is not self.latest and any(
            before.values[key] != self.latest.values[key] for key in self._callers.token_keys
        )


def context_text(key: str, value: object, client: str | None = None) -> str:
    """Return a context value as the text that names a caller, or raise a ContextError."""
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    if value is None or value == "":
        problem = "is missing"
    elif not isinstance(value, str | int | UUID):
        problem = f"is of type {type(value).__name__}, not text"
    elif _CONTROL_CHARACTER.search(text := str.__str__(value) if isinstance(value, str) else str(value)):
        problem = "holds a line break or another control character"
    else:
        return text
    raise ContextError(
        f"{'it' if client else 'This'} needs the context value {key!r}, which {problem}. Nothing was sent.",
        client=client,
        fix=f"Pass context={{{key!r}: ...}}, or make the call inside tool_context().",
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
