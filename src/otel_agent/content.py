"""What travels beside a span. Content is no attribute, so other people's exporters never see it by surprise."""

import copy
from typing import Any

from msgspec import Struct
from opentelemetry.sdk.trace import ReadableSpan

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


class RecordedSpan(ReadableSpan):
    """A span of ours as the store gets it. Without an end time it is still running."""

    content: Content | None = None
    # A chat is published again as more becomes known. The highest revision wins.
    revision: int = 0
    lost_content: bool = False

    def without_content(self) -> "RecordedSpan":
        poorer = copy.copy(self)  # another queue may have room for it
        poorer.content, poorer.lost_content = None, True
        return poorer
