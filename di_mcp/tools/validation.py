"""The interceptor behind `tools.validate`."""

import itertools
import re
from collections.abc import Container
from contextlib import suppress
from typing import Any

from mcp_types import TextContent

from di_mcp.client.arguments import as_json
from di_mcp.errors import ProtocolError, ToolArgumentsError
from di_mcp.extras import needs_extra
from di_mcp.redaction import excerpt
from di_mcp.tool_result import ToolResult
from di_mcp.tools.interceptors import CallNext, ToolCall
from di_mcp.tools.sources import ToolSource

with needs_extra("validate", "`tools.validate`"):
    import jsonschema
    import referencing
    import referencing.exceptions

_MOST_PROBLEMS = 10
# With no way to retrieve anything, a `$ref` to the network fails instead of being fetched.
_NO_NETWORK: referencing.Registry[Any] = referencing.Registry()


class SchemaValidation:
    """Checks one tool's arguments before a call, and its structured result after."""

    def __init__(self, hidden: Container[str], source: ToolSource) -> None:
        self._hidden = hidden
        self._source = source
        self._validators: dict[str, jsonschema.protocols.Validator] = {}

    async def __call__(self, call: ToolCall, call_next: CallNext) -> ToolResult:
        # A model could not correct a hidden value, and must not read it in the error.
        arguments = {name: value for name, value in call.arguments.items() if name not in self._hidden}
        if problems := self._problems(call, "input", call.tool.input_schema, as_json(arguments)):
            raise ToolArgumentsError(
                f"the arguments of {call.name!r} do not fit its schema:\n{problems}",
                client=call.client_name,
                fix="Correct them and call again.",
            )
        result = await call_next(call)
        if result.is_error or call.tool.output_schema is None:
            return result
        try:
            problems = self._problems(call, "output", call.tool.output_schema, result.data)
        except ProtocolError as error:  # The tool has run, so its result must not be lost.
            problems = error.reason
        if not problems:
            return result
        verdict = TextContent(
            text=f"The tool ran, but its result does not fit its output schema:\n{problems}"
        )
        return result.model_copy(update={"content": [verdict, *result.content], "is_error": True})

    def _problems(self, call: ToolCall, side: str, schema: dict[str, Any], value: Any) -> str:
        problems: list[str] = []
        try:
            if side not in self._validators:
                self._validators[side] = _validator(schema)
            # A pattern that only JavaScript can read ends the check, and the rest is left to the server.
            with suppress(re.error), self._source.masking(call.context):
                for problem in itertools.islice(self._validators[side].iter_errors(value), _MOST_PROBLEMS):
                    problems.append(f"- {problem.json_path}: {excerpt(problem.message)}")
            return "\n".join(problems)
        except jsonschema.SchemaError as error:
            cause = error.message
        except referencing.exceptions.Unresolvable as error:
            cause = f"the reference {error.ref!r} leads nowhere, and none is ever fetched"
        except RecursionError:
            cause = "it refers to itself without end"
        raise ProtocolError(
            f"the {side} schema of {call.name!r} cannot be checked: {excerpt(cause)}.",
            client=call.client_name,
            fix="Turn `tools.validate` off for this client, or exclude the tool.",
        )


def _validator(schema: dict[str, Any]) -> jsonschema.protocols.Validator:
    kind: Any = None if "$schema" in schema else jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        kind = jsonschema.validators.validator_for(schema, default=kind)
    if kind is None:
        raise jsonschema.SchemaError(f"the dialect {schema['$schema']!r} is not supported")
    kind.check_schema(schema, format_checker=None)
    validator: jsonschema.protocols.Validator = kind(schema, registry=_NO_NETWORK)
    return validator
