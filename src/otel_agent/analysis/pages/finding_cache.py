"""The findings about a chat, which are kept from page to page."""

from collections.abc import Hashable

from msgspec import Struct

from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.session.chat_in_session import ChatInSession
from otel_agent.analysis.session.tree import Session
from otel_agent.store.read.records import step_key

_MAX_KEPT = 2000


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
            self._kept = {} if len(self._kept) >= _MAX_KEPT else self._kept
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
        message = (
            finding.message
            if finding.requests[1:] and is_whole
            else finding.message.partition(": ")[2]
        )
        # A command's numbers count from the start of the session.
        command, requests = (finding.command, finding.requests) if is_whole else (None, [])
        for chat_id, keys in steps.items():
            one = ChatFinding(finding.kind, message, finding.evidence, command, requests, keys)
            by_chat.setdefault(chat_id, []).append(one)
    counts = {
        chat.record.id: chat.tool_count
        for chat in session.chats
        if chat.record.tool_calls_count is None
    }
    return Diagnosed(by_chat, diagnosis.notes, counts)
