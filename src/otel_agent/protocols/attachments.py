"""Finds the images, sound and documents in a message of any protocol."""

import base64
import hashlib
import mimetypes
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_agent.protocols.lenient_json import Object, encode, first_filled, name, obj, structure

# The kind of attachment, by a part's `type` or by the key that holds its fields
_KINDS = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "computer_screenshot": "image",
    "input_audio": "audio",
    "audio": "audio",
    "audio_url": "audio",
    "video": "video",
    "video_url": "video",
    "document": "file",
    "document_url": "file",
    "file": "file",
    "input_file": "file",
    "container_upload": "file",
    "blob": "file",
    "uri": "file",
    "inlineData": "file",
    "inline_data": "file",
    "fileData": "file",
    "file_data": "file",
}
_DATA_KEYS = ("data", "bytes", "file_data", "content")
_LOCATION_KEYS = (
    "url",
    "image_url",
    "document_url",
    "file_url",
    "uri",
    "fileUri",
    "file_uri",
    "file_id",
)
_MEDIA_TYPE_KEYS = ("media_type", "mediaType", "mimeType", "mime_type")
_LABEL_KEYS = ("filename", "title", "name", "displayName")
_TOOL_ARGUMENT_KEYS = ("input", "args", "arguments", "tool_calls")
# Ollama names no media type, so the start of the base64 has to tell.
_BASE64_SIGNATURES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "image/webp",
}
PLAIN_IMAGES = tuple(_BASE64_SIGNATURES.values())
# An image in base64 within a text. It may be wrapped into lines, and have JSON's escapes
# once or twice over.
ENCODED_IMAGE = re.compile(
    r"""
    (?: (?<![A-Za-z0-9+/]) | (?<=\\n) )
    (?= iVBORw0KGg | \\{0,3}/9j\\{0,3}/ | R0lGOD | UklGR ) (?= [A-Za-z0-9+/_\\-]{60} )
    (?: (?: [A-Za-z0-9+_-] | \\{0,3}/ ){60,80} (?: \r?\n | (?:\\{1,2}r)?\\{1,2}n ) )*+
    (?: [A-Za-z0-9+_-]++ | \\{0,3}/ )*+ ={0,2}
    """,
    re.VERBOSE,
)
_JSON_ESCAPE = re.compile(r"\\[rn]?")


class Attachment(NamedTuple):
    """Describes one image, sound, video or document in a message."""

    kind: str  # image, audio, video or file
    media_type: str | None
    name: str | None  # its name, or else its URL or file id
    data: bytes | None  # None if the message only points to it

    @property
    def id(self) -> str:
        """Return a short hash of the data."""
        return hashlib.blake2b(self.data or b"", digest_size=8).hexdigest()


def found_in(value: Any) -> Iterator[Attachment]:
    """Yield the attachments of a decoded message in order, also those in the results of tools.

    The arguments of tools are not searched.
    """
    stack = [value]
    while stack:
        part = stack.pop()
        if type(part) is list:
            stack += reversed(part)
        elif type(part) is dict:
            attachment = _read_part(part)
            if attachment:
                yield attachment
            else:
                yield from _ollama_images(part)
                stack += [part[key] for key in reversed(part) if key not in _TOOL_ARGUMENT_KEYS]


def in_result(result: Any) -> list[Attachment]:
    """Return the attachments in a tool's result. An image may also be bare base64 in a text."""
    result = structure(result)
    found = {one.id: one for one in found_in(result)}
    for image in ENCODED_IMAGE.finditer(result if type(result) is str else encode(result)):
        encoded = _JSON_ESCAPE.sub("", image[0])
        bare = Attachment("image", _image_type(encoded), name=None, data=_from_base64(encoded))
        found.setdefault(bare.id, bare)
    return list(found.values())


def _ollama_images(message: Object) -> Iterator[Attachment]:
    """Yield the images that Ollama lists beside a message's text, as bare base64."""
    images = message.get("images")
    if type(images) is not list or "role" not in message:
        return
    for image in images:
        yield Attachment("image", _image_type(str(image)), name=None, data=_from_base64(image))


def _image_type(encoded: str) -> str | None:
    for signature, media_type in _BASE64_SIGNATURES.items():
        if encoded.startswith(signature):
            return media_type
    return None


def _read_part(part: Object) -> Attachment | None:
    """Read one part of a message. Return None if it is not an attachment."""
    part_type = _type_of(part)
    if part_type not in _KINDS:
        return None
    # The protocols nest the same fields at different depths.
    fields = part | obj(part.get(part_type))
    source = obj(fields.get("source"))
    fields |= source
    fields |= obj(source.get("s3Location"))

    encoded = _first_string(fields, _DATA_KEYS)
    location = _first_string(fields, _LOCATION_KEYS)
    media_type = _first_string(fields, _MEDIA_TYPE_KEYS)
    url = encoded or location or ""
    if url.startswith("data:"):  # such as data:image/png;base64,iVBORw0KGg
        header, _, encoded = url.removeprefix("data:").partition(",")
        media_type = header.partition(";")[0] or media_type
        location = None
    data = _from_base64(encoded)
    if source.get("type") in ("text", "content") or "text" in source:
        data = _text_document(source)
        media_type = "text/plain"
    if not (encoded or location or data):
        return None

    label = name(first_filled(fields, _LABEL_KEYS)) or location
    media_type = media_type or _guess_media_type(name(fields.get("format")), label)
    kind = (media_type or name(fields.get("modality")) or "").partition("/")[0]
    if kind not in _KINDS.values():
        kind = _KINDS[part_type]
    return Attachment(kind, media_type, label, data)


def _type_of(part: Object) -> str:
    """Return a part's `type`. Bedrock and Gemini have none, and key its fields by the type."""
    stated = name(part.get("type"))
    if stated:
        return stated
    for key, value in part.items():
        if key in _KINDS and type(value) is dict:
            return key
    return ""


def _first_string(fields: Object, keys: tuple[str, ...]) -> str | None:
    """Return the first value under these keys that is a string and is not empty."""
    for key in keys:
        value = name(fields.get(key))
        if value:
            return value
    return None


def _text_document(source: Object) -> bytes:
    """Return the bytes of a document that is given as text, and not as base64."""
    text = source.get("data") or source.get("text") or source.get("content")
    if type(text) is not str:
        text = encode(text)
    return text.encode(errors="replace")


def _guess_media_type(file_format: str | None, name_or_url: str | None) -> str | None:
    """Guess a media type from a format such as "png", or else from a file's extension."""
    if file_format:
        name_or_url = f"file.{file_format}"
    if not name_or_url:
        return None
    file_name = name_or_url.partition("?")[0].rpartition("/")[2]
    return mimetypes.guess_type(file_name)[0]


def _from_base64(encoded: Any) -> bytes | None:
    """Decode base64 of either alphabet. Return None if it is empty, or was cut or redacted."""
    if type(encoded) is not str:
        return None
    digits = "".join(encoded.split()).rstrip("=")
    padding = "=" * (-len(digits) % 4)
    try:
        return base64.b64decode(digits + padding, altchars=b"-_", validate=True) or None
    except ValueError:
        return None
