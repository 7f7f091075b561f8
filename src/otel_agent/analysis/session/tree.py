"""A session's rows as a tree: requests, their chats and sub-agents, and what each of those did."""

import functools
import re
import time
from collections.abc import Iterator

from otel_agent import settings
from otel_agent.analysis.session.histories import Histories
from otel_agent.analysis.session.lineage import Lineage
from otel_agent.store.db.liveness import SILENCE_MS
from otel_agent.store.db.rows import INTERRUPTED
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, sessions
from otel_agent.store.read.records import (
    CallRecord,
    ChatRecord,
    Record,
    Records,
    SpanRecord,
    ToolRecord,
)


class NotFound(Exception):
    """The message says what to do."""


class ChatNode:
    def __init__(self, record: ChatRecord) -> None:
        self.record = record
        self.parent: ChatNode | None = None
        self.sub_agents: list[ChatNode] = []
        self.calls: list[CallRecord] = []
        self.tools: list[ToolRecord] = []
        self.spans: list[SpanRecord] = []
        self.request = 0  # the number of the request that it works for, from 1

    @property
    def has_calls(self) -> bool:
        return self.record.has_calls

    @property
    def is_running(self) -> bool:
        return any(chat.record.status == "running" for chat in self.family())

    @property
    def tool_count(self) -> int:
        return max(len(self.tools), self.record.tool_calls_count or 0)

    @property
    def lost_calls(self) -> int:
        """How many of its calls have no row, as after a full disk."""
        if not self.record.calls_made:
            return 0
        return max(0, (self.record.llm_calls_count or 0) - len(self.calls))

    def family(self) -> list["ChatNode"]:
        """Itself and all its sub-agents."""
        found = [self]
        for chat in found:
            found += chat.sub_agents
        return found

    def ancestors(self) -> Iterator["ChatNode"]:
        chat: ChatNode | None = self
        while chat:
            yield chat
            chat = chat.parent


class Session:
    def __init__(self, store: Snapshot, session_id: str, records: Records) -> None:
        self.store, self.id, self.now_us = store, session_id, time.time_ns() // 1000
        self.chats = [ChatNode(record) for record in records.chats]
        self.calls, self.tools, self.spans = records.calls, records.tools, records.spans
        self.call_numbers = {call: number for number, call in enumerate(self.calls, 1)}
        self._nodes = {chat.record: chat for chat in self.chats}
        self.chat_of = {step: self._nodes[chat] for step, chat in records.chat_of.items()}
        self._nest()
        for span in self.spans:
            if span in self.chat_of:
                self.chat_of[span].spans.append(span)
        for tool in self.tools:
            if tool in self.chat_of:
                self.chat_of[tool].tools.append(tool)
        for call in self.calls:
            if call in self.chat_of:
                self.chat_of[call].calls.append(call)
            if call.is_running and self._has_no_process(call, self.chat_of.get(call)):
                call.outcome = INTERRUPTED

    def owner_of(self, record: Record) -> ChatNode | None:
        """Return the chat that a step belongs to, or a chat's own node."""
        if isinstance(record, ChatRecord):
            return self._nodes.get(record)
        return self.chat_of.get(record)

    @functools.cached_property
    def histories(self) -> Histories:
        return Histories(self.store, self.calls)

    @functools.cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.histories)

    @functools.cached_property
    def ignored_in_loops(self) -> list[str]:
        """Read now, so that a change to the file also clears the findings of runs that are recorded already."""
        return settings.load().ignored_in_loops

    @functools.cached_property
    def handle(self) -> str:
        """What names it on a command line, with no need for quotes."""
        names = (
            self.id,
            *((chat.record.trace_id or "")[:16] for chat in self.chats if chat.has_calls),
        )
        return next(
            (name for name in names if re.fullmatch(r"\w[\w.:@/+-]{0,63}", name)), "SESSION"
        )

    def call(self, given: str) -> CallRecord:
        """By its number in the session, the start of its span id, or the id of its response."""
        if is_number(given):
            found = self.calls[int(given) - 1 : int(given)] if int(given) else []
        else:
            found = [
                call
                for call in self.calls
                if (call.span_id or "").startswith(given) or call.response_id == given
            ]
        if len(found) == 1:
            return found[0]
        problem = "more than one call" if found else "no call"
        advice = f"list its calls with: otel-agent calls {self.handle}"
        raise NotFound(f'Session {self.id} has {problem} "{given}"; {advice}')

    def _has_no_process(self, call: CallRecord, chat: ChatNode | None) -> bool:
        """Whether a call whose row says that it runs will never end. A stream may outlast its chat for a while."""
        status = chat.record.status if chat else None
        is_old = self.now_us - call.start_us > SILENCE_MS * 1000
        return status == "interrupted" or (status != "running" and is_old)

    def _nest(self) -> None:
        """Put each sub-agent under its parent, and number the requests."""
        by_row = {chat.record.id: chat for chat in self.chats}
        by_span = {(chat.record.trace_id, chat.record.span_id): chat for chat in self.chats}
        for chat in self.chats:
            record = chat.record
            parent = by_row.get(record.parent_chat_id)
            if record.parent_chat_span_id:
                parent = by_span.get((record.trace_id, record.parent_chat_span_id), parent)
            if parent and chat not in parent.ancestors():
                chat.parent = parent
                parent.sub_agents.append(chat)
        self.requests = [chat for chat in self.chats if chat.parent is None]
        for number, request in enumerate(self.requests, 1):
            for chat in request.family():
                chat.request = number


def is_number(given: str) -> bool:
    """Anything longer is the start of an id."""
    return given.isdecimal() and len(given) <= 6


def find(store: Snapshot, given: str | None) -> str:
    """The id of the session that the user means; by default the latest."""
    if not given:
        if latest := sessions.latest(store):
            return latest
        raise NotFound(
            "The store has no chats yet; record some with: otel-agent run -- python app.py"
        )
    match sessions.matching(store, given):
        case [only]:
            return only
        case []:
            raise NotFound(f'There is no session "{given}"; list them with: otel-agent sessions')
        case several:
            raise NotFound(
                f'"{given}" fits several sessions ({", ".join(several)}); give more of the id'
            )


def load(store: Snapshot, given: str | None = None) -> Session:
    session_id = find(store, given)
    return Session(store, session_id, loading.read_session(store, session_id))


def load_for_call(store: Snapshot, given: str) -> tuple[Session, CallRecord | None]:
    """`given` names a session or a call."""
    named = sessions.matching(store, given)
    if named == [given] or (named and not is_number(given)):
        return load(store, given), None
    holders = [] if is_number(given) else sessions.with_call(store, given)
    session = load(store, holders[0] if holders else None)
    if (
        is_number(given)
        or len(holders) == 1
        or any(call.response_id == given for call in session.calls)
    ):
        return session, session.call(given)
    raise NotFound(
        f'"{given}" names neither a session nor one call; list them with: otel-agent sessions'
    )


def load_run(store: Snapshot, run_id: str) -> Session | None:
    """What one `otel-agent run` recorded, under the name of its last session."""
    records = loading.read_run(store, run_id)
    return Session(store, records.chats[-1].session_id or "", records) if records.chats else None
