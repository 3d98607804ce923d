"""The small groups of keys inside a client and at the top level."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from di_mcp.config.models.fields import Count, Json, Seconds, Secret, Text, Texts, Timeout
from di_mcp.config.models.settings_base import Settings
from di_mcp.config.models.tool_overrides import ToolOverride
from di_mcp.config.problems import InvalidError
from di_mcp.config.text import is_off, is_on
from di_mcp.version import __version__

LOCK_NAME = "mcp.lock"


class TLSSettings(Settings):
    """Which servers to trust, and the certificate to show them."""

    ca_bundle: Path | None = Field(default=None, description="The authorities to trust, as a PEM file.")
    cert: Path | None = Field(default=None, description="The client's certificate, as a PEM file.")
    key: Path | None = Field(default=None, description="Its private key, if that is a separate file.")
    key_password: Secret | None = Field(default=None, description="The private key's password.")
    verify: bool = Field(default=True, description="Check the server's certificate.")


class ToolSettings(Settings):
    """Which of a server's tools are exposed, and how."""

    include: Texts | None = Field(default=None, description="Globs of tools to expose. Unset means all.")
    exclude: Texts = Field(default=(), description="Globs of tools to hide. Exclusion wins.")
    read_only: bool = Field(default=False, description="Expose only tools annotated as read-only.")
    prefix: Text | None = Field(default=None, description="Starts each name. Unset means the client's name.")
    rename: dict[str, Text] = Field(default={}, description="Original name to whole exposed name.")
    cache_ttl: Seconds = Field(default=300.0, description="How long a list is kept. 0 turns the cache off.")
    validate_: bool = Field(
        default=False, alias="validate", description="Check arguments and results against their schemas."
    )
    retry: Texts = Field(default=(), description="Globs of tools that are safe to send again.")
    approval: Texts = Field(default=(), description="Globs of tools that need a person's yes.")
    overrides: dict[str, ToolOverride] = Field(
        default={}, description="Changes to tools, by original name or by a glob of it."
    )
    resources: bool = Field(default=False, description="Add tools that list and read the server's resources.")
    structured_content: Literal["auto", "text", "data"] = Field(
        default="auto", description="What a model gets of a result that has both text and structured content."
    )
    unpinned: Texts = Field(
        default=(), description="Globs of tools whose definition the lock file does not hold to."
    )

    def _masked(self, field: str) -> Any:
        # A tool called get_token does not make its new name a secret.
        return self.rename if field == "rename" else super()._masked(field)


class MetaSettings(Settings):
    """What a tool call carries in `_meta`."""

    forward: Texts = Field(default=(), description="Globs of context keys to copy into `_meta`.")
    static: dict[str, Json] = Field(default={}, description="Fixed entries.")


class TelemetrySettings(Settings):
    """Traces and metrics."""

    enabled: bool = Field(default=True, description="Record spans and metrics.")
    record_content: bool = Field(default=False, description="Put arguments and results in spans.")


class SearchSettings(Settings):
    """Offers a search in place of the tools. `true` stands for all the defaults."""

    limit: Count = Field(default=5, description="How many tools a search gives.")
    always: Texts = Field(
        default=(), description="Globs of exposed names that are offered beside the search."
    )


class ToolsetSettings(Settings):
    """A named subset of the tools."""

    clients: Texts | None = Field(
        default=None, description="Its clients; `local` stands for the local tools. Unset means all."
    )
    include: Texts | None = Field(default=None, description="Globs of tools to expose. Unset means all.")
    exclude: Texts = Field(default=(), description="Globs of tools to hide. Exclusion wins.")
    read_only: bool = Field(default=False, description="Expose only tools annotated as read-only.")
    search: SearchSettings | None = Field(
        default=None, description="Offer only a search, and a way to call what it finds."
    )

    @classmethod
    def _normalize(cls, data: Any) -> Any:
        search = data.get("search") if isinstance(data, dict) else None
        if is_on(search):
            return {**data, "search": {}}
        return {**data, "search": None} if is_off(search) else data


class ResultsSettings(Settings):
    """How much of a result a model gets."""

    max_characters: Annotated[Count, Field(ge=1000)] = Field(
        default=100_000, description="Of one result. One turn's results share three times that."
    )
    keep: Timeout | None = Field(
        default=None, description="How long a result that was cut is kept, for the model to read on."
    )


class ClientInfoSettings(Settings):
    """How this application introduces itself to servers."""

    name: Text = Field(default="di-mcp", description="The application's name.")
    version: Text = Field(default_factory=lambda: __version__, description="Its version.")
    title: Text | None = Field(default=None, description="Its name for people.")

    def _after_validation(self) -> None:
        if not self.name.strip():
            raise InvalidError("is blank.", key="name")


class LockSettings(Settings):
    """Pins the servers' tools to a lock file."""

    mode: Literal["off", "warn", "enforce"] = Field(
        default="off", description="What to do when a server's tools differ from the lock file."
    )
    path: Path = Field(
        default_factory=lambda: Path.cwd() / LOCK_NAME,
        description="The lock file. Unset means mcp.lock beside the first config file.",
    )
