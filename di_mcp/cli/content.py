"""`resources`, `read`, `prompts` and `prompt`."""

import asyncio
import base64
import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import mcp_types as types
import typer

from di_mcp.cli import output
from di_mcp.cli.options import (
    AsJSON,
    ContextPairs,
    OnlyClient,
    Target,
    parse_pairs,
)
from di_mcp.client import MCPClient
from di_mcp.client.results import wire_form
from di_mcp.container import MCPContainer
from di_mcp.errors import MCPError, UsageError, list_names
from di_mcp.tool_result import block_text

T = TypeVar("T")


def resources(
    target: Target,
    client: OnlyClient = None,
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """List resources and resource templates."""

    async def both(each: MCPClient) -> list[types.Resource | types.ResourceTemplate]:
        return [*await each.list_resources(), *await each.list_resource_templates()]

    with target.open(context) as container:
        found, exit_code = _from_each(container, client, both)
        listed = [wire_form(item) | {"client": name} for name, item in found]
        if as_json:
            output.data(
                {
                    "resources": [item for item in listed if "uri" in item],
                    "resourceTemplates": [item for item in listed if "uri" not in item],
                }
            )
        else:
            rows = [
                [
                    item.get("uri") or item["uriTemplate"],
                    item["client"],
                    item["name"],
                    item.get("mimeType", ""),
                ]
                for item in listed
            ]
            output.table(["URI", "Client", "Name", "Type"], rows)
    raise typer.Exit(exit_code)


def read(
    target: Target,
    words: Annotated[
        list[str],
        typer.Argument(metavar="[CLIENT] URI", help="The client can be left out if only one lists it."),
    ],
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """Print a resource. In a pipe, its contents are written as they are."""

    async def uris(each: MCPClient) -> list[str]:
        return [resource.uri for resource in await each.list_resources()]

    with target.open(context) as container:
        client, uri = _target(container, words, uris)
        with output.starting([client], container.events()):
            result = asyncio.run(client.read_resource(uri))
        if as_json:
            output.data(output.masked(wire_form(result), client.settings))
            return
        for item in result.contents:
            if isinstance(item, types.TextResourceContents) and output.out.is_terminal:
                output.text(output.masked(item.text, client.settings))
            elif isinstance(item, types.TextResourceContents):
                sys.stdout.buffer.write(output.masked(item.text, client.settings).encode())
            elif output.out.is_terminal:
                output.note(f"[binary contents of {item.uri}; redirect the output to a file to keep them]")
            else:
                sys.stdout.buffer.write(base64.b64decode(item.blob))


def prompts(
    target: Target,
    client: OnlyClient = None,
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """List prompts."""
    with target.open(context) as container:
        found, exit_code = _from_each(container, client, MCPClient.list_prompts)
        if as_json:
            output.data({"prompts": [wire_form(item) | {"client": name} for name, item in found]})
        else:
            rows = [
                [item.name, name, _signature(item), output.summary(item.description)] for name, item in found
            ]
            output.table(["Prompt", "Client", "Arguments", "Description"], rows)
    raise typer.Exit(exit_code)


def prompt(
    target: Target,
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[CLIENT] NAME [KEY=VALUE...]", help="The client can be left out if only one lists it."
        ),
    ],
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """Print a prompt's messages."""

    async def names(each: MCPClient) -> list[str]:
        return [listed.name for listed in await each.list_prompts()]

    arguments = parse_pairs([word for word in words if "=" in word], "the arguments")
    with target.open(context) as container:
        client, name = _target(container, [word for word in words if "=" not in word], names)
        with output.starting([client], container.events()):
            result = asyncio.run(client.get_prompt(name, arguments))
        if as_json:
            output.data(output.masked(wire_form(result), client.settings))
            return
        for message in result.messages:
            output.text(f"{message.role}: {output.masked(block_text(message.content), client.settings)}")


def _from_each(
    container: MCPContainer, only: str | None, ask: Callable[[MCPClient], Awaitable[list[T]]]
) -> tuple[list[tuple[str, T]], int]:
    """Return each client's items with its name, and the exit code. Failures are printed."""
    clients = [container.clients()[only]] if only else list(container.clients().values())

    async def ask_all() -> list[Any]:
        return await asyncio.gather(*map(ask, clients), return_exceptions=True)

    with output.starting(clients, container.events()):
        answers = asyncio.run(ask_all())
    found, exit_code = [], 0
    for client, answer in zip(clients, answers, strict=True):
        if isinstance(answer, MCPError):
            output.error(answer)
            exit_code = 1
        elif isinstance(answer, BaseException):
            raise answer
        else:
            found += [(client.name, item) for item in answer]
    return found, exit_code


def _target(
    container: MCPContainer, words: list[str], listed: Callable[[MCPClient], Awaitable[list[str]]]
) -> tuple[MCPClient, str]:
    clients = container.clients()
    if len(words) == 2:
        return clients[words[0]], words[1]
    if len(words) != 1:
        raise UsageError("Give a client's name, and then the one thing to get from it.")
    owners = list(clients)
    if len(owners) != 1:
        owners = [name for name, item in _from_each(container, None, listed)[0] if item == words[0]]
    if len(owners) != 1:
        raise UsageError(
            f"{'Several clients list' if owners else 'No client lists'} {words[0]!r}.",
            fix=f"Put the client's name first: {list_names(owners or clients)}.",
        )
    return clients[owners[0]], words[0]


def _signature(listed: types.Prompt) -> str:
    return " ".join(
        argument.name if argument.required else f"[{argument.name}]" for argument in listed.arguments or ()
    )
