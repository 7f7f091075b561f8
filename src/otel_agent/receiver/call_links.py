"""Finding which stored call goes on from which, by the keys of `call_keys`."""

import bisect
import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.receiver import call_keys
from otel_agent.receiver.call_steps import EarlierCall, Likeness, TextStep
from otel_agent.rules.sent import RequestView
from otel_agent.store.db.rows import Key, Rows, duration_us, epoch_ms, start_us, timestamp
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.db.statements import among, in_batches, in_range, update
from otel_agent.store.read.exchanges import Exchanges
from otel_agent.store.reconcile.membership import is_named

_calls = llm_calls.c
# Many conversations share a key for text, so those are looked for only near in time.
_MAX_TEXT_STEP_MS = 3_600_000
_TEXT_LINK = "text:"  # the start of the keys that `record` writes
_MAX_COMPARED = 128  # earlier calls, for each call that may answer one in text
_ANY_USER = object()


class StoredCall(Struct, eq=False):
    id: int
    trace_id: str
    span_id: str
    parent_span_id: str | None
    session_id: str | None
    user_id: str | None
    scope: str | None
    asks_key: str | None
    answers_key: str | None
    asks_text_key: str | None
    answers_text_key: str | None
    tool_requests_json: str | None
    ts: str
    ts_extra_us: int | None
    latency_ms: int | None
    latency_extra_us: int | None

    @property
    def key(self) -> Key:
        return self.trace_id, self.span_id

    @property
    def start_us(self) -> int:
        return start_us(self.ts, self.ts_extra_us)

    @property
    def end_us(self) -> int:
        return self.start_us + duration_us(self.latency_ms, self.latency_extra_us)


class Link(NamedTuple):
    asker: StoredCall
    follower: StoredCall
    text_step: TextStep | None  # None if the follower brings the protocol's own tool results


_STORED_CALLS = sa.select(*_calls[StoredCall.__struct_fields__])


def find(connection: sa.Connection, rows: Rows, exchanges: Exchanges) -> list[Link]:
    """Return the links that a stored batch makes, in the order of their later calls."""
    links = [*_tool_links(connection, rows), *_text_links(connection, rows, exchanges)]
    return sorted(links, key=lambda link: link.follower.start_us)


def named_or_none(rows: Rows, session: str | None) -> str | None:
    """Return a session if the program chose it. A run without one may go on in another process."""
    return session if is_named(session, rows.unnamed_session) else None


def record(connection: sa.Connection, link: Link) -> None:
    """Give the two calls of a step in text equal keys, as those of a tool call have."""
    update(connection, llm_calls, {link.asker.id: {"asks_key": link.asker.asks_key}})
    update(connection, llm_calls, {link.follower.id: {"answers_key": link.follower.answers_key}})


def _tool_links(connection: sa.Connection, rows: Rows) -> Iterator[Link]:
    """Link each call that brings tool results to the latest call before it that asked for them."""
    keys = call_keys.of_rows(rows, "asks_key", "answers_key")
    followers = _read(connection, _STORED_CALLS.where(among(_calls.answers_key)), keys)
    answered = {follower.answers_key for follower in followers}
    calls = _read(connection, _STORED_CALLS.where(among(_calls.asks_key)), answered)
    askers = _Askers(rows, [(call.asks_key, call) for call in calls])
    for follower in followers:
        asker = next(askers.before(follower, follower.answers_key), None)
        if asker and not rows.received_traces.isdisjoint((follower.trace_id, asker.trace_id)):
            yield Link(asker, follower, None)


def _text_links(connection: sa.Connection, rows: Rows, exchanges: Exchanges) -> Iterator[Link]:
    """Link each call that answers a reply in text to the call that got this reply."""
    keys = call_keys.of_rows(rows, "asks_text_key", "answers_text_key")
    if not keys:
        return
    times = [row["ts"] for row in rows.calls.values()]
    earliest = _shifted(min(times), -_MAX_TEXT_STEP_MS)
    latest = _shifted(max(times), _MAX_TEXT_STEP_MS)
    query = _STORED_CALLS.where(
        among(_calls.answers_text_key), in_range(_calls.ts, min(times), latest)
    )
    followers = _read(connection, query, keys)
    query = _STORED_CALLS.where(among(_calls.asks_text_key), in_range(_calls.ts, earliest, latest))
    calls = _read(connection, query, {follower.answers_text_key for follower in followers})
    askers = _Askers(rows, [(call.asks_text_key, call) for call in calls])

    reader = _TextStepReader(rows, exchanges)
    for follower in sorted(followers, key=lambda call: call.start_us):
        candidates = askers.candidates_for(follower)
        if not any(call.key in rows.calls for call in (follower, *candidates)):
            continue
        link = reader.best_link(candidates, follower)
        if link and (follower.key in rows.calls or link.asker.key in rows.calls):
            link.asker.asks_key = follower.answers_key = _TEXT_LINK + link.asker.span_id
            yield link
            yield from _earlier_links(connection, rows, reader, link)


def _earlier_links(
    connection: sa.Connection, rows: Rows, reader: "_TextStepReader", proof: Link
) -> Iterator[Link]:
    """Yield the links that were taken for a person's turns, until this one showed a program."""
    assert proof.text_step
    follower = proof.asker
    for _ in range(proof.text_step.earlier_steps):
        is_near = in_range(_calls.ts, _shifted(follower.ts, -_MAX_TEXT_STEP_MS), follower.ts)
        query = _STORED_CALLS.where(among(_calls.asks_text_key), is_near)
        calls = _read(connection, query, [follower.answers_text_key])
        askers = _Askers(rows, [(call.asks_text_key, call) for call in calls])
        link = reader.best_link(askers.candidates_for(follower), follower, proof.follower)
        if link is None:
            return
        link.asker.asks_key = follower.answers_key = _TEXT_LINK + link.asker.span_id
        yield link
        follower = link.asker


def _is_answered_by_another(follower: StoredCall, asker: StoredCall) -> bool:
    is_answered = (asker.asks_key or "").startswith(_TEXT_LINK)
    return is_answered and asker.asks_key != follower.answers_key


class _Askers:
    """Some calls, by a key, by their user, and by the trace or the session that they are in."""

    def __init__(self, rows: Rows, keyed_calls: list[tuple[str | None, StoredCall]]) -> None:
        self._rows = rows
        self._calls: dict[Hashable, list[StoredCall]] = defaultdict(list)
        for key, call in sorted(keyed_calls, key=lambda pair: pair[1].start_us):
            for place in self._places(call):
                self._calls[key, place, call.user_id].append(call)
                self._calls[key, place, _ANY_USER].append(call)

    def _places(self, call: StoredCall) -> tuple[str, str | None]:
        return call.trace_id, named_or_none(self._rows, call.session_id)

    def before(self, follower: StoredCall, key: str | None) -> Iterator[StoredCall]:
        """Yield the earlier calls that a call may go on from. None of them has another user.

        Those of its trace come first, and then those of its session, each with the latest first.
        """
        users = [follower.user_id, None] if follower.user_id else [_ANY_USER]
        for place in self._places(follower):
            of_each_user = [self._latest_first((key, place, user), follower) for user in users]
            yield from heapq.merge(*of_each_user, key=lambda call: -call.start_us)

    def candidates_for(self, follower: StoredCall) -> list[StoredCall]:
        """Return the nearest calls whose reply in text a call may answer."""
        nearest = itertools.islice(self.before(follower, follower.answers_text_key), _MAX_COMPARED)
        return list(dict.fromkeys(nearest))

    def _latest_first(self, key: Hashable, follower: StoredCall) -> Iterator[StoredCall]:
        calls = self._calls.get(key, [])
        earlier = bisect.bisect_left(calls, follower.start_us, key=lambda call: call.start_us)
        for index in reversed(range(earlier)):
            yield calls[index]


class _TextStepReader:
    """Compares calls by their content, which it reads only once."""

    def __init__(self, rows: Rows, exchanges: Exchanges) -> None:
        self._rows = rows
        self._exchanges = exchanges
        self._earlier_call = functools.lru_cache(maxsize=2 * _MAX_COMPARED)(self._read_earlier_call)

    def best_link(
        self, candidates: list[StoredCall], follower: StoredCall, proof: StoredCall | None = None
    ) -> Link | None:
        """Link a call to the one that it most surely answers, and among equals to the nearest.

        `proof` is a later call that has shown the follower to be a program's.
        """
        sent = self._sent_by(follower)
        if sent is None:
            return None
        ranked = []
        for asker in candidates:
            earlier = self._earlier_call(asker)
            likeness = earlier.likeness(sent) if earlier else None
            if earlier and likeness and self._may_link(asker, follower, likeness):
                # Agents that run side by side may say the same. Each reply then goes to one.
                is_free = not _is_answered_by_another(follower, asker)
                ranked.append(((likeness, is_free), asker, earlier))
        ranked.sort(key=lambda entry: entry[0], reverse=True)
        for _, asker, earlier in ranked:
            step = earlier.step_to(sent, self._sent_by(proof) if proof else None)
            if step:
                return Link(asker, follower, step)
        return None

    def _sent_by(self, call: StoredCall) -> RequestView | None:
        request = self._exchanges.request(call.key, call.id)
        return RequestView(request) if request else None

    def _may_link(self, asker: StoredCall, follower: StoredCall, likeness: Likeness) -> bool:
        """Whether two calls are enough alike. Those that no id ties together must be more so."""
        has_same_trace = asker.trace_id == follower.trace_id
        session = named_or_none(self._rows, follower.session_id)
        if has_same_trace or (session and session == asker.session_id):
            return likeness.has_same_task or likeness.is_in_place
        if not likeness.has_same_task and _is_answered_by_another(follower, asker):
            return False
        return likeness.is_beyond_doubt

    def _read_earlier_call(self, call: StoredCall) -> EarlierCall | None:
        request = self._exchanges.request(call.key, call.id)
        if request is None:
            return None
        return EarlierCall(request, self._exchanges.response(call.key, call.id))


def _read(connection: sa.Connection, query: Any, keys: Iterable[str | None]) -> list[StoredCall]:
    return [StoredCall(*row) for row in in_batches(connection, query, keys)]


def _shifted(ts: str, ms: int) -> str:
    return timestamp(max(0, epoch_ms(ts) + ms) * 10**6)
