"""The tokens, cost and time of chats that have been read.

None is unknown. A sum of which only a part is known says so.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.db.rows import INTERRUPTED
from otel_agent.store.read.records import CallRecord, ChatRecord, Record, ToolRecord
from otel_agent.store.read.totals import Totals

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
N = TypeVar("N", int, float)
Interval = tuple[int, int]  # a start and an end, in microseconds
BillItem = CallRecord | ChatRecord


class Tokens(Struct):
    """Tokens by kind. The parts add up to the total, so here `output` leaves out reasoning."""

    total: int | None
    input: int | None
    output: int | None
    cache_read: int | None
    cache_write: int | None
    reasoning: int | None
    unsplit: int = 0  # of chats for which only the total was recorded

    @staticmethod
    def of(totals: Totals) -> "Tokens":
        output = totals.output_tokens
        if output is not None:
            output -= totals.reasoning_tokens or 0
        parts = [totals.all_input_tokens, output, totals.reasoning_tokens]
        return Tokens(
            total=known_sum([*parts, totals.unsplit_tokens or None]),
            input=totals.input_tokens,
            output=output,
            cache_read=totals.cache_read_tokens,
            cache_write=totals.cache_write_tokens,
            reasoning=totals.reasoning_tokens,
            unsplit=totals.unsplit_tokens or 0,
        )


class Bill(Struct):
    """A cost, and the number of calls that it leaves out."""

    cost_usd: float | None
    unpriced_calls: int

    @staticmethod
    def of(totals: Totals) -> "Bill":
        return Bill(totals.cost_usd, totals.unpriced_calls)


class Times(Struct):
    task_ms: int | None
    ai_ms: int | None
    tool_ms: int | None


def known_sum(values: Iterable[N | None]) -> N | None:
    """Add up the values that are known. The sum is None if there are none."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return round(sum(known), 12)


def billed(chats: Iterable[ChatNode]) -> list[BillItem]:
    """Return the lines of these chats' bill.

    Those are their calls, or a chat itself where its calls were not recorded. A call whose row was
    lost is one of unknown cost.
    """
    items: list[BillItem] = []
    for chat in chats:
        if chat.has_calls:
            items += chat.calls
        else:
            items.append(chat.record)
        items += [CallRecord(ts=chat.record.ts, unpriced=1) for _ in range(chat.lost_calls)]
    return items


def add_up(items: Iterable[BillItem]) -> Totals:
    return Totals.sum(map(Totals.of_record, items))


def totals_of(chats: Iterable[ChatNode]) -> Totals:
    """Add up the bill of some chats."""
    return add_up(billed(chats))


def bill(items: Iterable[BillItem]) -> Bill:
    return Bill.of(add_up(items))


def bill_as_recorded(items: Iterable[BillItem]) -> Bill:
    """Return a bill in which a replayed call counts for what it cost when it was recorded."""
    parts = []
    for item in items:
        if isinstance(item, CallRecord) and item.replayed:
            cost = item.replayed_cost_usd
            parts.append(Totals(known_cost_usd=cost, unpriced_calls=int(cost is None)))
        else:
            parts.append(Totals.of_record(item))
    return Bill.of(Totals.sum(parts))


def covered(intervals: Iterable[Interval]) -> int:
    """Return the microseconds that some intervals cover. Overlapping time counts once."""
    total = 0
    covered_until = None
    for start, end in sorted(intervals):
        if covered_until is not None:
            start = max(start, covered_until)
        if end > start:
            total += end - start
            covered_until = end
    return total


def interval(session: Session, record: Record) -> Interval:
    """Return the time of a step. One that still runs has lasted until now."""
    if _is_running(session, record):
        return record.start_us, max(record.start_us, session.now_us)
    return record.start_us, record.end_us


def _is_running(session: Session, record: Record) -> bool:
    if isinstance(record, CallRecord):
        return record.is_running
    if isinstance(record, ToolRecord) and not record.ended:
        chat = session.chat_of.get(record)
        return chat is not None and chat.record.status == "running"
    return False


def lifetime(session: Session, chat: ChatNode) -> Interval | None:
    """Return the time of a chat. A killed one lasted until the last thing that it did."""
    record = chat.record
    ends = [record.end_us]
    if chat.has_calls:
        ends += [step.end_us for step in (*chat.calls, *chat.tools, *chat.spans)]
    elif record.latency_ms is None:
        return None
    if record.status == "running":
        ends.append(session.now_us)
    return record.start_us, max(ends)


def without_waits(life: Interval, waits: Iterable[Interval]) -> list[Interval]:
    """Return what is left of a chat's time without its waits for a person."""
    start, end = life
    stretches = []
    for wait_start, wait_end in sorted(waits):
        stretches.append((start, wait_start))
        start = wait_end
    return [*stretches, (start, max(start, end))]


def _stretches_of_work(session: Session, chat: ChatNode) -> list[Interval]:
    life = lifetime(session, chat)
    if life is None:
        return []
    if not chat.record.waited_ms:
        return [life]
    return without_waits(life, _waits(chat))


def _waits(chat: ChatNode) -> list[Interval]:
    """Return when a chat waited. If another library recorded it, that is its longest silence."""
    waits = [(span.start_us, span.end_us) for span in chat.spans if span.kind == "wait"]
    if waits:
        return waits
    steps = [step for member in chat.family() for step in (*member.calls, *member.tools)]
    silence_start = latest_end = chat.record.start_us
    longest = 0
    for step in sorted(steps, key=lambda step: step.start_us):
        if step.start_us - latest_end > longest:
            silence_start = latest_end
            longest = step.start_us - latest_end
        latest_end = max(latest_end, step.end_us)
    return [(silence_start, silence_start + 1000 * (chat.record.waited_ms or 0))]


def times(session: Session, chats: Sequence[ChatNode]) -> Times:
    """Return how long some chats took, and how much of that went to models and to tools.

    While a tool waits for a model, as a sub-agent's does, that is model time.
    """
    found = Times(task_ms=None, ai_ms=None, tool_ms=None)
    at_work = [stretch for chat in chats for stretch in _stretches_of_work(session, chat)]
    if at_work:
        found.task_ms = milliseconds(covered(at_work))

    calls = [call for chat in chats for call in chat.calls]
    in_models = [interval(session, call) for call in calls]
    model_us = covered(in_models)
    if all(chat.has_calls for chat in chats) and all(map(_has_a_time, calls)):
        found.ai_ms = milliseconds(model_us)

    tools = [tool for chat in chats for tool in chat.tools]
    in_tools = [interval(session, tool) for tool in tools if tool.is_timed]
    if in_tools or not any(chat.tool_count for chat in chats):
        found.tool_ms = milliseconds(covered([*in_models, *in_tools]) - model_us)
    return found


def _has_a_time(call: CallRecord) -> bool:
    """Whether a call's time is known. It is not if the run was killed, or a sender omits it."""
    if call.outcome == INTERRUPTED:
        return False
    return call.is_running or call.latency_ms is not None


def milliseconds(microseconds: int) -> int:
    return (microseconds + 500) // 1000


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group items by a key. Groups and their items keep their order."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
