"""The totals of a period's chats, grouped by agent, model, day or any other value of `--by`."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import sqlalchemy as sa
from msgspec import structs

from otel_agent.protocols import lenient_json
from otel_agent.store.db.rows import as_text
from otel_agent.store.db.schema import llm_calls, llm_chats
from otel_agent.store.read import ra_h, totals
from otel_agent.store.read.day_cache import DayCache, rows_of
from otel_agent.store.read.filters import CALL_MODEL, IS_A_TEST, value_of
from otel_agent.store.read.periods import TIME_UNITS, Period
from otel_agent.store.read.totals import CALL_IS_IN_THE_CHAT, Expression, Totals

By = str  # one of GROUPINGS, or attr:NAME
GROUPINGS = (
    *("helper", "session", "model", "tool", "hour", "day", "month"),
    *("agent", "user", "key", "prompt_version", "mode"),
)

# These tell the parts of one request apart, so their means are for each chat.
PER_CHAT = ("helper", "agent", "model", "tool", "key")

TESTS = "(tests)"  # the group of scenarios, replays and reruns, where a period keeps them apart
BY_TESTS = "tests"  # a grouping with only that group, and one for all other chats

_chats = llm_chats.c
_calls = llm_calls.c

# These are properties of a call, so one chat may be split among several groups.
_KEYS_OF_CALLS: dict[By, Expression] = {"model": CALL_MODEL, "key": _calls.key_id}
_NEEDS_ITS_CALLS: dict[By, Expression] = {
    # A parameter in place of the 1 would not use the index.
    "model": _chats.models_count > sa.literal_column("1"),
    "key": sa.exists().where(CALL_IS_IN_THE_CHAT, _calls.key_id.is_not(None)).correlate(llm_chats),
}


class Grouping:
    """The keys in SQL for some values of `--by`, and the groups that those keys stand for."""

    def __init__(self, connection: sa.Connection, by: Sequence[By], period: Period) -> None:
        self.by = tuple(by)
        self.id = (self.by, period.zone)  # tells its queries from others in a cache
        self._period = period
        self.names = functools.cache(self._names)
        self.keys_of_chats = [self._key_of_chat(connection, one) for one in by]
        self.keys_of_calls = [
            _KEYS_OF_CALLS.get(one, key) for one, key in zip(by, self.keys_of_chats, strict=True)
        ]
        # Whether a chat must be added up from its calls, which is slower than from its own row
        self.is_split = sa.or_(
            sa.false(), *(_NEEDS_ITS_CALLS[one] for one in by if one in _NEEDS_ITS_CALLS)
        )

    def _key_of_chat(self, connection: sa.Connection, by: By) -> Expression:
        if by in TIME_UNITS:
            return self._period.slot(_chats.ts, by)
        if by == "session":
            return ra_h.session_of(llm_chats)
        if by == "tool":
            return _chats.tools_used_json
        if by == "key":
            return sa.null()
        if by == BY_TESTS:
            return sa.case((IS_A_TEST, TESTS))
        # A model's bill stays whole, like a day's, so that it agrees with the provider's.
        if self._period.tests == "apart" and by != "model":
            return sa.case((IS_A_TEST, TESTS), else_=value_of(connection, by))
        return value_of(connection, by)

    def _names(self, by: By, key: Any) -> list[str | None]:
        """Return the names of the groups that a row with this key is in."""
        if by == "tool":
            return _tool_names(key)
        if by in TIME_UNITS:
            return [self._period.name_of(str(key), by)]
        return [as_text(key)]


class GroupedTotals:
    """The totals of a period for several groupings, which are read in one pass."""

    def __init__(
        self,
        connection: sa.Connection,
        by: Sequence[By],
        period: Period,
        cache: DayCache | None = None,
        *,
        with_outcomes: bool = False,
    ) -> None:
        grouping = self._grouping = Grouping(connection, by, period)
        # Each row has the keys, whether its chats are split, whether they are sub-agents, and then
        # the fields of `Totals`.
        self._split_column = len(by)
        self._sub_agent_column = len(by) + 1

        is_split = sa.case((grouping.is_split, 1), else_=0)
        is_sub_agent = sa.case((_chats.parent_chat_id.is_not(None), 1), else_=0)
        chat_keys = [*grouping.keys_of_chats, is_split, is_sub_agent]
        chats = totals.query(chat_keys, [], with_outcomes=with_outcomes)

        def of_chats(part: Period) -> Any:
            return chats.where(*part.chats(connection))

        def of_calls(part: Period) -> Any:
            keys = [*grouping.keys_of_calls, sa.null(), sa.null()]
            # In a subquery, a chat is tested once, and not once for each of its calls.
            split_chats = sa.select(_chats.id).where(grouping.is_split, *part.chats(connection))
            conditions = [_chats.id.in_(split_chats.correlate(None))]
            return totals.query(keys, conditions, from_calls=True, with_outcomes=with_outcomes)

        name = (grouping.id, with_outcomes)
        self._chat_rows = rows_of(connection, ("chats", name), of_chats, period, cache)
        self._call_rows = []
        if any(row[self._split_column] for row in self._chat_rows):
            self._call_rows = rows_of(connection, ("calls", name), of_calls, period, cache)

    def total(self) -> Totals:
        """Add up the whole period. Each chat counts once."""
        return self._add_up(self._chat_rows, by_request=True)

    def by(self, one: By) -> dict[str | None, Totals]:
        """Return the totals of each group. A chat counts for each of its models and tools."""
        return {names[0]: group for names, group in self.by_all([one]).items()}

    def by_all(self, several: Sequence[By]) -> dict[tuple[str | None, ...], Totals]:
        """Return the totals of each combination of groups, such as of a model and a day."""
        rows = self._chat_rows
        if any(one in _KEYS_OF_CALLS for one in several):
            rows = [row for row in rows if not row[self._split_column]] + self._call_rows
        columns = [(one, self._grouping.by.index(one)) for one in several]
        members = defaultdict(list)
        for row in rows:
            names = [self._grouping.names(one, row[column]) for one, column in columns]
            for combination in product(*names):
                members[combination].append(row)
        return {
            names: self._add_up(group, by_request=all(map(_has_whole_requests, several, names)))
            for names, group in members.items()
        }

    def _add_up(self, rows: Sequence[Any], *, by_request: bool) -> Totals:
        first_sum = self._sub_agent_column + 1
        found = Totals.of_rows([row[first_sum:] for row in rows])
        if not by_request:
            return found
        top_level = [row[first_sum:] for row in rows if not row[self._sub_agent_column]]
        if len(top_level) == len(rows):
            found.requests = found.chats
            return found
        return found.by_request(Totals.of_rows(top_level))


def _has_whole_requests(by: By, name: str | None) -> bool:
    """Whether the sub-agents in a group are those of the requests in it."""
    if by in ("prompt_version", "mode"):  # which a declared sub-agent does not inherit
        return name is not None
    return by not in PER_CHAT


def count_tests_left_out(
    connection: sa.Connection, period: Period, cache: DayCache | None = None
) -> int:
    """Count the chats that a period lacks because they are tests."""
    if period.tests != "left out":
        return 0

    def of_part(part: Period) -> Any:
        return sa.select(sa.func.count()).where(IS_A_TEST, *part.chats(connection))

    with_tests = structs.replace(period, tests="included")
    return sum(row[0] for row in rows_of(connection, "tests", of_part, with_tests, cache))


def first_and_last(connection: sa.Connection, period: Period) -> tuple[str, str] | None:
    """Return the starts of the period's first and last chat, or None if it has none."""
    # SQLite uses the index for only one of them in a query.
    first = connection.scalar(sa.select(sa.func.min(_chats.ts)).where(*period.chats(connection)))
    last = connection.scalar(sa.select(sa.func.max(_chats.ts)).where(*period.chats(connection)))
    if not first:
        return None
    return str(first), str(last)


def _tool_names(tools_used_json: Any) -> list[str | None]:
    if type(tools_used_json) is not str:
        return []
    names = lenient_json.decode(tools_used_json)
    if type(names) is not list:
        return []
    return list({name for name in names if type(name) is str})
