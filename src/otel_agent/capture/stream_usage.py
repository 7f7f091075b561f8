"""The `stream_usage` setting: ask a Chat Completions stream for its usage, and keep the answer from the program."""

import re

import msgspec

from otel_agent.base.compression import decompressor
from otel_agent.protocols import lenient_json
from otel_agent.protocols.openai_chat import OpenAIChat
from otel_agent.protocols.types import Request

# They send usage unasked, and some refuse the option.
_UNASKED = ("mistral_ai", "groq", "openrouter", "perplexity")
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_EVENT = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)", re.S)
_NULL_USAGE = re.compile(rb', ?"usage": ?null')


def lacks_usage(request: Request, provider: str) -> bool:
    return isinstance(request.protocol, OpenAIChat) and request.stream and provider not in _UNASKED


def asking_for_usage(body: bytes) -> bytes | None:
    """None if the program has made its own choice."""
    try:
        fields = _FIELDS.decode(body)
    except msgspec.DecodeError:
        return None
    options = lenient_json.obj(lenient_json.decode(fields.get("stream_options", b"{}")))
    if "include_usage" in options:
        return None
    return msgspec.json.encode(fields | {"stream_options": options | {"include_usage": True}})


class UsageFilter:
    """Turns the stream into what it would have been without the option, event by event, and decompressed."""

    def __init__(self, content_encoding: str) -> None:
        self._decompress = decompressor(content_encoding)
        self._rest = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._rest + (b"".join(self._decompress(chunk)) if self._decompress else chunk)
        events = []
        while event := _EVENT.match(data):
            events.append(event[0])
            data = data[event.end() :]
        self._rest = data
        return b"".join(map(_without_usage, events))

    def finish(self) -> bytes:
        rest, self._rest = self._rest, b""
        return _without_usage(rest)


def _without_usage(event: bytes) -> bytes:
    event = _NULL_USAGE.sub(b"", event)
    if b'"usage"' not in event:
        return event
    chunk = lenient_json.obj(lenient_json.decode(event.partition(b"data:")[2]))
    choices = lenient_json.objects(chunk.get("choices"))
    said = any(
        one.get("finish_reason") or any(lenient_json.obj(one.get("delta")).values())
        for one in choices
    )
    return b"" if chunk.get("usage") and not said and not chunk.get("error") else event
