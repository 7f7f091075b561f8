"""One session: its figures, its findings and its receipt."""

from collections import Counter

from msgspec import Struct

from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.pages.long_session import LongSession
from otel_agent.analysis.pages.profiles import PicturedProfile, Pictures
from otel_agent.analysis.reports.info import Info, info
from otel_agent.analysis.reports.report import Report, report
from otel_agent.analysis.session.chat_in_session import MAX_CHATS, size_of
from otel_agent.analysis.session.tree import ChatNode, NotFound, Session, load
from otel_agent.analysis.words import shortened
from otel_agent.store import scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, session_list, sessions
from otel_agent.store.read.records import step_key

_REQUESTS_ON_A_PAGE = 200
_MAX_FINDINGS = 20
_MAX_CHARACTERS = 4000


class SessionFinding(Struct):
    """Holds a finding, with the chat and the step to link to."""

    kind: str
    message: str
    chat_id: int | None
    step: str


class Turn(Struct):
    """Holds a request and its answer. Long texts are cut."""

    chat_id: int | None
    request: int
    ts: str
    helper: str | None
    user_message: str | None
    assistant_message: str | None
    error: str | None
    tools: dict[str, int]  # how often each ran, also in sub-agents
    scores: list[scores.Score]


class FailedSubAgent(Struct):
    chat_id: int | None
    helper: str | None
    status: str | None
    error: str | None


class SessionPage(Struct):
    info: Info
    status: str  # these two are as in the list of sessions
    duration_ms: int | None
    failed_sub_agents: list[FailedSubAgent]  # the first few
    running: bool
    findings: list[SessionFinding]
    more_findings: int
    report: Report  # one page of its rows, and the total of all
    chat_ids: list[int | None]  # for those rows
    page: int
    has_more: bool
    conversation: list[Turn]  # for those rows too
    money: PicturedProfile
    # If not, the findings and the profile are of this page's requests, and compression is left out.
    is_whole: bool = True


def session_page(store: Snapshot, given: str, page: int, pictures: Pictures) -> SessionPage:
    """Return a page of a session, counted from 1. Of a long session only that part is read."""
    session_id = sessions.exactly(store, given)
    if session_id is None:
        raise NotFound(f'There is no session "{shortened(given, 200)}". It may have been deleted.')
    summary = session_list.summary(store, session_id)
    part = slice((page - 1) * _REQUESTS_ON_A_PAGE, page * _REQUESTS_ON_A_PAGE)
    long = _as_long_session(store, session_id)
    if long is None:
        session = load(store, session_id)
        whole = info(session)
        receipt = report(session, part)
        requests = session.requests[part]
        findings = _findings(session, called="session")
    else:
        session = long.part(part)
        whole = long.info()
        receipt = long.report(session, whole)
        requests = session.requests
        findings = _findings(session, called="page")

    scores_by_chat = scores.of_chats(store, (chat.record.id for chat in requests))
    return SessionPage(
        info=whole,
        status=summary.status,
        duration_ms=summary.duration_ms,
        failed_sub_agents=_failed_sub_agents(store, session_id),
        running=summary.status == "running",
        findings=findings[:_MAX_FINDINGS],
        more_findings=len(findings[_MAX_FINDINGS:]),
        report=receipt,
        chat_ids=[chat.record.id for chat in requests],
        page=page,
        has_more=whole.requests > part.stop,
        conversation=[_turn(chat, scores_by_chat.get(chat.record.id, [])) for chat in requests],
        money=pictures.of_chats(session, session.chats),
        is_whole=long is None,
    )


def _as_long_session(store: Snapshot, session_id: str) -> LongSession | None:
    """Return the session for reading in parts, if it is long and its chats' totals add up."""
    if size_of(store, session_id).chats <= MAX_CHATS:
        return None
    long = LongSession(store, session_id)
    if not long.adds_up:
        return None
    return long


def _failed_sub_agents(store: Snapshot, session_id: str) -> list[FailedSubAgent]:
    ids = session_list.failed_sub_agents(store, session_id, _MAX_FINDINGS)
    return [
        FailedSubAgent(chat.id, chat.helper_name, chat.status, _cut(chat.error))
        for chat in loading.read_chats(store, ids)
    ]


def _findings(session: Session, called: str) -> list[SessionFinding]:
    findings = []
    for finding in diagnose(session, called).findings:
        first = finding.records[0]
        chat = session.owner_of(first)
        chat_id = chat.record.id if chat else None
        findings.append(SessionFinding(finding.kind, finding.message, chat_id, step_key(first)))
    return findings


def _turn(request: ChatNode, its_scores: list[scores.Score]) -> Turn:
    record = request.record
    tools = Counter(tool.tool_name for chat in request.family() for tool in chat.tools)
    return Turn(
        chat_id=record.id,
        request=request.request,
        ts=record.ts,
        helper=record.helper_name,
        user_message=_cut(record.user_message),
        assistant_message=_cut(record.assistant_message),
        error=_cut(record.error),
        tools=dict(tools),
        scores=its_scores,
    )


def _cut(text: str | None) -> str | None:
    if text is None:
        return None
    return shortened(text, _MAX_CHARACTERS)
