"""A run as a stream of events.

The store's rows and the JSONL exporter's spans become events by the same code.
"""

import enum
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from otel_agent.analysis.findings import SURE_WHILE_RUNNING, diagnose
from otel_agent.analysis.findings.finding import Finding
from otel_agent.analysis.session import histories, tree
from otel_agent.analysis.session.figures import known_sum
from otel_agent.protocols.types import Response
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read import loading, sessions
from otel_agent.store.read.following import Progress
from otel_agent.store.read.records import (
    CallRecord,
    ChatRecord,
    Record,
    Records,
    SpanRecord,
    ToolRecord,
)

Event = dict[str, Any]
ResponseOf = Callable[[CallRecord], Response]


class _Phase(enum.IntEnum):
    """Says what happened to a record. Events of the same microsecond come in this order."""

    CALL_ENDED = 0
    TOOL_STARTED = 1
    TOOL_ENDED = 2
    USER_EVENT = 3
    CHAT_ENDED = 4


class _Moment(NamedTuple):
    at_us: int
    phase: _Phase
    record: Record

    @property
    def key(self) -> Hashable:
        return self.phase, self.record.trace_id, self.record.span_id, self.record.id


class RunningTotals:
    """Puts each session's running totals on its `cost` events."""

    def __init__(self) -> None:
        self._sessions: dict[str | None, Event] = {}

    def stamp(self, event: Event) -> Event:
        """Return a `cost` event with its session's totals so far, and any other event as it is."""
        # A user's own event may be called "cost" too, but lacks this field.
        if event["type"] != "cost" or "session_unpriced_calls" not in event:
            return event
        nothing_yet = {"session_tokens": None, "session_cost": None, "session_unpriced_calls": 0}
        sums = self._sessions.setdefault(event["session_id"], nothing_yet)
        sums["session_tokens"] = known_sum([sums["session_tokens"], event["total_tokens"]])
        sums["session_cost"] = known_sum([sums["session_cost"], event["cost_usd"]])
        if event["cost_usd"] is None:
            sums["session_unpriced_calls"] += 1
        return event | sums

    def reset(self, session_id: str) -> None:
        self._sessions.pop(session_id, None)


class Stream:
    """Turns records into events. Given a record again, it yields only what is new.

    It remembers up to `most` of the things that it has yielded.
    """

    def __init__(self, most: int | None = None) -> None:
        self._seen: dict[Hashable, None] = {}
        self._most = most
        self._totals = RunningTotals()

    def new(self, records: Records, response_of: ResponseOf) -> Iterator[Event]:
        """Yield the events of these records that have not been yielded yet, in order of time."""
        for moment in _moments(records):
            record = moment.record
            if moment.key in self._seen:
                continue
            self._remember(moment.key)
            for event in self._events(moment, response_of):
                header = {
                    "type": event["type"],
                    "ts": timestamp(moment.at_us * 1000),
                    "session_id": record.session_id,
                    "trace_id": record.trace_id,
                    "span_id": record.span_id,
                }
                # The header comes first, and wins over a user's fields of the same names.
                yield self._totals.stamp(header | event | header)

    def recount(self, session_id: str, records: Records) -> None:
        """Set a session's totals to what its `records` have yielded so far.

        Since then, calls may have moved into the session, or have been deleted.
        """
        self._totals.reset(session_id)
        for moment in _moments(records):
            cost = _cost_event_of(moment.record)
            if cost and moment.key in self._seen:
                self._totals.stamp(cost | {"session_id": session_id})

    def findings(self, session: tree.Session) -> Iterator[Event]:
        """Yield an event for each finding once, as soon as it is sure."""
        for finding in diagnose(session).findings:
            keys = [
                (finding.kind, record.trace_id, record.span_id, record.id)
                for record in finding.records
            ]
            if not _is_sure(session, finding) or any(key in self._seen for key in keys):
                continue
            for key in keys:
                self._remember(key)
            yield {
                "type": "finding",
                "ts": timestamp(1000 * max(record.end_us for record in finding.records)),
                "session_id": session.id,
                "trace_id": finding.trace_id,
                "span_id": finding.records[0].span_id,
                "kind": finding.kind,
                "message": finding.message,
                "cost_usd": finding.cost_usd,
                "ms": finding.ms,
            }

    def _remember(self, key: Hashable) -> None:
        """Note that something was yielded. Over the limit, forget the older half."""
        self._seen[key] = None
        if self._most and len(self._seen) > self._most:
            self._seen = dict.fromkeys(list(self._seen)[self._most // 2 :])

    def _events(self, moment: _Moment, response_of: ResponseOf) -> Iterator[Event]:
        record = moment.record
        if isinstance(record, CallRecord):
            yield from self._call_events(record, response_of(record))
        elif isinstance(record, ToolRecord):
            yield _tool_event(record, moment.phase)
        elif isinstance(record, SpanRecord):
            yield record.fields | {"type": record.name}
        elif isinstance(record, ChatRecord):
            yield from self._chat_events(record)

    def _call_events(self, call: CallRecord, response: Response) -> Iterator[Event]:
        if response.reasoning:
            yield {"type": "thinking", "content": response.reasoning}
        answer = response.text or response.refusal
        if answer:
            yield {"type": "assistant", "content": answer}
        if call.error:
            self._remember((call.chat_span_id, call.error))  # its chat need not repeat it
            yield {
                "type": "error",
                "source": "call",
                "message": call.error,
                "attempt": call.attempt,
            }
        cost = _cost_event_of(call)
        if cost:
            yield cost

    def _chat_events(self, chat: ChatRecord) -> Iterator[Event]:
        """Yield what the events of a chat's calls have not covered."""
        if not chat.has_calls and chat.assistant_message:
            yield {"type": "assistant", "content": chat.assistant_message}
        cost = _cost_event_of(chat)
        if cost:
            yield cost
        if chat.error and (chat.span_id, chat.error) not in self._seen:
            yield {"type": "error", "source": "chat", "message": chat.error}


def stored_events(path: str, given: str | None, poll_seconds: float | None) -> Iterator[Event]:
    """Yield the events of a stored session, by default the latest.

    With `poll_seconds` it never ends, and unless a session is `given` it also follows those that
    start.
    """
    stream = Stream()
    progress = None
    while True:
        with snapshot(path) as store:
            if progress is None:
                must_exist = given or not poll_seconds
                first = tree.find(store, given) if must_exist else sessions.latest(store)
                chosen = [first] if first else []
            else:
                changed = progress.changed_since(store)
                chosen = [name for name in changed if name == first or not given]
            progress = Progress(store, "session")
            for name in chosen:
                records = loading.read_session(store, name)
                stream.recount(name, records)
                yield from stream.new(records, functools.partial(histories.response, store))
                yield from stream.findings(tree.Session(store, name, records))
        if not poll_seconds:
            return
        time.sleep(poll_seconds)


def _moments(records: Records) -> list[_Moment]:
    """Return all that has happened to some records, in order of time."""
    moments = []
    for call in records.calls:
        if not call.is_running:
            moments.append(_Moment(call.end_us, _Phase.CALL_ENDED, call))
    for tool in records.tools:
        moments.append(_Moment(tool.start_us, _Phase.TOOL_STARTED, tool))
        if tool.ended:
            moments.append(_Moment(tool.end_us, _Phase.TOOL_ENDED, tool))
    for span in records.spans:
        if span.kind == "event":
            moments.append(_Moment(span.start_us, _Phase.USER_EVENT, span))
    for chat in records.chats:
        if chat.error or not chat.has_calls:
            moments.append(_Moment(chat.end_us, _Phase.CHAT_ENDED, chat))
    return sorted(moments, key=lambda moment: (moment.at_us, moment.phase))


def _is_sure(session: tree.Session, finding: Finding) -> bool:
    """Whether a finding will stand, whatever a running request does next."""
    if finding.kind in SURE_WHILE_RUNNING:
        return True
    return not any(session.requests[number - 1].is_running for number in finding.requests)


def _tool_event(tool: ToolRecord, phase: _Phase) -> Event:
    names = {"tool": tool.tool_name, "tool_id": tool.tool_call_id or tool.span_id}
    if phase is _Phase.TOOL_STARTED:
        return {"type": "tool_use", **names, "server": tool.server, "params": tool.arguments}
    content = tool.error if tool.result_json is None else tool.result
    success = None
    if tool.failed:
        success = False
    elif tool.success is not None:
        success = True
    return {"type": "tool_result", **names, "content": content, "success": success}


def _cost_event_of(record: Record) -> Event | None:
    """Return the `cost` event of a billed call, or of a chat whose calls were not recorded."""
    if isinstance(record, ChatRecord) and not record.has_calls:
        return _cost_event(record, record.total_tokens)
    if not isinstance(record, CallRecord):
        return None
    if record.unpriced or record.estimated_cost_usd is not None:
        return _cost_event(record, total_tokens=None)
    return None


def _cost_event(item: CallRecord | ChatRecord, total_tokens: int | None) -> Event:
    """Return a `cost` event. `RunningTotals` fills in the figures of its session."""
    counts = {
        "input_tokens": item.input_tokens,
        "output_tokens": item.output_tokens,
        "cache_read_tokens": item.cache_read_tokens,
        "cache_write_tokens": item.cache_write_tokens,
    }
    if total_tokens is None:
        total_tokens = known_sum(counts.values())
    return {
        "type": "cost",
        "session_tokens": None,
        "session_cost": None,
        "session_unpriced_calls": None,
        "model": item.model,
        **counts,
        "reasoning_tokens": item.reasoning_tokens,
        "total_tokens": total_tokens,
        "cost_usd": item.estimated_cost_usd,
    }
