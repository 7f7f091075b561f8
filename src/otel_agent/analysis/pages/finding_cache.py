"""A chat with the rest of its session, and the findings about it, which are kept from page to page."""

from collections.abc import Hashable

from msgspec import Struct

from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import sessions
from otel_agent.store.read.records import NO_SESSION, CallRecord, ChatRecord, Record, SpanRecord, ToolRecord

# In a longer session, such as a web server's, each request is looked at alone.
MOST_CHATS, MOST_SPANS = 500, 4000
_MOST_KEPT = 2000
_STEP_KINDS = {ChatRecord: "chat", CallRecord: "call", ToolRecord: "tool", SpanRecord: "span"}


def step_kind(record: Record) -> str:
    return _STEP_KINDS[type(record)]


def step_key(record: Record) -> str:
    return f"{step_kind(record)}-{record.id}"


class ChatFinding(Struct):
    kind: str
    message: str
    evidence: list[str]
    command: str | None
    requests: list[int]
    steps: list[str]  # those in this chat and its sub-agents


class Diagnosed(Struct):
    by_chat: dict[int | None, list[ChatFinding]]
    notes: list[str]
    tool_counts: dict[int | None, int]  # of the chats whose row has none, as RA-H's


class ChatInSession:
    def __init__(self, store: Snapshot, chat: ChatRecord, extents: dict[str, sessions.Extent] | None = None) -> None:
        self._store, self._chat, self._session_id = store, chat, chat.session_id or NO_SESSION
        extents = {} if extents is None else extents
        if self._session_id not in extents:
            extents[self._session_id] = sessions.extent(store, self._session_id, MOST_CHATS + 1)
        extent = extents[self._session_id]
        self.is_whole = extent.chats <= MOST_CHATS and extent.spans <= MOST_SPANS
        own = (chat.id, chat.ts, chat.status, chat.llm_calls_count or 0, chat.tool_calls_count or 0)
        self.key: Hashable = (self._session_id, extent) if self.is_whole else own
        self.spans = extent.spans if self.is_whole else 10 + own[3] + own[4]
        self.is_settled = not extent.running if self.is_whole else chat.status != "running"

    def load(self) -> tuple[Session, ChatNode]:
        store, chat_id = self._store, self._chat.id or 0
        found = (
            sessions.read_session(store, self._session_id) if self.is_whole else sessions.read_request(store, chat_id)
        )
        session = Session(store, self._session_id, found)
        return session, next(chat for chat in session.chats if chat.record.id == chat_id)


class FindingCache:
    """For one store."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Diagnosed] = {}

    def known(self, around: ChatInSession) -> Diagnosed | None:
        return self._kept.get(around.key) if around.is_settled else None

    def of(self, around: ChatInSession, session: Session | None = None) -> Diagnosed:
        if found := self.known(around):
            return found
        found = _diagnosed(session or around.load()[0], around.is_whole)
        if around.is_settled:
            self._kept = {} if len(self._kept) >= _MOST_KEPT else self._kept
            self._kept[around.key] = found
        return found


def _diagnosed(session: Session, is_whole: bool) -> Diagnosed:
    diagnosis = diagnose(session, "session" if is_whole else "request")
    owners = session.chat_of | {chat.record: chat for chat in session.chats}
    by_chat: dict[int | None, list[ChatFinding]] = {}
    for finding in diagnosis.findings:
        steps: dict[int | None, list[str]] = {}
        for record in finding.records:
            for chat in owners[record].ancestors() if record in owners else ():
                steps.setdefault(chat.record.id, []).append(step_key(record))
        message = finding.message if finding.requests[1:] and is_whole else finding.message.partition(": ")[2]
        # A command's numbers count from the start of the session.
        command, requests = (finding.command, finding.requests) if is_whole else (None, [])
        for chat_id, keys in steps.items():
            one = ChatFinding(finding.kind, message, finding.evidence, command, requests, keys)
            by_chat.setdefault(chat_id, []).append(one)
    counts = {chat.record.id: chat.tool_count for chat in session.chats if chat.record.tool_calls_count is None}
    return Diagnosed(by_chat, diagnosis.notes, counts)
