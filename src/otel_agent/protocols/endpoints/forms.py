"""Turns a multipart form, which uploads a file, into JSON that can be stored and compared."""

import hashlib
import re

import msgspec

from otel_agent.protocols.lenient_json import Object

_MAX_FIELDS = 1000
_END_OF_HEADERS = b"\r\n\r\n"
_FIELD_NAME = re.compile(rb'[; ]name="([^"]*)"')
_FILE_NAME = re.compile(rb'filename="([^"]*)"')


def is_form(body: bytes) -> bool:
    return body.startswith(b"--")


def as_json(body: bytes) -> bytes:
    """Return a form's fields as a JSON object. A file becomes its name, its size and its hash.

    A field whose name ends in `[]` becomes a list, under the name without that.
    """
    boundary = body[: body.find(b"\r\n")]
    fields: Object = {}
    for part in body.split(b"\r\n" + boundary, _MAX_FIELDS):
        headers, _, content = part.partition(_END_OF_HEADERS)
        named = _FIELD_NAME.search(headers)
        if named is None:
            continue
        field_name = named[1].decode(errors="replace")
        value = _value_of(headers, content)
        if field_name.endswith("[]"):
            earlier = fields.get(field_name.removesuffix("[]"))
            values = earlier if type(earlier) is list else []
            fields[field_name.removesuffix("[]")] = [*values, value]
        else:
            fields[field_name] = value
    return msgspec.json.encode(fields)


def _value_of(headers: bytes, content: bytes) -> object:
    file_name = _FILE_NAME.search(headers)
    if file_name is None:
        return content.decode(errors="replace")
    return {
        "filename": file_name[1].decode(errors="replace"),
        "bytes": len(content),
        "sha256": hashlib.sha256(content).hexdigest(),
    }
