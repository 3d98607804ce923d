"""Asks a server for entries and files, once it has declared the extension."""

import logging
from typing import Any

from pydantic import ValidationError

from di_mcp.client.connection.connection import Connection
from di_mcp.client.operations.listing import list_all
from di_mcp.client.protocol.modern import SKILLS
from di_mcp.client.skills.models import Skill
from di_mcp.errors import SkillError
from di_mcp.redaction import excerpt
from di_mcp.transports.wire import Message

logger = logging.getLogger("di_mcp.client")


async def list_skills(connection: Connection) -> list[Skill]:
    await _require_extension(connection)
    skills = []
    for entry in (await list_all(connection.reconnector, "skills/list")).items:
        try:
            skills.append(_parse(entry, connection.reconnector.client))
        except SkillError as error:
            logger.warning("Skipped a skill. %s", error)
    return skills


async def get_skill(uri: str, connection: Connection) -> Skill:
    await _require_extension(connection)
    skill = _parse(
        (await connection.read("skills/get", {"uri": uri})).get("skill"), connection.reconnector.client
    )
    if skill.uri != uri:
        raise SkillError(
            f"the server sent the skill {excerpt(skill.uri)} in place of {excerpt(uri)}.",
            client=skill.client,
            fix="Give the URI exactly as list_skills() has it.",
        )
    return skill


async def read_file(uri: str, connection: Connection) -> Message:
    await _require_extension(connection)
    return await connection.read("resources/read", {"uri": uri})


async def _require_extension(connection: Connection) -> None:
    session = await connection.reconnector.connect()
    if SKILLS not in (session.info.capabilities.extensions or {}):
        raise SkillError(
            f"the server offers no skills: it does not declare the extension {SKILLS} "
            f"in protocol {session.version}.",
            client=session.client,
            fix="Skills need a server that has the extension, and protocol 2026-07-28 or later.",
        )


def _parse(entry: Any, client: str) -> Skill:
    given = entry if isinstance(entry, dict) else {}
    try:
        return Skill.model_validate({**given, "client": client})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    cause = f"{'.'.join(map(str, first['loc'][:1]))}: {first['msg']}".removeprefix(": Value error, ")
    raise SkillError(
        f"the entry of the skill {excerpt(str(given.get('uri')))} is malformed: {excerpt(cause)}.",
        client=client,
        fix="Report it to the server's maintainers.",
    )
