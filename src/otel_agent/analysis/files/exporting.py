"""A session as lines of JSON: readable messages and events, and the rows and bodies that make it whole again."""

from collections.abc import Iterator
from typing import Any

from otel_agent.analysis.reports import event_stream
from otel_agent.analysis.reports.call_list import text_or_base64
from otel_agent.analysis.reports.context import from_rows
from otel_agent.analysis.session.histories import Said
from otel_agent.analysis.session.tree import Session, find
from otel_agent.protocols.types import Response
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents, sessions
from otel_agent.store.read.records import CallRecord, Record, Records
from otel_agent.store.write import transfer

FORMAT, VERSION = "otel-agent-session", 1

Line = dict[str, Any]


def all_sessions(store: Snapshot, *, may_be_none: bool) -> list[str]:
    """The oldest first. Raises NotFound."""
    return sessions.names(store)[::-1] or ([] if may_be_none else [find(store, None)])


def rest_of_the_store(store: Snapshot) -> Iterator[Line]:
    """What belongs to no session, if there is any. It is framed as a session is."""
    if rows := transfer.read_rest(store):
        yield {"type": "store", "format": FORMAT, "version": VERSION}
        yield from ({"type": kind, "row": row} for kind, row in rows)
        yield {"type": "end", "lines": len(rows) + 1}


def lines(session: Session) -> Iterator[Line]:
    """The last line counts the others, so that a file that has lost one is refused."""
    yield {"type": "session", "format": FORMAT, "version": VERSION, "session_id": session.id}
    written = 1
    for written, line in enumerate(_Export(session).lines(), 2):  # noqa: B007
        yield line
    yield {"type": "end", "lines": written}


class _Export:
    def __init__(self, session: Session) -> None:
        self._session, self._store = session, session.store
        self._rows = transfer.read_rows(session.store, session.id)
        self._links, self._json = contents.read_pieces(session.store, session.calls)
        self._bodies: set[str | None] = {None}
        self._continued = set(session.lineage.previous.values())
        self._stream = event_stream.Stream()

    def lines(self) -> Iterator[Line]:
        session = self._session
        for row in self._rows["chat"].values():
            yield {"type": "chat", "row": row}
        for chat in session.chats:
            if not any(call in session.histories.of for call in chat.calls):
                yield from (_message(role, name, text) for role, name, text in from_rows(chat))
            if not chat.has_calls:
                yield from self._events(Records(chats=[chat.record]))
        members: list[tuple[str, Record]] = [("call", call) for call in session.calls]
        members += [("tool_call", tool) for tool in session.tools] + [
            ("span", span) for span in session.spans
        ]
        for kind, record in sorted(members, key=lambda member: member[1].start_us):
            if isinstance(record, CallRecord):
                yield from self._said(record)
                yield from self._stored(record)
            yield {"type": kind, "row": self._rows[kind][record.id]}
            if kind != "tool_call":
                yield from self._events(Records(**{f"{kind}s": [record]}))  # type: ignore[arg-type]
        for kind in ("comment", "score"):
            yield from ({"type": kind, "row": row} for row in self._rows[kind].values())

    def _events(self, records: Records) -> Iterator[Line]:
        for event in self._stream.new(records, lambda _: Response()):
            if records.spans:  # the user's fields may be called anything, `role` too
                yield {"type": "event", "event": event}
            elif event["type"] != "assistant":
                yield event

    def _said(self, call: CallRecord) -> Iterator[Line]:
        """What is new in the call's history, and its answer unless the next call repeats that."""
        histories, lineage = self._session.histories, self._session.lineage
        if call not in histories.of:
            return
        known = histories.of[lineage.previous[call]].system if call in lineage.previous else ()
        new: list[tuple[Said, str | None]] = [
            (said, None) for said in histories.of[call].system if said not in known
        ]
        new += [(node.said, node.name) for node in lineage.new_since_previous(call)]
        if call not in self._continued and (answer := histories.answer(call)).size:
            new.append((answer, answer.asks_for))
        yield from (_message(said.role, name, said.content) for said, name in new)

    def _stored(self, call: CallRecord) -> Iterator[Line]:
        """Each piece is written once, before what refers to it."""
        links, link = {}, call.history_id
        while link in self._links:
            links[link] = self._links.pop(link)
            link = links[link].parent_id
        for message_id in (
            call.system_id,
            call.tools_id,
            *(new.message_id for new in reversed(links.values())),
        ):
            if message_id in self._json:
                yield {"type": "wire_message", "id": message_id, "json": self._json.pop(message_id)}
        for link, new in reversed(links.items()):
            yield {"type": "wire_history", "id": link, **new._asdict()}
        for body_id in (call.request_frame_id, call.response_body_id):
            if (
                body_id not in self._bodies
                and (body := contents.read_body(self._store, body_id)) is not None
            ):
                self._bodies.add(body_id)
                yield {"type": "wire_body", "id": body_id, **text_or_base64(body)}


def _message(role: str, name: str | None, content: str) -> Line:
    return {"role": role, "name": name, "content": content}
