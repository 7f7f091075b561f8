import json
import random
import sqlite3
import stat
from pathlib import Path

import pytest

import otel_agent
from support import cli
from support.flushing import flush
from support.processes import eventually
from support.provider import HELLO, Raw
from support.ra_h import NEW_RA_H, OLD_RA_H, RA_H_INSERTS
from support.store import Store

pytestmark = pytest.mark.both_stores

BILL = """SELECT helper_name, COUNT(*), SUM(JSON_EXTRACT(metadata, '$.total_tokens')),
SUM(JSON_EXTRACT(metadata, '$.estimated_cost_usd')) FROM chats WHERE metadata IS NOT NULL GROUP BY helper_name"""
POSTGRES_BILL = """SELECT helper_name, COUNT(*), SUM((metadata::json->>'total_tokens')::int),
SUM((metadata::json->>'estimated_cost_usd')::float) FROM chats GROUP BY helper_name"""


@pytest.mark.sqlite_only
def test_the_file_is_private_and_in_wal_mode(provider, store):
    provider.ask()

    assert store.query("PRAGMA journal_mode")[0].journal_mode == "wal"
    assert {stat.S_IMODE(path.stat().st_mode) for path in store.path.parent.iterdir()} == {0o600}


def test_a_running_chat_has_its_row_and_its_totals_so_far(provider, store):
    @otel_agent.traced_tool
    def look():
        return store.only_chat(), store.only_tool()

    with otel_agent.chat():
        provider.ask()
        chat, tool = look()

    assert chat.status == "running"
    assert chat.success is None
    assert chat.latency_ms is None
    assert chat.user_message == "hello"
    assert chat.total_tokens == 120
    assert chat.estimated_cost_usd == 0.000325
    assert tool.success is None
    assert store.only_chat().status == "ok"
    assert store.only_tool().success == 1


def test_spans_are_committed_without_a_flush(provider, store):
    assert store.calls() == []
    provider.ask()
    with store.connect() as connection:
        assert eventually(
            lambda: connection.execute("SELECT output_tokens FROM llm_calls").fetchall()
        ) == [(20,)]


def test_the_chats_view(provider, store):
    with otel_agent.session("s"), otel_agent.chat("developer", workflow_key="w"):
        provider.reply("done", input=1000, cached=250)
        provider.ask()
        otel_agent.traced_tool(name="grep")(lambda pattern: [])("x")

    (row,) = store.query("SELECT * FROM chats")
    assert row.helper_name == "developer"
    assert row.thread_id == "s"
    assert row.user_message == "hello"
    assert row.assistant_message == "done"
    assert json.loads(row.metadata) == {
        "input_tokens": 750,
        "output_tokens": 20,
        "total_tokens": 1020,
        "cache_write_tokens": 0,
        "cache_read_tokens": 250,
        "estimated_cost_usd": 0.00116875,
        "cost": 0.00116875,
        "model_used": "gpt-5",
        "provider": "openai",
        "tools_used": ["grep"],
        "tool_calls_count": 1,
        "tool_calls": [{"toolName": "grep", "args": {"pattern": "x"}, "result": []}],
        "workflow_key": "w",
        "workflow_node_id": None,
        "session_id": "s",
        "trace_id": store.only_chat().trace_id,
        "parent_chat_id": None,
    }
    bill = POSTGRES_BILL if "://" in store.address else BILL
    with store.connect() as connection:
        assert connection.execute(bill).fetchall() == [("developer", 1, 1020, 0.00116875)]


def test_each_message_is_stored_once(provider, store):
    history = [{"role": "system", "content": "rules"}]
    for n in range(30):
        history.append({"role": "user", "content": f"message {n}"})
        provider.ask(*history)
        if n == 15:  # as a second process would
            otel_agent.shutdown()
            otel_agent.init()

    assert (
        len(store.query("SELECT * FROM messages"))
        == len(store.query("SELECT * FROM histories"))
        == 31
    )
    assert [store.bodies(call)[0] for call in store.calls()] == [
        request.body for request in provider.requests
    ]


def test_any_layout_of_a_request_comes_back_byte_for_byte(provider, store):
    rng, client = random.Random(3), provider.http()
    pool = [
        HELLO,
        {"role": "user", "content": "é\n\x01"},
        {"role": "assistant", "content": [HELLO]},
        "",
        1,
        None,
    ]
    for _ in range(150):
        fields = [
            ("model", "gpt-5"),
            ("messages", rng.choices(pool, k=rng.randrange(5))),
            ("metadata", [HELLO, HELLO]),
        ]
        fields += [("tools", rng.choice([None, [HELLO], [HELLO, HELLO]]))]
        rng.shuffle(fields)
        body = json.dumps(
            dict(fields), indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5
        ).encode()
        body = rng.choice(
            [body, body, body.replace(b", ", b" ,", 2), body[:-5], body + b"\x03\xff"]
        )
        provider.script.append(Raw([b"{}"]))
        client.post("http://model.invalid/v1/chat/completions", content=body)

    assert [store.bodies(call)[0] for call in store.calls()] == [
        request.body for request in provider.requests
    ]


@pytest.mark.sqlite_only
def test_a_store_deleted_in_mid_run_starts_again_whole(provider, store):
    provider.ask("one", "two")
    flush()
    for path in store.path.parent.iterdir():
        path.unlink()

    provider.ask("one", "two", "three")

    assert store.bodies(store.only_call())[0] == provider.requests[1].body


@pytest.mark.parametrize("schema", [OLD_RA_H, NEW_RA_H], ids=["old", "new"])
def test_an_ra_h_file_opens_whole_and_stays_usable(provider, schema):
    store = Store("ra-h.sqlite")
    with store.connect() as connection:
        connection.executescript(schema + RA_H_INSERTS)
    tables = ["llm_chats", "tool_calls", *(["eval_comments"] if schema is NEW_RA_H else [])]
    before = {table: store.query(f"SELECT * FROM {table}") for table in tables}

    otel_agent.init(db=store.path)
    with otel_agent.chat("ours"):
        provider.ask()

    for table, rows in before.items():
        for old, new in zip(
            rows, store.query(f"SELECT * FROM {table} LIMIT {len(rows)}"), strict=True
        ):
            assert vars(old).items() <= vars(new).items()
    tool_calls = json.loads(store.query("SELECT metadata FROM chats")[0].metadata)["tool_calls"]
    assert tool_calls == [{"toolName": "search", "args": {"q": 1}, "result": "not JSON"}]
    with store.connect() as connection:
        connection.executescript(
            RA_H_INSERTS + "INSERT INTO eval_comments (trace_id, comment) VALUES ('t', 'c');"
        )
        assert connection.execute(BILL).fetchall() == [
            ("ours", 1, 120, 0.000325),
            ("ra-h", 4, 60, None),
        ]
        assert connection.execute("PRAGMA user_version").fetchone() == (41,)


@pytest.mark.sqlite_only
def test_our_file_has_ra_hs_indexes_and_takes_its_inserts(store):
    indexes = {
        row.name for row in store.query("SELECT name FROM sqlite_master WHERE type = 'index'")
    }
    with store.connect() as connection:
        connection.executescript(RA_H_INSERTS)

    assert len(store.chats()) == 2
    assert indexes >= {
        f"idx_{t}_{c}" for t in ("llm_chats", "tool_calls") for c in ("trace", "scenario")
    }
    assert "idx_eval_comments_scenario" in indexes


def newer_store(path):
    otel_agent.init(db=path)
    otel_agent.shutdown()
    with Store(path).connect() as connection:
        connection.executescript(
            "INSERT INTO otel_agent_migrations VALUES (999, ''); PRAGMA journal_mode = DELETE"
        )


def foreign_database(path):
    with Store(path).connect() as connection:
        connection.execute("CREATE TABLE messages (sender TEXT)")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (newer_store, "a newer otel-agent wrote it (format 999"),
        (foreign_database, "another program's database"),
        (lambda path: path.write_text("my notes\n" * 100), "not a database"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_left_alone(provider, caplog, make, reason):
    make(path := Path("theirs.sqlite"))
    before = path.read_bytes()

    otel_agent.init(db=path)
    for _ in range(2):
        assert provider.ask().choices[0].message.content == "ok"
        assert not otel_agent.flush()
    otel_agent.shutdown()

    assert caplog.text.count(reason) == 1
    # What is not a database could be a store whose first page is damaged.
    assert (
        "4 spans did not reach the store" if make is foreign_database else "new spans wait in"
    ) in caplog.text
    assert path.read_bytes() == before


@pytest.mark.sqlite_only
def test_spans_for_a_newer_store_wait_until_a_release_that_knows_it_comes(provider):
    newer_store(path := Path("newer.sqlite"))
    otel_agent.init(db=path)
    provider.ask("kept")
    otel_agent.shutdown()

    assert "newer.sqlite-pending" in cli.command("doctor", "--db", path, status=1).stdout
    with Store(path).connect() as connection:
        connection.execute("DELETE FROM otel_agent_migrations WHERE version = 999")

    assert cli.data("report", "--db", path)["chats"][0]["user_message"] == "kept"


@pytest.mark.sqlite_only
def test_one_span_that_cannot_be_stored_does_not_take_its_batch_along(provider, store, faults):
    flush()
    with store.connect() as connection:
        connection.execute(
            "CREATE TRIGGER no BEFORE INSERT ON tool_calls WHEN new.tool_name = 'bad' "
            "BEGIN SELECT RAISE(ABORT, 'no'); END"
        )

    with otel_agent.chat():
        for name in ("good", "bad", "fine"):
            otel_agent.traced_tool(name=name)(provider.ask)()
    assert not otel_agent.flush()
    otel_agent.shutdown()

    assert store.only_chat().tools_used_json == '["good","fine"]'
    assert len(store.calls()) == 3
    assert sqlite3.IntegrityError.__name__ in faults.pop()
