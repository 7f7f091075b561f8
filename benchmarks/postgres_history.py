"""Whether old data slows down a week's figures: `python benchmarks/postgres_history.py URL SPANS`.

URL names an empty PostgreSQL database, of which you are a superuser. It gets the last week of the
large store, and then copies of that week further and further back, until it has SPANS spans. Run it
again to measure without building. Compare a database of one million spans with one of ten million.
"""

import functools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psycopg

import large_store
from otel_agent.store.db import schema
from otel_agent.store.db.database import open_database
from otel_agent.store.write import writer
from server import milliseconds, serving

RUNS = 5
WEEK = large_store.CHATS * 7 // large_store.DAYS // large_store.IN_A_SESSION
TABLES = ("llm_chats", "llm_calls", "tool_calls", "scores", "otel_agent_revisions")
ID_LENGTHS = {"trace_id": 32, "session_id": 16} | dict.fromkeys(
    ("span_id", "parent_span_id", "chat_span_id", "direct_parent_span_id"), 16
)
SPANS = """SELECT (SELECT count(*) FROM llm_chats) + (SELECT count(*) FROM llm_calls)
  + (SELECT count(*) FROM tool_calls)"""


def write_last_week(url: str) -> None:
    first_chat = large_store.CHATS - WEEK * large_store.IN_A_SESSION
    with open_database(url) as database:
        for rows in large_store.sessions(large_store.recorded_demo(database), first_chat):
            for score in rows.scores.values():
                score["value"] = float(score["value"])
            database.write(functools.partial(writer.write, rows=rows))


def in_an_earlier_week(column: str) -> str:
    """Return the SQL for a column's value in the copy that lies `week` weeks back."""
    if column in ID_LENGTHS:
        return f"left(md5({column} || week), {ID_LENGTHS[column]})"
    if column in ("ts", "day"):
        return f"(left({column}, 10)::date - 7 * week)::text || substr({column}, 11)"
    return column


def copy_back(connection: psycopg.Connection, spans: int) -> None:
    """Copy the week without triggers, and build the indexes afterwards, which is much faster."""
    weeks = round(spans / connection.execute(SPANS).fetchone()[0]) - 1
    connection.execute("SET session_replication_role = replica")
    connection.execute("SET maintenance_work_mem = '1GB'")
    for table in TABLES:
        query = "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = %s"
        indexes = [row for row in connection.execute(query, (table,)) if row[0].startswith("idx_")]
        for name, _ in indexes:
            connection.execute(f"DROP INDEX {name}")
        columns = [column.name for column in schema.tables[table].c if column.name != "id"]
        connection.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) "
            f"SELECT {', '.join(map(in_an_earlier_week, columns))} "
            f"FROM generate_series(1, {weeks}) AS week, LATERAL "
            f"(SELECT * FROM {table} WHERE week > 0 OFFSET 0) AS original"
        )
        for _, definition in indexes:
            connection.execute(definition)
    connection.execute("VACUUM ANALYZE")


def command_seconds(url: str, *arguments: str) -> float:
    command = [Path(sys.executable).with_name("otel-agent"), *arguments, "--db", url]
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def measure(url: str) -> None:
    for by in ("agent", "model", "tool"):
        times = [command_seconds(url, "usage", "--since", "7d", "--by", by) for _ in range(RUNS)]
        print(f"usage --since 7d --by {by:<12}{statistics.median(times):6.2f} s")
    first, again = [], []
    for _ in range(RUNS):
        with serving(url) as (client, _):
            milliseconds(client, "/runs")  # it loads the templates and the driver
            first.append(milliseconds(client, "/analytics?since=7d"))
            again.append(milliseconds(client, "/analytics?since=7d"))
    print(f"Analytics of a week, at first     {statistics.median(first) / 1000:6.2f} s")
    print(f"Analytics of a week, again        {statistics.median(again) / 1000:6.2f} s")


def main(url: str, spans: int) -> None:
    with psycopg.connect(url, autocommit=True) as connection:
        if connection.execute("SELECT to_regclass('llm_chats')").fetchone()[0] is None:
            write_last_week(url)
            copy_back(connection, spans)
        print(f"{connection.execute(SPANS).fetchone()[0]:,} spans")
    measure(url)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
