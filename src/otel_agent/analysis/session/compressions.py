"""The times that a context was made smaller.

They are seen in the histories, or the program reports them with `event("compression", ...)`.
"""

from msgspec import Struct

from otel_agent.analysis.session.lineage import Drop
from otel_agent.analysis.session.tree import Session
from otel_agent.protocols import lenient_json
from otel_agent.store.read.records import SpanRecord


class Compression(Struct):
    """Holds what one compression removed."""

    ts: str
    told: bool  # whether the program reported it
    messages_removed: int | None
    tokens_saved: int | None
    ratio: float | None  # tokens before to tokens after


def reported_drops(session: Session) -> dict[SpanRecord, Drop | None]:
    """Return each compression event, with the drop that it reports if that was seen."""
    events = [span for span in session.spans if span.kind == "event" and span.name == "compression"]
    if not events:
        return {}
    unmatched = list(session.lineage.drops)
    reported: dict[SpanRecord, Drop | None] = dict.fromkeys(events)
    for event in events:
        for drop in unmatched:
            if _reports(event, drop):
                reported[event] = drop
                unmatched.remove(drop)
                break
    return reported


def _reports(event: SpanRecord, drop: Drop) -> bool:
    """Whether a compression event is about this drop."""
    traces = {drop.before.trace_id, drop.after.trace_id}
    is_related = event.chat_span_id is None or event.trace_id in traces or len(traces) > 1
    return is_related and drop.before.start_us <= event.start_us <= drop.after.end_us


def compressions(session: Session) -> list[Compression]:
    """Return a session's compressions, in order of time."""
    reported = reported_drops(session)
    found = [_compression(event.ts, event, drop) for event, drop in reported.items()]
    for drop in session.lineage.drops:
        if drop.shrank and drop not in reported.values():
            found.append(_compression(drop.after.ts, None, drop))
    return sorted(found, key=lambda compression: compression.ts)


def _compression(ts: str, event: SpanRecord | None, drop: Drop | None) -> Compression:
    """Combine the figures of an event and a drop. What the program reports wins."""
    fields = event.fields if event else {}
    before = lenient_json.count(fields.get("tokens_before"))
    after = lenient_json.count(fields.get("tokens_after"))
    saved = lenient_json.count(fields.get("tokens_saved"))
    if before is None and after is not None and saved is not None:
        before = after + saved
    if after is None and before is not None and saved is not None:
        after = before - saved
    if drop and (before is None or after is None):
        before = drop.before.all_input
        after = drop.after.all_input
    if saved is None and before is not None and after is not None:
        saved = max(0, before - after)

    removed = lenient_json.count(fields.get("messages_removed"))
    if removed is None and drop:
        removed = len(drop.dropped)
    return Compression(
        ts=ts,
        told=event is not None,
        messages_removed=removed,
        tokens_saved=saved,
        ratio=lenient_json.money(fields.get("ratio")) or _ratio(before, after),
    )


def _ratio(before: int | None, after: int | None) -> float | None:
    if not before or after is None or after <= 0:
        return None
    return before / after
