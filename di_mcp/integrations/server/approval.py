"""Asks a host's user for the yes that a tool in `tools.approval` needs."""

from typing import Any

import mcp_types as types

from di_mcp.errors import ToolRefusedError
from di_mcp.integrations.replies import NOT_APPROVED
from di_mcp.integrations.server.hosts import Host
from di_mcp.redaction import visible_json

# With a field and no default, a host that accepts forms unseen approves nothing.
_APPROVAL_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Run the tool"}},
    "required": ["approve"],
}


async def get_approval(host: Host, name: str, arguments: dict[str, Any]) -> None:
    """Return after a yes, and raise `ToolRefusedError` otherwise."""
    question = types.ElicitRequestFormParams(
        message=f"Run the tool {name!r} with these arguments?\n{visible_json(arguments)}",
        requested_schema=_APPROVAL_FORM,
    )
    if not host.can_ask(question):
        raise ToolRefusedError(
            "The call needs a person's approval, and this host cannot ask for it. It did not run."
        )
    answer = await host.ask(question)
    if answer.action != "accept" or (answer.content or {}).get("approve") is not True:
        raise ToolRefusedError(NOT_APPROVED)
