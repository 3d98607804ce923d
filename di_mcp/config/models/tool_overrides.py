"""Changes to how one of a server's tools is offered."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from di_mcp.config.key_shapes import Shape
from di_mcp.config.models.fields import Json, Template, Text, Timeout, as_json
from di_mcp.config.models.masking import is_credential
from di_mcp.config.models.settings_base import Settings
from di_mcp.config.problems import InvalidError
from di_mcp.config.text import Unquoted

_SHORTEST_CREDENTIAL = 12


def _with_templates(value: Any) -> Any:
    """Return a JSON value in which each text that names the context is a `Template`."""
    if isinstance(value, Mapping):
        return {str(key): _with_templates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_templates(item) for item in value]
    if isinstance(value, str) and not isinstance(value, Unquoted):
        value = Template(value)
        return value if value.context_keys else value.get_secret_value()
    return value if isinstance(value, Template) else as_json(value)


class ArgumentOverride(Settings):
    """One argument of a tool."""

    description: Text | None = Field(default=None, description="In place of the server's.")
    default: Annotated[Json, Shape("json")] = Field(
        default=None, description="Sent when the caller leaves the argument out."
    )
    value: Annotated[Any, BeforeValidator(_with_templates), Shape("json", holds_templates=True)] = Field(
        default=None, description="Always sent. It hides the argument, and may hold `${context:key}`."
    )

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

    description: Text | None = Field(default=None, description="In place of the server's.")
    read_only: bool | None = Field(default=None, description="In place of the server's annotation.")
    timeout: Timeout | None = Field(default=None, description="In place of the client's.")
    arguments: dict[str, ArgumentOverride] = Field(default={}, description="By the argument's name.")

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
