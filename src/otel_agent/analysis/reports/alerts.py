"""Watching a store for violations, and for budgets that run out.

An alert has figures and ids, and none of the recorded text.
"""

import html
from collections.abc import Hashable, Sequence
from urllib.parse import quote

from msgspec import Struct

from otel_agent.analysis.findings.about_loops import most_repeats
from otel_agent.analysis.reports import violations
from otel_agent.analysis.reports.report import add_up
from otel_agent.analysis.reports.violations import Gap, Violation
from otel_agent.analysis.session.chat_in_session import requests_in_sessions
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.usage.budgets import BudgetUse, budget_use
from otel_agent.analysis.words import count, dollars, duration, excerpt
from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.store.db.snapshots import Snapshot, snapshot_or_empty
from otel_agent.store.read import lookup
from otel_agent.store.read.budget_spending import Spending
from otel_agent.store.read.following import Progress
from otel_agent.store.read.periods import Period

_MAX_REMEMBERED = 100_000
_BUDGET_MARKS = (80, 100)  # percent


class Alert(Struct):
    """Reports the violations of one request, or of its session."""

    text: str
    kinds: list[str]
    link: str
    session_id: str
    trace_id: str | None
    helper: str | None
    status: str | None
    ts: str
    cost_usd: float | None
    unpriced_calls: int
    total_tokens: int | None
    llm_calls: int | None
    tool_calls: int
    latency_ms: int | None


class BudgetAlert(Struct):
    """Reports that a budget is nearly or wholly used."""

    text: str
    kinds: list[str]
    link: str
    percent: int  # the mark that it has reached
    budget: BudgetUse


class Watch:
    """Looks at a store again and again, and gives each alert once.

    It starts with the requests that are running, and those of the period if that has a start.
    """

    def __init__(
        self,
        path: str,
        period: Period,
        rules: violations.Rules,
        budgets: Sequence[BudgetRule],
        pages_url: str,
    ) -> None:
        self._path = path
        self._period = period
        self._rules = rules
        self._pages_url = pages_url
        self._spending = Spending(budgets)
        self._progress: Progress | None = None
        self._alerted: dict[Hashable, None] = {}
        self.gaps: dict[str, str] = {}  # what could not be checked, by kind

    def look(self) -> list[Alert | BudgetAlert]:
        """Return the alerts that are new. Raises StoreError."""
        alerts: dict[Hashable, Alert | BudgetAlert] = {}
        with snapshot_or_empty(self._path) as store:
            alerts.update(self._budget_alerts(budget_use(store, self._spending)))
            now = Progress(store, "trace")
            for session, requests in requests_in_sessions(store, self._chats_to_check(store, now)):
                alerts.update(self._request_alerts(session, requests))
        self._progress = now
        self._alerted.update(dict.fromkeys(alerts))
        if len(self._alerted) > _MAX_REMEMBERED:
            self._alerted = dict.fromkeys(list(self._alerted)[_MAX_REMEMBERED // 2 :])
        return list(alerts.values())

    def _chats_to_check(self, store: Snapshot, now: Progress) -> list[int]:
        """Return the ids of the chats that have changed since the last look."""
        at_any_time = self._period.at_any_time()
        if self._progress is not None:
            return lookup.chats_of_traces(store, self._progress.changed_since(store), at_any_time)
        ids = lookup.chats_of_traces(store, now.running, at_any_time)
        if self._period.since:
            ids += lookup.matching_requests(store, self._period)
        return ids

    def _request_alerts(self, session: Session, requests: list[ChatNode]) -> dict[Hashable, Alert]:
        """Return the new alerts of some requests and of their session, and note the gaps."""
        sure = []
        for violation in violations.so_far(session, requests, self._rules):
            if isinstance(violation, Gap):
                self.gaps[violation.kind] = violation.message
            else:
                sure.append(violation)
        alerts: dict[Hashable, Alert] = {}
        for number, found in grouped(sure, lambda violation: violation.request).items():
            key: Hashable
            if number:
                chat = session.requests[number - 1]
                key = (chat.record.trace_id, chat.record.id)
            else:
                chat = requests[-1]
                key = session.id
            if key not in self._alerted:
                alerts[key] = self._alert(session, chat, found)
        return alerts

    def _budget_alerts(self, uses: list[BudgetUse]) -> dict[Hashable, BudgetAlert]:
        """Return an alert for each mark that a budget has newly reached in its period."""
        alerts: dict[Hashable, BudgetAlert] = {}
        link = f"{self._pages_url}/analytics#budgets"
        for use in uses:
            percent = max((mark for mark in _BUDGET_MARKS if use.share >= mark / 100), default=None)
            key = (use.title, use.key, use.max_cost_usd, use.since, percent)
            if percent is None or key in self._alerted:
                continue
            title = _escaped(excerpt(use.title, 200))
            spent = dollars(use.cost_usd, use.unpriced_calls)
            text = f"{percent}% of {title} is used: {spent} of {dollars(use.max_cost_usd)}. {link}"
            alerts[key] = BudgetAlert(text, ["budget"], link, percent, use)
        return alerts

    def _alert(self, session: Session, chat: ChatNode, found: list[Violation]) -> Alert:
        record = chat.record
        sums = add_up(session, chat.family())
        link = f"{self._pages_url}/chats/{record.id}"
        if record.trace_id:
            link = f"{self._pages_url}/traces/{quote(record.trace_id, safe='')}"

        agent = _escaped(excerpt(record.helper_name) or "An agent")
        reasons = dict.fromkeys(_reason(session, chat, violation) for violation in found)
        state = "is still running" if chat.is_running else "has ended"
        cost = dollars(sums.cost_usd, sums.unpriced_calls)
        used = f"{cost}, {count(sums.tool_calls, 'tool call')}, {duration(sums.task_ms)}"
        return Alert(
            text=f"{agent}: {'; '.join(reasons)}. The request {state} ({used}). {link}",
            kinds=list(dict.fromkeys(violation.kind for violation in found)),
            link=link,
            session_id=session.id,
            trace_id=record.trace_id,
            helper=record.helper_name,
            status=record.status,
            ts=record.ts,
            cost_usd=sums.cost_usd,
            unpriced_calls=sums.unpriced_calls,
            total_tokens=sums.total_tokens,
            llm_calls=sums.llm_calls,
            tool_calls=sums.tool_calls,
            latency_ms=sums.task_ms,
        )


def _escaped(name: str) -> str:
    """Escape a name, since Slack obeys such text as <!channel>."""
    return html.escape(name, quote=False)


def _reason(session: Session, chat: ChatNode, violation: Violation) -> str:
    """Describe a violation without recorded text. Only a limit's message is sure to quote none."""
    if violation.kind.startswith("max_"):
        return violation.message
    if violation.kind in violations.STATUSES:
        return f"it ended as {violation.kind}"
    if violation.kind == "loop":
        repeats = max(most_repeats(session, member) for member in chat.family())
        if repeats > 1:
            return f"a loop of {repeats:,} repeats"
    return violation.kind.replace("_", " ")
