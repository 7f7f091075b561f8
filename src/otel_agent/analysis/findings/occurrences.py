"""Checking a store's chats once, and keeping each request's part in what was found."""

import contextlib
import re
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from otel_agent import rules, settings
from otel_agent.analysis.findings import SURE_WHILE_RUNNING, diagnose
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.chat_in_session import MAX_CHATS, can_be_read_whole
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import checked_chats, sessions
from otel_agent.store.read.checked_chats import ChatState, CheckedChats, Occurrence
from otel_agent.store.read.records import NO_SESSION, Record, step_key

Progress = Callable[[int, int], None]

FAILED = (
    "error"  # the kind of a request that ended in one, which is no finding since it is not silent
)
_CHATS_AT_ONCE, _CHATS_BEFORE = 100, 10  # of a long session
_KEPT_AT_ONCE = 1000


def opened(store: Snapshot, path: str) -> contextlib.AbstractContextManager[CheckedChats]:
    """What was found by other code or with other settings does not count."""
    code = (
        file
        for folder in (Path(__file__).parent, Path(rules.__file__).parent)
        for file in folder.glob("*.py")
    )
    changed = max((file.stat().st_mtime_ns for file in code), default=0)
    return checked_chats.opened(store, path, f"{changed} {settings.load().ignored_in_loops}")


def check(
    store: Snapshot,
    cache: CheckedChats,
    waiting: list[ChatState],
    deadline: float,
    progress: Progress | None = None,
) -> list[ChatState]:
    """In their order, until that moment of `time.monotonic`. Return those that still wait."""
    done: set[int] = set()
    chats: dict[int, ChatState] = {}  # the parts of a long session may overlap
    found: list[Occurrence] = []
    for session, checked in _sessions(store, cache, waiting):
        settled = {chat.id: chat for chat in checked}
        chats |= settled
        found += (one for one in _occurrences(session) if one.chat_id in settled)
        done.update(settled)
        if time.monotonic() > deadline:
            break
        if len(chats) >= _KEPT_AT_ONCE:
            cache.keep(chats.values(), dict.fromkeys(found))
            chats, found = {}, []
        if progress:
            progress(min(len(done), len(waiting)), len(waiting))
    cache.keep(chats.values(), dict.fromkeys(found))
    return [chat for chat in waiting if chat.id not in done]


def _sessions(
    store: Snapshot, cache: CheckedChats, waiting: list[ChatState]
) -> Iterator[tuple[Session, list[ChatState]]]:
    """Each comes with the chats that it settles. A long session comes in parts."""
    for name, own in figures.grouped(waiting, lambda chat: chat.session_id or NO_SESSION).items():
        if can_be_read_whole(sessions.extent(store, name, MAX_CHATS + 1)):
            yield Session(store, name, sessions.read_session(store, name)), cache.states(name)
            continue
        left = {chat.id for chat in own}
        for start in range(0, len(own), _CHATS_AT_ONCE):
            if some := [chat for chat in own[start : start + _CHATS_AT_ONCE] if chat.id in left]:
                family = sessions.with_their_traces(store, [chat.id for chat in some])
                # A prompt that breaks the cache shows only beside the request before.
                before = sessions.with_their_traces(
                    store, sessions.before(store, name, some[-1].ts, _CHATS_BEFORE)
                )
                left -= {*family}
                records = sessions.read_with_steps(store, [*family, *before])
                yield Session(store, name, records), cache.states(name, family)


def _occurrences(session: Session) -> Iterator[Occurrence]:
    """A finding's money and time are shared out evenly among what it is about."""
    owners: dict[Record, ChatNode] = session.chat_of | {chat.record: chat for chat in session.chats}
    for finding in diagnose(session).findings:
        pairs = [
            (record, cause)
            for record, cause in zip(finding.records, finding.causes, strict=True)
            if record in owners
        ]
        firsts = {(owners[record].request, cause): record for record, cause in reversed(pairs)}
        for (number, cause), parts in Counter(
            (owners[record].request, cause) for record, cause in pairs
        ).items():
            request, share, first = (
                session.requests[number - 1],
                parts / len(finding.records),
                firsts[number, cause],
            )
            if finding.kind in SURE_WHILE_RUNNING or not request.is_running:
                cost, ms = (
                    finding.cost_usd and finding.cost_usd * share,
                    finding.ms and round(finding.ms * share),
                )
                yield _occurrence(
                    session, request, owners[first], (finding.kind, cause, cost, ms), first
                )
    for request in session.requests:
        if request.record.status == "error":
            named = re.match(r"[A-Z][\w.]{1,60}(?=:|$)", request.record.error or "")
            cause = f"{request.record.helper_name or 'An unnamed agent'} ends in {named[0] if named else 'an error'}"
            cost, ms = (
                figures.bill(figures.billed(request.family())).cost_usd,
                request.record.latency_ms,
            )
            yield _occurrence(session, request, request, (FAILED, cause, cost, ms), request.record)


def _occurrence(
    session: Session,
    request: ChatNode,
    owner: ChatNode,
    what: tuple[str, str, float | None, int | None],
    at: Record,
) -> Occurrence:
    version = next(filter(None, (chat.record.prompt_version for chat in owner.ancestors())), None)
    who = (owner.record.helper_name, owner.record.model, version)
    unpriced = figures.bill(figures.billed(request.family())).unpriced_calls
    session_hash = zlib.crc32(ascii(session.id).encode())
    return Occurrence(
        request.record.id or 0, request.record.ts, *what, unpriced, session_hash, *who, step_key(at)
    )
