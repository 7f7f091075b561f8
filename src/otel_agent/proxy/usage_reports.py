"""The reports of the proxy's admin API.

Here `input_tokens` includes cached tokens, so that input and output add up to the total.
"""

from datetime import date, timedelta
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from otel_agent.analysis.session import figures, histories
from otel_agent.analysis.times import moment
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Response
from otel_agent.proxy import stored_calls
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents
from otel_agent.store.read.periods import Period
from otel_agent.store.read.records import CallRecord
from otel_agent.store.read.totals import Totals

Bucket = Literal["hour", "day", "week", "month"]


class CompletionUsage(Struct):
    """The tokens, the cost and the duration of one call. What is not known is None."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    cost: float | None = None
    request_time_ms: int | None = None


class Completion(Struct):
    """One call, as `/v1/admin/completions` lists it."""

    id: str | None
    session_id: str | None
    trace_id: str | None
    key_id: str | None
    input_model: str | None
    resolved_model: str | None
    provider: str | None
    outcome: str | None
    http_status: int | None
    error: str | None
    usage: CompletionUsage
    input: list[Any] | None  # its messages, as they were sent
    output: list[dict[str, Any]] | None
    created_at: int


class UsageRow(Struct):
    """The calls of one key to one model in one bucket of time, as `/v1/admin/usage` lists them."""

    bucket: str | None  # its start, in UTC
    key_id: str | None
    model: str | None
    calls: int
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cost: float | None
    unpriced_calls: int


class _Group(NamedTuple):
    bucket_start: str | None
    key_id: str | None
    model: str | None

    def sort_key(self) -> list[str]:
        return [name or "" for name in self]


def _total_tokens(input_tokens: int | None, output_tokens: int | None) -> int | None:
    """Add up a call's tokens. Return None unless both counts are known."""
    if input_tokens is None or output_tokens is None:
        return None
    return input_tokens + output_tokens


def completions(
    store: Snapshot, key_id: str | None, period: Period, limit: int, offset: int
) -> list[Completion]:
    """Return one page of the proxy's calls, with the latest first."""
    calls = stored_calls.latest_calls(store, key_id, period, limit, offset)
    return [_completion(store, call) for call in calls]


def _completion(store: Snapshot, call: CallRecord) -> Completion:
    input_messages = None
    output_messages = None
    if call.request_frame_id:  # its content was stored
        history = contents.read_history(store, call.history_id)
        input_messages = [lenient_json.decode(message) for message in history]
        output_messages = _output_messages(histories.response(store, call))
    return Completion(
        id=call.completion_id or call.span_id,
        session_id=call.session_id,
        trace_id=call.trace_id,
        key_id=call.key_id,
        input_model=call.input_model or None,
        resolved_model=call.model,
        provider=call.provider,
        outcome=call.outcome,
        http_status=call.http_status,
        error=call.error,
        usage=CompletionUsage(
            input_tokens=call.all_input,
            output_tokens=call.output_tokens,
            total_tokens=_total_tokens(call.all_input, call.output_tokens),
            cost=figures.bill([call]).cost_usd,
            request_time_ms=call.latency_ms,
        ),
        input=input_messages,
        output=output_messages,
        created_at=call.start_us // 10**6,
    )


def _output_messages(response: Response) -> list[dict[str, Any]]:
    text = response.text or response.refusal
    tool_calls = [
        {"id": tool.id, "name": tool.name, "arguments": tool.arguments}
        for tool in response.tool_requests
    ]
    if not text and not tool_calls:
        return []
    return [{"role": "assistant", "content": text, "tool_calls": tool_calls}]


def usage(
    store: Snapshot, key_id: str | None, period: Period, bucket: Bucket | None
) -> list[UsageRow]:
    """Add up the proxy's calls by time, key and model."""
    sums = stored_calls.sums(store, key_id, period, _slot_unit(bucket))
    groups: dict[_Group, list[Totals]] = {}
    for (slot, calls_key_id, model), totals in sums.items():
        group = _Group(_bucket_start(slot, bucket, period), calls_key_id, model)
        groups.setdefault(group, []).append(totals)
    in_order = sorted(groups, key=_Group.sort_key)
    return [_usage_row(group, Totals.sum(groups[group])) for group in in_order]


def _usage_row(group: _Group, totals: Totals) -> UsageRow:
    return UsageRow(
        bucket=group.bucket_start,
        key_id=group.key_id,
        model=group.model,
        calls=totals.exact_llm_calls or 0,
        input_tokens=totals.all_input_tokens,
        output_tokens=totals.output_tokens,
        total_tokens=figures.Tokens.of(totals).total,
        cost=totals.cost_usd,
        unpriced_calls=totals.unpriced_calls,
    )


def _slot_unit(bucket: Bucket | None) -> Literal["hour", "day"]:
    """Return the unit by which the store adds up. Weeks and months are made of its days."""
    if bucket == "hour":
        return "hour"
    return "day"


def _bucket_start(slot: str, bucket: Bucket | None, period: Period) -> str | None:
    """Return the start, in UTC, of the bucket that a slot of time lies in."""
    if bucket is None:
        return None
    start = period.name_of(slot, _slot_unit(bucket))
    if bucket == "week":
        day = date.fromisoformat(start)
        start = str(day - timedelta(days=day.weekday()))
    elif bucket == "month":
        start = str(date.fromisoformat(start).replace(day=1))
    return moment(start, period.zone).replace(".000", "")
