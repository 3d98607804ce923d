"""Finds a skill's file, and checks what the server sends for it."""

import base64
import hashlib
import posixpath
from urllib.parse import quote

import mcp_types as types

from di_mcp.client.skills.models import MAIN_FILE, Skill, SkillFile, SkillResource, is_inside
from di_mcp.errors import SkillError, SkillVerificationError, did_you_mean
from di_mcp.redaction import excerpt

_MAX_FILES = 512
_MAX_BYTES = 16 * 2**20


class WantedFile:
    """Making one raises if the entry does not allow that path, so that nothing is fetched for it."""

    def __init__(self, skill: Skill, path: str) -> None:
        self._skill = skill
        self._path = posixpath.normpath(path)
        files = skill.files
        self._listed: SkillResource | None = files.get(self._path)
        if len(files) > _MAX_FILES or sum(each.size for each in files.values()) > _MAX_BYTES:
            raise self._too_large()
        if not (self._listed or (skill.resources == "dynamic" and is_inside(self._path))):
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
        from di_mcp.client.skills.frontmatter import difference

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
