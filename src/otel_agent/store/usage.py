"""Adding up the whole store."""

from typing import Any, Literal, get_args

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.protocols import loose
from otel_agent.store.fields import whole
from otel_agent.store.records import NO_SESSION
from otel_agent.store.schema import llm_calls, llm_chats, tool_calls
from otel_agent.store.sessions import UNPRICED

By = Literal["helper", "session", "model", "tool", "hour", "day"]
GROUPINGS: tuple[By, ...] = get_args(By)

_chats, _calls, _tools = llm_chats.c, llm_calls.c, tool_calls.c
_count, _sum = sa.func.count, sa.func.sum
_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_KEYS: dict[By, Any] = {
    "helper": _chats.helper_name,
    "session": sa.func.coalesce(_chats.session_id, NO_SESSION),
    "model": _chats.model,
    "tool": _chats.tools_used_json,
    "hour": sa.func.substr(_chats.ts, 1, 13).concat(":00Z"),
    "day": sa.func.substr(_chats.ts, 1, 10),
}


class Period(Struct, frozen=True):
    """Timestamps as the store writes them. `until` is not included."""

    since: str | None = None
    until: str | None = None

    def holds(self, table: sa.Table) -> list[sa.ColumnElement[bool]]:
        return [*([table.c.ts >= self.since] if self.since else []), *([table.c.ts < self.until] if self.until else [])]


class Sums(Struct):
    """None is unknown; otherwise a figure adds up what is known."""

    chats: int = 0
    priced_chats: int = 0  # those whose whole cost is known
    priced_cost_usd: float | None = None
    llm_calls: int | None = None
    tool_calls: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    total_tokens: int | None = None
    cost_usd: float | None = None
    unpriced_calls: int = 0
    cache_saved_usd: float | None = None

    def add(self, values: tuple[Any, ...]) -> None:
        for name, value in zip(self.__struct_fields__, values, strict=True):
            if value is not None:
                setattr(
                    self, name, (getattr(self, name) or 0) + (value if name.endswith("_usd") else whole(value) or 0)
                )


class ToolSums(Struct):
    runs: int = 0
    failures: int = 0
    timed_runs: int = 0
    ms: int | None = None
    inferred_runs: int = 0


_PRICED_COST = sa.case((UNPRICED == 0, sa.func.coalesce(_chats.estimated_cost_usd, 0.0)))
_OF_CHATS = (
    *(_count(), _count(_PRICED_COST), _sum(_PRICED_COST), _sum(_chats.llm_calls_count), _sum(_chats.tool_calls_count)),
    *(_sum(_chats[name]) for name in (*_TOKENS, "total_tokens", "estimated_cost_usd")),
    *(_sum(UNPRICED), _sum(_chats.cache_saved_usd)),
)


def by_group(connection: sa.Connection, by: By, period: Period) -> tuple[dict[str | None, Sums], Sums]:
    """The groups, and the total. A chat is in the group of each model and tool that it used, but once in the total."""
    mixed = sa.func.coalesce(_chats.models_count, 1) > 1 if by == "model" else sa.false()
    keys = (_KEYS[by].label("key"), mixed.label("mixed"))
    query = sa.select(*keys, *_OF_CHATS).where(*period.holds(llm_chats)).group_by("key", "mixed")
    groups: dict[str | None, Sums] = {}
    total, any_mixed = Sums(), False
    for key, is_mixed, *values in connection.execute(query):
        total.add(sums := tuple(values))
        any_mixed |= bool(is_mixed)
        for name in _tool_names(key) if by == "tool" else [] if is_mixed else [None if key is None else str(key)]:
            groups.setdefault(name, Sums()).add(sums)
    if any_mixed:
        for model, *values in connection.execute(_by_model_of_calls(mixed, *period.holds(llm_chats))):
            groups.setdefault(model, Sums()).add(tuple(values))
    return groups, total


def _tool_names(used: Any) -> list[str | None]:
    names = loose.decode(used) if type(used) is str else None
    return list({name for name in names if type(name) is str}) if type(names) is list else []


def _by_model_of_calls(*conditions: sa.ColumnElement[bool]) -> Any:
    model = sa.func.coalesce(_calls.response_model, _calls.request_model).label("model")
    summed = (*_TOKENS, "estimated_cost_usd", "unpriced", "cache_saved_usd")
    each = (
        sa.select(model, _count().label("calls"), *(_sum(_calls[name]).label(name) for name in summed))
        .where(_calls.chat_span_id.in_(sa.select(_chats.span_id).where(*conditions)))
        .group_by(_calls.chat_span_id, model)
        .subquery()
        .c
    )
    priced = sa.case((each.unpriced == 0, sa.func.coalesce(each.estimated_cost_usd, 0.0)))
    total_tokens = each.input_tokens + each.output_tokens + each.cache_read_tokens + each.cache_write_tokens
    return sa.select(
        *(each.model, _count(), _count(priced), _sum(priced), _sum(each.calls), sa.null()),
        *(_sum(each[name]) for name in _TOKENS),
        *(_sum(total_tokens), _sum(each.estimated_cost_usd), _sum(each.unpriced), _sum(each.cache_saved_usd)),
    ).group_by(each.model)


def tool_runs(connection: sa.Connection, period: Period) -> dict[str, ToolSums]:
    query = sa.select(
        *(_tools.tool_name, _count(), _count(sa.case((_tools.success == 0, 1)))),
        *(_count(_tools.latency_ms), _sum(_tools.latency_ms), _count(sa.case((_tools.inferred == 1, 1)))),
    )
    rows = connection.execute(query.where(*period.holds(tool_calls)).group_by(_tools.tool_name))
    return {
        str(name): ToolSums(runs, failed, timed, whole(ms), inferred)
        for name, runs, failed, timed, ms, inferred in rows
    }
