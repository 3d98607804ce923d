"""Takes apart and compares URLs. What is no URL equals nothing but itself."""

from contextlib import suppress

import httpx


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def path_of(url: httpx.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")


def bare_url(url: httpx.URL | str) -> str:
    """Return it without login, query and fragment, which may hold secrets."""
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None, fragment=None))


def is_same_issuer(one: object, other: str) -> bool:
    """Only the root's slash may differ, since many libraries add it when they print a URL."""
    bare = other.removesuffix("/")
    return one == other or (bare.count("/") == 2 and one in (bare, f"{bare}/"))


def is_same_origin(one: object, other: object) -> bool:
    first, second = _parsed(one), _parsed(other)
    return first is not None and second is not None and origin_of(first) == origin_of(second)


def covers(parent: object, child: object) -> bool:
    """Tell whether `parent` is the URL `child`, or a parent of it."""
    outer, inner = _parsed(parent), _parsed(child)
    if outer is None or inner is None:
        return False
    return f"{origin_of(inner)}{path_of(inner)}/".startswith(f"{origin_of(outer)}{path_of(outer)}/")


def _parsed(value: object) -> httpx.URL | None:
    with suppress(httpx.InvalidURL, ValueError):
        if isinstance(value, str) and (url := httpx.URL(value)).host:
            return url
    return None
