"""The rules that give each span its chat and session, and each chat its user and messages.

A span that names no chat belongs to the nearest agent span above it. Children end before their
parents, so that span usually comes later, and many senders have none at all. Meanwhile the trace's
calls and tool calls belong to a stand-in chat.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable

from otel_agent.base import attributes as attr
from otel_agent.store.db.rows import BORROWS_ALL, Key, Origin, Row, latency_columns
from otel_agent.store.reconcile.changes import Borrowing, Placement, Plan
from otel_agent.store.reconcile.trace_tree import CALL, CHAT, OTHER, Node, Trace

_MAX_ANSWERING_CALLS = 3  # the last calls may be for something else, such as a title
_NAMED_AFTER_A_PROCESS = re.compile(r"@[0-9a-f]{8}$")  # as the receiver names one


def is_named(session: str | None, unnamed_session: str | None) -> bool:
    """Whether the program chose this session, as opposed to us for lack of one."""
    if not session or session == unnamed_session:
        return False
    return not _NAMED_AFTER_A_PROCESS.search(session)


class Assignment:
    """Applies these rules to one trace, and adds their changes to a plan."""

    def __init__(self, plan: Plan, trace_id: str, trace: Trace, unnamed_session: str | None):
        self._plan = plan
        self._trace = trace
        self._unnamed_session = unnamed_session
        self._stand_in_key = (trace_id, _stand_in_id(trace_id, trace))
        self._stand_in = trace.pop(self._stand_in_key[1], None)
        self._nodes = sorted(trace.values(), key=lambda node: node.start_us)
        # Senders often put the session and the user on one span only.
        self._first_named_session = self._first_named(self._nodes)
        self._users = {node.user_id for node in self._nodes} - {None}

    def run(self, new_calls: Collection[Key]) -> None:
        members = self._place_under_agents()
        orphans = members.pop(None, None)
        if orphans:
            self._place_in_stand_in(orphans)
        elif self._stand_in:
            self._retire(self._stand_in)
        for chat in self._trace.of(CHAT):
            self._inherit_user(chat, members[chat])
            self._complete_logged_chat(chat, members[chat])
            is_changed = chat.id is None or chat.key in self._plan.chats
            if chat.borrows and (is_changed or any(one.key in new_calls for one in members[chat])):
                self._borrow_messages(chat.key, chat.borrows, members[chat])

    def _place_under_agents(self) -> dict[Node | None, list[Node]]:
        """Put each span in its chat. Return each chat's members, and under None the rest."""
        members: dict[Node | None, list[Node]] = defaultdict(list)
        sessions = {chat: self._session_of(chat) for chat in self._trace.of(CHAT)}
        chat_of_siblings: dict[Hashable, Node | None] = {}
        for node in self._nodes:
            if node.kind is CHAT:
                self._place_chat(node, self._chat_of(node), sessions[node])
                continue
            siblings = (node.parent, node.from_library or node.chat)
            if siblings not in chat_of_siblings:
                chat_of_siblings[siblings] = self._chat_of(node)
            chat = chat_of_siblings[siblings]
            if chat:
                self._place_step(node, chat.span_id, sessions[chat])
            if chat or node.kind is not OTHER:
                members[chat].append(node)
        return members

    def _chat_of(self, node: Node) -> Node | None:
        """Return the chat that a span of ours names, or else the nearest one above it."""
        if not node.from_library:
            named = self._trace.get(node.chat or "")
            if named and named.kind is CHAT:
                return named
        return next((above for above in self._trace.above(node) if above.kind is CHAT), None)

    def _session_of(self, chat: Node) -> str | None:
        if not chat.from_library:
            return chat.session_id
        chats = [chat, *self._trace.chats_above(chat)]
        return self._first_named(chats) or self._first_named_session or chats[-1].session_id

    def _first_named(self, nodes: list[Node]) -> str | None:
        for session in dict.fromkeys(node.session_id for node in nodes):
            if is_named(session, self._unnamed_session):
                return session
        return None

    def _place_chat(self, chat: Node, parent: Node | None, session: str | None) -> None:
        parent_id = None
        if parent:
            parent_id = parent.span_id
        elif not chat.from_library:  # the parent that it names may still come
            parent_id = chat.chat
        if (chat.chat, chat.session_id) != (parent_id, session):
            columns = {"parent_chat_span_id": parent_id, "parent_chat_id": None}
            self._plan.change_chat(chat.key, columns | {"session_id": session})

    def _place_step(self, step: Node, chat_span_id: str, session: str | None) -> None:
        if (step.chat, step.session_id) == (chat_span_id, session):
            return
        self._plan.placements[step] = Placement(chat_span_id, session)
        if step.kind is not OTHER:
            self._plan.add_up_again(step.trace_id, step.chat)
            self._plan.add_up_again(step.trace_id, chat_span_id)

    def _place_in_stand_in(self, orphans: list[Node]) -> None:
        """Make or update the chat that holds the calls and tool calls without an agent."""
        key = trace_id, span_id = self._stand_in_key
        first = orphans[0]
        session = self._first_named_session or first.session_id
        for step in orphans:
            self._place_step(step, span_id, session)
        if self._stand_in is None or key in self._plan.chats:
            self._borrow_messages(key, BORROWS_ALL, orphans)
        columns = {
            "trace_id": trace_id,
            "span_id": span_id,
            "ts": first.ts,
            "ts_extra_us": first.ts_extra_us,
            "session_id": session,
            "user_id": self._user_among([*orphans, *self._trace.above(first)]),
            **latency_columns(max(step.end_us for step in orphans) - first.start_us),
            **_ending(self._trace, orphans),
        }
        self._plan.change_chat(key, columns)

    def _retire(self, stand_in: Node) -> None:
        """Give an empty stand-in's row to a new chat, so that links stay good, or delete it."""
        self._plan.chats.pop(stand_in.key, None)
        for node in self._nodes:
            if node.kind is CHAT and node.id is None:
                self._plan.renamed_stand_ins[stand_in.id or 0] = node.span_id
                return
        self._plan.emptied_stand_ins.append(stand_in.id or 0)

    def _inherit_user(self, chat: Node, members: list[Node]) -> None:
        if self._users and not chat.user_id:
            user = self._user_among([*members, *self._trace.above(chat)])
            if user:
                self._plan.change_chat(chat.key, {"user_id": user})

    def _user_among(self, nodes: list[Node]) -> str | None:
        """Return the first user that these spans name, or else the only one of the trace."""
        for node in nodes:
            if node.user_id:
                return node.user_id
        if len(self._users) == 1:
            return next(iter(self._users))
        return None

    def _complete_logged_chat(self, chat: Node, members: list[Node]) -> None:
        """Give a chat the times and the ending of its steps, if a log record only announced it."""
        if not chat.from_log or not members:
            return
        first = min(chat, members[0], key=lambda node: node.start_us) if chat.parent else chat
        last_end_us = max(member.end_us for member in members)
        columns: Row = {"ts": first.ts, "ts_extra_us": first.ts_extra_us}
        columns |= latency_columns(max(0, last_end_us - first.start_us))
        calls = [member for member in members if member.kind is CALL]
        if calls:
            columns |= _ending_like(calls[-1])
        self._plan.change_chat(chat.key, columns)

    def _borrow_messages(self, chat: Key, roles: str, members: list[Node]) -> None:
        calls = [
            node
            for node in members
            if node.kind is CALL and node.name not in attr.NON_CHAT_OPERATIONS
        ]
        self._plan.change_chat(chat, {})
        if calls:
            last_calls = calls[::-1][:_MAX_ANSWERING_CALLS]
            self._plan.borrowings.append(Borrowing(chat, roles, calls[0], last_calls))


def _stand_in_id(trace_id: str, trace: Trace) -> str:
    """Return a span id that is the same each time, and that no real span of the trace has."""
    span_id = trace_id[16:][::-1]
    while span_id in trace:
        taken_by = trace[span_id]
        if taken_by.kind is CHAT and taken_by.origin is Origin.NO_SPAN:
            break
        span_id += "0"
    return span_id


def _ending(trace: Trace, members: list[Node]) -> Row:
    """Return how a stand-in ended, which is how the span around all its members did.

    Until that span has come, the work may go on, or may have been killed.
    """
    one_of_each_parent: dict[Hashable, Node] = {}
    for member in members:
        one_of_each_parent[trace.parent_of(member) or member] = member
    topmost = {[member, *trace.above(member)][-1] for member in one_of_each_parent.values()}
    last = max(topmost, key=lambda node: node.start_us)

    # Traces that were joined have several roots too, but none of those names a parent.
    is_in_parts = len(topmost) > 1 and any(node.parent for node in topmost)
    awaits_its_parent = last.parent and last.kind is not OTHER
    if is_in_parts or awaits_its_parent:
        return {"status": "unknown", "success": None, "error": None}
    return _ending_like(last)


def _ending_like(last: Node) -> Row:
    if last.error:
        return {"status": "error", "success": 0, "error": last.error}
    return {"status": "ok", "success": 1, "error": last.error}
