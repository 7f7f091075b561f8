"""Storing and reading runs of scenarios, and their results."""

import time
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.store.db.rows import Row, as_text, timestamp
from otel_agent.store.db.schema import eval_results, eval_runs
from otel_agent.store.db.statements import among, in_batches, insert

_runs = eval_runs.c
_results = eval_results.c


class ScenarioRun(Struct):
    """One run of a dataset, as a row of `eval_runs`."""

    id: int
    ts: str
    dataset_id: str
    target: str
    min_pass_rate: float
    planned: int  # attempts; a run that was stopped has fewer results
    label: str | None
    gate_json: str | None = None  # the verdicts on its --max-increase


class Result(Struct):
    """What came of one attempt at a scenario."""

    scenario_id: str
    name: str | None
    attempt: int
    trace_id: str
    verdict: str = "error"  # "passed", "failed", or "error" if the attempt could not be graded
    problems: list[str] = []
    warnings: list[str] = []
    cost_usd: float | None = None
    unpriced_calls: int = 0
    total_tokens: int | None = None
    tool_calls: int | None = None
    latency_ms: int | None = None
    answer: str | None = None
    llm_calls: int | None = None
    failed_turn: int | None = None  # the first of a conversation that had a problem, from 1
    turn_answers: list[str | None] = []  # only of a conversation


def begin(
    connection: sa.Connection,
    dataset_id: str,
    target: str,
    min_pass_rate: float,
    planned: int,
    label: str | None,
) -> int:
    """Store a new run, and return its id."""
    statement = eval_runs.insert().values(
        ts=timestamp(time.time_ns()),
        dataset_id=dataset_id,
        target=as_text(target),
        min_pass_rate=min_pass_rate,
        planned=planned,
        label=as_text(label),
    )
    primary_key = connection.execute(statement).inserted_primary_key
    assert primary_key is not None
    return int(primary_key[0])


def add(connection: sa.Connection, run_id: int, result: Result) -> None:
    """Store the result of one attempt in a run."""
    row: Row = msgspec.structs.asdict(result) | {
        "run_id": run_id,
        "name": as_text(result.name),
        "answer": as_text(result.answer),
        "problems_json": _encode_texts(result.problems),
        "warnings_json": _encode_texts(result.warnings),
        "turn_answers_json": lenient_json.encode(list(map(as_text, result.turn_answers))),
    }
    insert(connection, eval_results, [row])


def set_gate(connection: sa.Connection, run_id: int, gate_json: str) -> None:
    connection.execute(eval_runs.update().where(_runs.id == run_id).values(gate_json=gate_json))


def _encode_texts(texts: list[str]) -> str:
    return lenient_json.encode([as_text(text) for text in texts])


def latest(
    connection: sa.Connection, limit: int, *, before: int | None = None, **columns: object
) -> list[ScenarioRun]:
    """Return the latest runs that have results, the newest first.

    `before` is the id of a run. The other keywords are values that the run's columns must have.
    """
    conditions = [_runs[name] == value for name, value in columns.items()]
    conditions.append(sa.exists().where(_results.run_id == _runs.id))
    if before:
        conditions.append(_runs.id < before)
    query = sa.select(eval_runs).where(*conditions).order_by(_runs.id.desc()).limit(limit)
    return [ScenarioRun(**row) for row in connection.execute(query).mappings()]


def results(connection: sa.Connection, run_ids: list[int]) -> dict[int, list[Result]]:
    """Return the results of some runs by the run's id, in the order in which they were stored."""
    by_run: dict[int, list[Result]] = {run_id: [] for run_id in run_ids}
    query = eval_results.select().where(among(_results.run_id)).order_by(_results.id)
    for row in in_batches(connection, query, run_ids):
        by_run[row.run_id].append(_read_result(row))
    return by_run


def attempted_scenarios(connection: sa.Connection, run_ids: list[int]) -> dict[int, list[str]]:
    """Return the scenario of each attempt in some runs, by the run's id."""
    by_run: dict[int, list[str]] = {run_id: [] for run_id in run_ids}
    query = sa.select(_results.run_id, _results.scenario_id).where(among(_results.run_id))
    for run_id, scenario_id in in_batches(connection, query, run_ids):
        by_run[run_id].append(scenario_id)
    return by_run


def _read_result(row: Any) -> Result:
    columns = row._mapping
    fields = {name: columns.get(name) for name in Result.__struct_fields__}
    fields["problems"] = lenient_json.decode(columns["problems_json"])
    fields["warnings"] = lenient_json.decode(columns["warnings_json"])
    fields["turn_answers"] = lenient_json.decode(columns["turn_answers_json"] or "[]")
    return Result(**fields)
