"""What is particular to PostgreSQL: its JSON, and a pooler in front of it."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_agent
from otel_agent import settings
from otel_agent.base.redaction import Redactor
from otel_agent.receiver.ingest import ReceivedIngest
from otel_agent.spans import SpanData
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read.following import Progress
from otel_agent.store.write import writer
from support import cli
from support.processes import CALL, run, script
from support.web import Site

RESULTS = ["a\0\0b", {"\0": ["\\u0000", "\\\0"]}, "half \ud83d", "plain"]


def test_no_result_breaks_a_query_of_the_chats_view(postgres):
    store = postgres.new_store()
    otel_agent.init(db=store.address)
    for result in RESULTS:
        with otel_agent.chat():
            otel_agent.traced_tool(name="read")(lambda value: value)(result)
    store.query("UPDATE tool_calls SET args_json = ?", r'"\ud83d"')  # as another writer may

    rows = store.query(
        "SELECT metadata::jsonb -> 'tool_calls' -> 0 ->> 'result' AS result FROM chats ORDER BY id"
    )

    assert [row.result for row in rows[::2]] == ["a␀␀b", "half ?"]
    assert json.loads(rows[1].result) == {"␀": ["\\u0000", "\\␀"]}
    assert (
        store.query("SELECT result_json FROM tool_calls ORDER BY id")[0].result_json
        == r'"a\u0000\u0000b"'
    )


@pytest.mark.parametrize("has_options", [True, False])
def test_behind_pgbouncer_in_transaction_mode(postgres, has_options):
    stores = [postgres.new_store() if has_options else postgres.new_database() for _ in range(2)]
    program = script(CALL, "import otel_agent\nfor _ in range(10): call(), otel_agent.flush(60)")
    with postgres.pooler() as pooled, ThreadPoolExecutor(4) as pool:
        addresses = [pooled(store.address) for store in stores]
        runs = pool.map(
            lambda db: run(sys.executable, program, OTEL_AGENT_ENABLED="1", OTEL_AGENT_DB=db),
            addresses * 2,
        )

        assert [done.stderr for done in runs] == [""] * 4
        assert len(Site(otel_agent.evals_app(addresses[0])).requests()) == 20
        assert cli.data("prune", "--keep", "1", "--db", addresses[0])["chats"] == 10

    assert [len(store.calls()) for store in stores] == [10, 20]


def received(trace_id, number, fields, parent=1):
    return SpanData(
        "step",
        trace_id,
        number,
        parent if number > 1 else None,
        fields,
        10**18,
        10**18 + 10**6,
        library="theirs",
    )


CALL_SPAN = {
    "gen_ai.operation.name": "chat",
    "gen_ai.usage.input_tokens": 100,
    "gen_ai.usage.output_tokens": 20,
}
AGENT_SPAN = {"gen_ai.operation.name": "invoke_agent"}


def test_a_writer_that_stalls_holds_up_only_its_own_trace_and_is_not_missed(postgres, monkeypatch):
    store, has_written, may_commit = postgres.new_store(), threading.Event(), threading.Event()
    slow, quick, write = (
        *(
            ReceivedIngest(store.address, settings.load(), Redactor(), name)
            for name in ("slow", "quick")
        ),
        writer.write,
    )
    quick.write([])
    store.query(
        "INSERT INTO logs (table_name, action) SELECT 't', 'INSERT' FROM generate_series(1, 10001)"
    )

    def stalling(connection, rows, contents):
        write(connection, rows, contents)
        if rows.unnamed_session == "slow":
            has_written.set()
            may_commit.wait(60)

    def changed(marks):
        with snapshot(store.address) as connection:
            names = marks.changed_since(connection) if marks else None
            return names, Progress(connection, "session")

    monkeypatch.setattr(writer, "write", stalling)
    _, marks = changed(None)
    with ThreadPoolExecutor(1) as pool, slow.database, quick.database:
        pool.submit(slow.write, [received(1, 1, AGENT_SPAN), received(1, 2, CALL_SPAN)])
        assert has_written.wait(60)
        try:
            quick.write(
                [received(2, 1, AGENT_SPAN), received(2, 2, CALL_SPAN)]
            )  # a wait would end in a StoreError
            first, marks = changed(marks)
        finally:
            may_commit.set()

    assert first == ["quick"]
    # What was committed after an open transaction began may be named once more.
    second, marks = changed(marks)
    assert "slow" in second
    assert changed(marks)[0] == []
