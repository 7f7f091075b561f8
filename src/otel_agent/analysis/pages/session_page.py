"""One session: its figures, its findings and its receipt."""

from msgspec import Struct

from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.pages.finding_cache import step_key
from otel_agent.analysis.pages.long_session import LongSession
from otel_agent.analysis.reports.info import Info, info
from otel_agent.analysis.reports.report import Report, report
from otel_agent.analysis.session.chat_in_session import MOST_CHATS
from otel_agent.analysis.session.tree import find, load
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import sessions
from otel_agent.store.read.records import NO_SESSION

_REQUESTS_ON_A_PAGE = 200
_MOST_FINDINGS = 20


class SessionFinding(Struct):
    kind: str
    message: str
    chat_id: int | None
    step: str


class SessionPage(Struct):
    info: Info
    running: bool
    findings: list[SessionFinding]
    more_findings: int
    report: Report  # one page of its rows, and the total of all
    chat_ids: list[int | None]  # for those rows
    page: int
    has_more: bool
    is_whole: bool = True  # otherwise the findings are about this page's requests, and compression is left out


def session_page(store: Snapshot, given: str, page: int) -> SessionPage:
    session_id, part = find(store, given), slice((page - 1) * _REQUESTS_ON_A_PAGE, page * _REQUESTS_ON_A_PAGE)
    is_long = session_id != NO_SESSION and sessions.extent(store, session_id, MOST_CHATS + 1).chats > MOST_CHATS
    if is_long and (long := LongSession(store, session_id)).adds_up:
        session, whole = long.part(part), long.info()
        rows = report(session).chats
        receipt = Report(session_id, rows, *long.total(whole, session.now_us), long.replayed_calls)
        shown, is_running = session.requests, any(chat.is_running for chat in long.chats)
    else:
        session, is_long = load(store, session_id), False
        whole, receipt = info(session), report(session, part)
        shown, is_running = session.requests[part], any(chat.record.status == "running" for chat in session.chats)
    owners, findings = session.chat_of | {chat.record: chat for chat in session.chats}, []
    for finding in diagnose(session, "page" if is_long else "session").findings:
        owner = owners.get(first := finding.records[0])
        chat_id = owner.record.id if owner else None
        findings.append(SessionFinding(finding.kind, finding.message, chat_id, step_key(first)))
    return SessionPage(
        *(whole, is_running, findings[:_MOST_FINDINGS], len(findings[_MOST_FINDINGS:]), receipt),
        *([chat.record.id for chat in shown], page, whole.requests > part.stop, not is_long),
    )
