"""What a period's problems are worked out from: its occurrences and its agents' runs."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypeVar

from msgspec import structs

from otel_agent.analysis.findings import rises
from otel_agent.analysis.findings.about_tools import MIN_ERROR_SHARE
from otel_agent.analysis.findings.agent_runs import AgentRun, Timelines
from otel_agent.analysis.findings.cache_file import CacheFile
from otel_agent.analysis.findings.occurrences import Occurrence
from otel_agent.analysis.session.figures import grouped
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import lookup, tool_runs
from otel_agent.store.read.periods import Period, in_zone

_OfARequest = TypeVar("_OfARequest", Occurrence, AgentRun)

# The chat with the problem must meet these conditions itself, and not another chat of its request.
# Each comes with its field in an occurrence.
_OWN_CONDITIONS = {"agent": "agent", "helper": "agent", "model": "model"}
_EARLIER_RUNS = 5000  # before the period, which show what was normal
_DAYS_UNTIL_A_RISE_IS_NORMAL = 30
_MIN_REQUESTS_WITH_AN_ERROR = 3


class Evidence(NamedTuple):
    """It reaches from some time before a period to its end, and meets its conditions."""

    occurrences: list[Occurrence]  # the oldest first
    timelines: Timelines


def gather(store: Snapshot, file: CacheFile, period: Period, before: Period | None) -> Evidence:
    """Read the evidence for a period and the one before it, whose chats have been checked."""
    start = (before or period).since or ""
    runs = file.runs_since(start, _EARLIER_RUNS)
    if period.where:
        requests = lookup.matching_requests(store, period.at_any_time())
        runs = [run for run in runs if run.chat_id in requests]
        found = file.occurrences_in(requests)
    else:
        found = file.occurrences_since(min(start, runs[0].ts) if runs else start)
    found = _without_rare_tool_errors(store, _selected(found, period), period)

    timelines = Timelines(_selected(runs, period))
    earliest = days_before(period.since, _DAYS_UNTIL_A_RISE_IS_NORMAL) if period.since else ""
    return Evidence(found + rises.occurrences(timelines, period.since, earliest), timelines)


def days_before(ts: str | None, days: int) -> str:
    """Return the time some days before another, or before now if that is earlier or not given."""
    now = datetime.now(UTC)
    moment = min(in_zone(ts or "", UTC) or now, now)
    seconds = moment.timestamp() - timedelta(days=days).total_seconds()
    return timestamp(max(0, int(seconds)) * 10**9)


def _selected(items: list[_OfARequest], period: Period) -> list[_OfARequest]:
    if period.until:
        items = [item for item in items if item.ts < period.until]
    if period.tests == "left out":
        items = [item for item in items if not item.is_a_test]
    for condition in period.where:
        if condition.name in _OWN_CONDITIONS:
            field = _OWN_CONDITIONS[condition.name]
            items = [item for item in items if (getattr(item, field) or "") == condition.value]
    return items


def _without_rare_tool_errors(
    store: Snapshot, found: list[Occurrence], period: Period
) -> list[Occurrence]:
    """Keep the lone errors of a tool only if the tool has failed often across the period."""
    lone = [one for one in found if one.failed_tool and one.ts >= (period.since or "")]
    failing: set[str | None] = {None}
    for name, errors in grouped(lone, lambda one: one.failed_tool or "").items():
        if len(errors) < _MIN_REQUESTS_WITH_AN_ERROR:
            continue
        # It may have been well before and after.
        while_failing = structs.replace(period, since=errors[0].ts, until=errors[-1].ts)
        runs = tool_runs.count_chats_with(store, name, while_failing)
        if len(errors) >= MIN_ERROR_SHARE * runs:
            failing.add(name)
    return [one for one in found if one.failed_tool in failing]
