"""The scores of a period's chats, in the same groups as their totals."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.store.db.schema import llm_chats, scores
from otel_agent.store.read.day_cache import DayCache, rows_of
from otel_agent.store.read.groups import By, Grouping
from otel_agent.store.read.periods import Period
from otel_agent.store.read.totals import CALL_IS_IN_THE_CHAT
from otel_agent.store.scores import IS_ABOUT_THE_CHAT, IS_CURRENT

_scores = scores.c

NamedValues = dict[int, tuple[str, float]]  # the name and value of each score, by its row id


class GroupedScores:
    """The numeric scores that count. One counts once in each group that has a chat of its trace."""

    def __init__(
        self, connection: sa.Connection, by: Sequence[By], period: Period, cache: DayCache | None
    ) -> None:
        self.total: NamedValues = {}
        self.groups: dict[By, dict[str | None, NamedValues]] = {
            one: defaultdict(dict) for one in by
        }
        self._connection = connection
        self._period = period
        self._cache = cache
        self._grouping = Grouping(connection, by, period)
        if connection.scalar(sa.select(sa.exists().select_from(scores))):
            self._read_all()

    def _read_all(self) -> None:
        grouping = self._grouping
        is_split = sa.case((grouping.is_split, 1), else_=0)
        rows = self._read("chats", [is_split, *grouping.keys_of_chats], [])
        has_split_chats = False
        for row_id, name, value, split, *keys in rows:
            self.total[row_id] = (name, value)
            if split:
                has_split_chats = True
            else:
                self._add_to_groups(row_id, keys)
        if has_split_chats:
            conditions = [grouping.is_split, CALL_IS_IN_THE_CHAT]
            for row_id, _, _, *keys in self._read("calls", grouping.keys_of_calls, conditions):
                self._add_to_groups(row_id, keys)

    def _add_to_groups(self, row_id: int, keys: list[Any]) -> None:
        for by, key in zip(self._grouping.by, keys, strict=True):
            for group in self._grouping.names(by, key):
                self.groups[by][group][row_id] = self.total[row_id]

    def _read(self, source: str, columns: list[Any], conditions: list[Any]) -> list[Any]:
        query = sa.select(_scores.id, _scores.name, _scores.value, *columns)
        query = query.where(IS_ABOUT_THE_CHAT, _scores.value.is_not(None), IS_CURRENT, *conditions)

        def of_part(part: Period) -> Any:
            return query.where(*part.chats(self._connection))

        name = ("scores", source, self._grouping.id)
        return rows_of(self._connection, name, of_part, self._period, self._cache)


class JudgeCost(NamedTuple):
    cost_usd: float | None
    unpriced_verdicts: int


def judge_cost(connection: sa.Connection, period: Period) -> JudgeCost:
    """Return what judging the period's chats cost."""
    traces = sa.select(llm_chats.c.trace_id).where(*period.chats(connection))
    unpriced = sa.func.count() - sa.func.count(_scores.judge_cost_usd)
    query = sa.select(sa.func.sum(_scores.judge_cost_usd), unpriced).where(
        _scores.judge_model.is_not(None), _scores.trace_id.in_(traces)
    )
    cost, unpriced_verdicts = connection.execute(query).one()
    if cost is not None:
        cost = round(cost, 12)
    return JudgeCost(cost, unpriced_verdicts)
