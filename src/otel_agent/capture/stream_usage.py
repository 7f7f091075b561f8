"""Ask a Chat Completions stream for its usage, and hide that usage from the program.

This is the `stream_usage` setting.
"""

import re
from typing import Any

import msgspec

from otel_agent.base.compression import decompressor
from otel_agent.protocols import lenient_json
from otel_agent.protocols.openai_chat import OpenAIChat
from otel_agent.protocols.types import Request

# These send usage unasked, and some of them refuse the option.
_PROVIDERS_THAT_SEND_USAGE = ("mistral_ai", "groq", "openrouter", "perplexity")
_TOP_LEVEL_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
# One server-sent event, with the empty line that ends it: b'data: {...}\n\n'
_EVENT = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)", re.DOTALL)
# What the option adds to every event but the last: b',"usage":null'
_NULL_USAGE = re.compile(rb', ?"usage": ?null')


def lacks_usage(request: Request, provider: str) -> bool:
    """Whether this is a stream that reports its usage only if it is asked to."""
    if not isinstance(request.protocol, OpenAIChat):
        return False
    return request.stream and provider not in _PROVIDERS_THAT_SEND_USAGE


def asking_for_usage(body: bytes) -> bytes | None:
    """Return the request body with `include_usage` switched on.

    Return None if the program has set that option itself, or if the body is not a JSON object.
    """
    try:
        fields = _TOP_LEVEL_FIELDS.decode(body)
    except msgspec.DecodeError:
        return None
    options = lenient_json.obj(lenient_json.decode(fields.get("stream_options", b"{}")))
    if "include_usage" in options:
        return None
    options = options | {"include_usage": True}
    return msgspec.json.encode(fields | {"stream_options": options})


class UsageFilter:
    """Turns a stream into what it would have been without the option, and decompresses it."""

    def __init__(self, content_encoding: str) -> None:
        self._decompress = decompressor(content_encoding)
        self._partial_event = b""

    def feed(self, chunk: bytes) -> bytes:
        """Return the events that this chunk completes, without their usage."""
        if self._decompress:
            chunk = b"".join(self._decompress(chunk))
        data = self._partial_event + chunk
        events = []
        position = 0
        while event := _EVENT.match(data, position):
            events.append(_without_usage(event[0]))
            position = event.end()
        self._partial_event = data[position:]
        return b"".join(events)

    def finish(self) -> bytes:
        """Return what is left at the end of the stream."""
        last_event = self._partial_event
        self._partial_event = b""
        return _without_usage(last_event)


def _without_usage(event: bytes) -> bytes:
    """Return the event without its empty usage, or nothing if usage is all that it holds."""
    event = _NULL_USAGE.sub(b"", event)
    if b'"usage"' not in event:
        return event
    _, _, data = event.partition(b"data:")
    if _has_only_usage(lenient_json.obj(lenient_json.decode(data))):
        return b""
    return event


def _has_only_usage(chunk: dict[str, Any]) -> bool:
    if not chunk.get("usage") or chunk.get("error"):
        return False
    for choice in lenient_json.objects(chunk.get("choices")):
        delta = lenient_json.obj(choice.get("delta"))
        if choice.get("finish_reason") or any(delta.values()):
            return False
    return True
