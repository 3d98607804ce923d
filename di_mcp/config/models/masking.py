"""Decides what in a setting is secret, and writes URLs and arguments without it."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

from di_mcp.redaction import MASK, Suspect

_SECRET_NAME = re.compile(
    r"passw|passphrase|secret|token(?!s|iz)|credential|cookie|authorization|signature"
    r"|key(?!word|board)|(?<![a-z])(pass|pat|auth|sig|dsn|bearer|jwt)(?![a-z])"
    r"|(?-i:[Pp]wd|_PWD)",  # PWD alone is the shell's folder
    re.IGNORECASE,
)
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null", re.IGNORECASE)
_HARMLESS = re.compile(
    r"-?[\d.]{1,10}|(~|\.{0,2})/[\w./:@ -]*|[A-Za-z]:[\\/].*|(application|text)/[\w.+-]+"
    r"|production|development|localhost|[a-z]{2}_[A-Z]{2}\.UTF-8|https?://[\w.:-]+/?"
)
_SHORTEST_UNNAMED_SECRET = 8
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{1,11}")
_RANDOM = re.compile(r"(?=[A-Za-z]{0,15}\d)(?=\d{0,15}[A-Za-z])[A-Za-z0-9]{16}")
_USERINFO = re.compile(r"(?<=://)(?:(?P<user>[^/:?#\s]*):)?(?P<secret>[^/?#\s]+)(?=@)")
_QUERY_VALUE = re.compile(r"(?<=[?&#])(?:(?P<name>[^=&#?]*)=)?(?P<secret>[^&#]+)")
# --token=x, API_KEY=x, "Authorization: Bearer x", and the same inside a shell script or JSON.
_NAME = re.compile(
    r"""(?<![\w-])(?P<name>--[\w-]+(?=\ +[^-\s])|[\w-]+(?=["']?(?:=|:(?![/\\]))))["']?[=:\ ]\ *["']?"""
    r"""(?=[^\s"'])"""
)
_VALUE = re.compile(r"""(?:(?:Bearer|Basic|Token) )?[^\s"']+""")


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def is_worth_masking(name: str, value: str, *, substituted: bool = False) -> bool:
    """Tell whether to mask `value` in all text. Masking "true" or "/usr/bin" would only garble errors."""
    if _SWITCH.fullmatch(value):
        return False
    if is_secret_name(name):
        return True
    if not substituted and _PLAIN_WORD.fullmatch(value) and not is_secret_name(value):
        return False
    return (substituted or len(value) >= _SHORTEST_UNNAMED_SECRET) and not _HARMLESS.fullmatch(value)


def is_credential(name: str, value: str) -> bool:
    """Tell whether the name is that of a secret, or the value looks like a random token."""
    return is_secret_name(name) or _RANDOM.search(value) is not None


def secret_or_suspect(name: str, value: str) -> str:
    """Return the value, as a `Suspect` unless it is sure to be a credential."""
    return value if is_credential(name, value) else Suspect(value)


def mask_values(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def mask_url(url: str) -> str:
    """Return `url` without its password and query values."""
    url = _USERINFO.sub(lambda found: MASK if found["user"] is None else f"{found['user']}:{MASK}", url)
    return _QUERY_VALUE.sub(lambda found: MASK if found["name"] is None else f"{found['name']}={MASK}", url)


def url_secrets(url: str) -> Iterator[str]:
    """Yield what to mask wherever `url`, or a piece of it, is printed."""
    for found in _USERINFO.finditer(url):
        yield from (found[0], found["secret"], unquote(found["secret"]))
        login = unquote(found[0]) + (":" if found["user"] is None else "")
        yield base64.b64encode(login.encode(errors="replace")).decode()  # as a Basic header carries it
    for found in _QUERY_VALUE.finditer(url):
        if is_worth_masking(found["name"] or "", found["secret"]):
            yield from (
                secret_or_suspect(found["name"] or "", each)
                for each in (found["secret"], unquote(found["secret"]))
            )
        else:
            yield Suspect(found[0])  # too plain to mask alone, so only together with its name


def mask_arguments(args: Sequence[str], substituted: Iterable[str]) -> tuple[str, ...]:
    masked = []
    for argument, secrets in _with_secrets(args):
        name, equals, value = argument.partition("=")
        if secrets == [value]:  # a short value must not blot out its flag's name too
            argument, secrets = name + equals + MASK, []
        text = mask_values(argument, [*secrets, *substituted])
        masked.append(mask_url(text) if "://" in text else text)
    return tuple(masked)


def argument_secrets(args: Sequence[str]) -> Iterator[str]:
    for argument, secrets in _with_secrets(args):
        yield from (secret for secret in secrets if is_worth_masking("", secret, substituted=True))
        yield from (secret for secret in secrets if secret.isdigit())
        if "://" in argument:
            yield from url_secrets(argument)


def _with_secrets(args: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each argument with the secrets in it, which are told by the flag or name before them."""
    for flag, argument in zip(("", *args), args, strict=False):
        name, _, value = argument.partition("=")
        if _is_secret_flag(flag) and argument and not argument.startswith("--"):
            yield argument, [argument]
        elif value and re.fullmatch(r"[\w.-]+", name) and is_secret_name(name):
            yield argument, [value]
        else:
            starts = (found.end() for found in _NAME.finditer(argument) if is_secret_name(found["name"]))
            yield argument, [found[0] for start in starts if (found := _VALUE.match(argument, start))]


def _is_secret_flag(argument: str) -> bool:
    return argument.startswith("-") and "=" not in argument and is_secret_name(argument)
