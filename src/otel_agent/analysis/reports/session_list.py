"""The list of sessions, with their findings."""

import time
from collections import Counter

from msgspec import Struct

from otel_agent.analysis.findings import occurrences
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import session_list
from otel_agent.store.read.filters import Period
from otel_agent.store.read.listing import Listing, Selection
from otel_agent.store.read.records import NO_SESSION
from otel_agent.store.read.session_list import SessionSummary, Sort

__all__ = ["SessionList", "SessionSummary", "Sort", "matching", "sessions"]


class SessionList(Struct):
    sessions: list[SessionSummary]
    has_more: bool


def matching(store: Snapshot, words: str, period: Period) -> Listing:
    """For a single look, which is not worth an index."""
    return Listing(store, Selection(q=words), period, None)


def sessions(
    store: Snapshot, path: str, among: Listing, sort: Sort, part: slice, seconds: float
) -> SessionList:
    """It checks new chats for about that many seconds."""
    deadline, size = time.monotonic() + seconds, part.stop - part.start
    found = session_list.page(store, among, sort, slice(part.start, part.stop + 1))
    shown = {one.session_id: one for one in found[:size]}
    if shown:
        with occurrences.opened(store, path) as cache:
            chats, waiting = cache.of_sessions(shown)
            unchecked = {
                chat.session_id or NO_SESSION
                for chat in occurrences.check(store, cache, waiting, deadline)
            }
            names = {chat.id: chat.session_id or NO_SESSION for chat in chats}
            kinds = {
                (one.chat_id, one.kind)
                for one in cache.found_in(names)
                if one.kind != occurrences.FAILED
            }
        counts: dict[str, Counter[str]] = {name: Counter() for name in shown.keys() - unchecked}
        for chat_id, kind in sorted(kinds):
            counts.get(names[chat_id], Counter())[kind] += 1
        for name, counted in counts.items():
            shown[name].findings = dict(counted.most_common())
    return SessionList(list(shown.values()), len(found) > size)
