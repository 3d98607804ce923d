"""Finds the image, document or text file in a content block, by its bytes: labels are often wrong."""

import base64
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from email.message import Message

import mcp_types as types

from di_mcp.integrations.limits import Limits

_LABELS = frozenset({"image/gif", "image/jpeg", "image/jpg", "image/png", "image/webp"})
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 1000
_PDF = "application/pdf"
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
_TEXT_LABEL = re.compile(
    r"text/.*|application/(.*[+-])?(json|jsonl|ndjson|xml|yaml|toml|csv|sql|javascript|sh)"
)


@dataclass(frozen=True)
class Media:
    """An image or a PDF document. As text it is a mark."""

    media_type: str
    data: bytes

    def __str__(self) -> str:
        return f"[{'image' if self.is_image else 'document'}: {self.media_type}]"

    @property
    def is_image(self) -> bool:
        return self.media_type != _PDF

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def file_in(block: types.ContentBlock, limits: Limits) -> Media | str | None:
    """Return the block's image, document or text, a mark if the API would refuse it, or else None."""
    match block:
        case (
            types.ImageContent(mime_type=label, data=encoded)
            | types.EmbeddedResource(resource=types.BlobResourceContents(mime_type=label, blob=encoded))
        ):
            header = Message()
            header["content-type"] = label or "application/octet-stream"
        case _:
            return None
    kind = header.get_content_type()
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
        if _TEXT_LABEL.fullmatch(kind):
            return data.decode(header.get_content_charset("utf-8-sig"), errors="replace")
    except (LookupError, ValueError):
        return None
    if data.startswith(b"%PDF-"):
        return _document(data, limits)
    return _image(data, limits) if kind in _LABELS else None


def within_count(media: Sequence[Media], limits: Limits) -> Callable[[Media], bool]:
    """Return what says yes to as many of these images and documents as one message may have, in turn."""
    left = {True: limits.most_images, False: limits.most_documents}
    if limits.many_images and any(_longest_side(each) > limits.many_images[1] for each in media):
        left[True] = min(limits.most_images, limits.many_images[0])
    room = limits.most_media_bytes

    def keeps(each: Media) -> bool:
        nonlocal room
        if fits := left[each.is_image] > 0 and len(each.data) <= room:
            left[each.is_image] -= 1
            room -= len(each.data)
        return fits

    return keeps


def _document(data: bytes, limits: Limits) -> Media | str:
    if len(data) > limits.most_document_bytes:
        return f"[document: {_PDF}, too large to show: {len(data)} bytes, over {limits.most_document_bytes}]"
    if (pages := len(_PDF_PAGE.findall(data))) > limits.most_pages:
        return f"[document: {_PDF}, too large to show: {pages} pages, over {limits.most_pages}]"
    return f"[document: {_PDF}, encrypted]" if b"/Encrypt" in data else Media(_PDF, data)


def _image(data: bytes, limits: Limits) -> Media | str | None:
    if (media_type := _media_type(data)) is None:
        return None
    image = Media(media_type, data)
    if len(data) > limits.most_image_bytes:
        return f"[image: {media_type}, too large to show: {len(data)} bytes, over {limits.most_image_bytes}]"
    if limits.most_image_side and (side := _longest_side(image)) > limits.most_image_side:
        return f"[image: {media_type}, too large to show: {side} pixels long, over {limits.most_image_side}]"
    return image if media_type in limits.image_types else str(image)


def _media_type(data: bytes) -> str | None:
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if data.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    return "image/webp" if data.startswith(b"RIFF") and data[8:12] == b"WEBP" else None


def _longest_side(image: Media) -> int:
    """In pixels, or 0 if the header does not tell."""
    data = image.data
    try:
        match image.media_type, data[12:16]:
            case "image/png", b"IHDR":
                sides = struct.unpack_from(">II", data, 16)
            case "image/gif", _:
                sides = struct.unpack_from("<HH", data, 6)
            case "image/jpeg", _:
                sides = _jpeg_sides(data)
            case "image/webp", b"VP8 ":
                sides = tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
            case "image/webp", b"VP8L":
                [bits] = struct.unpack_from("<I", data, 21)
                sides = ((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
            case "image/webp", b"VP8X":
                sides = tuple(int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
            case _:
                sides = ()
    except struct.error:
        return 0
    return max(sides, default=0)


def _jpeg_sides(data: bytes) -> tuple[int, ...]:
    at = 2
    for _ in range(_MOST_JPEG_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF:
            break
        if marker in _JPEG_FRAMES:
            return struct.unpack_from(">HH", data, at + 5)
        at += 1 if marker == 0xFF else 2 + length  # 0xFF is padding.
    return ()
