"""Each chat's part in a session's findings, in a form that quotes nothing and so can be cached."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.findings import SURE_WHILE_RUNNING, about_tools, agent_runs, diagnose
from otel_agent.analysis.findings.agent_runs import AgentRun
from otel_agent.analysis.findings.finding import Finding
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.spans import derived_id
from otel_agent.store.read.records import Record, step_key

FAILED = "error"  # the kind for a request that ended in one; it is not silent, so it is no finding

_EXCEPTION_NAME = re.compile(r"[A-Z][\w.]{1,60}(?=:|$)")  # as in "TimeoutError: no answer"


class Occurrence(NamedTuple):
    """A request's part in a finding."""

    chat_id: int
    ts: str
    kind: str
    cause: str
    cost_usd: float | None
    ms: int | None
    unpriced_calls: int  # of its request
    session: int  # a hash of its name
    agent: str | None
    model: str | None
    prompt_version: str | None
    step: str
    is_a_test: bool
    # For a failure that is no finding in its session: the tool, which may fail in many others
    failed_tool: str | None = None


class ChatBadge(NamedTuple):
    """The worst finding of one kind in a chat or its sub-agents."""

    chat_id: int
    kind: str
    title: str
    step: str


class Found(NamedTuple):
    occurrences: list[Occurrence]
    badges: list[ChatBadge]
    runs: list[AgentRun]


@functools.lru_cache(maxsize=1024)
def session_hash(session_id: str) -> int:
    return derived_id(session_id, size=7)


def title_of(cause: str) -> str:
    """Return the part of a cause that is for the reader."""
    return cause.partition("\n")[0]


def find(session: Session) -> Found:
    """Diagnose a session, and share out the findings among its chats."""
    findings = diagnose(session).findings
    occurrences = [one for finding in findings for one in _of_finding(session, finding)]
    for request in session.requests:
        if request.record.status == "error":
            occurrences.append(_of_failure(session, request))
    occurrences += _of_lone_tool_errors(session, findings)
    runs = list(agent_runs.of_session(session, session_hash(session.id)))
    return Found(occurrences, _badges(session, findings), runs)


def _of_lone_tool_errors(session: Session, findings: list[Finding]) -> Iterator[Occurrence]:
    """Yield the tool calls that failed for good in a request, and that no finding is about."""
    reported = {
        record
        for finding in findings
        if finding.kind in ("loop", "tool_errors")
        for record in finding.records
    }
    for request in session.requests:
        for tool in about_tools.lasting_errors(request):
            if tool not in reported and not request.is_running:
                cause = about_tools.cause_of_errors(tool.tool_name)
                occurrence = _occurrence(session, request, tool, "tool_errors", cause)
                cost_usd = about_tools.cost_of_asking_for(session, [tool])
                yield occurrence._replace(
                    cost_usd=cost_usd, ms=tool.latency_ms, failed_tool=tool.tool_name
                )


def _steps(session: Session, finding: Finding) -> Iterator[tuple[Record, ChatNode, str]]:
    """Yield each step that a finding is about, with its chat and its cause."""
    for record, cause in zip(finding.records, finding.causes, strict=True):
        chat = session.owner_of(record)
        if chat:
            yield record, chat, cause


def _of_finding(session: Session, finding: Finding) -> Iterator[Occurrence]:
    """Yield a finding's parts. Its money and time are shared evenly among its steps."""
    first_steps: dict[tuple[int, str], Record] = {}
    step_counts: Counter[tuple[int, str]] = Counter()
    for record, chat, cause in _steps(session, finding):
        first_steps.setdefault((chat.request, cause), record)
        step_counts[chat.request, cause] += 1

    for (number, cause), steps in step_counts.items():
        request = session.requests[number - 1]
        if request.is_running and finding.kind not in SURE_WHILE_RUNNING:
            continue
        occurrence = _occurrence(session, request, first_steps[number, cause], finding.kind, cause)
        share = steps / len(finding.records)
        if finding.cost_usd is not None:
            occurrence = occurrence._replace(cost_usd=finding.cost_usd * share)
        if finding.ms is not None:
            occurrence = occurrence._replace(ms=round(finding.ms * share))
        yield occurrence


def _of_failure(session: Session, request: ChatNode) -> Occurrence:
    """Return the occurrence for a request that failed. All its money and time were wasted."""
    record = request.record
    exception = _EXCEPTION_NAME.match(record.error or "")
    ending = exception[0] if exception else "an error"
    cause = f"{record.helper_name or 'An unnamed agent'} ends in {ending}"
    cost_usd = figures.totals_of(request.family()).cost_usd
    occurrence = _occurrence(session, request, record, FAILED, cause)
    return occurrence._replace(cost_usd=cost_usd, ms=record.latency_ms)


def _occurrence(
    session: Session, request: ChatNode, step: Record, kind: str, cause: str
) -> Occurrence:
    chat = session.owner_of(step) or request
    return Occurrence(
        chat_id=request.record.id or 0,
        ts=request.record.ts,
        kind=kind,
        cause=cause,
        cost_usd=None,
        ms=None,
        unpriced_calls=sum(member.record.unpriced_calls or 0 for member in request.family()),
        session=session_hash(session.id),
        agent=chat.record.helper_name,
        model=chat.record.model,
        prompt_version=agent_runs.prompt_version_of(chat),
        step=step_key(step),
        is_a_test=request.record.is_a_test,
    )


def _badges(session: Session, findings: list[Finding]) -> list[ChatBadge]:
    badges: dict[tuple[int, str], ChatBadge] = {}
    for finding in findings:
        for record, chat, cause in _steps(session, finding):
            for above in chat.ancestors():
                chat_id = above.record.id or 0
                if (chat_id, finding.kind) not in badges:
                    badge = ChatBadge(chat_id, finding.kind, title_of(cause), step_key(record))
                    badges[chat_id, finding.kind] = badge
    return list(badges.values())
