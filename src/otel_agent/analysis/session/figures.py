"""Adding up tokens, money and time. None is unknown; a sum of which only a part is known says so."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.db.rows import INTERRUPTED
from otel_agent.store.read.records import Billed, CallRecord, ChatRecord, Record, ToolRecord

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
N = TypeVar("N", int, float)
Interval = tuple[int, int]  # in microseconds


class Tokens(Struct):
    """The parts add up to the total, so here `output` leaves out reasoning."""

    total: int | None
    input: int | None
    output: int | None
    cache_read: int | None
    cache_write: int | None
    reasoning: int | None
    unsplit: int = 0  # of chats for which only the total was recorded


class Bill(Struct):
    cost_usd: float | None
    unpriced_calls: int


class Times(Struct):
    task_ms: int | None
    ai_ms: int | None
    tool_ms: int | None


def known_sum(values: Iterable[N | None]) -> N | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 12) if known else None


def billed(chats: Iterable[ChatNode]) -> list[CallRecord | ChatRecord]:
    """Return their calls, or a chat itself where those were not recorded. A lost call is one of unknown cost."""
    items: list[CallRecord | ChatRecord] = []
    for chat in chats:
        items += chat.calls if chat.has_calls else [chat.record]
        items += [CallRecord(ts=chat.record.ts, unpriced=1) for _ in range(chat.lost_calls)]
    return items


def is_unpriced(item: Billed) -> bool:
    return bool(item.unpriced) if isinstance(item, CallRecord) else item.estimated_cost_usd is None


def lacks_usage(item: Billed) -> bool:
    if isinstance(item, ChatRecord):
        return item.output_tokens is None and item.total_tokens is None
    return item.output_tokens is None and (is_unpriced(item) or item.estimated_cost_usd is not None)


def bill(items: Sequence[Billed]) -> Bill:
    cost, unpriced = (
        known_sum(item.estimated_cost_usd for item in items),
        sum(map(is_unpriced, items)),
    )
    return Bill(0.0 if cost is None and not unpriced else cost, unpriced)


def bill_as_recorded(items: Sequence[Billed]) -> Bill:
    """A replayed call counts for what it cost when it was recorded."""
    costs = [
        item.replayed_cost_usd for item in items if isinstance(item, CallRecord) and item.replayed
    ]
    rest = bill([item for item in items if not (isinstance(item, CallRecord) and item.replayed)])
    unpriced = rest.unpriced_calls + costs.count(None)
    return Bill(known_sum([rest.cost_usd, *costs]) or (None if unpriced else 0.0), unpriced)


def tokens(items: Sequence[Billed]) -> Tokens:
    parts = [_parts(item) for item in items]
    sums = [known_sum(part[index] for part in parts) for index in range(5)]
    totals = ((item.total_tokens or 0) if isinstance(item, ChatRecord) else 0 for item in items)
    unsplit = sum(
        max(0, total - sum(filter(None, part))) for total, part in zip(totals, parts, strict=True)
    )
    uncached, output, read, written, reasoning = sums
    return Tokens(
        known_sum([*sums, unsplit or None]), uncached, output, read, written, reasoning, unsplit
    )


def _parts(item: Billed) -> tuple[int | None, ...]:
    output, reasoning = item.output_tokens, item.reasoning_tokens
    if output is not None and reasoning is not None:
        reasoning = min(reasoning, output)
        output -= reasoning
    return item.input_tokens, output, item.cache_read_tokens, item.cache_write_tokens, reasoning


def cache_saved(items: Sequence[Billed]) -> float | None:
    cached = [
        item.cache_saved_usd for item in items if item.cache_read_tokens or item.cache_write_tokens
    ]
    if None in cached or all(item.cache_read_tokens is None for item in items):
        return None
    return known_sum(cached) or 0.0


def covered(intervals: Iterable[Interval]) -> int:
    """Overlapping time counts once."""
    total, reached = 0, None
    for start, end in sorted(intervals):
        start = start if reached is None else max(start, reached)
        if end > start:
            total, reached = total + end - start, end
    return total


def interval(session: Session, record: Record) -> Interval:
    """What still runs has lasted until now."""
    chat = session.chat_of.get(record)
    running = (
        isinstance(record, ToolRecord)
        and not record.ended
        and chat
        and chat.record.status == "running"
    )
    running = running or (isinstance(record, CallRecord) and record.is_running)
    return record.start_us, max(record.start_us, session.now_us) if running else record.end_us


def lifetime(session: Session, chat: ChatNode) -> Interval | None:
    """A killed chat lasted until the last thing that it did."""
    record = chat.record
    if record.latency_ms is None and not chat.has_calls:
        return None
    members: list[Record] = [record, *chat.calls, *chat.tools, *chat.spans]
    ends = [member.end_us for member in members] if chat.has_calls else [record.end_us]
    return record.start_us, max(*ends, session.now_us if record.status == "running" else 0)


def times(session: Session, chats: Sequence[ChatNode]) -> Times:
    """While a tool waits for a model, as a sub-agent's does, that is model time."""
    lives = [life for chat in chats if (life := lifetime(session, chat))]
    calls = [interval(session, call) for chat in chats for call in chat.calls]
    tools = [tool for chat in chats for tool in chat.tools]
    timed = [
        interval(session, tool)
        for tool in tools
        if tool.latency_ms is not None or tool.revision is not None
    ]
    ai = covered(calls)
    was_killed_in_a_call = any(call.outcome == INTERRUPTED for chat in chats for call in chat.calls)
    knows_model_time = all(chat.has_calls for chat in chats) and not was_killed_in_a_call
    return Times(
        milliseconds(covered(lives)) if lives else None,
        milliseconds(ai) if knows_model_time else None,
        milliseconds(covered([*calls, *timed]) - ai)
        if timed or not any(chat.tool_count for chat in chats)
        else None,
    )


def milliseconds(microseconds: int) -> int:
    return (microseconds + 500) // 1000


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
