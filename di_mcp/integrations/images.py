"""Finds the image in a content block. Its bytes decide its type and size, since labels are often wrong."""

import base64
import struct
from dataclasses import dataclass

import mcp_types as types

from di_mcp.integrations.limits import Limits

_LABELS = frozenset({"image/gif", "image/jpeg", "image/jpg", "image/png", "image/webp"})
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 1000


@dataclass(frozen=True)
class Image:
    media_type: str
    data: bytes

    def __str__(self) -> str:
        return f"[image: {self.media_type}]"

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def image_in(block: types.ContentBlock, limits: Limits) -> Image | str | None:
    """Return the block's image, a mark if the API would refuse it, or None if there is none."""
    data = _bytes_of(block)
    if (media_type := _media_type(data)) is None:
        return None
    image = Image(media_type, data)
    if len(data) > limits.most_image_bytes:
        return f"[image: {media_type}, too large to show: {len(data)} bytes, over {limits.most_image_bytes}]"
    if limits.most_image_side and (side := _longest_side(image)) > limits.most_image_side:
        return f"[image: {media_type}, too large to show: {side} pixels long, over {limits.most_image_side}]"
    return image if media_type in limits.image_types else str(image)


def _bytes_of(block: types.ContentBlock) -> bytes:
    match block:
        case (
            types.ImageContent(mime_type=label, data=encoded)
            | types.EmbeddedResource(resource=types.BlobResourceContents(mime_type=label, blob=encoded))
        ) if label and label.lower() in _LABELS:
            try:
                return base64.b64decode("".join(encoded.split()), validate=True)
            except ValueError:
                return b""
    return b""


def _media_type(data: bytes) -> str | None:
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if data.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    return "image/webp" if data.startswith(b"RIFF") and data[8:12] == b"WEBP" else None


def _longest_side(image: Image) -> int:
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
