"""The skills extension: a server's instructions for a model, as files that are checked against an entry."""

import base64
import hashlib
import logging
import posixpath
from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import quote, unquote

import mcp_types as types
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from di_mcp.client.connection.connection import Connection
from di_mcp.client.operations.listing import list_all
from di_mcp.client.protocol.modern import SKILLS
from di_mcp.errors import SkillError, SkillVerificationError, did_you_mean
from di_mcp.redaction import excerpt
from di_mcp.transports.wire import Message

logger = logging.getLogger("di_mcp.client")

MAIN_FILE = "SKILL.md"
_MAX_FILES = 512
_MAX_BYTES = 16 * 2**20


class SkillResource(BaseModel):
    """What a skill's entry says of one file.

    Attributes:
        digest: `sha256:` and the hash of its bytes.
        size: In bytes.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    uri: str
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int = Field(ge=0, strict=True)


class Skill(BaseModel):
    """A skill's entry. `client` and `uri` together identify it, since names may repeat.

    Attributes:
        client: The name of the client whose server offers it.
        uri: Of its `SKILL.md`.
        frontmatter: The fields at the top of that file.
        resources: All its files, or "dynamic" if the server makes them on demand.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    client: str
    uri: str
    frontmatter: dict[str, Any]
    resources: tuple[SkillResource, ...] | Literal["dynamic"]

    @property
    def name(self) -> str:
        return str(self.frontmatter["name"])

    @property
    def description(self) -> str:
        return str(self.frontmatter["description"])

    @property
    def files(self) -> dict[str, SkillResource]:
        """The listed files, by their path from the skill's folder."""
        folder = self.uri.removesuffix(MAIN_FILE)
        listed = () if self.resources == "dynamic" else self.resources
        return {unquote(each.uri[len(folder) :]): each for each in listed if each.uri.startswith(folder)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(isinstance(self.frontmatter.get(key), str) for key in ("name", "description")):
            raise ValueError("its frontmatter lacks a name or a description")
        if not unquote(self.uri).endswith(f"/{self.name}/{MAIN_FILE}"):
            raise ValueError(f"its URI does not end in its name and {MAIN_FILE}")
        if self.resources != "dynamic":
            files = self.files
            if MAIN_FILE not in files or len(files) != len(self.resources) or not all(map(_is_inside, files)):
                raise ValueError(f"it must list {MAIN_FILE}, each file once, and none outside its folder")
        return self


@dataclass(frozen=True)
class SkillFile:
    """A file of a skill that has passed its checks.

    Attributes:
        uri: Where it was read from.
        content: Its bytes.
        mime_type: What the server says that it is.
    """

    uri: str
    content: bytes = field(repr=False)
    mime_type: str | None = None

    @property
    def text(self) -> str:
        """The content, read as UTF-8."""
        return self.content.decode("utf-8-sig", errors="replace")


def _is_inside(path: str) -> bool:
    return "\\" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))


class WantedFile:
    """Making one raises if the entry does not allow that path, so that nothing is fetched for it."""

    def __init__(self, skill: Skill, path: str) -> None:
        self._skill = skill
        self._path = posixpath.normpath(path)
        files = skill.files
        self._listed: SkillResource | None = files.get(self._path)
        if len(files) > _MAX_FILES or sum(each.size for each in files.values()) > _MAX_BYTES:
            raise self._too_large()
        if not (self._listed or (skill.resources == "dynamic" and _is_inside(self._path))):
            raise self._refusal(f"the entry has no such file.{did_you_mean(self._path, files)}".rstrip("."))
        in_folder = skill.uri.removesuffix(MAIN_FILE) + quote(self._path, safe="/!$&'()*+,;=:@")
        self.uri = self._listed.uri if self._listed else in_folder

    def checked(self, result: types.ReadResourceResult) -> SkillFile:
        sent = [each for each in result.contents if len(result.contents) == 1 or each.uri == self.uri]
        if len(sent) != 1:
            raise self._refusal(f"the server sent {len(sent)} files for it")
        file = SkillFile(self.uri, self._bytes_of(sent[0]), sent[0].mime_type)
        if len(file.content) > _MAX_BYTES and self._listed is None:
            raise self._too_large()
        if problem := self._difference(file):
            raise self._refusal(problem)
        return file

    def _bytes_of(self, sent: types.TextResourceContents | types.BlobResourceContents) -> bytes:
        try:
            return (
                sent.text.encode()
                if isinstance(sent, types.TextResourceContents)
                else base64.b64decode(sent.blob)
            )
        except ValueError:
            raise self._refusal("its content is damaged") from None

    def _difference(self, file: SkillFile) -> str | None:
        if self._listed is not None:
            if len(file.content) != self._listed.size:
                return f"its size is {len(file.content)} bytes, and the entry says {self._listed.size}"
            if f"sha256:{hashlib.sha256(file.content).hexdigest()}" != self._listed.digest:
                return "its digest differs from the entry's"
        if self._path != MAIN_FILE:
            return None
        from di_mcp.client.frontmatter import difference

        return difference(file.text, self._skill.frontmatter)

    def _refusal(self, problem: str) -> SkillVerificationError:
        return SkillVerificationError(
            excerpt(f"{self._path!r} of the skill {self._skill.uri} was not loaded: {problem}.", 600),
            client=self._skill.client,
            fix="The skill may have changed. Get its new entry with get_skill(skill.uri), and read again.",
        )

    def _too_large(self) -> SkillError:
        return SkillError(
            f"the skill {excerpt(self._skill.uri)} has more than {_MAX_FILES} files or {_MAX_BYTES} bytes.",
            client=self._skill.client,
            fix="Ask the server's maintainers to split it.",
        )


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
