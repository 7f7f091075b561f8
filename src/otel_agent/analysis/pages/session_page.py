"""One session: its figures, its findings and its receipt."""

from msgspec import Struct

from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.pages.finding_cache import step_key
from otel_agent.analysis.reports.info import Info, info
from otel_agent.analysis.reports.report import Report, report
from otel_agent.analysis.session.tree import load
from otel_agent.store.db.snapshots import Snapshot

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


def session_page(store: Snapshot, given: str, page: int) -> SessionPage:
    session = load(store, given)
    part = slice((page - 1) * _REQUESTS_ON_A_PAGE, page * _REQUESTS_ON_A_PAGE)
    owners, findings = session.chat_of | {chat.record: chat for chat in session.chats}, []
    for finding in diagnose(session).findings:
        owner = owners.get(first := finding.records[0])
        chat_id = owner.record.id if owner else None
        findings.append(SessionFinding(finding.kind, finding.message, chat_id, step_key(first)))
    return SessionPage(
        info(session),
        any(chat.record.status == "running" for chat in session.chats),
        findings[:_MOST_FINDINGS],
        len(findings[_MOST_FINDINGS:]),
        report(session, part),
        [chat.record.id for chat in session.requests[part]],
        page,
        len(session.requests) > part.stop,
    )
