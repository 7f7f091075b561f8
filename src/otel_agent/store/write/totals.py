"""A chat's totals, derived from its stored calls and tool calls, so that they are right for a killed run too."""

from collections.abc import Mapping

import sqlalchemy as sa

from otel_agent.protocols import lenient_json
from otel_agent.store.db.rows import Key, Row
from otel_agent.store.db.schema import llm_calls, llm_chats, tool_calls
from otel_agent.store.db.statements import run_for
from otel_agent.store.write import proxied_calls

_calls, _tools = llm_calls.c, tool_calls.c
_SUMMED = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_MONEY = ("estimated_cost_usd", "cache_saved_usd")
_SAVING_UNKNOWN = sa.and_(
    _calls.cache_saved_usd.is_(None), _calls.cache_read_tokens + _calls.cache_write_tokens > 0
)
_MODEL = sa.func.coalesce(_calls.response_model, _calls.request_model)
_BY_MODEL = sa.select(
    *(_calls.trace_id, _calls.chat_span_id, _MODEL, _calls.provider, _calls.operation),
    *(sa.func.count(), sa.func.sum(_calls.unpriced), sa.func.count(sa.case((_SAVING_UNKNOWN, 1)))),
    sa.func.count(_calls.replayed),
    *(sa.func.sum(_calls[name]) for name in (*_SUMMED, *_MONEY)),
).group_by(_calls.chat_span_id, _calls.trace_id, _MODEL, _calls.provider, _calls.operation)
_BY_TOOL = (
    sa.select(_tools.trace_id, _tools.parent_span_id, _tools.tool_name, sa.func.count())
    .group_by(_tools.parent_span_id, _tools.trace_id, _tools.tool_name)
    .order_by(sa.func.min(_tools.ts), sa.func.min(_tools.id))
)
_CALLS_MADE = sa.select(*llm_chats.c["trace_id", "span_id", "calls_made"])
_NONE_YET: Row = dict.fromkeys(
    (
        *_SUMMED,
        *_MONEY,
        "total_tokens",
        "cache_hit",
        "cache_savings_pct",
        "model",
        "provider",
        "replayed_calls",
    )
) | {
    "llm_calls_count": 0,
    "unpriced_calls": 0,
    "models_count": 0,
    "tool_calls_count": 0,
    "tools_used_json": "[]",
}


def derive(connection: sa.Connection, chats: Mapping[Key, Row]) -> dict[Key, Row]:
    """Return the totals of these chats, which come with the values that are about to be written."""
    totals = {key: _NONE_YET.copy() for key in chats}
    if not totals:
        return totals
    span_ids = [span_id for _, span_id in chats]
    weights: dict[Key, tuple[bool, int]] = {}
    saving_unknown = set()
    groups = run_for(connection, _BY_MODEL, _calls.chat_span_id, span_ids)
    for (
        trace,
        span,
        model,
        provider,
        operation,
        calls,
        unpriced,
        unknown_savings,
        replayed,
        *sums,
    ) in groups:
        if (row := totals.get(key := (trace, span))) is None:
            continue
        row["llm_calls_count"] += calls
        row["unpriced_calls"] += unpriced
        row["models_count"] += 1
        row["replayed_calls"] = (row["replayed_calls"] or 0) + replayed or None
        if unknown_savings:
            saving_unknown.add(key)
        for name, value in zip((*_SUMMED, *_MONEY), sums, strict=True):
            if value is not None:
                row[name] = (row[name] or 0) + value
        # The chat's model is the one that did most of the talking.
        weight = (operation != "embeddings", sum(value or 0 for value in sums[:4]))
        if key not in weights or weight > weights[key]:
            weights[key], row["model"], row["provider"] = weight, model, provider
    for key in saving_unknown:
        totals[key]["cache_saved_usd"] = None
    for key, made in _calls_made(connection, chats).items():
        _add_lost_calls(connection, key, totals[key], made)
    for row in totals.values():
        _complete(row)
    used: dict[Key, list[str]] = {}
    for trace, span, tool, count in run_for(connection, _BY_TOOL, _tools.parent_span_id, span_ids):
        if (trace, span) in totals:
            totals[trace, span]["tool_calls_count"] += count
            used.setdefault((trace, span), []).append(tool)
    for key, names in used.items():
        totals[key]["tools_used_json"] = lenient_json.encode(names)
    return totals


def _calls_made(connection: sa.Connection, chats: Mapping[Key, Row]) -> dict[Key, int]:
    """Return how many calls each chat says that it has started."""
    made = {key: row["calls_made"] or 0 for key, row in chats.items() if "calls_made" in row}
    if stored := chats.keys() - made.keys():
        rows = run_for(
            connection, _CALLS_MADE, llm_chats.c.span_id, [span_id for _, span_id in stored]
        )
        made |= {
            (trace, span): count or 0 for trace, span, count in rows if (trace, span) in stored
        }
    return made


def _add_lost_calls(connection: sa.Connection, chat: Key, totals: Row, made: int) -> None:
    """Count the calls whose rows never came, as on a full disk. Their cost is unknown, and not zero."""
    missing = made - totals["llm_calls_count"]
    if missing > 0:
        lost = max(0, missing - proxied_calls.count_moved(connection, chat))
        totals["llm_calls_count"] += lost
        totals["unpriced_calls"] += lost


def _complete(row: Row) -> None:
    row |= {name: round(row[name], 12) for name in _MONEY if row[name] is not None}
    if row["input_tokens"] is None:
        return
    read = row["cache_read_tokens"]
    all_input = row["input_tokens"] + read + row["cache_write_tokens"]
    row["cache_hit"] = int(read > 0)
    row["cache_savings_pct"] = (
        (200 * read + all_input) // (2 * all_input) if all_input else 0
    )  # halves round up
    if row["output_tokens"] is not None:
        row["total_tokens"] = all_input + row["output_tokens"]
