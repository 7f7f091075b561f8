"""Storing the request and response bodies of calls, in the form that `read.contents` describes."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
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

_MAX_CACHED_BYTES = 32 << 20
_MAX_CACHED_HISTORIES = 256
_LINK_BYTES = 150  # about what the id of one link takes in memory
_FRAME_END_BYTES = 3
_MAX_DECODED_BYTES = 1 << 20
# A value up to this length, such as null or "", could also be found inside a string.
_MAX_AMBIGUOUS_BYTES = 16


class _History(Struct):
    """The messages of an earlier request body, and the id of the link that stores each."""

    messages: list[Raw]
    links: list[str]
    size: int  # in bytes of memory


class _HistoryCache:
    """Keeps the latest history of each recent conversation, by its first two messages."""

    def __init__(self) -> None:
        self._histories: OrderedDict[bytes, _History] = OrderedDict()
        self._bytes = 0

    def pop(self, opening: bytes) -> _History | None:
        history = self._histories.pop(opening, None)
        if history is not None:
            self._bytes -= history.size
        return history

    def add(self, opening: bytes, history: _History) -> None:
        """Add a history whose opening is not in the cache, and drop the oldest to make room."""
        self._histories[opening] = history
        self._bytes += history.size
        while len(self._histories) > _MAX_CACHED_HISTORIES or self._bytes > _MAX_CACHED_BYTES:
            oldest = next(iter(self._histories))
            self.pop(oldest)


class ContentWriter:
    """Stores the content of calls, batch after batch.

    It remembers recent histories, so that only the new messages of a call are redacted and hashed.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._cache = _HistoryCache()
        self._compressor = zstd.ZstdCompressor(level=1)

    def write(self, connection: sa.Connection, calls: Iterable[tuple[Row, CallContent]]) -> None:
        """Store the content of each call, and set the columns of its row that refer to that."""
        batch = _Batch(connection, self._redactor, self._cache, self._compressor)
        for row, content in calls:
            batch.add_call(row, content)
        batch.insert()


class _Batch:
    """Collects the messages, links and bodies of some calls, and then inserts them together."""

    def __init__(
        self,
        connection: sa.Connection,
        redactor: Redactor,
        cache: _HistoryCache,
        compressor: "zstd.ZstdCompressor",
    ) -> None:
        self._connection = connection
        self._redactor = redactor
        self._cache = cache
        self._compressor = compressor
        # The rows to insert, by id
        self._messages: dict[str, Row] = {}
        self._links: dict[str, Row] = {}
        self._bodies: dict[str, Row] = {}
        # Ids by the bytes before redaction, so that the same bytes are redacted only once
        self._message_ids: dict[bytes, str] = {}
        self._frame_ids: dict[bytes, str] = {}

    def add_call(self, row: Row, content: CallContent) -> None:
        request = content.whole_request()
        row["protocol"] = request.protocol.name
        row["cut"] = int(content.cut)
        self._add_request(row, request)
        if content.streamed:
            row["response_body_id"] = self._add_body(self._redact_stream(content))
        elif content.body:
            row["response_body_id"] = self._add_body(self._redactor.body(content.body))

    def insert(self) -> None:
        _insert_messages(self._connection, _in_order_of_id(self._messages))
        insert_new(self._connection, histories, _in_order_of_id(self._links))
        insert_new(self._connection, bodies, _in_order_of_id(self._bodies))

    def _add_request(self, row: Row, request: Request) -> None:
        if len(request.body) > MAX_BODY_BYTES:
            row["cut"] = 1
            row["request_frame_id"] = self._add_frame(request.body[:MAX_BODY_BYTES])
            return
        row["history_id"] = self._add_history(request)
        for column, part in (("system_id", request.system), ("tools_id", request.tools)):
            row[column] = self._add_message(bytes(part)) if part else None
        row["request_frame_id"] = self._add_frame(_frame_of(request))

    def _redact_stream(self, content: CallContent) -> bytes:
        """Return a streamed body without its secrets, or `WITHHELD` if they cannot be taken out."""
        redacted = self._redactor.stream(content.body, _streamed_texts(content.response))
        if redacted is None:
            return WITHHELD
        is_binary = content.body[:1] == b"\0"
        if is_binary and redacted != content.body:  # binary frames do not survive an edit
            return WITHHELD
        return redacted

    def _add_message(self, data: bytes) -> str:
        """Redact and add a message, a system prompt or a list of tools. Return its id."""
        message_id = self._message_ids.get(data)
        if message_id is None:
            redacted = json_text.as_valid_utf8(self._redactor.body(data))
            message_id = content_id(redacted)
            self._message_ids[data] = message_id
            self._messages[message_id] = {"id": message_id, "json": redacted}
        return message_id

    def _add_frame(self, data: bytes) -> str:
        """Redact and add the frame of a request body. Return its id."""
        body_id = self._frame_ids.get(data)
        if body_id is None:
            body_id = self._add_body(self._redactor.body(data))
            self._frame_ids[data] = body_id
        return body_id

    def _add_body(self, redacted: bytes) -> str:
        """Compress and add a body. Return its id."""
        body_id = content_id(redacted)
        if body_id not in self._bodies:
            compressed = self._compressor.compress(redacted, zstd.ZstdCompressor.FLUSH_FRAME)
            self._bodies[body_id] = {"id": body_id, "zstd": compressed}
        return body_id

    def _add_history(self, request: Request) -> str | None:
        """Add a link for each message that is not stored yet. Return the id of the last link."""
        if not request.messages:
            return None
        opening = b"".join(bytes(message) for message in request.messages[:2])
        links = self._reusable_links(self._cache.pop(opening), request.messages)
        parent_id = links[-1] if links else None
        for message in request.messages[len(links) :]:
            message_id = self._add_message(bytes(message))
            link = link_id(parent_id, message_id)
            links.append(link)
            self._links[link] = {
                "id": link,
                "parent_id": parent_id,
                "message_id": message_id,
                "length": len(links),
            }
            parent_id = link
        # The messages are views of the body, unless that is only a frame.
        held = len(request.body)
        if HISTORY in request.body[-_FRAME_END_BYTES:]:
            held += sum(map(len, request.messages))
        size = held + len(opening) + _LINK_BYTES * len(links)
        self._cache.add(opening, _History(messages=request.messages, links=links, size=size))
        return links[-1]

    def _reusable_links(self, earlier: _History | None, sent: Sequence[Raw]) -> list[str]:
        """Return the links of an earlier history, as far as `sent` has the same messages."""
        if earlier is None:
            return []
        links = earlier.links[: _common_prefix_length(earlier.messages, sent)]
        if not links or links[-1] in self._links:
            return links
        # They may have been rolled back, or deleted since.
        if has_id(self._connection, histories, links[-1]):
            return links
        return []


def _common_prefix_length(earlier: Sequence[Raw], sent: Sequence[Raw]) -> int:
    for index, (old, new) in enumerate(zip(earlier, sent, strict=False)):
        if old is not new and old != new:
            return index
    return min(len(earlier), len(sent))


def _in_order_of_id(rows: dict[str, Row]) -> list[Row]:
    """Sort rows by id. All writers insert in that order, against deadlocks."""
    return [rows[row_id] for row_id in sorted(rows)]


def _streamed_texts(response: Response) -> list[str]:
    """Return each text that came in pieces, since a secret may be split over those."""
    texts = [response.error or ""]
    for choice in (response, *response.other_choices):
        texts += [choice.text, choice.reasoning]
        texts += [tool.arguments for tool in choice.tool_requests]
        for tool in choice.provider_tools:
            texts.append(lenient_json.encode([tool.arguments, tool.result]))
    return texts


def _insert_messages(connection: sa.Connection, rows: list[Row]) -> None:
    """Insert messages whose JSON is bytes.

    Decoding them here is quicker. But with an emoji, Python's text takes five times the memory, so
    the database decodes a large batch.
    """
    if sum(len(row["json"]) for row in rows) <= _MAX_DECODED_BYTES:
        decoded = ({"id": row["id"], "json": row["json"].decode()} for row in rows)
        insert_new(connection, messages, decoded)
        return

    # Most programs never need the PostgreSQL dialect, which is slow to load.
    from sqlalchemy.dialects import postgresql, sqlite

    data = sa.bindparam("data", type_=sa.LargeBinary)
    if is_postgres(connection):
        statement: Any = postgresql.insert(messages).values(json=sa.func.convert_from(data, "UTF8"))
    else:
        statement = sqlite.insert(messages).values(json=sa.cast(data, sa.Text))
    values = [{"id": row["id"], "data": row["json"]} for row in rows]
    connection.execute(statement.on_conflict_do_nothing(), values)


def frame_around(fields: dict[str, Any], messages_field: str) -> bytes:
    """Return a request body that has the marks for its messages already.

    A source that has no request bodies is spared joining each history, only to have it cut out.
    """
    without_messages = msgspec.json.encode(fields | {messages_field: []})
    return without_messages.removesuffix(b"]}") + HISTORY + b"," + HISTORY + b"]}"


def _frame_of(request: Request) -> bytes:
    """Return a request body with marks in place of its messages, system prompt and tools.

    A part that cannot be cut out exactly stays in the frame.
    """
    frame = _without_messages(request.body, request.messages)
    for mark, part in ((SYSTEM, request.system), (TOOLS, request.tools)):
        if len(part) > _MAX_AMBIGUOUS_BYTES:
            frame = frame.replace(bytes(part), mark, 1)
    return frame


def _without_messages(body: bytes, sent: Sequence[Raw]) -> bytes:
    """Replace the messages in a body by the separator between them, with a mark on each side."""
    if not sent:
        return body
    start = body.find(sent[0])
    if start < 0:
        return body

    separator = b""
    if len(sent) > 1:
        after_first = start + len(sent[0])
        separator = body[after_first : body.find(sent[1], after_first)]
    if separator.strip() not in (b"", b","):
        return body
    joined = separator.join(sent)
    if not body.startswith(joined, start):
        return body
    return b"".join((body[:start], HISTORY, separator, HISTORY, body[start + len(joined) :]))
