"""A session as lines of JSON.

It has messages and events for people to read, and the rows and bodies that an import needs.
"""

from collections.abc import Iterator
from typing import Any

from otel_agent.analysis.reports import event_stream
from otel_agent.analysis.reports.call_list import text_or_base64
from otel_agent.analysis.reports.context import from_rows
from otel_agent.analysis.session.tree import Session, find
from otel_agent.protocols.types import Response
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents, sessions
from otel_agent.store.read.records import CallRecord, Record, Records, SpanRecord
from otel_agent.store.write import transfer

FORMAT = "otel-agent-session"
VERSION = 1

Line = dict[str, Any]


def all_sessions(store: Snapshot, *, may_be_none: bool) -> list[str]:
    """Return the ids of all sessions, the oldest first. Raises NotFound."""
    names = sessions.names(store)[::-1]
    if names or may_be_none:
        return names
    return [find(store, None)]  # its error says how to record some


def rest_of_the_store(store: Snapshot) -> Iterator[Line]:
    """Yield the rows that belong to no session, if there are any, framed as a session is."""
    rows = transfer.read_rest(store)
    if not rows:
        return
    yield {"type": "store", "format": FORMAT, "version": VERSION}
    for kind, row in rows:
        yield {"type": kind, "row": row}
    yield {"type": "end", "lines": len(rows) + 1}


def lines(session: Session) -> Iterator[Line]:
    """Yield a session's lines. The last counts the others, so that a lost line is noticed."""
    yield {"type": "session", "format": FORMAT, "version": VERSION, "session_id": session.id}
    written = 1
    for line in _Export(session).lines():
        yield line
        written += 1
    yield {"type": "end", "lines": written}


class _Export:
    """Writes the lines of one session. Each piece comes once, before what refers to it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._rows = transfer.read_rows(session.store, session.id)
        self._unwritten_links, self._unwritten_messages = contents.read_pieces(
            session.store, session.calls
        )
        self._written_bodies: set[str] = set()
        self._continued = set(session.lineage.previous.values())
        self._stream = event_stream.Stream()

    def lines(self) -> Iterator[Line]:
        yield from self._all_rows("chat")
        yield from self._chats_without_messages()
        yield from self._steps()
        yield from self._all_rows("comment")
        yield from self._all_rows("score")

    def _all_rows(self, kind: str) -> Iterator[Line]:
        for row in self._rows[kind].values():
            yield {"type": kind, "row": row}

    def _row(self, kind: str, record: Record) -> Line:
        return {"type": kind, "row": self._rows[kind][record.id]}

    def _chats_without_messages(self) -> Iterator[Line]:
        """Yield the messages and events of the chats whose calls cannot provide them."""
        for chat in self._session.chats:
            if not any(call in self._session.histories.of for call in chat.calls):
                for message in from_rows(chat):
                    yield _message(message.role, message.name, message.content)
            if not chat.has_calls:
                yield from self._events(Records(chats=[chat.record]))

    def _steps(self) -> Iterator[Line]:
        """Yield the lines of the calls, tool calls and spans, in order of time."""
        session = self._session
        records: list[Record] = [*session.calls, *session.tools, *session.spans]
        for record in sorted(records, key=lambda record: record.start_us):
            if isinstance(record, CallRecord):
                yield from self._new_messages(record)
                yield from self._wire_history(record)
                yield from self._wire_bodies(record)
                yield self._row("call", record)
                yield from self._events(Records(calls=[record]))
            elif isinstance(record, SpanRecord):
                yield self._row("span", record)
                yield from self._events(Records(spans=[record]))
            else:
                yield self._row("tool_call", record)

    def _events(self, records: Records) -> Iterator[Line]:
        """Yield the events of some records, apart from the answers, which are messages here."""
        for event in self._stream.new(records, lambda _: Response()):
            if records.spans:  # the user's fields may be called anything, `role` too
                yield {"type": "event", "event": event}
            elif event["type"] != "assistant":
                yield event

    def _new_messages(self, call: CallRecord) -> Iterator[Line]:
        """Yield what is new in a call's history, and its answer unless the next call resends it."""
        histories = self._session.histories
        lineage = self._session.lineage
        if call not in histories.of:
            return
        for message in lineage.new_system_messages(call):
            yield _message(message.role, None, message.content)
        for node in lineage.new_since_previous(call):
            yield _message(node.message.role, node.name, node.message.content)
        if call not in self._continued:
            answer = histories.answer(call)
            if answer.size:
                yield _message(answer.role, answer.asks_for, answer.content)

    def _wire_history(self, call: CallRecord) -> Iterator[Line]:
        """Yield the stored messages and links of a call that are not written yet."""
        links = []
        link_id = call.history_id
        while link_id in self._unwritten_links:
            link = self._unwritten_links.pop(link_id)
            links.append((link_id, link))
            link_id = link.parent_id
        links.reverse()

        message_ids = [link.message_id for _, link in links]
        for message_id in [call.system_id, call.tools_id, *message_ids]:
            if message_id in self._unwritten_messages:
                text = self._unwritten_messages.pop(message_id)
                yield {"type": "wire_message", "id": message_id, "json": text}
        for link_id, link in links:
            yield {"type": "wire_history", "id": link_id, **link._asdict()}

    def _wire_bodies(self, call: CallRecord) -> Iterator[Line]:
        """Yield the stored bodies of a call that are not written yet."""
        for body_id in (call.request_frame_id, call.response_body_id):
            if body_id is None or body_id in self._written_bodies:
                continue
            body = contents.read_body(self._session.store, body_id)
            if body is not None:
                self._written_bodies.add(body_id)
                yield {"type": "wire_body", "id": body_id, **text_or_base64(body)}


def _message(role: str, name: str | None, content: str) -> Line:
    return {"role": role, "name": name, "content": content}
