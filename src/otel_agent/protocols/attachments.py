"""Images, sound and documents in a message, in any protocol."""

import base64
import hashlib
import mimetypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_agent.protocols.lenient_json import Object, encode, name, obj

# A part's `type`, or its only key
_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("input_audio", "audio", "audio_url"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(
        ("document", "document_url", "file", "input_file", "container_upload", "blob", "uri"),
        "file",
    ),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), "file"),
}
_DATA = ("data", "bytes", "file_data", "content")
_PLACES = ("url", "image_url", "document_url", "file_url", "uri", "fileUri", "file_uri", "file_id")
_TYPES = ("media_type", "mediaType", "mimeType", "mime_type")
# Ollama names no type, so the start of the base64 has to tell.
_SIGNATURES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "image/webp",
}
PLAIN_IMAGES = tuple(_SIGNATURES.values())


class Attachment(NamedTuple):
    kind: str  # image, audio, video or file
    media_type: str | None
    name: str | None  # or where it is
    data: bytes | None  # None if the message only points to it

    @property
    def id(self) -> str:
        return hashlib.blake2b(self.data or b"", digest_size=8).hexdigest()


def found_in(value: Any) -> Iterator[Attachment]:
    """In order, also inside tools' results. The arguments of a tool are not looked into."""
    waiting = [value]
    while waiting:
        if type(part := waiting.pop()) is list:
            waiting += part[::-1]
        elif type(part) is dict and (attachment := _read(part)):
            yield attachment
        elif type(part) is dict:
            for image in (
                part["images"] if type(part.get("images")) is list and "role" in part else ()
            ):
                known = (
                    kind for start, kind in _SIGNATURES.items() if str(image).startswith(start)
                )
                yield Attachment("image", next(known, None), None, _decoded(image))
            waiting += [
                part[key]
                for key in reversed(part)
                if key not in ("input", "args", "arguments", "tool_calls")
            ]


def _read(part: Object) -> Attachment | None:
    key = name(part.get("type")) or next(
        (key for key in part if key in _KINDS and type(part[key]) is dict), ""
    )
    if key not in _KINDS:
        return None
    fields = part | obj(part.get(key))
    fields |= (source := obj(fields.get("source")))
    fields |= obj(source.get("s3Location"))
    data, place, media_type = (
        next(filter(None, (name(fields.get(k)) for k in keys)), None)
        for keys in (_DATA, _PLACES, _TYPES)
    )
    label = name(
        fields.get("filename")
        or fields.get("title")
        or fields.get("name")
        or fields.get("displayName")
    )
    if (data or place or "").startswith("data:"):
        head, _, data = (data or place or "").partition(",")
        place, media_type = None, head[5:].partition(";")[0] or media_type
    content = _decoded(data)
    if (
        source.get("type") in ("text", "content") or "text" in source
    ):  # a document that is given as text
        text = source.get("data") or source.get("text") or source.get("content")
        content, media_type = (
            (text if type(text) is str else encode(text)).encode(errors="replace"),
            "text/plain",
        )
    if not (data or place or content):
        return None
    if not media_type and (
        hint := f"a.{fields['format']}" if name(fields.get("format")) else label or place
    ):
        media_type = mimetypes.guess_type(hint.partition("?")[0].rpartition("/")[2])[0]
    kind = (media_type or name(fields.get("modality")) or "").partition("/")[0]
    return Attachment(
        kind if kind in _KINDS.values() else _KINDS[key], media_type, label or place, content
    )


def _decoded(data: Any) -> bytes | None:
    """None too if it was cut or redacted."""
    digits = "".join(data.split()).rstrip("=") if type(data) is str else ""
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True) or None
    except ValueError:
        return None
