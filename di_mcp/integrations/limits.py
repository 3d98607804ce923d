"""What each model API refuses. One refused tool or image fails every request of a conversation."""

from dataclasses import dataclass, replace
from typing import Literal

ModelAPI = Literal["openai", "openai-responses", "anthropic", "gemini", "gemini-interactions", "bedrock"]

_COMBINATORS = frozenset({"allOf", "anyOf", "oneOf"})


@dataclass(frozen=True, eq=False)
class Limits:
    """What an API asks beyond a valid JSON Schema 2020-12 of an object.

    Attributes:
        name: The API, in a warning.
        not_at_root: Keywords that it refuses at the root of a schema.
        needs_items: Every array needs `items`.
        no_lookaround: No `pattern` may look ahead or behind.
        plain_names: An argument's name is 1 to 64 of letters, digits, `_`, `.` and `-`.
        plain_refs: A `$ref` is a plain pointer, and no loop of them is required all the way round.
        lone_refs: Only `description` and `default` may stand beside a `$ref`.
        plain_classes: A `pattern` spells out classes such as `\\d`, of which llama.cpp makes no grammar.
        most_images: In one message.
        many_images: A lower count of images, and the side in pixels above which it applies.
    """

    name: str
    not_at_root: frozenset[str] = frozenset()
    needs_items: bool = False
    no_lookaround: bool = False
    plain_classes: bool = False
    plain_names: bool = False
    plain_refs: bool = False
    lone_refs: bool = False
    most_tools: int | None = None
    image_types: frozenset[str] = frozenset({"image/gif", "image/jpeg", "image/png", "image/webp"})
    most_image_bytes: int = 15_000_000  # 20 MB as base64.
    most_image_side: int | None = None
    most_images: int = 100
    most_media_bytes: int = 15_000_000  # Of one message's images and documents. A request is bounded too.
    many_images: tuple[int, int] | None = None
    # Of PDF files, within what Bedrock and Anthropic take. A larger one would also fill the model's context.
    most_documents: int = 5
    most_document_bytes: int = 4_500_000
    most_pages: int = 100


OPENAI = Limits(
    "OpenAI",
    not_at_root=_COMBINATORS | {"const", "enum", "not"},
    needs_items=True,
    no_lookaround=True,
    plain_classes=True,
    most_tools=128,
)
ANTHROPIC = Limits(
    "Anthropic",
    not_at_root=_COMBINATORS,
    plain_names=True,
    most_image_bytes=3_932_160,  # 5 MiB as base64.
    most_image_side=8000,
    many_images=(20, 2000),
)
BEDROCK = replace(ANTHROPIC, name="Bedrock", most_image_bytes=3_750_000, most_images=20)
GEMINI = Limits(
    "Gemini", plain_refs=True, lone_refs=True, most_tools=512, image_types=OPENAI.image_types - {"image/gif"}
)
# A framework may have any model behind it. The name is that of the API with the lowest tool count.
ANY_MODEL = replace(
    OPENAI,
    plain_names=True,
    plain_refs=True,
    most_image_bytes=BEDROCK.most_image_bytes,
    most_image_side=BEDROCK.most_image_side,
    most_images=BEDROCK.most_images,
)
