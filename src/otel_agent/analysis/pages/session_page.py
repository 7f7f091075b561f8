"""One session: its figures, its findings and its receipt."""

from collections import Counter

from msgspec import Struct

from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.pages.long_session import LongSession
from otel_agent.analysis.reports.info import Info, info
from otel_agent.analysis.reports.report import Report, report
from otel_agent.analysis.session.chat_in_session import MAX_CHATS, size_of
from otel_agent.analysis.session.tree import ChatNode, find, load
from otel_agent.analysis.words import shortened
from otel_agent.store import scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read.records import step_key

_REQUESTS_ON_A_PAGE = 200
_MAX_FINDINGS, _MAX_CHARACTERS = 20, 4000


class SessionFinding(Struct):
    kind: str
    message: str
    chat_id: int | None
    step: str


class Turn(Struct):
    """A request and its answer. Long texts are cut."""

    chat_id: int | None
    request: int
    ts: str
    helper: str | None
    user_message: str | None
    assistant_message: str | None
    error: str | None
    tools: dict[str, int]  # how often each ran, also in sub-agents
    scores: list[scores.Score]


class SessionPage(Struct):
    info: Info
    running: bool
    findings: list[SessionFinding]
    more_findings: int
    report: Report  # one page of its rows, and the total of all
    chat_ids: list[int | None]  # for those rows
    page: int
    has_more: bool
    conversation: list[Turn]  # for those rows too
    is_whole: bool = (
        True  # otherwise the findings are about this page's requests, and compression is left out
    )


def session_page(store: Snapshot, given: str, page: int) -> SessionPage:
    session_id, part = (
        find(store, given),
        slice((page - 1) * _REQUESTS_ON_A_PAGE, page * _REQUESTS_ON_A_PAGE),
    )
    is_long = size_of(store, session_id).chats > MAX_CHATS
    if is_long and (long := LongSession(store, session_id)).adds_up:
        session, whole = long.part(part), long.info()
        receipt = long.report(session, whole)
        shown, is_running = session.requests, any(chat.is_running for chat in long.chats)
    else:
        session, is_long = load(store, session_id), False
        whole, receipt = info(session), report(session, part)
        shown, is_running = (
            session.requests[part],
            any(chat.record.status == "running" for chat in session.chats),
        )
    findings = []
    for finding in diagnose(session, "page" if is_long else "session").findings:
        owner = session.owner_of(first := finding.records[0])
        chat_id = owner.record.id if owner else None
        findings.append(SessionFinding(finding.kind, finding.message, chat_id, step_key(first)))
    return SessionPage(
        *(whole, is_running, findings[:_MAX_FINDINGS], len(findings[_MAX_FINDINGS:]), receipt),
        *(
            [chat.record.id for chat in shown],
            page,
            whole.requests > part.stop,
            _turns(store, shown),
            not is_long,
        ),
    )


def _turns(store: Snapshot, requests: list[ChatNode]) -> list[Turn]:
    def cut(text: str | None) -> str | None:
        return text and shortened(text, _MAX_CHARACTERS)

    rated, turns = scores.of_chats(store, (chat.record.id for chat in requests)), []
    for chat in requests:
        record, tools = (
            chat.record,
            Counter(tool.tool_name for member in chat.family() for tool in member.tools),
        )
        texts = (cut(record.user_message), cut(record.assistant_message), cut(record.error))
        own = (record.id, chat.request, record.ts, record.helper_name)
        turns.append(Turn(*own, *texts, dict(tools), rated.get(record.id, [])))
    return turns
