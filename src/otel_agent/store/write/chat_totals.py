"""A chat's totals. They come from its stored steps, so they are right for a killed run too."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.store.db.rows import Key, Row
from otel_agent.store.db.schema import llm_calls, llm_chats, tool_calls
from otel_agent.store.db.statements import execute_for_values
from otel_agent.store.read.filters import CALL_MODEL
from otel_agent.store.read.totals import SUMS_OVER_CALLS, Totals, in_order
from otel_agent.store.write import proxied_calls

_calls = llm_calls.c
_tools = tool_calls.c

_MODEL_KEYS = (_calls.chat_span_id, _calls.trace_id, CALL_MODEL, _calls.provider, _calls.operation)
_BY_MODEL = sa.select(*_MODEL_KEYS, *in_order(SUMS_OVER_CALLS)).group_by(*_MODEL_KEYS)
_BY_TOOL = (
    sa.select(_tools.trace_id, _tools.parent_span_id, _tools.tool_name, sa.func.count())
    .group_by(_tools.parent_span_id, _tools.trace_id, _tools.tool_name)
    .order_by(sa.func.min(_tools.ts), sa.func.min(_tools.id))
)
_CALLS_MADE = sa.select(*llm_chats.c["trace_id", "span_id", "calls_made"])


class _ModelUse(NamedTuple):
    model: str | None
    provider: str | None
    operation: str | None
    totals: Totals


def derive(connection: sa.Connection, chats: Mapping[Key, Row]) -> dict[Key, Row]:
    """Return the columns with the totals of some chats, which are about to be written as given."""
    if not chats:
        return {}
    span_ids = [span_id for _, span_id in chats]
    models = _models_used(connection, span_ids)
    tools = _tools_used(connection, span_ids)
    calls_made = _calls_made(connection, chats)
    derived = {}
    for key in chats:
        row = _call_columns(models.get(key, []))
        lost = _lost_calls(connection, key, calls_made.get(key, 0) - row["llm_calls_count"])
        row["llm_calls_count"] += lost
        row["unpriced_calls"] += lost
        runs = tools.get(key, {})
        row["tool_calls_count"] = sum(runs.values())
        row["tools_used_json"] = lenient_json.encode(list(runs))
        derived[key] = row
    return derived


def _models_used(connection: sa.Connection, span_ids: list[str]) -> dict[Key, list[_ModelUse]]:
    found = defaultdict(list)
    groups = execute_for_values(connection, _BY_MODEL, _calls.chat_span_id, span_ids)
    for span_id, trace_id, model, provider, operation, *sums in groups:
        use = _ModelUse(model, provider, operation, Totals.of_rows([sums]))
        found[trace_id, span_id].append(use)
    return found


def _tools_used(connection: sa.Connection, span_ids: list[str]) -> dict[Key, dict[str, int]]:
    """Return how often each tool ran in each chat, in the order of their first runs."""
    found: dict[Key, dict[str, int]] = defaultdict(dict)
    groups = execute_for_values(connection, _BY_TOOL, _tools.parent_span_id, span_ids)
    for trace_id, span_id, tool, runs in groups:
        found[trace_id, span_id][tool] = runs
    return found


def _call_columns(models: list[_ModelUse]) -> Row:
    totals = Totals.sum(use.totals for use in models)
    row: Row = {
        "llm_calls_count": totals.exact_llm_calls,
        "unpriced_calls": totals.unpriced_calls,
        "replayed_calls": totals.replayed_calls or None,
        "input_tokens": totals.input_tokens,
        "output_tokens": totals.output_tokens,
        "cache_read_tokens": totals.cache_read_tokens,
        "cache_write_tokens": totals.cache_write_tokens,
        "reasoning_tokens": totals.reasoning_tokens,
        "estimated_cost_usd": _rounded(totals.known_cost_usd),
        "cache_saved_usd": None if totals.unknown_savings else _rounded(totals.cache_saved_usd),
        "models_count": len(models),
        **dict.fromkeys(("model", "provider", "total_tokens", "cache_hit", "cache_savings_pct")),
    }
    if models:
        main = max(models, key=_share_of_the_talking)
        row |= {"model": main.model, "provider": main.provider}
    all_input = totals.all_input_tokens
    if all_input is not None:
        cached = totals.cache_read_tokens or 0
        row |= {"cache_hit": int(cached > 0), "cache_savings_pct": _percent(cached, all_input)}
        if totals.output_tokens is not None:
            row["total_tokens"] = all_input + totals.output_tokens
    return row


def _share_of_the_talking(use: _ModelUse) -> tuple[bool, int]:
    """Rank a chat's models by their tokens. One for embeddings or images comes last."""
    tokens = (use.totals.all_input_tokens or 0) + (use.totals.output_tokens or 0)
    return use.operation not in attr.NON_CHAT_OPERATIONS, tokens


def _rounded(usd: float | None) -> float | None:
    return None if usd is None else round(usd, 12)


def _percent(part: int, whole: int) -> int:
    """Return a whole percentage. Halves round up."""
    if not whole:
        return 0
    return (200 * part + whole) // (2 * whole)


def _calls_made(connection: sa.Connection, chats: Mapping[Key, Row]) -> dict[Key, int]:
    """Return how many calls each chat says that it has started."""
    made = {key: row["calls_made"] or 0 for key, row in chats.items() if "calls_made" in row}
    others = chats.keys() - made.keys()
    if others:
        span_ids = [span_id for _, span_id in others]
        rows = execute_for_values(connection, _CALLS_MADE, llm_chats.c.span_id, span_ids)
        made |= {
            (trace, span): count or 0 for trace, span, count in rows if (trace, span) in others
        }
    return made


def _lost_calls(connection: sa.Connection, chat: Key, without_a_row: int) -> int:
    """Count the calls whose rows never came, as on a full disk. Their cost is unknown, not zero."""
    if without_a_row <= 0:
        return 0
    return max(0, without_a_row - proxied_calls.count_moved(connection, chat))
