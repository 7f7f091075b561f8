"""Finding the chat of a span that does not name one: the nearest agent span above it.

Children end before their parents, so that span usually comes later, and many senders have none at all.
Meanwhile the trace's calls and tool calls belong to a stand-in chat.
"""

import functools
import re
from collections import defaultdict

import sqlalchemy as sa

from otel_agent.protocols import BY_NAME
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Request, Response
from otel_agent.store.db import postgres
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.rows import BORROWS_ALL, Key, Origin, Row, Rows, latency, text
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import among, update
from otel_agent.store.read import contents
from otel_agent.store.reconcile import dedupe, resumed_chats, trace_tree
from otel_agent.store.reconcile.trace_tree import StoredSpan, Trace

_DELETE_CHATS = llm_chats.delete().where(among(llm_chats.c.id))
_CALL = sa.select(llm_calls).where(llm_calls.c.id == sa.bindparam("id"))
_MAX_SIDE_CALLS = 4  # after the answer, such as for a title
_NAMED_AFTER_A_PROCESS = re.compile(r"@[0-9a-f]{8}$")  # see `row_maker._session_of`


class ChatAssignment:
    """`chats` are about to be written. Afterwards `amended` has what changes in any chat, and new stand-ins."""

    def __init__(self, connection: sa.Connection, rows: Rows, chats: dict[Key, Row]) -> None:
        self._connection, self._rows, self._chats = connection, rows, chats
        self.amended: dict[Key, Row] = defaultdict(dict)
        self._moves: dict[sa.Table, dict[int, Row]] = defaultdict(dict)
        self._emptied: list[int] = []

    def run(self, new_calls: list[Row]) -> None:
        self._new_calls = {(row["trace_id"], row["span_id"]) for row in new_calls}
        pairs = dedupe.by_response(self._connection, new_calls)
        postgres.lock(
            self._connection, paired := {trace_id for pair in pairs for trace_id, _ in pair}
        )
        trace_ids = self._rows.received_traces | paired
        traces = trace_tree.load(self._connection, trace_ids, self._chats) if trace_ids else {}
        for trace in traces.values():
            for repeat, kept in dedupe.within(trace):
                self._demote(repeat, kept)
            for first, second in resumed_chats.find(trace):
                self._merge(first, second)
        for pair in pairs:
            self._demote(*(traces[trace_id][span_id] for trace_id, span_id in pair))
        for trace_id, trace in traces.items():
            self._adopt(trace_id, trace)
        for table, moves in self._moves.items():
            update(self._connection, table, moves)
        if self._emptied:
            self._connection.execute(_DELETE_CHATS, {"values": self._emptied})
            delete_chats(self._connection, self._emptied)

    def _demote(self, repeat: StoredSpan, kept: StoredSpan | None) -> None:
        if repeat.table is spans or (kept and kept.table is spans):
            return
        for node in (repeat, kept):
            if node and node.chat and node.table is not llm_chats:
                self.amended[node.trace_id, node.chat] |= {}
        self._chats.pop(repeat.key, None)
        dedupe.demote(self._connection, repeat, kept)

    def _merge(self, first: StoredSpan, second: StoredSpan) -> None:
        stored = llm_chats.select().where(llm_chats.c.id == second.id)
        row = self._chats.get(second.key) or dict(self._connection.execute(stored).one()._mapping)
        self.amended[first.key] |= resumed_chats.merged(
            first, second, row | self.amended.pop(second.key, {})
        )
        second.parent = first.span_id
        self._demote(second, None)

    def _adopt(self, trace_id: str, trace: Trace) -> None:
        stand_in_id = trace_id[16:][::-1]  # any id will do, as long as it is the same each time
        while stand_in_id in trace and not (
            trace[stand_in_id].table is llm_chats and trace[stand_in_id].origin is Origin.NO_SPAN
        ):
            stand_in_id += "0"
        stand_in = trace.pop(stand_in_id, None)
        nodes = sorted(trace.values(), key=lambda node: node.start_us)
        named = next(filter(self._is_named, dict.fromkeys(node.session_id for node in nodes)), None)
        users = {node.user_id for node in nodes} - {None}
        members: dict[str | None, list[StoredSpan]] = defaultdict(list)
        chats: dict[object, StoredSpan | None] = {}  # siblings have the same
        session_of = functools.cache(lambda chat: self._session(trace, chat, named))
        for node in nodes:
            alike = (
                node if node.table is llm_chats else (node.parent, node.from_library or node.chat)
            )
            chat = (
                chats[alike]
                if alike in chats
                else chats.setdefault(alike, self._chat_of(trace, node))
            )
            if node.table is llm_chats:
                self._place(node, chat.span_id if chat else None, self._session(trace, node, named))
            elif chat:
                self._place(node, chat.span_id, session_of(chat))
                members[chat.span_id].append(node)
            elif node.table is not spans:
                members[None].append(node)
        if orphans := members.pop(None, None):
            session = named or orphans[0].session_id
            for node in orphans:
                self._place(node, stand_in_id, session)
            key = (trace_id, stand_in_id)
            is_news = stand_in is None or key in self.amended
            self.amended[key] |= _stand_in(key, orphans, session) | _ending(trace, orphans)
            self.amended[key] |= self._texts(orphans, BORROWS_ALL) if is_news else {}
            self.amended[key]["user_id"] = _user([*orphans, *trace.above(orphans[0])], users)
        elif stand_in:
            self.amended.pop(stand_in.key, None)
            if heir := next(
                (chat for chat in nodes if chat.table is llm_chats and chat.id is None), None
            ):
                # Links to the chat stay good.
                update(self._connection, llm_chats, {stand_in.id or 0: {"span_id": heir.span_id}})
            else:
                self._emptied.append(stand_in.id or 0)
        for chat in trace.of(llm_chats):
            if (
                users
                and not chat.user_id
                and (user := _user([*members[chat.span_id], *trace.above(chat)], users))
            ):
                self.amended[chat.key]["user_id"] = user
            if chat.from_log and members[chat.span_id]:  # only its start is told
                self.amended[chat.key] |= latency(
                    max(0, *(one.end_us - chat.start_us for one in members[chat.span_id]))
                )
            if chat.borrows and (
                chat.id is None or chat.key in self.amended or self._has_news(members[chat.span_id])
            ):
                self.amended[chat.key] |= self._texts(members[chat.span_id], chat.borrows)

    def _has_news(self, members: list[StoredSpan]) -> bool:
        return any(node.key in self._new_calls for node in members)

    def _chat_of(self, trace: Trace, node: StoredSpan) -> StoredSpan | None:
        if (
            not node.from_library
            and (named := trace.get(node.chat or ""))
            and named.table is llm_chats
        ):
            return named
        return next((above for above in trace.above(node) if above.table is llm_chats), None)

    def _is_named(self, session: str | None) -> bool:
        return is_named(self._rows, session)

    def _session(self, trace: Trace, chat: StoredSpan, named: str | None) -> str | None:
        """Senders often put the session on one span only."""
        if not chat.from_library:
            return chat.session_id
        line = [chat, *(node for node in trace.above(chat) if node.table is llm_chats)]
        return next(
            filter(self._is_named, (node.session_id for node in line)), named or line[-1].session_id
        )

    def _place(self, node: StoredSpan, chat_id: str | None, session: str | None) -> None:
        chat_id = chat_id or (None if node.from_library else node.chat)
        if (node.chat, node.session_id) == (chat_id, session):
            return
        values = {trace_tree.COLUMNS[node.table][1]: chat_id, "session_id": session}
        if node.table is llm_chats:
            self.amended[node.key] |= values | {"parent_chat_id": None}
            return
        self._moves[node.table][node.id or 0] = values
        for span_id in (
            filter(None, (node.chat, chat_id)) if node.table in (llm_calls, tool_calls) else ()
        ):
            self.amended[node.trace_id, span_id] |= {}

    def _texts(self, members: list[StoredSpan], wanted: str) -> Row:
        """The request from the first call, and the answer from the last that has one."""
        calls = [node for node in members if node.table is llm_calls and node.name != "embeddings"]
        if not calls:
            return {}
        request, answers = (
            self._said(calls[0])[0],
            (self._said(call)[1].text for call in calls[:-_MAX_SIDE_CALLS:-1]),
        )
        system, user = (
            (request.system_text(), request.newest_user_text()) if request else (None, None)
        )
        texts = {"system": system, "user": user, "assistant": next(filter(None, answers), None)}
        clean = self._rows.redact
        return {
            f"{role}_message": text(clean(said))
            for role, said in texts.items()
            if said and role in wanted
        }

    def _said(self, node: StoredSpan) -> tuple[Request | None, Response]:
        if content := self._rows.contents.get(node.key):
            return content.whole_request(), content.response
        return stored_content(self._connection, node.id or 0)


def is_named(rows: Rows, session: str | None) -> bool:
    return bool(
        session and session != rows.unnamed_session and not _NAMED_AFTER_A_PROCESS.search(session)
    )


def stored_content(connection: sa.Connection, call_id: int) -> tuple[Request | None, Response]:
    call = connection.execute(_CALL, {"id": call_id}).one()
    if (protocol := BY_NAME.get(call.protocol)) is None:
        return None, Response()
    request = protocol.read_request("", contents.read_request_body(connection, call) or b"")
    return request, read_response(
        protocol, contents.read_body(connection, call.response_body_id) or b""
    )


def _user(near: list[StoredSpan], of_the_trace: set[str | None]) -> str | None:
    """Senders often put the user on one span only."""
    only = next(iter(of_the_trace)) if len(of_the_trace) == 1 else None
    return next((node.user_id for node in near if node.user_id), only)


def _stand_in(key: Key, members: list[StoredSpan], session: str | None) -> Row:
    first, last = members[0], max(members, key=lambda node: node.end_us)
    start = {
        "trace_id": key[0],
        "span_id": key[1],
        "ts": first.ts,
        "ts_extra_us": first.ts_extra_us,
    }
    return {**start, **latency(last.end_us - first.start_us), "session_id": session}


def _ending(trace: Trace, members: list[StoredSpan]) -> Row:
    """That of the span around them all. Until it has come, the work may go on, or have been killed."""
    siblings = {member.parent if member.parent in trace else member: member for member in members}
    *others, top = sorted(
        {[one, *trace.above(one)][-1] for one in siblings.values()}, key=lambda one: one.start_us
    )
    is_in_parts = others and any(
        one.parent for one in (*others, top)
    )  # as opposed to traces that were joined
    if is_in_parts or (top.parent and top.table is not spans):
        return {"error": None, "status": "unknown", "success": None}
    return {
        "error": top.error,
        "status": "error" if top.error else "ok",
        "success": int(not top.error),
    }
