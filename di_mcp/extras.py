"""Imports that happen on use: optional dependencies, and the application's objects that the settings name."""

import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from di_mcp.errors import ConfigError, MissingExtraError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn an ImportError inside the block into an error that names the extra to install."""
    try:
        yield
    except MissingExtraError:
        raise
    except ImportError as error:
        raise MissingExtraError(
            f"{feature} needs the {extra!r} extra ({error}).", fix=_install_command(extra)
        ) from error


def import_object(target: Any, *, key: str, client: str | None = None) -> Any:
    """Return what `package.module:attribute` names. An object given in code is returned as it is."""
    if not isinstance(target, str):
        return target
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}: cannot import {target!r}: {error}",
            client=client,
            fix="Write it as package.module:attribute, and make sure that the module is on the Python path.",
        ) from error


def check_function(key: str, function: Any, *parameters: str) -> None:
    """Raise a ConfigError unless the application's function can be called with these arguments."""
    wanted = f"{key} must be a callable that takes ({', '.join(parameters)})"
    if not callable(function):
        raise ConfigError(
            f"{wanted}, not {type(function).__name__}.",
            fix="Correct the setting, or the provider's override.",
        )
    try:
        # A decorator, such as `inject`, may supply some of the wrapped function's arguments.
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # One that is written in C may have none.
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        name = getattr(function, "__qualname__", type(function).__qualname__)
        raise ConfigError(
            f"{wanted}, but {name} takes ({', '.join(signature.parameters)}).",
            fix="Correct its parameters. If it builds the policy, call it yourself and name the result.",
        ) from None


def _install_command(extra: str) -> str:
    """di-mcp is on no index, so the command names the extra's own packages."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):  # It may be run from a checkout that was never installed.
        declared = (each.partition(";") for each in metadata.requires("di-mcp") or ())
        if packages := [
            name.strip() for name, _, marker in declared if extra in marker.replace('"', "'").split("'")
        ]:
            return "pip install " + " ".join(f'"{each}"' for each in packages)
    return f'In di-mcp\'s folder, run: pip install ".[{extra}]"'
