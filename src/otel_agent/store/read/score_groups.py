"""The scores of a period's chats, in the same groups as their totals."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.store.db.schema import llm_chats, scores
from otel_agent.store.read.day_cache import DayCache, rows_of
from otel_agent.store.read.groups import By, Grouping, splits_chats
from otel_agent.store.read.periods import Period
from otel_agent.store.read.totals import CALL_IS_IN_THE_CHAT
from otel_agent.store.scores import COUNTS, IS_ABOUT_THE_CHAT

_scores = scores.c

NamedValues = dict[int, tuple[str, float]]  # the name and value of each score, by its row id


class GroupedScores(NamedTuple):
    """A trace's score counts once in each group that has a chat of the trace."""

    groups: dict[By, dict[str | None, NamedValues]]
    total: NamedValues


class JudgeCost(NamedTuple):
    cost_usd: float | None
    unpriced_verdicts: int


def grouped_scores(
    connection: sa.Connection, by: Sequence[By], period: Period, cache: DayCache | None
) -> GroupedScores:
    """Return the numeric scores that count, for each group and for the whole period."""
    found = GroupedScores({one: defaultdict(dict) for one in by}, {})
    if not connection.scalar(sa.select(sa.exists().select_from(scores))):
        return found
    grouping = Grouping(connection, by, period)

    def read(source: str, columns: list[Any], conditions: list[Any]) -> list[tuple[Any, ...]]:
        query = sa.select(_scores.id, _scores.name, _scores.value, *columns)
        query = query.where(IS_ABOUT_THE_CHAT, _scores.value.is_not(None), COUNTS, *conditions)

        def of_part(part: Period) -> Any:
            return query.where(*part.chats(connection))

        return rows_of(connection, ("scores", source, grouping.id), of_part, period, cache)

    is_split = sa.case((grouping.is_split, 1), else_=0)
    has_split_chats = False
    for row_id, name, value, split, *keys in read("chats", [is_split, *grouping.keys_of_chats], []):
        found.total[row_id] = (name, value)
        has_split_chats = has_split_chats or split
        for one, key in zip(by, keys, strict=True):
            if not (split and splits_chats([one])):
                for group in grouping.names(one, key):
                    found.groups[one][group][row_id] = (name, value)

    if has_split_chats:
        of_split_chats = [grouping.is_split, CALL_IS_IN_THE_CHAT]
        for row_id, name, value, *keys in read("calls", grouping.keys_of_calls, of_split_chats):
            for one, key in zip(by, keys, strict=True):
                for group in grouping.names(one, key):
                    found.groups[one][group][row_id] = (name, value)
    return found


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
