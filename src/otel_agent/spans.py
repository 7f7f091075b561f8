"""What travels beside a span. Content is no attribute, so other people's exporters never see it by surprise."""

from typing import Any

import msgspec
from msgspec import Struct
from opentelemetry.trace import SpanContext, Status

from otel_agent.protocols.types import Request, Response


class Json(str):
    """A list or a mapping of the user's. To exporters it is text, as an attribute must be; the store keeps its form."""


class ChatContent(Struct):
    system: str | None = None
    user: str | None = None
    answer: str | None = None

    @property
    def size(self) -> int:
        return len(self.system or "") + len(self.user or "") + len(self.answer or "")


class CallContent(Struct):
    request: Request
    response: Response
    body: bytes  # the response's, decompressed
    streamed: bool = False
    cut: bool = False

    @property
    def size(self) -> int:
        return len(self.request.body) + 2 * len(self.body)


class ToolContent(Struct):
    arguments: Any = None  # plain data
    result: Any = None
    has_result: bool = False
    error: str | None = None  # taken from the result, so it is content too
    size: int = 0


Content = ChatContent | CallContent | ToolContent


class SpanData(Struct):
    """A span of ours as our own outputs get it. It reads like the SDK's ReadableSpan, and is far quicker to make."""

    name: str
    context: SpanContext
    parent: SpanContext | None
    attributes: dict[str, Any]
    status: Status
    start_time: int
    end_time: int | None  # None while it runs
    content: Content | None
    revision: int  # a chat is published again as more becomes known, and the highest wins
    lost_content: bool = False
    events: tuple[()] = ()

    def without_content(self) -> "SpanData":
        return msgspec.structs.replace(self, content=None, lost_content=True)
