"""The list of sessions, with their findings."""

import time
from collections import Counter

from msgspec import Struct

from otel_agent.analysis.findings import cache
from otel_agent.analysis.findings.occurrences import FAILED
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import session_list
from otel_agent.store.read.listing import Listing, Selection
from otel_agent.store.read.periods import Period
from otel_agent.store.read.session_list import SessionSummary, Sort

__all__ = ["SessionList", "SessionSummary", "Sort", "matching", "sessions"]


class SessionList(Struct):
    sessions: list[SessionSummary]
    has_more: bool


def matching(store: Snapshot, words: str, period: Period) -> Listing:
    """Select chats for a single search, which is not worth an index."""
    return Listing(store, Selection(q=words), period, None)


def sessions(
    store: Snapshot, path: str, listing: Listing, sort: Sort, part: slice, seconds: float
) -> SessionList:
    """Return a part of the list. It checks new chats for about that many seconds."""
    deadline = time.monotonic() + seconds
    size = part.stop - part.start
    found = session_list.page(store, listing, sort, slice(part.start, part.stop + 1))
    if found:
        with cache.opened(store, path) as findings:
            _add_findings(findings, found[:size], deadline)
    return SessionList(found[:size], has_more=len(found) > size)


def _add_findings(
    findings: cache.FindingCache, summaries: list[SessionSummary], deadline: float
) -> None:
    """Count the requests with each kind of finding, in the sessions that get checked in time."""
    chats = {one.session_id: findings.states.of_session(one.session_id) for one in summaries}
    unchecked = []
    for name, own in chats.items():
        unchecked += findings.unchecked_in_session(name, own)
    unchecked.sort(key=lambda chat: chat.ts, reverse=True)
    unfinished = {chat.session_id for chat in findings.check(unchecked, deadline)}

    for summary in summaries:
        if summary.session_id not in unfinished:
            found = findings.file.occurrences_in([chat.id for chat in chats[summary.session_id]])
            kinds = sorted({(one.chat_id, one.kind) for one in found if one.kind != FAILED})
            summary.findings = dict(Counter(kind for _, kind in kinds).most_common())
