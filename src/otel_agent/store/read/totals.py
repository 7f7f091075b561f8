"""Adding up the bill: the one type for totals, and the one query that gives them in groups."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct, structs

from otel_agent.store.db.rows import as_int
from otel_agent.store.db.schema import llm_calls, llm_chats
from otel_agent.store.read import ra_h
from otel_agent.store.read.records import CallRecord, ChatRecord

Expression = sa.ColumnElement[Any]

_chats = llm_chats.c
_calls = llm_calls.c
_USD_DIGITS = 12  # rounding there removes the noise of adding floats
_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class Totals(Struct, array_like=True):
    """What some chats or calls add up to.

    A figure is the sum of what is known. It is None if nothing is.
    """

    chats: int = 0
    llm_calls: int | None = None
    tool_calls: int | None = None
    latency_ms: int | None = None  # a sub-agent's time counts twice

    input_tokens: int | None = None  # without the cached ones
    output_tokens: int | None = None  # with reasoning
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    total_tokens: int | None = None

    known_cost_usd: float | None = None
    unpriced_calls: int = 0
    priced_chats: int = 0  # those whose request's whole cost is known
    priced_chats_cost_usd: float | None = None
    cache_saved_usd: float | None = None
    unknown_savings: int = 0  # chats or calls that used the cache, and that the saving leaves out

    # These are only known when the sums come from calls.
    reasoning_tokens: int | None = None
    calls_without_usage: int | None = None
    replayed_calls: int | None = None
    timed_output_tokens: int | None = None  # of the calls that wrote some and took some time
    timed_us: int | None = None

    # These are only known when the sums come from records.
    chats_without_calls: int | None = None  # of which only the totals were recorded
    unsplit_tokens: int | None = None  # what such a total has beyond its known parts

    requests: int | None = None  # the chats that are no sub-agents, where sums are by request

    # These are only known when the query asks for outcomes.
    ended_chats: int | None = None
    failed_chats: int | None = None
    latencies: str | None = None  # of each chat in ms, with commas between them

    @property
    def cost_usd(self) -> float | None:
        """The cost as far as it is known.

        Calls that were not billed, such as refused ones, cost 0. But if there are unpriced calls
        and no priced ones, the cost is unknown.
        """
        if self.known_cost_usd is not None:
            return round(self.known_cost_usd, _USD_DIGITS)
        if self.unpriced_calls:
            return None
        return 0.0

    @property
    def mean_cost_usd(self) -> float | None:
        """The mean cost of the chats whose whole cost is known."""
        if not self.priced_chats or self.cost_usd is None:
            return None
        return round((self.priced_chats_cost_usd or 0) / self.priced_chats, _USD_DIGITS)

    def by_request(self, top_level: "Totals") -> "Totals":
        """Return these totals with means, latencies and errors for each request, and not chat.

        `top_level` are the totals of the chats among them that are no sub-agents.
        """
        if not top_level.chats:
            return self
        return structs.replace(
            self,
            requests=top_level.chats,
            priced_chats=top_level.priced_chats,
            ended_chats=top_level.ended_chats,
            failed_chats=top_level.failed_chats,
            latencies=top_level.latencies,
        )

    @property
    def exact_llm_calls(self) -> int | None:
        """The number of calls, or None if some chats did not record theirs."""
        if self.chats_without_calls:
            return None
        return self.llm_calls or 0

    @property
    def exact_cache_saved_usd(self) -> float | None:
        """What the cache saved, or None if any part of that is unknown."""
        if self.unknown_savings or self.cache_read_tokens is None:
            return None
        return round(self.cache_saved_usd or 0.0, _USD_DIGITS)

    @property
    def all_input_tokens(self) -> int | None:
        """The input tokens, with the cached ones."""
        parts = (self.input_tokens, self.cache_read_tokens, self.cache_write_tokens)
        known = [tokens for tokens in parts if tokens is not None]
        return sum(known) if known else None

    @staticmethod
    def of_rows(rows: Sequence[Sequence[Any]]) -> "Totals":
        """Add up rows that hold the fields in their order, as those of `query` do."""
        if len(rows) == 1:  # as for most of many thousand sessions
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(tuple(rows[0]), Totals)
        totals = Totals()
        for name, column in zip(Totals.__struct_fields__, zip(*rows, strict=True), strict=False):
            known = [value for value in column if value is not None]
            if known:
                setattr(totals, name, _add(name, known))
        return totals

    @staticmethod
    def sum(parts: Iterable["Totals"]) -> "Totals":
        return Totals.of_rows([structs.astuple(part) for part in parts])

    @staticmethod
    def of_record(record: CallRecord | ChatRecord) -> "Totals":
        """Return the totals of one call or one chat that has been read."""
        used_the_cache = bool(record.cache_read_tokens or record.cache_write_tokens)
        totals = Totals(
            input_tokens=record.input_tokens,
            output_tokens=record.output_tokens,
            cache_read_tokens=record.cache_read_tokens,
            cache_write_tokens=record.cache_write_tokens,
            reasoning_tokens=record.reasoning_tokens,
            known_cost_usd=record.estimated_cost_usd,
            cache_saved_usd=record.cache_saved_usd,
            unknown_savings=int(used_the_cache and record.cache_saved_usd is None),
            calls_without_usage=int(record.lacks_usage),
        )
        if record.reasoning_tokens is not None and record.output_tokens is not None:
            totals.reasoning_tokens = min(record.reasoning_tokens, record.output_tokens)
        if isinstance(record, ChatRecord):
            totals.llm_calls = record.llm_calls_count
            totals.total_tokens = record.total_tokens
            totals.unpriced_calls = record.unpriced_calls or 0
            totals.replayed_calls = record.replayed_calls
            totals.chats_without_calls = int(not record.has_calls)
            in_parts = (totals.all_input_tokens or 0) + (record.output_tokens or 0)
            totals.unsplit_tokens = max(0, (record.total_tokens or 0) - in_parts)
            return totals
        totals.llm_calls = 1
        totals.unpriced_calls = int(bool(record.unpriced))
        totals.replayed_calls = int(bool(record.replayed))
        if record.all_input is not None and record.output_tokens is not None:
            totals.total_tokens = record.all_input + record.output_tokens
        if record.output_tokens and record.end_us > record.start_us:
            totals.timed_output_tokens = record.output_tokens
            totals.timed_us = record.end_us - record.start_us
        return totals


def _add(name: str, values: list[Any]) -> Any:
    if name == "latencies":
        return ",".join(values)
    if name.endswith("_usd"):
        return round(sum(values), _USD_DIGITS)
    return as_int(sum(values))  # SQLite lets another writer put a float anywhere


def query(
    keys: Sequence[Expression],
    conditions: Sequence[Expression],
    *,
    from_calls: bool = False,
    with_outcomes: bool = False,
) -> sa.Select[Any]:
    """Select the keys, and then the fields of `Totals`, for each group of chats.

    With `from_calls`, it adds up calls, and the keys and conditions may also name their columns.
    A chat then counts in each group that has one of its calls.
    """
    labelled = [key.label(f"key_{number}") for number, key in enumerate(keys)]
    key_names = [key.name for key in labelled]
    if not from_calls:
        sums = _sums_over_chats(_CHAT_FIGURES, with_outcomes)
        return sa.select(*labelled, *sums).where(*conditions).group_by(*key_names)

    figures = [figure.label(name) for name, figure in _CHAT_FIGURES_FROM_CALLS.items()]
    each_chat = sa.select(*labelled, *figures).select_from(CALLS_WITH_CHATS).where(*conditions)
    columns = each_chat.group_by(_calls.trace_id, _calls.chat_span_id, *key_names).subquery().c
    outer_keys = [columns[name] for name in key_names]
    sums = _sums_over_chats(dict(columns.items()), with_outcomes)
    return sa.select(*outer_keys, *sums).group_by(*outer_keys)


def read(connection: sa.Connection, statement: sa.Select[Any]) -> dict[tuple[Any, ...], Totals]:
    """Run a `query`, and return the totals of each group under its keys."""
    size = len(Totals.__struct_fields__)
    rows = connection.execute(statement).all()
    return {tuple(row[:-size]): Totals.of_rows([row[-size:]]) for row in rows}


def of_chats(connection: sa.Connection, conditions: Sequence[Expression]) -> Totals:
    """Add up all the chats that meet some conditions."""
    return read(connection, query([], conditions))[()]


def _count_if(*conditions: Expression) -> Expression:
    return sa.func.count(sa.case((sa.and_(*conditions), 1)))


def _sums_over_chats(chat: Mapping[str, Any], with_outcomes: bool) -> list[Expression]:
    """Return an aggregate for each field of `Totals`, given the figures of a single chat."""
    sums: dict[str, Any] = {
        name: sa.func.sum(chat[name]) for name in Totals.__struct_fields__ if name in chat
    }
    is_priced = chat["is_priced"]
    used_the_cache = sa.or_(chat["cache_read_tokens"] > 0, chat["cache_write_tokens"] > 0)
    sums["chats"] = sa.func.count()
    sums["priced_chats"] = _count_if(is_priced)
    sums["priced_chats_cost_usd"] = sa.func.sum(sa.case((is_priced, chat["known_cost_usd"])))
    sums["unknown_savings"] = _count_if(chat["cache_saved_usd"].is_(None), used_the_cache)
    if with_outcomes:  # a chat that was killed has neither an outcome nor a latency
        sums["ended_chats"] = _count_if(chat["status"].in_(["ok", "error", "limited"]))
        sums["failed_chats"] = _count_if(chat["status"] == "error")
        latency = sa.cast(sa.cast(chat["latency_ms"], sa.BigInteger), sa.Text)
        sums["latencies"] = sa.func.aggregate_strings(latency, ",")
    return in_order(sums)


def in_order(figures: Mapping[str, Any]) -> list[Expression]:
    """Return a column for each field of `Totals`. Those that are not given have their default."""
    columns = []
    for field in structs.fields(Totals):
        default = sa.null() if field.default is None else sa.literal_column(str(field.default))
        columns.append(figures.get(field.name, default).label(field.name))
    return columns


def _sums_over_calls() -> dict[str, Expression]:
    """Return the aggregates that add up rows of `llm_calls`, by the field of `Totals`."""
    output = _calls.output_tokens
    reasoning = sa.case((_calls.reasoning_tokens > output, output), else_=_calls.reasoning_tokens)
    used_the_cache = sa.or_(_calls.cache_read_tokens > 0, _calls.cache_write_tokens > 0)
    is_billed = sa.or_(_calls.unpriced != 0, _calls.estimated_cost_usd.is_not(None))
    extra_us = sa.func.coalesce(_calls.latency_extra_us, 0)
    us = sa.func.coalesce(_calls.latency_ms, 0) * 1000 + extra_us
    is_timed = sa.and_(output != 0, us > 0)

    sums: dict[str, Any] = {name: sa.func.sum(_calls[name]) for name in _TOKENS}
    all_input = sums["input_tokens"] + sums["cache_read_tokens"] + sums["cache_write_tokens"]
    return sums | {
        "llm_calls": sa.func.count(),
        "total_tokens": all_input + sums["output_tokens"],
        "reasoning_tokens": sa.func.sum(reasoning),
        "known_cost_usd": sa.func.sum(_calls.estimated_cost_usd),
        "unpriced_calls": _count_if(_calls.unpriced != 0),
        "cache_saved_usd": sa.func.sum(_calls.cache_saved_usd),
        "unknown_savings": _count_if(_calls.cache_saved_usd.is_(None), used_the_cache),
        "calls_without_usage": _count_if(output.is_(None), is_billed),
        "replayed_calls": _count_if(_calls.replayed != 0),
        "timed_output_tokens": sa.func.sum(sa.case((is_timed, output))),
        "timed_us": sa.func.sum(sa.case((is_timed, us))),
    }


SUMS_OVER_CALLS = _sums_over_calls()

# The empty concatenation keeps the database from using the index by trace, and a trace may be huge.
CALL_IS_IN_THE_CHAT = sa.and_(
    _calls.chat_span_id == _chats.span_id, _calls.trace_id.concat("") == _chats.trace_id.concat("")
)
CALLS_WITH_CHATS = llm_calls.outerjoin(llm_chats, CALL_IS_IN_THE_CHAT)

_other = llm_chats.alias("other").c
# The literal lets the database use the index of unpriced chats.
_HAS_AN_UNPRICED_RELATIVE = (
    sa.exists()
    .where(_other.trace_id == _chats.trace_id, _other.unpriced_calls > sa.literal_column("0"))
    .where(sa.or_(_other.parent_chat_span_id.is_not(None), _chats.parent_chat_span_id.is_not(None)))
    .correlate(llm_chats)
)

_CHAT_FIGURES: dict[str, Any] = {
    **{name: _chats[name] for name in (*_TOKENS, "total_tokens", "cache_saved_usd", "latency_ms")},
    "llm_calls": _chats.llm_calls_count,
    "tool_calls": _chats.tool_calls_count,
    "known_cost_usd": _chats.estimated_cost_usd,
    "unpriced_calls": ra_h.UNPRICED_CALLS,
    "is_priced": sa.and_(ra_h.UNPRICED_CALLS == 0, ~_HAS_AN_UNPRICED_RELATIVE),
    "status": ra_h.CHAT_STATUS,
}
_CHAT_FIGURES_FROM_CALLS: dict[str, Any] = {
    **SUMS_OVER_CALLS,
    # As in a chat's row, the saving is unknown if that of any call is.
    "cache_saved_usd": sa.case(
        (SUMS_OVER_CALLS["unknown_savings"] == 0, SUMS_OVER_CALLS["cache_saved_usd"])
    ),
    "is_priced": SUMS_OVER_CALLS["unpriced_calls"] == 0,
    "latency_ms": sa.func.max(_chats.latency_ms),
    "status": sa.func.max(ra_h.CHAT_STATUS),
}
