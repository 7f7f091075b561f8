"""Request and response bodies, stored so that each message stands once and each body comes back byte for byte.

`messages` holds JSON under its hash. `histories` chains messages, each link pointing at the one before, so a
request that extends an earlier one adds only its new links. The rest of a request is its frame: the body with a
control character, which JSON cannot hold, in place of its system prompt, its tools and its messages.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Raw, Struct

from otel_agent.compression import zstd
from otel_agent.content import CallContent
from otel_agent.protocols import loose
from otel_agent.protocols.reader import MOST_BODY_BYTES
from otel_agent.protocols.types import Request
from otel_agent.redaction import Redactor
from otel_agent.store.fields import Row
from otel_agent.store.schema import bodies, histories, messages
from otel_agent.store.statements import existing_ids, insert_new

_SYSTEM, _TOOLS, _HISTORY = b"\x01", b"\x02", b"\x03"  # two of the last stand around the messages' separator
_WITHHELD = b"[REDACTED:streamed-secret]"
_MOST_REMEMBERED_BYTES = 32 << 20
_MOST_REMEMBERED = 256


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class _History(Struct):
    messages: list[Raw]
    links: list[str]
    size: int


class ContentWriter:
    """Remembers recent histories, so that only what is new in a request is redacted and hashed."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._recent: OrderedDict[bytes, _History] = OrderedDict()
        self._recent_bytes = 0
        self._compressor = zstd.ZstdCompressor(level=1)

    def write(self, connection: sa.Connection, calls: Iterable[tuple[Row, CallContent]]) -> None:
        """Store the contents, and point each row at its own."""
        self._messages: dict[str, Row] = {}
        self._links: dict[str, Row] = {}
        self._bodies: dict[str, Row] = {}
        self._done: dict[tuple[bool, bytes], str] = {}
        self._connection = connection
        try:
            for row, content in calls:
                self._call(row, content)
            insert_new(connection, messages, self._messages.values())
            insert_new(connection, histories, self._links.values())
            insert_new(connection, bodies, self._bodies.values())
        finally:
            self._messages, self._links, self._bodies, self._done = {}, {}, {}, {}

    def _call(self, row: Row, content: CallContent) -> None:
        request, response = content.request, content.response
        row["protocol"], row["cut"] = request.protocol.name, int(content.cut)
        if len(request.body) > MOST_BODY_BYTES:
            row["cut"], row["request_frame_id"] = 1, self._frame(request.body[:MOST_BODY_BYTES])
        else:
            row["history_id"] = self._history(request)
            row["system_id"] = self._message(bytes(request.system)) if request.system else None
            row["tools_id"] = self._message(bytes(request.tools)) if request.tools else None
            row["request_frame_id"] = self._frame(_cut_out(request))
        if content.streamed:
            texts = [response.text, response.reasoning, *(tool.arguments for tool in response.tool_requests)]
            texts += [loose.encode([tool.arguments, tool.result]) for tool in response.provider_tools]
            body = self._redactor.stream(content.body, [*texts, response.error or ""])
            if body != content.body and content.body[:1] == b"\0":  # binary frames do not survive an edit
                body = None
            row["response_body_id"] = self._body(body or _WITHHELD)
        elif content.body:
            row["response_body_id"] = self._body(self._redactor.body(content.body))

    def _message(self, data: bytes) -> str:
        if (message_id := self._done.get((True, data))) is None:
            redacted = self._redactor.body(data)
            message_id = self._done[True, data] = _hash(redacted)
            self._messages[message_id] = {"id": message_id, "json": redacted.decode(errors="replace")}
        return message_id

    def _frame(self, data: bytes) -> str:
        if (body_id := self._done.get((False, data))) is None:
            body_id = self._done[False, data] = self._body(self._redactor.body(data))
        return body_id

    def _body(self, data: bytes) -> str:
        body_id = _hash(data)
        if body_id not in self._bodies:
            compressed = self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)
            self._bodies[body_id] = {"id": body_id, "zstd": compressed}
        return body_id

    def _history(self, request: Request) -> str | None:
        if not request.messages:
            return None
        opening = b"".join(bytes(message) for message in request.messages[:2])
        links = self._known_links(self._forget(opening), request.messages)
        for message in request.messages[len(links) :]:
            parent, message_id = links[-1] if links else None, self._message(bytes(message))
            link = _hash(f"{parent or ''}{message_id}".encode())
            links.append(link)
            self._links[link] = {"id": link, "parent_id": parent, "message_id": message_id, "length": len(links)}
        self._recent[opening] = _History(request.messages, links, len(request.body) + len(opening))
        self._recent_bytes += self._recent[opening].size
        while len(self._recent) > _MOST_REMEMBERED or self._recent_bytes > _MOST_REMEMBERED_BYTES:
            self._forget(next(iter(self._recent)))
        return links[-1]

    def _forget(self, opening: bytes) -> _History | None:
        history = self._recent.pop(opening, None)
        self._recent_bytes -= history.size if history else 0
        return history

    def _known_links(self, earlier: _History | None, sent: Sequence[Raw]) -> list[str]:
        if earlier is None:
            return []
        pairs = enumerate(zip(earlier.messages, sent, strict=False))
        links = earlier.links[: next((i for i, (old, new) in pairs if old != new), len(sent))]
        # They may have been rolled back, or deleted since.
        if links and links[-1] not in self._links and not existing_ids(self._connection, histories, links[-1:]):
            return []
        return links


def _cut_out(request: Request) -> bytes:
    """The frame. What cannot be cut out exactly stays in it."""
    body, sent = request.body, request.messages
    if sent and (start := body.find(sent[0])) >= 0:
        after_first = start + len(sent[0])
        separator = body[after_first : body.find(sent[1], after_first)] if len(sent) > 1 else b""
        joined = separator.join(sent)
        if separator.strip() in (b"", b",") and body.startswith(joined, start):
            body = b"".join((body[:start], _HISTORY, separator, _HISTORY, body[start + len(joined) :]))
    for mark, part in ((_SYSTEM, request.system), (_TOOLS, request.tools)):
        # Short values such as null or "" could also be found inside a string.
        if len(part) > 16:
            body = body.replace(bytes(part), mark, 1)
    return body


def read_history(connection: sa.Connection, history_id: str | None) -> list[bytes]:
    chain = sa.select(histories).where(histories.c.id == history_id).cte(recursive=True)
    chain = chain.union_all(sa.select(histories).join(chain, histories.c.id == chain.c.parent_id))
    query = sa.select(messages.c.json).join(chain, messages.c.id == chain.c.message_id).order_by(chain.c.length)
    return [text.encode() for text in connection.scalars(query)]


def read_request_body(connection: sa.Connection, call: Any) -> bytes | None:
    """`call` is a row of `llm_calls`. None if its content was not stored."""
    body = _read_body(connection, call.request_frame_id)
    if body is None:
        return None
    for mark, part_id in ((_SYSTEM, call.system_id), (_TOOLS, call.tools_id)):
        if part_id:
            part = connection.scalars(sa.select(messages.c.json).where(messages.c.id == part_id)).one()
            body = body.replace(mark, part.encode())
    if call.history_id and body.count(_HISTORY) == 2:
        before, separator, after = body.split(_HISTORY)
        body = before + separator.join(read_history(connection, call.history_id)) + after
    return body


def read_response_body(connection: sa.Connection, call: Any) -> bytes | None:
    return _read_body(connection, call.response_body_id)


def _read_body(connection: sa.Connection, body_id: str | None) -> bytes | None:
    compressed = connection.scalar(sa.select(bodies.c.zstd).where(bodies.c.id == body_id))
    return None if compressed is None else zstd.decompress(compressed)
