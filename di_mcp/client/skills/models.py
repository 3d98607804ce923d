"""A skill's entry, and one of its files."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAIN_FILE = "SKILL.md"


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
            if MAIN_FILE not in files or len(files) != len(self.resources) or not all(map(is_inside, files)):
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


def is_inside(path: str) -> bool:
    return "\\" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))
