"""Adding up the whole store."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.store.db.rows import text, whole
from otel_agent.store.db.schema import llm_calls, llm_chats, scores, tool_calls
from otel_agent.store.read.day_cache import DayCache, rows_of
from otel_agent.store.read.filters import Period, value_of
from otel_agent.store.read.records import NO_SESSION
from otel_agent.store.read.sessions import UNPRICED
from otel_agent.store.scores import COUNTS, IS_ABOUT_THE_CHAT

By = str  # one of these, or attr:NAME
GROUPINGS = (
    "helper",
    "session",
    "model",
    "tool",
    "hour",
    "day",
    "agent",
    "user",
    "prompt_version",
    "mode",
)
TIMES = ("hour", "day")

_chats, _calls, _tools = llm_chats.c, llm_calls.c, tool_calls.c
_count, _sum = sa.func.count, sa.func.sum
_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_KEYS: dict[By, Any] = {
    "session": sa.func.coalesce(_chats.session_id, NO_SESSION),
    "tool": _chats.tools_used_json,
}


class Sums(Struct, array_like=True):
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
    unpriced_cache_chats: int = 0  # they used the cache, but what that saved is unknown

    @staticmethod
    def of(rows: Sequence[Sequence[Any]]) -> "Sums":
        with contextlib.suppress(msgspec.ValidationError):
            if len(rows) == 1:  # as for most of many thousand sessions
                return msgspec.convert(tuple(rows[0]), Sums)
        sums = Sums()
        for name, column in zip(Sums.__struct_fields__, zip(*rows, strict=True), strict=False):
            if known := [value for value in column if value is not None]:
                setattr(sums, name, sum(known) if name.endswith("_usd") else whole(sum(known)))
        return sums


Rated = dict[int, tuple[str, float]]  # a score's name and value, by its row id


class ScoreSums(Struct):
    groups: dict[By, dict[str | None, Rated]]
    total: Rated


class ToolSums(Struct):
    runs: int = 0
    failures: int = 0
    timed_runs: int = 0
    ms: int | None = None
    inferred_runs: int = 0


def _saving_unknown(columns: Any) -> Any:
    used = sa.or_(columns.cache_read_tokens > 0, columns.cache_write_tokens > 0)
    return sa.case((sa.and_(columns.cache_saved_usd.is_(None), used), 1))


_PRICED_COST = sa.case((UNPRICED == 0, sa.func.coalesce(_chats.estimated_cost_usd, 0.0)))
_OF_CHATS = (
    *(
        _count(),
        _count(_PRICED_COST),
        _sum(_PRICED_COST),
        _sum(_chats.llm_calls_count),
        _sum(_chats.tool_calls_count),
    ),
    *(_sum(_chats[name]) for name in (*_TOKENS, "total_tokens", "estimated_cost_usd")),
    *(_sum(UNPRICED), _sum(_chats.cache_saved_usd), _count(_saving_unknown(_chats))),
)


def by_groups(
    connection: sa.Connection,
    groupings: Sequence[By],
    period: Period,
    cache: DayCache | None = None,
) -> tuple[dict[By, dict[str | None, Sums]], Sums]:
    """The groups of each kind, from one pass, and the total.

    A chat is in the group of each model and tool that it used, but once in the total.
    """
    mixed = sa.func.coalesce(_chats.models_count, 1) > 1 if "model" in groupings else sa.false()
    keys = [mixed.label("mixed"), *_keys(connection, groupings, period)]
    query = sa.select(*keys, *_OF_CHATS).group_by(*(key.name for key in keys))
    parts: dict[By, dict[str | None, list[Any]]] = {by: defaultdict(list) for by in groupings}
    rows = rows_of(
        connection,
        (*groupings, period.zone),
        lambda part: query.where(*part.chats(connection)),
        period,
        cache,
    )
    for row in rows:
        for by, key in zip(groupings, row[1:], strict=False):
            for name in () if by == "model" and row[0] else _names(by, key, period):
                parts[by][name].append(row[len(keys) :])
    if any(row[0] for row in rows):
        of_calls = lambda part: _by_model_of_calls(mixed, *part.chats(connection))  # noqa: E731
        for row in rows_of(connection, "calls", of_calls, period, cache):
            parts["model"][row[0]].append(row[1:])
    groups = {
        by: {name: Sums.of(some) for name, some in named.items()} for by, named in parts.items()
    }
    return groups, Sums.of([row[len(keys) :] for row in rows])


def _keys(connection: sa.Connection, groupings: Sequence[By], period: Period) -> Iterator[Any]:
    for number, by in enumerate(groupings):
        key = (
            _KEYS[by]
            if by in _KEYS
            else period.piece(_chats.ts, by)
            if by in TIMES
            else value_of(connection, by)
        )
        yield key.label(f"by_{number}")


def _names(by: By, key: Any, period: Period) -> list[str | None]:
    """Of the groups that a chat with this key is in."""
    return (
        _tool_names(key)
        if by == "tool"
        else [period.name_of(str(key), by) if by in TIMES else text(key)]
    )


def scores_by_groups(
    connection: sa.Connection, groupings: Sequence[By], period: Period, cache: DayCache | None
) -> ScoreSums:
    """A trace's score counts once in each group that has a chat of the trace."""
    found = ScoreSums({by: defaultdict(dict) for by in groupings}, {})
    state = tuple(
        connection.execute(
            sa.select(_count(), sa.func.max(scores.c.id), _sum(scores.c.value))
        ).one()
    )
    if not state[0]:
        return found

    def rated(name: Hashable, *keys: Any, where: Sequence[Any] = ()) -> list[Any]:
        query = sa.select(*scores.c["id", "name", "value"], *keys)
        query = query.where(IS_ABOUT_THE_CHAT, scores.c.value.is_not(None), COUNTS, *where)
        return rows_of(
            connection,
            ("scores", name),
            lambda part: query.where(*part.chats(connection)),
            period,
            cache,
            state,
        )

    names = functools.cache(functools.partial(_names, period=period))
    for row_id, name, value, *keys in rated(
        (*groupings, period.zone), *_keys(connection, groupings, period)
    ):
        found.total[row_id] = score = (name, value)
        for by, key in zip(groupings, keys, strict=True):
            for group in names(by, key):
                found.groups[by][group][row_id] = score
    if "model" in groupings:
        model = sa.func.coalesce(_calls.response_model, _calls.request_model)
        mixed = (
            _chats.models_count > sa.literal_column("1"),
            _calls.chat_span_id == _chats.span_id,
        )
        for row_id, name, value, key in rated("calls", model, where=mixed):
            found.groups["model"][key][row_id] = (name, value)
    return found


def judging_cost(connection: sa.Connection, period: Period) -> tuple[float | None, int]:
    """What the judge cost for these chats, and how many of its verdicts have no known cost."""
    judged = (
        scores.c.judge_model.is_not(None),
        sa.exists().where(_chats.trace_id == scores.c.trace_id, *period.chats(connection)),
    )
    cost, unpriced = connection.execute(
        sa.select(_sum(scores.c.judge_cost_usd), _count() - _count(scores.c.judge_cost_usd)).where(
            *judged
        )
    ).one()
    return cost and round(cost, 12), unpriced


def first_and_last(connection: sa.Connection, period: Period) -> list[str | None]:
    ends = (
        sa.select(end(_chats.ts)).where(*period.chats(connection))
        for end in (sa.func.min, sa.func.max)
    )
    return [connection.scalar(query) for query in ends]


def _tool_names(used: Any) -> list[str | None]:
    names = lenient_json.decode(used) if type(used) is str else None
    return list({name for name in names if type(name) is str}) if type(names) is list else []


def _by_model_of_calls(*conditions: sa.ColumnElement[bool]) -> Any:
    model = sa.func.coalesce(_calls.response_model, _calls.request_model).label("model")
    summed = (*_TOKENS, "estimated_cost_usd", "unpriced", "cache_saved_usd")
    each: Any = sa.select(
        model, _count().label("calls"), *(_sum(_calls[name]).label(name) for name in summed)
    )
    each = each.where(_calls.chat_span_id.in_(sa.select(_chats.span_id).where(*conditions)))
    each = each.group_by(_calls.chat_span_id, model).subquery().c
    priced = sa.case((each.unpriced == 0, sa.func.coalesce(each.estimated_cost_usd, 0.0)))
    total_tokens = (
        each.input_tokens + each.output_tokens + each.cache_read_tokens + each.cache_write_tokens
    )
    return sa.select(
        *(each.model, _count(), _count(priced), _sum(priced), _sum(each.calls), sa.null()),
        *(_sum(each[name]) for name in _TOKENS),
        *(
            _sum(total_tokens),
            _sum(each.estimated_cost_usd),
            _sum(each.unpriced),
            _sum(each.cache_saved_usd),
        ),
        _count(_saving_unknown(each)),
    ).group_by(each.model)


def tool_runs(
    connection: sa.Connection, period: Period, cache: DayCache | None = None
) -> dict[str, ToolSums]:
    query = sa.select(
        *(_tools.tool_name, _count(), _count(sa.case((_tools.success == 0, 1)))),
        *(_count(_tools.latency_ms), _sum(_tools.latency_ms), _sum(_tools.latency_extra_us)),
        _count(sa.case((_tools.inferred == 1, 1))),
    )
    query = query.group_by(_tools.tool_name)
    query = query.where(_tools.tool_name.in_(_tool_names_by_index())) if cache else query
    parts = defaultdict(list)
    for name, *sums in rows_of(
        connection, "tools", lambda part: query.where(*part.tools(connection)), period, cache
    ):
        parts[str(name)].append([value or 0 for value in sums])
    totals = {name: list(map(sum, zip(*rows, strict=True))) for name, rows in parts.items()}
    return {
        name: ToolSums(runs, failed, timed, whole(ms + us / 1000) if timed else None, inferred)
        for name, (runs, failed, timed, ms, us, inferred) in totals.items()
    }


def _tool_names_by_index() -> sa.Select[Any]:
    """With the names given, the index on name and time finds a day's rows without reading the others."""
    other = tool_calls.alias().c.tool_name
    names = sa.select(sa.func.min(other).label("name")).cte(recursive=True)
    following = sa.select(sa.func.min(other)).where(other > names.c.name).scalar_subquery()
    return sa.select(names.union_all(sa.select(following).where(names.c.name.is_not(None))))
