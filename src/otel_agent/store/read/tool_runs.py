"""How often each tool ran and failed in a period, and how long it took."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.schema import llm_chats, tool_calls
from otel_agent.store.read.day_cache import DayCache, rows_of
from otel_agent.store.read.periods import Period

_tools = tool_calls.c
_HAS_A_CHAT = sa.exists().where(
    llm_chats.c.span_id == _tools.parent_span_id, llm_chats.c.trace_id == _tools.trace_id
)
_SUMS = sa.select(
    _tools.tool_name,
    sa.func.count(),
    sa.func.count(sa.case((_tools.success == 0, 1))),
    sa.func.count(sa.case((_tools.inferred == 1, 1))),
    sa.func.count(_tools.latency_ms),
    sa.func.sum(_tools.latency_ms),
    sa.func.sum(_tools.latency_extra_us),
).group_by(_tools.tool_name)


class ToolRuns(Struct):
    runs: int = 0
    failures: int = 0
    failures_outside_chats: int = 0
    inferred_runs: int = 0
    timed_runs: int = 0
    us: float = 0

    @property
    def ms(self) -> int | None:
        """Their time, or None if none of them has one."""
        return round(self.us / 1000) if self.timed_runs else None


def by_tool(
    connection: sa.Connection, period: Period, cache: DayCache | None = None
) -> dict[str, ToolRuns]:
    """Add up the tool calls of the period's chats, and those that ran outside any chat."""

    def in_chats(part: Period) -> Any:
        # A join would let SQLite start from all the tool calls, whatever the period.
        chats = sa.select(llm_chats.c.span_id, llm_chats.c.trace_id).where(*part.chats(connection))
        return _SUMS.where(sa.tuple_(_tools.parent_span_id, _tools.trace_id).in_(chats))

    def outside_chats(part: Period) -> Any:
        # With the names given, the index by name and time finds a period's rows without the others.
        is_named = _tools.tool_name.in_(_tool_names())
        return _SUMS.where(is_named, *part.tools(connection), ~_HAS_A_CHAT)

    found: dict[str, ToolRuns] = defaultdict(ToolRuns)
    _add_rows(found, rows_of(connection, "tools outside chats", outside_chats, period, cache))
    for tool in found.values():
        tool.failures_outside_chats = tool.failures
    _add_rows(found, rows_of(connection, "tools in chats", in_chats, period, cache))
    return dict(found)


def _add_rows(found: dict[str, ToolRuns], rows: list[tuple[Any, ...]]) -> None:
    for name, runs, failures, inferred, timed, ms, extra_us in rows:
        tool = found[str(name)]
        tool.runs += runs
        tool.failures += failures
        tool.inferred_runs += inferred
        tool.timed_runs += timed
        tool.us += (ms or 0) * 1000 + (extra_us or 0)


def count_chats_with(connection: sa.Connection, name: str, period: Period) -> int:
    """Count the chats in which a tool ran during a period."""
    chats = sa.func.count(_tools.parent_span_id.distinct())
    query = sa.select(chats).where(_tools.tool_name == name, *period.tools(connection))
    return connection.scalar(query) or 0


def _tool_names() -> Any:
    """Select the name of each tool, by skipping through the index from one name to the next."""
    name = tool_calls.alias().c.tool_name
    names = sa.select(sa.func.min(name).label("name")).cte(recursive=True)
    following = sa.select(sa.func.min(name)).where(name > names.c.name).scalar_subquery()
    return sa.select(names.union_all(sa.select(following).where(names.c.name.is_not(None))))
