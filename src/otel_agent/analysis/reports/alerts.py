"""Watching a store for requests that offend. An alert has figures and ids, and none of the recorded text."""

import html
from collections.abc import Hashable, Sequence
from urllib.parse import quote

from msgspec import Struct

from otel_agent.analysis.findings.about_loops import most_repeats
from otel_agent.analysis.reports import violations
from otel_agent.analysis.reports.report import add_up
from otel_agent.analysis.session.chat_in_session import requests_in_sessions
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.usage.budgets import BudgetUse, budget_use
from otel_agent.analysis.words import count, dollars, duration, excerpt
from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.store.db.snapshots import snapshot_or_empty
from otel_agent.store.read import lookup
from otel_agent.store.read.budget_spending import Spending
from otel_agent.store.read.following import Progress
from otel_agent.store.read.periods import Period

_MAX_REMEMBERED = 100_000
_BUDGET_MARKS = (80, 100)  # percent
_FIGURES = ("cost_usd", "unpriced_calls", "total_tokens", "llm_calls", "tool_calls")


class Alert(Struct):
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
    text: str
    kinds: list[str]
    link: str
    percent: int  # the mark that it has reached
    budget: BudgetUse


class Watch:
    def __init__(
        self,
        path: str,
        period: Period,
        rules: violations.Rules,
        budgets: Sequence[BudgetRule],
        pages_url: str,
    ) -> None:
        """It starts with the requests that are running, and those of the period if that has a start."""
        self._path, self._period, self._rules, self._pages_url = path, period, rules, pages_url
        self._spending = Spending(budgets)
        self._progress: Progress | None = None
        self._told: dict[Hashable, None] = {}
        self.gaps: dict[str, str] = {}  # what could not be checked, by kind

    def look(self) -> list[Alert | BudgetAlert]:
        """Return the alerts that are new. Raises StoreError."""
        alerts: dict[Hashable, Alert | BudgetAlert] = {}
        with snapshot_or_empty(self._path) as store:
            alerts |= self._budget_alerts(budget_use(store, self._spending))
            now = Progress(store, "trace")
            changed = self._progress.changed_since(store) if self._progress else now.running
            ids = lookup.chats_of_traces(store, changed, Period(where=self._period.where))
            if self._progress is None and self._period.since:
                ids += lookup.matching_requests(store, self._period)
            for session, requests in requests_in_sessions(store, ids):
                found = violations.so_far(session, requests, self._rules)
                self.gaps |= {one.kind: one.message for one in found if violations.is_gap(one)}
                sure = (one for one in found if not violations.is_gap(one))
                for number, some in grouped(sure, lambda one: one.request).items():
                    chat = session.requests[number - 1] if number else requests[-1]
                    key = (chat.record.trace_id, chat.record.id) if number else session.id
                    if key not in self._told:
                        alerts[key] = self._alert(session, chat, some)
        self._progress = now
        self._told |= dict.fromkeys(alerts)
        if len(self._told) > _MAX_REMEMBERED:
            self._told = dict.fromkeys(list(self._told)[_MAX_REMEMBERED // 2 :])
        return list(alerts.values())

    def _budget_alerts(self, uses: list[BudgetUse]) -> dict[Hashable, BudgetAlert]:
        """Return an alert for each mark that a budget has newly reached in its period."""
        alerts: dict[Hashable, BudgetAlert] = {}
        link = f"{self._pages_url}/analytics#budgets"
        for use in uses:
            percent = max((mark for mark in _BUDGET_MARKS if use.share >= mark / 100), default=None)
            key = (use.title, use.key, use.max_cost_usd, use.since, percent)
            if percent and key not in self._told:
                title = html.escape(excerpt(use.title, 200), quote=False)
                spent = (
                    f"{dollars(use.cost_usd, use.unpriced_calls)} of {dollars(use.max_cost_usd)}"
                )
                text = f"{percent}% of {title} is used: {spent}. {link}"
                alerts[key] = BudgetAlert(text, ["budget"], link, percent, use)
        return alerts

    def _alert(self, session: Session, chat: ChatNode, found: list[violations.Violation]) -> Alert:
        record, sums = chat.record, add_up(session, chat.family())
        reasons = "; ".join(dict.fromkeys(_reason(session, chat, one) for one in found))
        path = (
            f"traces/{quote(record.trace_id, safe='')}" if record.trace_id else f"chats/{record.id}"
        )
        link, cost = f"{self._pages_url}/{path}", dollars(sums.cost_usd, sums.unpriced_calls)
        used = f"{cost}, {count(sums.tool_calls, 'tool call')}, {duration(sums.task_ms)}"
        who = html.escape(
            excerpt(record.helper_name) or "An agent", quote=False
        )  # Slack obeys <!channel>
        return Alert(
            f"{who}: {reasons}. The request {'is still running' if chat.is_running else 'has ended'} ({used}). {link}",
            *(
                list(dict.fromkeys(one.kind for one in found)),
                link,
                session.id,
                record.trace_id,
                record.helper_name,
            ),
            status=record.status,
            ts=record.ts,
            latency_ms=sums.task_ms,
            **{name: getattr(sums, name) for name in _FIGURES},
        )


def _reason(session: Session, chat: ChatNode, offence: violations.Violation) -> str:
    """Only the message about a limit is sure to quote nothing."""
    if offence.kind.startswith("max_"):
        return offence.message
    if (
        offence.kind == "loop"
        and (repeats := max(most_repeats(session, member) for member in chat.family())) > 1
    ):
        return f"a loop of {repeats:,} repeats"
    return (
        f"it ended as {offence.kind}"
        if offence.kind in violations.STATUSES
        else offence.kind.replace("_", " ")
    )
