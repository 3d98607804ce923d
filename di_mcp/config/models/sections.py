"""The small groups of keys inside a client and at the top level."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from di_mcp.config.models.fields import (
    ON_OR_OFF,
    Count,
    Json,
    Seconds,
    Secret,
    Template,
    TemplatedJson,
    Text,
    Texts,
    Timeout,
)
from di_mcp.config.models.masking import is_credential
from di_mcp.config.models.settings_base import Settings, setting
from di_mcp.config.problems import InvalidError
from di_mcp.version import __version__

_SHORTEST_CREDENTIAL = 12
LOCK_NAME = "mcp.lock"


class ArgumentOverride(Settings):
    """One argument of a tool."""

    description: Text | None = setting("In place of the server's.")
    default: Json = setting("Sent when the caller leaves the argument out.")
    value: TemplatedJson = setting("Always sent. It hides the argument, and may hold `${context:key}`.")

    @property
    def is_hidden(self) -> bool:
        return "value" in self.model_fields_set

    @property
    def has_default(self) -> bool:
        return "default" in self.model_fields_set

    def _after_validation(self) -> None:
        if self.is_hidden and self.has_default:
            raise InvalidError("has both value and default.", fix="Keep one of them.")


class ToolOverride(Settings):
    """One tool, as it is offered. The lock file pins the server's own definition."""

    description: Text | None = setting("In place of the server's.")
    read_only: bool | None = setting("In place of the server's annotation.")
    timeout: Timeout | None = setting("In place of the client's.")
    arguments: dict[str, ArgumentOverride] = setting("By the argument's name.", default={})

    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and isinstance(data.get("arguments"), dict)):
            return data
        return data | {
            "arguments": {name: _with_secret(name, own) for name, own in data["arguments"].items()}
        }


def _with_secret(name: object, argument: Any) -> Any:
    """Mask an argument's value if it is a credential. A short one, as under `project_key`, is not."""
    value = argument.get("value") if isinstance(argument, dict) else None
    if isinstance(value, str) and len(value) >= _SHORTEST_CREDENTIAL and is_credential(str(name), value):
        return argument | {"value": Template(value)}
    return argument


class TLSSettings(Settings):
    """Which servers to trust, and the certificate to show them."""

    ca_bundle: Path | None = setting("The authorities to trust, as a PEM file.")
    cert: Path | None = setting("The client's certificate, as a PEM file.")
    key: Path | None = setting("Its private key, if that is a separate file.")
    key_password: Secret | None = setting("The private key's password.")
    verify: bool = setting("Check the server's certificate.", default=True)


class ToolSettings(Settings):
    """Which of a server's tools are exposed, and how."""

    include: Texts | None = setting("Globs of tools to expose. Unset means all.")
    exclude: Texts = setting("Globs of tools to hide. Exclusion wins.", default=())
    read_only: bool = setting("Expose only tools annotated as read-only.", default=False)
    prefix: Text | None = setting("Starts each name. Unset means the client's name.")
    rename: dict[str, Text] = setting("Original name to whole exposed name.", default={})
    cache_ttl: Seconds = setting("How long a list is kept. 0 turns the cache off.", default=300.0)
    validate_: bool = Field(
        default=False, alias="validate", description="Check arguments and results against their schemas."
    )
    retry: Texts = setting("Globs of tools that are safe to send again.", default=())
    approval: Texts = setting("Globs of tools that need a person's yes.", default=())
    overrides: dict[str, ToolOverride] = setting(
        "Changes to tools, by original name or by a glob of it.", default={}
    )
    resources: bool = setting("Add tools that list and read the server's resources.", default=False)
    structured_content: Literal["auto", "text", "data"] = setting(
        "What a model gets of a result that has both text and structured content.", default="auto"
    )
    unpinned: Texts = setting("Globs of tools whose definition the lock file does not hold to.", default=())

    def _masked(self, field: str) -> Any:
        # A tool called get_token does not make its new name a secret.
        return self.rename if field == "rename" else super()._masked(field)


class MetaSettings(Settings):
    """What a tool call carries in `_meta`."""

    forward: Texts = setting("Globs of context keys to copy into `_meta`.", default=())
    static: dict[str, Json] = setting("Fixed entries.", default={})


class TelemetrySettings(Settings):
    """Traces and metrics."""

    enabled: bool = setting("Record spans and metrics.", default=True)
    record_content: bool = setting("Put arguments and results in spans.", default=False)


class SearchSettings(Settings):
    """Offers a search in place of the tools. `true` stands for all the defaults."""

    limit: Count = setting("How many tools a search gives.", default=5)
    always: Texts = setting("Globs of exposed names that are offered beside the search.", default=())


class ToolsetSettings(Settings):
    """A named subset of the tools."""

    clients: Texts | None = setting("Its clients; `local` stands for the local tools. Unset means all.")
    include: Texts | None = setting("Globs of tools to expose. Unset means all.")
    exclude: Texts = setting("Globs of tools to hide. Exclusion wins.", default=())
    read_only: bool = setting("Expose only tools annotated as read-only.", default=False)
    search: Annotated[SearchSettings | None, ON_OR_OFF] = setting(
        "Offer only a search, and a way to call what it finds."
    )


class ResultsSettings(Settings):
    """How much of a result a model gets."""

    max_characters: Annotated[Count, Field(ge=1000)] = setting(
        "Of one result. One turn's results share three times that.", default=100_000
    )
    keep: Timeout | None = setting("How long a result that was cut is kept, for the model to read on.")


class ClientInfoSettings(Settings):
    """How this application introduces itself to servers."""

    name: Text = setting("The application's name.", default="di-mcp")
    version: Text = Field(default_factory=lambda: __version__, description="Its version.")
    title: Text | None = setting("Its name for people.")

    def _after_validation(self) -> None:
        if not self.name.strip():
            raise InvalidError("is blank.", key="name")


class LockSettings(Settings):
    """Pins the servers' tools to a lock file."""

    mode: Literal["off", "warn", "enforce"] = setting(
        "What to do when a server's tools differ from the lock file.", default="off"
    )
    path: Path = Field(
        default_factory=lambda: Path.cwd() / LOCK_NAME,
        description="The lock file. Unset means mcp.lock beside the first config file.",
    )
