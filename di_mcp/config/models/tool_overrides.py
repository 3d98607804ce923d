"""Changes to how one of a server's tools is offered."""

from typing import Any

from di_mcp.config.models.fields import Json, Template, TemplatedJson, Text, Timeout
from di_mcp.config.models.masking import is_credential
from di_mcp.config.models.settings_base import Settings, setting
from di_mcp.config.problems import InvalidError

_SHORTEST_CREDENTIAL = 12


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
