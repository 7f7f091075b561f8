"""The times that a context was made smaller: seen in the histories, or told by `event("compression", ...)`."""

from msgspec import Struct

from otel_agent.analysis.session.lineage import Drop
from otel_agent.analysis.session.tree import Session
from otel_agent.protocols import lenient_json
from otel_agent.store.read.records import SpanRecord


class Compression(Struct):
    ts: str
    told: bool
    messages_removed: int | None
    tokens_saved: int | None
    ratio: float | None  # tokens before to tokens after


def told_drops(session: Session) -> dict[SpanRecord, Drop | None]:
    """Each compression event, with the drop that it tells of."""
    events = [span for span in session.spans if (span.kind, span.name) == ("event", "compression")]
    drops = list(session.lineage.drops) if events else []
    told: dict[SpanRecord, Drop | None] = {}
    for event in events:
        drop = told[event] = next((drop for drop in drops if _is_told_by(event, drop)), None)
        if drop:
            drops.remove(drop)
    return told


def _is_told_by(event: SpanRecord, drop: Drop) -> bool:
    traces = {drop.before.trace_id, drop.after.trace_id}
    is_related = event.chat_span_id is None or event.trace_id in traces or len(traces) > 1
    return is_related and drop.before.start_us <= event.start_us <= drop.after.end_us


def compressions(session: Session) -> list[Compression]:
    told = told_drops(session)
    untold = [drop for drop in session.lineage.drops if drop.shrank and drop not in told.values()]
    found = [_compression(event, drop) for event, drop in told.items()] + [
        _compression(None, drop) for drop in untold
    ]
    return sorted(found, key=lambda compression: compression.ts)


def _compression(event: SpanRecord | None, drop: Drop | None) -> Compression:
    """What the program says wins."""
    fields = event.fields if event else {}
    names = ("tokens_before", "tokens_after", "tokens_saved", "messages_removed")
    before, after, saved, removed = (lenient_json.count(fields.get(name)) for name in names)
    if before is None and after is not None and saved is not None:
        before = after + saved
    if after is None and before is not None and saved is not None:
        after = before - saved
    if drop and (before is None or after is None):
        before, after = drop.before.all_input, drop.after.all_input
    if saved is None and before is not None and after is not None:
        saved = max(0, before - after)
    ratio = lenient_json.money(fields.get("ratio")) or (
        before / after if before and after and after > 0 else None
    )
    removed = len(drop.dropped) if removed is None and drop else removed
    return Compression(
        event.ts if event else drop.after.ts if drop else "",
        event is not None,
        removed,
        saved,
        ratio,
    )
