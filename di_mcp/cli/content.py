"""`resources`, `read`, `prompts` and `prompt`."""

import asyncio
import base64
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

import mcp_types as types
import typer
from pydantic import BaseModel

from di_mcp.cli import output
from di_mcp.cli.options import AsJSON, OnlyClient, parse_pairs
from di_mcp.client import MCPClient
from di_mcp.client.results import wire_form
from di_mcp.container import MCPContainer
from di_mcp.errors import MCPError, UsageError, list_names
from di_mcp.tool_result import block_text

_Lister = Callable[[MCPClient], Awaitable[Sequence[BaseModel]]]
_CLIENT_HELP = "The client can be left out if only one lists it."


def resources(container: MCPContainer, client: OnlyClient = None, as_json: AsJSON = False) -> None:
    """List resources and resource templates."""

    async def both(each: MCPClient) -> list[BaseModel]:
        return [*await each.list_resources(), *await each.list_resource_templates()]

    listed, exit_code = _from_each(container, client, both)
    if as_json:
        templates = [each for each in listed if "uri" not in each]
        output.data({"resources": [each for each in listed if "uri" in each], "resourceTemplates": templates})
    else:
        rows = [
            [each.get("uri") or each["uriTemplate"], each["client"], each["name"], each.get("mimeType", "")]
            for each in listed
        ]
        output.table(["URI", "Client", "Name", "Type"], rows)
    raise typer.Exit(exit_code)


def read(
    container: MCPContainer,
    words: Annotated[list[str], typer.Argument(metavar="[CLIENT] URI", help=_CLIENT_HELP)],
    as_json: AsJSON = False,
) -> None:
    """Print a resource. In a pipe, its contents are written as they are."""
    client, uri = _owner(container, words, MCPClient.list_resources, "uri")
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


def prompts(container: MCPContainer, client: OnlyClient = None, as_json: AsJSON = False) -> None:
    """List prompts."""
    listed, exit_code = _from_each(container, client, MCPClient.list_prompts)
    if as_json:
        output.data({"prompts": listed})
    else:
        output.table(["Prompt", "Client", "Arguments", "Description"], list(map(_prompt_row, listed)))
    raise typer.Exit(exit_code)


def prompt(
    container: MCPContainer,
    words: Annotated[list[str], typer.Argument(metavar="[CLIENT] NAME [KEY=VALUE...]", help=_CLIENT_HELP)],
    as_json: AsJSON = False,
) -> None:
    """Print a prompt's messages."""
    arguments = parse_pairs([word for word in words if "=" in word], "the arguments")
    client, name = _owner(
        container, [word for word in words if "=" not in word], MCPClient.list_prompts, "name"
    )
    with output.starting([client], container.events()):
        result = asyncio.run(client.get_prompt(name, arguments))
    if as_json:
        output.data(output.masked(wire_form(result), client.settings))
        return
    for message in result.messages:
        output.text(f"{message.role}: {output.masked(block_text(message.content), client.settings)}")


def _from_each(container: MCPContainer, only: str | None, ask: _Lister) -> tuple[list[dict[str, Any]], int]:
    """Return all the items as JSON, each with its `client`, and the exit code. Failures are printed."""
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
            found += [wire_form(item) | {"client": client.name} for item in answer]
    return found, exit_code


def _owner(container: MCPContainer, words: list[str], ask: _Lister, key: str) -> tuple[MCPClient, str]:
    """Return the client that is named, or else the one that lists an item with that `key`, and the item."""
    clients = container.clients()
    if len(words) == 2:
        return clients[words[0]], words[1]
    if len(words) != 1:
        raise UsageError("Give a client's name, and then the one thing to get from it.")
    owners = list(clients)
    if len(owners) != 1:
        owners = [each["client"] for each in _from_each(container, None, ask)[0] if each[key] == words[0]]
    if len(owners) != 1:
        raise UsageError(
            f"{'Several clients list' if owners else 'No client lists'} {words[0]!r}.",
            fix=f"Put the client's name first: {list_names(owners or clients)}.",
        )
    return clients[owners[0]], words[0]


def _prompt_row(listed: dict[str, Any]) -> list[str]:
    arguments = listed.get("arguments", ())
    signature = " ".join(each["name"] if each.get("required") else f"[{each['name']}]" for each in arguments)
    return [listed["name"], listed["client"], signature, output.summary(listed.get("description"))]
