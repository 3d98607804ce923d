"""A result's content as a model can take it: text, images, documents, and structured content as JSON."""

import base64
import json
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from encodings.aliases import aliases
from functools import partial
from itertools import groupby, islice
from typing import Any

import mcp_types as types

from di_mcp.integrations.limits import Limits
from di_mcp.runtime.pacing import Steps, take_turn
from di_mcp.tool_result import ToolResult, block_text, mark_unknown
from di_mcp.tools.exposure import ExposedTool, ToolDefinition

_LABELS = frozenset({"image/gif", "image/jpeg", "image/jpg", "image/png", "image/webp"})
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 1000
_PDF = "application/pdf"
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
_TEXT_LABEL = re.compile(
    r"text/.*|application/(.*[+-])?(json|jsonl|ndjson|xml|yaml|toml|csv|sql|javascript|sh)"
)
_MANY_PARTS = 200
_LONGEST_LABEL = 255
_CHARSET = re.compile(r""";\s*charset\s*=\s*["']?([\w.:-]+)""")
# Python has other codecs that are no charsets, some very slow, and remembers each name that it is asked for.
_CHARSETS = frozenset({*aliases, *aliases.values(), "koi8_u", "utf_8_sig"})

# These bound the work on a large result. Past them, the data counts as new unless the text is JSON itself.
_LONGEST_PARSED, _MOST_PARSED_VALUES = 1_000_000, 20_000
_MOST_VALUES = 5_000
# Counted in characters that are searched. Each attempt counts as some, too.
_MOST_EFFORT, _ATTEMPT = 30_000_000, 1000
# JSON is written a piece at a time, each of at most so many values and characters, and so many levels.
_PIECE, _LEVELS_IN_PIECE = 20_000, 16
_MEMBERS_IN_PIECE = 200

_Members = list[Any] | dict[str, Any]
_dumps = partial(json.dumps, ensure_ascii=False, check_circular=False)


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


async def parts_of(result: ToolResult, tool: ToolDefinition, limits: Limits) -> tuple[str | Media, ...]:
    """Return all of a result that is for the model, with a mark for each block that it cannot be given.

    A large result is read in steps, since this runs on the application's loop.
    """
    if isinstance(tool, ExposedTool) and tool.source.belongs_to_tenant:
        await take_turn()  # So that a long first step counts against the tenant too.
    parts = await _content_of(result, limits)
    if result.data is None:
        return tuple(parts)
    settings = tool.source.settings if isinstance(tool, ExposedTool) else None
    choice = settings.tools.structured_content if settings else "auto"
    has_text = any(isinstance(block, types.TextContent) and block.text for block in result.content)
    if choice == "data":
        parts = [part for part in parts if isinstance(part, Media)]
    elif has_text and (
        choice == "text"
        or _has_own_ui(tool.tool)
        or await _holds_all_values("\n".join(map(str, parts)), result.data)
    ):
        return tuple(parts)
    return (*parts, await _json_in_steps(result.data))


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


async def _content_of(result: ToolResult, limits: Limits) -> list[str | Media]:
    """Return the blocks' parts, and never very many, since each costs time at every later stage."""
    parts: list[str | Media] = []
    left, steps = {True: limits.most_images, False: limits.most_documents}, Steps()
    for part in filter(None, _blocks(result, limits)):
        if isinstance(part, Media):
            left[part.is_image] -= 1
            if left[part.is_image] < 0 and len(parts) > _MANY_PARTS:
                part = str(part)
        parts.append(part)
        await steps.next()
    if len(parts) <= _MANY_PARTS:
        return parts
    runs = groupby(parts, key=type)
    return [part for kind, run in runs for part in (["\n".join(map(str, run))] if kind is str else run)]


def _blocks(result: ToolResult, limits: Limits) -> Iterator[str | Media]:
    for block in result.content:
        audience = block.annotations.audience if block.annotations else None
        if audience and "assistant" not in audience:
            yield f"[{block.type}: for the user only]"
        elif isinstance(block, types.ResourceLink):
            details = filter(None, (block.title or block.name, block.mime_type, block.description))
            yield f"[resource link: {' | '.join([block.uri, *details])}]"
        else:
            yield _file_in(block, limits) or block_text(block)
    yield from map(mark_unknown, result.unknown_content)


def _file_in(block: types.ContentBlock, limits: Limits) -> Media | str | None:
    """Return the block's image, document or text, a mark if the API would refuse it, or else None.

    An image or a document is known by its bytes, since labels are often wrong.
    """
    match block:
        case (
            types.ImageContent(mime_type=label, data=encoded)
            | types.EmbeddedResource(resource=types.BlobResourceContents(mime_type=label, blob=encoded))
        ):
            label = (label or "")[:_LONGEST_LABEL].lower()
        case _:
            return None
    kind = label.partition(";")[0].strip()
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
        if _TEXT_LABEL.fullmatch(kind):
            charset = named[1].replace("-", "_") if (named := _CHARSET.search(label)) else "utf_8_sig"
            return data.decode(charset, errors="replace") if charset in _CHARSETS else None
    except (LookupError, ValueError):
        return None
    if data.startswith(b"%PDF-"):
        return _document(data, limits)
    return _image(data, limits) if kind in _LABELS else None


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


def _has_own_ui(tool: types.Tool) -> bool:
    """Tell whether the tool's structured content is meant for a page that shows it to the user."""
    meta = tool.meta or {}
    ui = meta.get("ui")
    return (isinstance(ui, dict) and "resourceUri" in ui) or not meta.keys().isdisjoint(
        ("ui/resourceUri", "openai/outputTemplate")
    )


async def _holds_all_values(text: str, data: Any) -> bool:
    """Tell whether each string, number and boolean of the data stands in the text."""
    if len(text) <= _LONGEST_PARSED and sum(map(text.count, ",[{")) <= _MOST_PARSED_VALUES:
        with suppress(ValueError, RecursionError):
            # The official SDKs wrap a value that is no object.
            if data in ((parsed := json.loads(text)), {"result": parsed}):
                return True
    sought, at, search, steps = 0, 0, _Search(text), Steps()
    for value in _values(data):
        await steps.next()
        if value in (None, ""):
            continue
        if (sought := sought + 1) > _MOST_VALUES:
            return text[:100].lstrip().startswith(("{", "["))
        # Mostly they come in the same order.
        if (at := search.find(value, at)) < 0 and (at := search.find(value, 0)) < 0:
            return False
    return True


def _values(data: Any) -> Iterator[Any]:
    """Yield each value in the data, and None for a list or an object, so that no step is long."""
    if isinstance(data, dict | list):
        yield None
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values(item)
    else:
        yield data


class _Search:
    """Seeks values in one text, with a bounded effort for all of them."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._effort = 0

    def find(self, value: str | float, start: int) -> int:
        """Return where a spelling of the value begins, or -1. The 7 in "17 items" is none."""
        text = self._text
        if isinstance(value, str) and len(value) > _LONGEST_PARSED:  # Its start and its length have to do.
            places = (text.find(each, start, start + _LONGEST_PARSED) for each in _spellings(value[:_PIECE]))
            return max(places) if len(value) <= len(text) else -1
        for spelling in _spellings(value):
            at, limit = start, min(len(text), start + len(spelling) + _LONGEST_PARSED)
            while self._effort < _MOST_EFFORT:
                found = text.find(spelling, at, limit)
                self._effort += _ATTEMPT + (limit if found < 0 else found) - at
                if found < 0:
                    break
                at, end = found + 1, found + len(spelling)
                if not (
                    _joins(text[found - 1 : found], spelling[0]) or _joins(text[end : end + 1], spelling[-1])
                ):
                    return found
        return -1


def _spellings(value: str | float) -> Iterator[str]:
    yield str(value)
    if isinstance(value, str):
        yield from (json.dumps(value, ensure_ascii=each)[1:-1] for each in (False, True))
    else:
        yield json.dumps(value).removesuffix(".0")


def _joins(neighbour: str, edge: str) -> bool:
    return neighbour.isascii() and neighbour.isalnum() and edge.isalnum()


async def _json_in_steps(data: Any) -> str:
    """Return what `json.dumps` does. A thread would not help, since that holds the interpreter's lock."""
    pieces, unfinished, steps = [], [_split([data])], Steps()
    while unfinished:
        await steps.next()
        if (piece := next(unfinished[-1], None)) is None:
            unfinished.pop()
        elif isinstance(piece, str):
            pieces.append(piece)
        else:
            unfinished.append(_split(piece))
    return "".join(pieces)


def _split(members: _Members) -> Iterator[str | _Members]:
    """Yield what stands between the brackets: as JSON, or as fewer members that are to be split in turn."""
    if _is_one_piece(members):
        yield _dumps(members)[1:-1]
    elif len(members) > 1:
        rest: Iterator[Any] = iter(members.items() if isinstance(members, dict) else members)
        count = min(len(members) // 4 + 1, _MEMBERS_IN_PIECE)
        for start in range(0, len(members), count):
            yield ", " if start else ""
            yield type(members)(islice(rest, count))
    else:  # One large string, list or object. An empty one gives its key, and its quotes or brackets.
        [value] = members.values() if isinstance(members, dict) else members
        empty = _dumps(
            dict.fromkeys(members, type(value)()) if isinstance(members, dict) else [type(value)()]
        )
        yield empty[1:-2]
        if isinstance(value, str):
            yield from (_dumps(value[at : at + _PIECE])[1:-1] for at in range(0, len(value), _PIECE))
        else:
            yield value
        yield empty[-2]


def _is_one_piece(members: _Members) -> bool:
    level: list[Any] = [members]
    size = 0
    for _ in range(_LEVELS_IN_PIECE):
        size += sum(map(len, level))
        if size > _PIECE or not level:
            return size <= _PIECE
        inner = (each.values() if type(each) is dict else each for each in level if type(each) is not str)
        level = [value for values in inner for value in values if type(value) in (str, dict, list)]
    return False
