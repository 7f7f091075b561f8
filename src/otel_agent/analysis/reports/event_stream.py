"""A run as a stream of events. The store's rows and the JSONL exporter's spans become events by the same code."""

import functools
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from otel_agent.analysis.findings import SURE_WHILE_RUNNING, diagnose
from otel_agent.analysis.session import histories, tree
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

_OF_A_FINDING = ("kind", "message", "cost_usd", "ms")
_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class RunningTotals:
    """Puts each session's running totals on its `cost` events."""

    def __init__(self) -> None:
        self._sessions: dict[str | None, Event] = {}

    def stamp(self, event: Event) -> Event:
        if (
            event["type"] != "cost" or "session_unpriced_calls" not in event
        ):  # or the user's own of that name
            return event
        sums = self._sessions.setdefault(
            event["session_id"], dict.fromkeys(("session_tokens", "session_cost"))
        )
        for total, own in (("session_tokens", "total_tokens"), ("session_cost", "cost_usd")):
            if event[own] is not None:
                sums[total] = round((sums[total] or 0) + event[own], 12)
        sums["session_unpriced_calls"] = sums.get("session_unpriced_calls", 0) + (
            event["cost_usd"] is None
        )
        return event | sums


class Stream:
    """Given the same record again, it tells only what is new. It remembers `most` of them."""

    def __init__(self, most: int | None = None) -> None:
        self._told: dict[Hashable, None] = {}
        self._most, self._totals = most, RunningTotals()

    def new(self, records: Records, response_of: ResponseOf) -> Iterator[Event]:
        """In order of time."""
        ended_calls = [call for call in records.calls if not call.is_running]
        moments: list[tuple[int, int, Record]] = [(call.end_us, 0, call) for call in ended_calls]
        moments += [(tool.start_us, 1, tool) for tool in records.tools]
        moments += [(tool.end_us, 2, tool) for tool in records.tools if tool.ended]
        moments += [(span.start_us, 3, span) for span in records.spans if span.kind == "event"]
        moments += [
            (chat.end_us, 4, chat) for chat in records.chats if chat.error or not chat.has_calls
        ]
        for at_us, step, record in sorted(moments, key=lambda moment: moment[:2]):
            if self._is_new((step, record.trace_id, record.span_id, record.id)):
                for event in self._events(step, record, response_of):
                    session = record.session_id
                    ids = {
                        "session_id": session,
                        "trace_id": record.trace_id,
                        "span_id": record.span_id,
                    }
                    ours = {"type": event["type"], "ts": timestamp(at_us * 1000), **ids}
                    yield self._totals.stamp(ours | event | ours)

    def findings(self, session: tree.Session) -> Iterator[Event]:
        """Each is told once, as soon as it is sure."""
        for one in diagnose(session).findings:
            is_sure = one.kind in SURE_WHILE_RUNNING or not any(
                session.requests[n - 1].is_running for n in one.requests
            )
            keys = [
                (one.kind, record.trace_id, record.span_id, record.id) for record in one.records
            ]
            if (
                is_sure
                and not any(key in self._told for key in keys)
                and all(map(self._is_new, dict.fromkeys(keys)))
            ):
                at = timestamp(1000 * max(record.end_us for record in one.records))
                ids = {
                    "session_id": session.id,
                    "trace_id": one.trace_id,
                    "span_id": one.records[0].span_id,
                }
                yield {"type": "finding", "ts": at, **ids} | {
                    name: getattr(one, name) for name in _OF_A_FINDING
                }

    def _is_new(self, key: Hashable) -> bool:
        if key in self._told:
            return False
        self._told[key] = None
        if self._most and len(self._told) > self._most:
            self._told = dict.fromkeys(list(self._told)[self._most // 2 :])
        return True

    def _events(self, step: int, record: Record, response_of: ResponseOf) -> Iterator[Event]:
        if isinstance(record, CallRecord):
            response = response_of(record)
            for kind, text in (
                ("thinking", response.reasoning),
                ("assistant", response.text or response.refusal),
            ):
                if text:
                    yield {"type": kind, "content": text}
            if record.error:
                self._is_new((record.chat_span_id, record.error))
                yield {
                    "type": "error",
                    "source": "call",
                    "message": record.error,
                    "attempt": record.attempt,
                }
            if record.unpriced or record.estimated_cost_usd is not None:
                yield _cost(record, None)
        elif isinstance(record, ToolRecord):
            tool = {"tool": record.tool_name, "tool_id": record.tool_call_id or record.span_id}
            if step == 1:
                yield {
                    "type": "tool_use",
                    **tool,
                    "server": record.server,
                    "params": record.arguments,
                }
            else:
                content = record.error if record.result_json is None else record.result
                success = False if record.failed else None if record.success is None else True
                yield {"type": "tool_result", **tool, "content": content, "success": success}
        elif isinstance(record, SpanRecord):
            yield record.fields | {"type": record.name}
        elif isinstance(record, ChatRecord):
            if not record.has_calls:
                if record.assistant_message:
                    yield {"type": "assistant", "content": record.assistant_message}
                yield _cost(record, record.total_tokens)
            if record.error and (record.span_id, record.error) not in self._told:
                yield {"type": "error", "source": "chat", "message": record.error}


def stored_events(path: str, given: str | None, poll_seconds: float | None) -> Iterator[Event]:
    """With `poll_seconds` it never ends, and unless a session is `given` it also follows those that start."""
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
                yield from stream.new(records, functools.partial(histories.response, store))
                yield from stream.findings(tree.Session(store, name, records))
        if not poll_seconds:
            return
        time.sleep(poll_seconds)


def _cost(item: CallRecord | ChatRecord, total: int | None) -> Event:
    counts = {name: getattr(item, name) for name in _COUNTS}
    if total is None and any(count is not None for count in counts.values()):
        total = sum(filter(None, counts.values()))
    own = {
        "reasoning_tokens": item.reasoning_tokens,
        "total_tokens": total,
        "cost_usd": item.estimated_cost_usd,
    }
    sums = dict.fromkeys(("session_tokens", "session_cost", "session_unpriced_calls"))
    return {"type": "cost", **sums, "model": item.model, **counts, **own}
