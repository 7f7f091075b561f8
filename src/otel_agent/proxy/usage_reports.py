"""What the proxy's admin API tells. Here `input_tokens` includes cached ones, so that input and output add up."""

from datetime import date, timedelta
from typing import Any, Literal

from msgspec import Struct

from otel_agent.analysis.session import figures, histories
from otel_agent.analysis.times import moment
from otel_agent.protocols import lenient_json
from otel_agent.proxy import stored_calls
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents
from otel_agent.store.read.periods import Period
from otel_agent.store.read.records import CallRecord
from otel_agent.store.read.totals import Totals

Bucket = Literal["hour", "day", "week", "month"]


class CompletionUsage(Struct):
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cost: float | None
    request_time_ms: int | None


class Completion(Struct):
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


class Total(Struct):
    bucket: str | None  # its start, in UTC
    key_id: str | None
    model: str | None
    calls: int
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cost: float | None
    unpriced_calls: int


def completions(
    store: Snapshot, key_id: str | None, period: Period, limit: int, offset: int
) -> list[Completion]:
    return [
        _completion(store, call)
        for call in stored_calls.calls(store, key_id, period, limit, offset)
    ]


def _completion(store: Snapshot, call: CallRecord) -> Completion:
    sent = said = None
    if call.request_frame_id:
        sent = list(map(lenient_json.decode, contents.read_history(store, call.history_id)))
        response = histories.response(store, call)
        tools = [
            {"id": one.id, "name": one.name, "arguments": one.arguments}
            for one in response.tool_requests
        ]
        text = response.text or response.refusal
        said = (
            [{"role": "assistant", "content": text, "tool_calls": tools}] if text or tools else []
        )
    total = (
        None
        if call.all_input is None or call.output_tokens is None
        else call.all_input + call.output_tokens
    )
    return Completion(
        *(
            call.completion_id or call.span_id,
            call.session_id,
            call.trace_id,
            call.key_id,
            call.input_model or None,
            call.model,
        ),
        *(call.provider, call.outcome, call.http_status, call.error),
        CompletionUsage(
            call.all_input,
            call.output_tokens,
            total,
            figures.bill([call]).cost_usd,
            call.latency_ms,
        ),
        *(sent, said, call.start_us // 10**6),
    )


def usage(
    store: Snapshot, key_id: str | None, period: Period, bucket: Bucket | None
) -> list[Total]:
    """Add up the proxy's calls by time, key and model."""
    unit = "hour" if bucket == "hour" else "day"
    groups: dict[tuple[str | None, ...], list[Totals]] = {}
    for (slot, key, model), part in stored_calls.sums(store, key_id, period, unit).items():
        groups.setdefault((_start(slot, bucket, period), key, model), []).append(part)

    found = []
    for names in sorted(groups, key=lambda names: [name or "" for name in names]):
        start, key, model = names
        totals = Totals.sum(groups[names])
        total = Total(
            bucket=start,
            key_id=key,
            model=model,
            calls=totals.exact_llm_calls or 0,
            input_tokens=totals.all_input_tokens,
            output_tokens=totals.output_tokens,
            total_tokens=figures.Tokens.of(totals).total,
            cost=totals.cost_usd,
            unpriced_calls=totals.unpriced_calls,
        )
        found.append(total)
    return found


def _start(piece: str, bucket: Bucket | None, period: Period) -> str | None:
    if bucket is None:
        return None
    start = period.name_of(piece, "hour" if bucket == "hour" else "day")
    if bucket != "hour":
        day = date.fromisoformat(start)
        start = str(day - timedelta({"week": day.weekday(), "month": day.day - 1}.get(bucket, 0)))
    return moment(start, period.zone).replace(".000", "")
