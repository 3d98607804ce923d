"""Whose connection a call goes on, whose login it uses, and what it sends for that caller."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple
from uuid import UUID

from pydantic import SecretStr

from di_mcp.auth.access import TokenOwner, digests_of
from di_mcp.config import (
    ClientSettings,
    credential_keys,
    is_worth_masking,
    oauth_of,
    secret_or_suspect,
    user_token_keys,
)
from di_mcp.context import NAMES_A_REQUEST, CallContext
from di_mcp.errors import ContextError
from di_mcp.logs import Subject, about, current_subject
from di_mcp.redaction import Secrets, SecretScope

# The values of the context keys that tell a client's callers apart. Empty where all share one connection.
CallerKey = tuple[str, ...]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]")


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
    """Some callers, and what is to happen to their connections.

    Attributes:
        digests: Of the context values that these callers have, since a value may be a token.
        clients: Their names, or None for all.
        action: "release" closes the connections, and the callers want no word of their lost state. "close"
            leaves that to be told. "relist" only has their tools listed again.
        is_relayed: Another worker made the selection.
    """

    digests: Mapping[str, str]
    clients: list[str] | None
    action: Literal["release", "close", "relist"] = "release"
    is_relayed: bool = False

    def matches(self, digests: Mapping[str, str]) -> bool:
        return self.digests.items() <= digests.items()


class Callers:
    """Tells one client's callers apart. This is the only place that knows what does.

    Wherever callers are told apart at all, so are their tenants. A caller with no tenant has "" as its value.

    Attributes:
        keys: The context keys whose values make up a `CallerKey`.
        state_keys: Those that name the owner of a stateful server's state. The others only start its process.
        login_keys: Those whose values own a login, if each user or tenant has one.
        varying: The context keys whose values may change from call to call on one connection.
        token_keys: Those of them that may carry a credential, which any may that does not name a request.
    """

    def __init__(self, client: str, settings: ClientSettings, tenant: Tenant | None, tenant_key: str) -> None:
        self.tenant_key = tenant_key
        self._client = client
        self._settings = settings
        self._tenant = tenant
        self._user_key = oauth.per if (oauth := oauth_of(settings)) else None
        self._shared_keys = set(oauth.shared_across if oauth else ())
        in_env = credential_keys(settings) - settings.context_keys
        named = {
            *(settings.per or credential_keys(settings) - user_token_keys(settings)),
            *filter(None, [self._user_key, tenant and tenant.key]),
        }
        keys = named | in_env
        self._required = tuple(sorted(keys | settings.context_keys))
        self.keys = tuple(sorted(keys | {tenant_key})) if keys else ()
        self.state_keys = tuple(key for key in self.keys if key in named or key == tenant_key)
        self.varying = tuple(sorted(settings.context_keys.difference(self.keys)))
        self.token_keys = tuple(key for key in self.varying if not NAMES_A_REQUEST.match(key))
        self.login_keys: tuple[str, ...] = (tenant_key,) if oauth and tenant else ()
        if oauth and self._user_key:
            self.login_keys = tuple(key for key in self.keys if key not in oauth.shared_across)

    @property
    def have_own_credentials(self) -> bool:
        """Whether a refusal of one caller's credentials says nothing about those of the others."""
        auth = self._settings.auth
        is_provided = bool(self.keys and auth and auth.provider)
        return is_provided or bool(self._tenant or self._user_key or credential_keys(self._settings))

    def is_named_by(self, context: CallContext) -> bool:
        return all(key in context for key in self._required)

    def subject_in(self, context: CallContext) -> Subject:
        """Return the client's name, and the tenant that owns it or else the one that is calling."""
        tenant = self._tenant.value if self._tenant else context.get(self.tenant_key)
        return Subject(self._client, None if tenant == "" else tenant)

    def key_of(self, context: CallContext) -> CallerKey:
        """Text is taken unchecked, for speed. No connection has a key that `values_in` refuses."""
        key: CallerKey = ()
        for name in self.keys:
            value = context.get(name)
            key += (value if type(value) is str else self._text_of(name, value),)
        return key

    def values_in(self, context: CallContext) -> dict[str, str]:
        """Return all that the client needs of a call's context, or raise a ContextError."""
        values = {key: self._text_of(key, context.get(key)) for key in self.keys + self.varying}
        if self._tenant and values[self._tenant.key] != self._tenant.text:
            raise ContextError(
                "it belongs to another tenant than the call. Nothing was sent.", client=self._client
            )
        return values

    def fingerprint(self, context: CallContext) -> dict[str, str]:
        """Return the digests that name the caller and its tenant, to be stored with what is theirs alone."""
        return fingerprint_of(context, [self.tenant_key, *self.state_keys])

    def login_of(self, context: CallContext) -> TokenOwner:
        """Return the owner of the login that a call with this context uses."""
        values = {}
        for key in self.login_keys:
            try:
                values[key] = self._text_of(key, context.get(key))
            except ContextError as error:
                if key in (self._user_key, self.tenant_key):
                    raise
                fix = f"Each {key} has a login of its own. To share one, add it to `{self._shared_across}`."
                raise ContextError(error.reason, client=self._client, fix=fix) from None
        tenant = self._tenant.text if self._tenant else None
        if self._user_key is None:
            return TokenOwner(tenant, None, self.tenant_key, values)
        dividing = {key for key in values if values[key]}
        # Release 0.2.0 told tenants apart only where the settings did, and no other key.
        widest = {self._user_key, *([self.tenant_key] if self._names_tenant or self._tenant else [])}
        wider = None
        if dividing > widest:
            setting = f"{self._shared_across}: [{', '.join(sorted(dividing - widest | self._shared_keys))}]"
            wider = self._user_text({key: values[key] for key in widest}), setting
        user = self._user_text({key: values[key] for key in dividing})
        return TokenOwner(tenant, user, self.tenant_key, values, wider)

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

    @property
    def _shared_across(self) -> str:
        return f"{'tenants' if self._tenant else 'auth'}.oauth.shared_across"

    @property
    def _names_tenant(self) -> bool:
        return self.tenant_key in (self._settings.per or self._settings.context_keys)

    def _user_text(self, values: dict[str, str]) -> str:
        """Return what stands for the user in a store key. Stored logins depend on this recipe."""
        user_key, tenant_key = self._user_key or "", self.tenant_key
        if values.keys() - {user_key, tenant_key}:
            return json.dumps(values, sort_keys=True)
        has_tenant = tenant_key in values and (tenant_key != user_key or self._names_tenant)
        keys = [tenant_key, user_key] if has_tenant and self._tenant is None else [user_key]
        return json.dumps([values[key] for key in keys])

    def _text_of(self, key: str, value: object) -> str:
        if (value is None or value == "") and key not in self._required:
            return ""
        return context_text(key, value, self._client)

    def _uses_of(self, key: str) -> str:
        templates = {**self._settings.headers, **self._settings.env}
        use = "token" if key in user_token_keys(self._settings) else key
        return " ".join([use, *(name for name in templates if key in templates[name].context_keys)])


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
        values: The context values that all its calls have.
        digests: Those of the values of its key.
        subject: What the log and the signals say of it. A connection that all callers share has no tenant.
        login: Whose login it uses.
        on_login_ended: To be called when that login is found to be of no more use.
        latest: The credentials of its latest call, which background work uses.
        secrets: What is masked in all that this connection says.
    """

    def __init__(
        self,
        callers: Callers,
        context: CallContext,
        secrets: SecretScope,
        on_login_ended: Callable[[TokenOwner], None],
    ) -> None:
        self.key = callers.key_of(context)
        self.secrets = SecretScope(secrets)
        self._callers = callers
        with self.secrets.entered():
            self.latest = callers.credentials_in(context)
        self.values = {name: context[name] for name, text in zip(callers.keys, self.key, strict=True) if text}
        self.digests = digests_of(dict(zip(callers.keys, self.key, strict=True)))
        self.subject = callers.subject_in(self.values)
        self.login = callers.login_of(context)
        self.on_login_ended = partial(on_login_ended, self.login)

    @property
    def has_fixed_credentials(self) -> bool:
        """Whether they are one caller's, and cannot get better."""
        return bool(self.key) and not self._callers.token_keys

    def enter(self, context: CallContext) -> bool:
        """Have this task work for a call with that context. Return whether the call brings a new token."""
        self.secrets.enter()
        current_subject.set(self.subject)
        return self._take_credentials(context) if self._callers.varying else False

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Have the block work for this caller, though for none of its calls."""
        with self.secrets.entered(), about(self.subject):
            yield

    def headers(self) -> tuple[tuple[str, str], ...]:
        return self._credentials().headers

    def call_values(self) -> Mapping[str, str]:
        """Return the context values of the call that this task works for, or else of the latest call."""
        return self._credentials().values

    def _credentials(self) -> Credentials:
        own = _of_this_call.get()
        return own[1] if own and own[0] is self else self.latest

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


def named_callers(values: CallContext, context: CallContext, tenant_key: str) -> dict[str, str]:
    """Return the values that choose some callers, as text. The context's tenant is one of them."""
    tenant = context.get(tenant_key)
    whole = values if tenant is None or tenant == "" else {tenant_key: tenant, **values}
    return {key: context_text(key, value) for key, value in whole.items()}


def fingerprint_of(context: CallContext, keys: Iterable[str]) -> dict[str, str]:
    """Return the digests of these context values. One that is missing has a digest too."""
    values = {key: context.get(key) for key in keys}
    return digests_of(
        {key: "" if value in (None, "") else context_text(key, value) for key, value in values.items()}
    )


def has_fingerprint(context: CallContext, fingerprint: Mapping[str, str]) -> bool:
    return fingerprint_of(context, fingerprint) == fingerprint
