"""Storing the bodies of calls, in the form that `contents` describes."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Raw, Struct

from otel_agent.base import json_text
from otel_agent.base.compression import zstd
from otel_agent.base.redaction import Redactor
from otel_agent.protocols import lenient_json
from otel_agent.protocols.reader import MAX_BODY_BYTES
from otel_agent.protocols.types import Request, Response
from otel_agent.spans import CallContent
from otel_agent.store.db.rows import Row
from otel_agent.store.db.schema import bodies, histories, messages
from otel_agent.store.db.statements import has_id, insert_new, is_postgres
from otel_agent.store.read.contents import HISTORY, SYSTEM, TOOLS, WITHHELD, content_id, link_id

_MAX_REMEMBERED_BYTES = 32 << 20
_MAX_REMEMBERED = 256
_LINK_BYTES = 150
_MAX_DECODED_BYTES = 1 << 20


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
            _insert_messages(connection, [self._messages[key] for key in sorted(self._messages)])
            for table, rows in ((histories, self._links), (bodies, self._bodies)):
                insert_new(
                    connection, table, (rows[key] for key in sorted(rows))
                )  # in order, against deadlocks
        finally:
            self._messages, self._links, self._bodies, self._done = {}, {}, {}, {}

    def _call(self, row: Row, content: CallContent) -> None:
        request, response = content.whole_request(), content.response
        row["protocol"], row["cut"] = request.protocol.name, int(content.cut)
        if len(request.body) > MAX_BODY_BYTES:
            row["cut"], row["request_frame_id"] = 1, self._frame(request.body[:MAX_BODY_BYTES])
        else:
            row["history_id"] = self._history(request)
            row["system_id"] = self._message(bytes(request.system)) if request.system else None
            row["tools_id"] = self._message(bytes(request.tools)) if request.tools else None
            row["request_frame_id"] = self._frame(_cut_out(request))
        if content.streamed:
            body = self._redactor.stream(content.body, _streamed_texts(response))
            if (
                body != content.body and content.body[:1] == b"\0"
            ):  # binary frames do not survive an edit
                body = None
            row["response_body_id"] = self._body(body or WITHHELD)
        elif content.body:
            row["response_body_id"] = self._body(self._redactor.body(content.body))

    def _message(self, data: bytes) -> str:
        message_id = self._done.get((True, data))
        if message_id is None:
            redacted = json_text.as_valid_utf8(self._redactor.body(data))
            message_id = self._done[True, data] = content_id(redacted)
            self._messages[message_id] = {"id": message_id, "json": redacted}
        return message_id

    def _frame(self, data: bytes) -> str:
        if (body_id := self._done.get((False, data))) is None:
            body_id = self._done[False, data] = self._body(self._redactor.body(data))
        return body_id

    def _body(self, data: bytes) -> str:
        body_id = content_id(data)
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
            link = link_id(parent, message_id)
            links.append(link)
            self._links[link] = {
                "id": link,
                "parent_id": parent,
                "message_id": message_id,
                "length": len(links),
            }
        size = len(request.body) + len(opening) + _LINK_BYTES * len(links)
        self._recent[opening] = _History(request.messages, links, size)
        self._recent_bytes += self._recent[opening].size
        while len(self._recent) > _MAX_REMEMBERED or self._recent_bytes > _MAX_REMEMBERED_BYTES:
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
        if (
            links
            and links[-1] not in self._links
            and not has_id(self._connection, histories, links[-1])
        ):
            return []
        return links


def _streamed_texts(response: Response) -> list[str]:
    """Return each text that came in pieces, since a secret may be split over those."""
    texts = [response.error or ""]
    for choice in (response, *response.other_choices):
        texts += [choice.text, choice.reasoning]
        texts += [tool.arguments for tool in choice.tool_requests]
        texts += [lenient_json.encode([one.arguments, one.result]) for one in choice.provider_tools]
    return texts


def _insert_messages(connection: sa.Connection, rows: list[Row]) -> None:
    """Insert messages whose JSON is bytes. With an emoji, Python's text of them would take five times the memory."""
    if sum(len(row["json"]) for row in rows) <= _MAX_DECODED_BYTES:  # the quicker way
        insert_new(
            connection, messages, ({"id": row["id"], "json": row["json"].decode()} for row in rows)
        )
        return
    from sqlalchemy.dialects import (
        postgresql,
        sqlite,
    )  # most programs never need the first, which is slow to load

    data = sa.bindparam("data", type_=sa.LargeBinary)
    if is_postgres(connection):
        statement: Any = postgresql.insert(messages).values(json=sa.func.convert_from(data, "UTF8"))
    else:
        statement = sqlite.insert(messages).values(json=sa.cast(data, sa.Text))
    connection.execute(
        statement.on_conflict_do_nothing(), [{"id": row["id"], "data": row["json"]} for row in rows]
    )


def _cut_out(request: Request) -> bytes:
    """The frame. What cannot be cut out exactly stays in it."""
    body, sent = request.body, request.messages
    if sent and (start := body.find(sent[0])) >= 0:
        after_first = start + len(sent[0])
        separator = body[after_first : body.find(sent[1], after_first)] if len(sent) > 1 else b""
        joined = separator.join(sent)
        if separator.strip() in (b"", b",") and body.startswith(joined, start):
            body = b"".join(
                (body[:start], HISTORY, separator, HISTORY, body[start + len(joined) :])
            )
    for mark, part in ((SYSTEM, request.system), (TOOLS, request.tools)):
        # Short values such as null or "" could also be found inside a string.
        if len(part) > 16:
            body = body.replace(bytes(part), mark, 1)
    return body
