"""Reading the event name of an OTLP log record.

opentelemetry-proto knows this field only from 1.35 on, and a program on protobuf 4 can have only
1.27. So we read the name from the record's bytes, and not from the parsed message.
"""

import msgspec

from otel_agent.base import protobuf_fields
from otel_agent.receiver.otlp.splitting import Piece

_EVENT_NAME_FIELD = 12


class _JsonRecord(msgspec.Struct):
    """A record's event name, in the two spellings that protobuf's JSON allows."""

    event_name: str | None = None
    camel_case_name: str | None = msgspec.field(default=None, name="eventName")


def from_protobuf(record: Piece) -> str:
    """Return the event name, or "" if there is none. Raises ValueError."""
    names = protobuf_fields.parts(memoryview(record), _EVENT_NAME_FIELD)
    if not names:
        return ""
    return str(names[-1], "utf-8")  # of a field that is repeated, protobuf keeps the last


def from_json(record: Piece) -> str:
    """Return the event name, or "" if there is none. Raises msgspec.DecodeError."""
    names = msgspec.json.decode(record, type=_JsonRecord)
    return names.camel_case_name or names.event_name or ""
