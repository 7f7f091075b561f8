"""The fields that a program may give a chat, such as `helper` or `user_message`."""

from collections.abc import Mapping

from otel_agent.base.guard import warn_once
from otel_agent.spans import CHAT_FIELDS, ChatContent, ChatField
from otel_agent.tracing.sink import SpanSink
from otel_agent.tracing.values import label

# The fields that become attributes, by keyword
_ATTRIBUTE_FIELDS = {field.keyword: field for field in CHAT_FIELDS if field.keyword}
# The fields that are content, with their names in `ChatContent`
_TEXT_FIELDS = {"system_message": "system", "user_message": "user", "assistant_message": "answer"}
KEYWORDS = frozenset({*_ATTRIBUTE_FIELDS, *_TEXT_FIELDS})

_MAX_NUMBER_CHARACTERS = 18  # so that it fits 64 bits


def set_texts(fields: Mapping[str, object], texts: ChatContent) -> None:
    """Copy the fields that are content into `texts`."""
    for keyword, name in _TEXT_FIELDS.items():
        value = fields.get(keyword)
        if value is not None:
            setattr(texts, name, label(value))


def to_attributes(fields: Mapping[str, object], sink: SpanSink) -> dict[str, object]:
    """Return the redacted attributes for these fields. Unknown keywords are passed over."""
    attributes: dict[str, object] = {}
    for keyword, given in fields.items():
        field = _ATTRIBUTE_FIELDS.get(keyword)
        if field is None or given is None:
            continue
        value = _attribute_value(field, label(given), sink)
        if value is not None:
            attributes[field.attribute] = value
    return attributes


def _attribute_value(field: ChatField, text: str, sink: SpanSink) -> str | int | None:
    """Return what is recorded for a field. Warn and return None if the text does not suit it."""
    if field.keyword == "user":
        return sink.stored_id(text)
    if field.kind is str:
        return sink.redactor.text(text)
    if text.removeprefix("-").isdecimal() and len(text) <= _MAX_NUMBER_CHARACTERS:
        return int(text)
    warn_once(f"{field.keyword} must be a whole number, so it was left out")
    return None
