"""A plain Python function as a tool."""

import functools
import inspect
import json
import logging
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import mcp_types as types
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from di_mcp.client.arguments import as_json
from di_mcp.client.results import wire_form
from di_mcp.errors import ConfigError, ToolArgumentsError
from di_mcp.redaction import redact
from di_mcp.runtime import call_user_off_loop
from di_mcp.tool_result import ToolResult

logger = logging.getLogger("di_mcp.tools")

LOCAL = "local"


class LocalTool:
    """A function, sync or async, as a tool. The signature gives the schema, the docstring the descriptions.

    A plain function does as well wherever local tools are taken; wrap it to set these.

    Args:
        function: Takes the arguments. Returns text, content blocks, a result, or any JSON value.
        name: By default the function's.
        description: By default the docstring, without its sections.
        read_only: Annotates the tool as changing nothing.

    Raises:
        ConfigError: The function's parameters have no JSON schema.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        read_only: bool = False,
    ) -> None:
        import docstring_parser

        original = function.func if isinstance(function, functools.partial) else function
        name = name or getattr(original, "__name__", type(original).__name__)
        docstring = docstring_parser.parse(inspect.getdoc(original) or "")
        try:
            self._signature = inspect.signature(function, eval_str=True)
            self._parameters = _exposed_parameters(function, self._signature)
            self._model = _arguments_model(
                self._parameters, {doc.arg_name: doc.description for doc in docstring.params}
            )
            schema = self._model.model_json_schema(schema_generator=_SchemaForModels)
        except Exception as error:
            raise ConfigError(
                f"the local tool {name!r} has no JSON schema: {error}",
                fix="Give a function whose parameters are named, with types that pydantic knows at run time.",
            ) from error
        schema.pop("title", None)
        self._function = function
        self.tool = types.Tool(
            name=name,
            description=description or (docstring.description or "").strip() or None,
            input_schema=schema,
            annotations=types.ToolAnnotations(read_only_hint=True) if read_only else None,
        )

    async def run(self, arguments: Mapping[str, Any]) -> ToolResult:
        """Check the arguments and call the function. What it raises becomes a failed result.

        Args:
            arguments: JSON values, by the parameters' names.

        Raises:
            ToolArgumentsError: They do not fit the schema.
        """
        function = self._bind(arguments)
        try:
            return as_result(await call_user_off_loop(function))
        except Exception as error:  # As on a server, a tool's failure is a result that the model gets to see.
            logger.info("The local tool %r failed", self.tool.name, exc_info=True)
            return ToolResult(
                content=[types.TextContent(text=redact(f"{type(error).__name__}: {error}"))], is_error=True
            )

    def _bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        try:
            checked = self._model.model_validate(arguments)
        except ValidationError as error:
            found = error.errors(include_input=False)
        else:
            values = {
                parameter.name: value
                for parameter, (_, value) in zip(self._parameters, checked, strict=False)
            }
            positional = [values.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
            return functools.partial(self._function, *positional, **values)
        problems = "".join(f"\n- {'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in found)
        raise ToolArgumentsError(
            f"the arguments of {self.tool.name!r} do not fit its schema:{problems}",
            client=LOCAL,
            fix="Correct them and call again.",
        )


class _SchemaForModels(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def tuple_schema(self, schema: Any) -> dict[str, Any]:
        return self._with_items(super().tuple_schema(schema))

    def generate(self, schema: Any, mode: Any = "validation") -> dict[str, Any]:
        whole = super().generate(schema, mode)
        for name, definition in whole.get("$defs", {}).items():
            if "prefixItems" in definition:  # A NamedTuple, whose hook differs between versions of pydantic.
                whole["$defs"][name] = self._with_items(definition)
        return whole

    def _with_items(self, array: dict[str, Any]) -> dict[str, Any]:
        # OpenAI refuses an array without `items`. `maxItems` still ends the tuple.
        return array if "items" in array else {**array, "items": {}}


def _exposed_parameters(
    function: Callable[..., Any], signature: inspect.Signature
) -> list[inspect.Parameter]:
    # What is bound or injected is the application's choice, and a model must not override it.
    bound = function.keywords if isinstance(function, functools.partial) else {}
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        p
        for p in signature.parameters.values()
        if p.name not in bound and p.kind not in variadic and not _is_injected(p)
    ]


def _is_injected(parameter: inspect.Parameter) -> bool:
    """Tell whether it has one of dependency-injector's `Provide[...]` markers, perhaps inside `Depends`."""
    marks = (parameter.default, *getattr(parameter.annotation, "__metadata__", ()))
    return any(hasattr(getattr(mark, "dependency", mark), "__IS_MARKER__") for mark in marks)


def _arguments_model(
    parameters: list[inspect.Parameter], descriptions: Mapping[str, str | None]
) -> type[BaseModel]:
    # Fields go by number, since a parameter may be named like a member of BaseModel.
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters):
        annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
        own = [
            item for item in (*typing.get_args(annotation), parameter.default) if isinstance(item, FieldInfo)
        ]
        described = any(item.description for item in own) or not descriptions.get(parameter.name)
        naming = (
            Field(alias=parameter.name)
            if described
            else Field(alias=parameter.name, description=descriptions[parameter.name])
        )
        fields[f"p{index}"] = (
            Annotated[annotation, naming],
            ... if parameter.default is parameter.empty else parameter.default,
        )
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)


def as_result(value: Any) -> ToolResult:
    """Return what a function gave as a tool's result."""
    if isinstance(value, types.CallToolResult):
        return value if isinstance(value, ToolResult) else ToolResult.model_validate(wire_form(value))
    if value is None or isinstance(value, str):
        return ToolResult(content=[] if value is None else [types.TextContent(text=value)])
    blocks = value if isinstance(value, list) else [value]
    if blocks and all(isinstance(block, types.ContentBlock) for block in blocks):
        return ToolResult(content=blocks)
    data = as_json(value)
    return ToolResult(
        content=[types.TextContent(text=json.dumps(data, ensure_ascii=False))], structured_content=data
    )
