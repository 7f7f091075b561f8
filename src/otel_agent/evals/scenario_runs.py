"""Runs of scenarios, and their results."""

import time

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.store.db.rows import Row, as_text, timestamp
from otel_agent.store.db.schema import eval_results, eval_runs
from otel_agent.store.db.statements import among, in_batches, insert

_runs, _results = eval_runs.c, eval_results.c
_LISTS = ("problems", "warnings")


class ScenarioRun(Struct):
    id: int
    ts: str
    dataset_id: str
    target: str
    min_pass_rate: float
    planned: int  # attempts; a run that was stopped has fewer results
    label: str | None


class Result(Struct):
    """One attempt at a scenario."""

    scenario_id: str
    name: str | None
    attempt: int
    trace_id: str
    verdict: str = "error"  # it could not be judged; else passed or failed
    problems: list[str] = []
    warnings: list[str] = []
    cost_usd: float | None = None
    unpriced_calls: int = 0
    total_tokens: int | None = None
    tool_calls: int | None = None
    latency_ms: int | None = None
    answer: str | None = None


def begin(
    connection: sa.Connection,
    dataset_id: str,
    target: str,
    min_pass_rate: float,
    planned: int,
    label: str | None,
) -> int:
    values = {
        "dataset_id": dataset_id,
        "target": as_text(target),
        "min_pass_rate": min_pass_rate,
        "planned": planned,
    }
    done = connection.execute(
        eval_runs.insert().values(ts=timestamp(time.time_ns()), label=as_text(label), **values)
    )
    return int((done.inserted_primary_key or [0])[0])


def add(connection: sa.Connection, run_id: int, result: Result) -> None:
    row: Row = msgspec.structs.asdict(result) | {
        "run_id": run_id,
        "name": as_text(result.name),
        "answer": as_text(result.answer),
    }
    row |= {f"{name}_json": lenient_json.encode(list(map(as_text, row[name]))) for name in _LISTS}
    insert(connection, eval_results, [row])


def latest(
    connection: sa.Connection, limit: int, *, before: int | None = None, **equal: object
) -> list[ScenarioRun]:
    """Those that have results."""
    query = sa.select(eval_runs).where(*(_runs[name] == value for name, value in equal.items()))
    query = query.where(
        sa.exists().where(_results.run_id == _runs.id), _runs.id < (before or 1 << 62)
    )
    return [
        ScenarioRun(**row)
        for row in connection.execute(query.order_by(_runs.id.desc()).limit(limit)).mappings()
    ]


def results(connection: sa.Connection, run_ids: list[int]) -> dict[int, list[Result]]:
    found: dict[int, list[Result]] = {run_id: [] for run_id in run_ids}
    for row in in_batches(
        connection,
        eval_results.select().where(among(_results.run_id)).order_by(_results.id),
        run_ids,
    ):
        lists = {name: lenient_json.decode(row._mapping[f"{name}_json"]) for name in _LISTS}
        fields = {
            name: lists.get(name, row._mapping.get(name)) for name in Result.__struct_fields__
        }
        found[row.run_id].append(Result(**fields))
    return found
