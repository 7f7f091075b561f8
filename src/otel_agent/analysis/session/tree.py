"""A session's rows as a tree: requests, their chats and sub-agents, and the steps of each."""

import functools
import re
import time
from collections.abc import Iterator
from typing import Any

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

_NEEDS_NO_QUOTES = re.compile(r"\w[\w.:@/+-]{0,63}")  # in a shell, such as "user:42/main"
_MAX_NUMBER_DIGITS = 6


class NotFound(Exception):
    """Raised when a name fits no session, chat or call, or several. The message says what to do."""


class ChatNode:
    """Holds a chat with its steps, its parent and its sub-agents."""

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
        """The number of its calls that have no row, as after a full disk."""
        if not self.record.calls_made:
            return 0
        return max(0, (self.record.llm_calls_count or 0) - len(self.calls))

    @property
    def only_prepares(self) -> bool:
        """Whether it asked no model anything, as when a program indexes its documents."""
        is_declared = self.record.invocation_json is not None
        if is_declared and self.record.assistant_message:
            return False
        calls = [call for member in self.family() for call in member.calls]
        return bool(calls) and not any(call.is_chat for call in calls)

    def family(self) -> list["ChatNode"]:
        """Return this chat and its sub-agents at any depth."""
        found = [self]
        for chat in found:
            found += chat.sub_agents
        return found

    def team(self) -> list["ChatNode"]:
        """Return this chat and the sub-agents that work on its own task, in nodes or by handoff."""
        found = [self]
        for chat in found:
            found += [sub_agent for sub_agent in chat.sub_agents if sub_agent.record.called_by]
        return found

    def ancestors(self) -> Iterator["ChatNode"]:
        """Yield this chat, its parent, and so on up to the request."""
        chat: ChatNode | None = self
        while chat:
            yield chat
            chat = chat.parent


class Session:
    """Holds the chats and steps of a session. Their messages are read on demand."""

    def __init__(self, store: Snapshot, session_id: str, records: Records) -> None:
        self.store = store
        self.id = session_id
        self.now_us = time.time_ns() // 1000
        self.chats = [ChatNode(record) for record in records.chats]
        self.calls = records.calls
        self.tools = records.tools
        self.spans = records.spans
        self.call_numbers = {call: number for number, call in enumerate(self.calls, 1)}
        self._nodes = {chat.record: chat for chat in self.chats}
        self.chat_of = {step: self._nodes[chat] for step, chat in records.chat_of.items()}
        self.derived: dict[type, Any] = {}  # what other modules have worked out from it, by type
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
        """The tools that may repeat without making a loop.

        The setting is read now, so that a change also clears the findings of earlier runs.
        """
        return settings.load().ignored_in_loops

    @functools.cached_property
    def handle(self) -> str:
        """The name to give the session on a command line, with no need for quotes."""
        if _NEEDS_NO_QUOTES.fullmatch(self.id):
            return self.id
        for chat in self.chats:
            trace_prefix = (chat.record.trace_id or "")[:16]
            if chat.has_calls and _NEEDS_NO_QUOTES.fullmatch(trace_prefix):
                return trace_prefix
        return "SESSION"

    def call(self, given: str) -> CallRecord:
        """Find a call by its number, the start of its span id, or the id of its response."""
        found = self._calls_named(given)
        if len(found) == 1:
            return found[0]
        problem = "more than one call" if found else "no call"
        advice = f"list its calls with: otel-agent calls {self.handle}"
        raise NotFound(f'Session {self.id} has {problem} "{given}"; {advice}')

    def _calls_named(self, given: str) -> list[CallRecord]:
        if not is_number(given):
            return [
                call
                for call in self.calls
                if (call.span_id or "").startswith(given) or call.response_id == given
            ]
        number = int(given)
        if 1 <= number <= len(self.calls):
            return [self.calls[number - 1]]
        return []

    def _has_no_process(self, call: CallRecord, chat: ChatNode | None) -> bool:
        """Whether a call whose row says that it runs will never end."""
        if chat and chat.record.status == "interrupted":
            return True
        if chat and chat.record.status == "running":
            return False
        # A stream may outlast its chat for a while.
        return self.now_us - call.start_us > SILENCE_MS * 1000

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
    """Whether this is the number of a call. Anything longer is the start of an id."""
    return given.isdecimal() and len(given) <= _MAX_NUMBER_DIGITS


def find(store: Snapshot, given: str | None) -> str:
    """Return the id of the session that the user means, by default the latest. Raises NotFound."""
    if not given:
        latest = sessions.latest(store)
        if latest:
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
    """Read the session that the user means, by default the latest. Raises NotFound."""
    session_id = find(store, given)
    return Session(store, session_id, loading.read_session(store, session_id))


def load_for_call(store: Snapshot, given: str) -> tuple[Session, CallRecord | None]:
    """Read the session that `given` names, or the call that it names and that call's session."""
    named = sessions.matching(store, given)
    if named == [given] or (named and not is_number(given)):
        return load(store, given), None
    if is_number(given):
        latest = load(store)
        return latest, latest.call(given)
    with_call = sessions.with_call(store, given)
    session = load(store, with_call[0] if with_call else None)
    if len(with_call) == 1 or any(call.response_id == given for call in session.calls):
        return session, session.call(given)
    raise NotFound(
        f'"{given}" names neither a session nor one call; list them with: otel-agent sessions'
    )


def load_run(store: Snapshot, run_id: str) -> Session | None:
    """Read what one `otel-agent run` recorded, under the name of its last session."""
    records = loading.read_run(store, run_id)
    if not records.chats:
        return None
    return Session(store, records.chats[-1].session_id, records)
