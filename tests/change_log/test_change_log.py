"""The change log, in the store and in an application's database."""

import contextlib
import json
import sqlite3
import sys

import pytest
import sqlalchemy as sa

import otel_agent
from support import cli
from support.agent import chat_about
from support.processes import BIN, ROOT, run, until_ctrl_c
from support.store import Store
from support.web import Site

pytestmark = pytest.mark.both_stores

FEED = "SELECT * FROM logs_v ORDER BY ts DESC, id DESC LIMIT 100"


@pytest.fixture
def graph():
    run(sys.executable, ROOT / "examples" / "knowledge_graph.py")
    return Store("graph.sqlite")


def application(schema, tables):
    with contextlib.closing(sqlite3.connect("app.sqlite")) as connection:
        connection.executescript(schema)
    otel_agent.install_change_log(
        sa.create_engine("sqlite:///app.sqlite", poolclass=sa.NullPool), tables
    )
    return Store("app.sqlite")


def test_a_chat_is_logged_when_it_starts_and_ends(provider, store, site):
    with chat_about("developer", "fix it " * 500):
        for _ in range(3):
            assert otel_agent.flush(60)
            provider.ask()
        otel_agent.traced_tool(name="grep")(lambda: None)()

    end, start = store.query(FEED)
    assert [(row.table_name, row.action, row.summary) for row in (start, end)] == [
        ("llm_chats", "INSERT", "developer running"),
        ("llm_chats", "UPDATE", "developer ok"),
    ]
    assert end.detail[:18] == "developer: fix it "
    assert end.detail[-6:] == " -> ok"
    assert len(end.snapshot_json) < 700
    assert "Tokens 360 Cost $0.000975 Tool calls 1 Tools grep" in site.words(
        "/logs", action="UPDATE"
    )


def test_pruning_a_chat_takes_its_text_out_of_the_log(provider, store):
    provider.ask("private")
    assert store.query(FEED)

    cli.command("prune", "--older-than", "0s")

    assert store.query(FEED) == []


def test_the_knowledge_graph(graph):
    assert [(row.table_name, row.action, row.detail) for row in graph.query(FEED)] == [
        ("chats", "INSERT", "Link bees to pollen"),
        ("nodes", "UPDATE", "Bees"),
        ("edges", "INSERT", "Bees -> Pollen"),
        ("nodes", "INSERT", "Pollen"),
        ("nodes", "INSERT", "Bees"),
    ]


def test_its_feed_on_the_page_and_in_the_terminal(graph):
    site = Site(otel_agent.evals_app(app_db="graph.sqlite"))
    only = ("--table", "nodes", "--action", "update")

    (entry,) = site.data("/logs", source="app", table="nodes", action="UPDATE")["entries"]

    assert entry["snapshot"] == {"id": 1, "title": "Bees", "notes": "They dance."}
    assert cli.data("logs", "--db", "graph.sqlite", *only)["entries"] == [entry]
    assert "Tokens 1,200 Cost $0.00310 Tools create_edge" in site.words("/logs", source="app")
    assert "Bees -> Pollen" in cli.text("logs", "--db", "graph.sqlite")
    assert '"notes": "They dance."' in cli.text("logs", entry["id"], "--db", "graph.sqlite")
    assert "no entry 99" in cli.refusal("logs", 99, "--db", "graph.sqlite")


def test_following(graph):
    with until_ctrl_c(
        BIN / "otel-agent", "logs", "--db", "graph.sqlite", "-f", "--limit", "1"
    ) as follower:
        assert "Link bees" in follower.stdout.readline()
        graph.query("INSERT INTO nodes (title) VALUES ('Honey' || char(27) || '[2J')")
        line = follower.stdout.readline()

    assert "Honey" in line
    assert "\x1b" not in line


def test_the_last_ten_thousand_are_kept_and_a_hundred_shown(graph):
    graph.query(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10100) "
        "INSERT INTO nodes (title) SELECT 'node ' || i FROM n"
    )

    (kept,) = graph.query("SELECT count(*) AS count, min(id) AS first FROM logs")
    entries = cli.data("logs", "--db", "graph.sqlite")["entries"]
    assert kept.count == 10_000
    assert kept.first == 106
    assert len(entries) == 100
    assert entries[0]["detail"] == "node 10100"


def test_installing_again_picks_up_columns_and_doubles_nothing():
    application("CREATE TABLE notes (title)", "notes")
    app = application(
        "ALTER TABLE notes ADD stars", {"notes": "NEW.title || ' (' || NEW.stars || ')'"}
    )

    app.query("INSERT INTO notes VALUES ('Bees', 3)")

    assert [(row.detail, row.snapshot_json) for row in app.query(FEED)] == [
        ("Bees (3)", '{"title":"Bees","stars":3}')
    ]


def test_no_value_and_no_name_makes_the_applications_write_fail():
    columns = ", ".join(f"c{number} DEFAULT {number}" for number in range(200))
    schema = f"""CREATE TABLE "it's ""odd"" " (id BLOB PRIMARY KEY, "a'b", title, password, {columns}) WITHOUT ROWID"""
    app = application(schema, ['it\'s "odd" '])
    values = [b"\0\xff", "{not JSON", "x" * 100_000, float("inf"), None, "[" * 3000, "a\0b"]

    for number, value in enumerate(values):
        insert = """INSERT INTO "it's ""odd"" " (id, "a'b", title, password) VALUES (?, ?, ?, 'hunter2')"""
        app.query(insert, bytes([number]), value, value)

    snapshots = [entry["snapshot"] for entry in cli.data("logs", "--db", "app.sqlite")["entries"]][
        ::-1
    ]
    assert [snapshot["title"] for snapshot in snapshots[:3]] == [
        "<2 bytes>",
        "{not JSON",
        "x" * 2000 + "...",
    ]
    assert {(snapshot["c199"], snapshot["password"]) for snapshot in snapshots} == {
        (199, "[REDACTED]")
    }
    assert all(json.loads(row.snapshot_json) for row in app.query(FEED))


@pytest.mark.parametrize(
    ("schema", "tables", "cause"),
    [
        ("", ["notes", "note"], 'no table "note" to log; the tables are: notes'),
        ("", {"notes": "NEW.titel"}, "no such column: NEW.titel"),
        ("CREATE TABLE logs (line)", ["notes"], '"logs" table of its own'),
    ],
)
def test_a_mistake_changes_nothing(schema, tables, cause):
    with pytest.raises(ValueError, match=cause):
        application(f"CREATE TABLE notes (title); {schema}", tables)

    assert (
        Store("app.sqlite").query(
            "SELECT name FROM sqlite_master WHERE sql NOT LIKE 'CREATE TABLE %'"
        )
        == []
    )


def test_a_linked_table_can_still_be_rebuilt_or_dropped(graph):
    with graph.connect() as connection:
        connection.executescript("""
            UPDATE nodes SET title = 'Honey bees' WHERE id = 1;
            CREATE TABLE draft (id INTEGER PRIMARY KEY, title TEXT);
            INSERT INTO draft SELECT id, title FROM nodes;
            DROP TABLE nodes;
            ALTER TABLE draft RENAME TO nodes;
            INSERT INTO edges VALUES (NULL, 2, 1);
        """)

    assert graph.query(FEED)[0].detail == "Pollen -> Honey bees"


def test_labels_and_secrets():
    schema = """
        CREATE TABLE users (id INTEGER PRIMARY KEY, name); INSERT INTO users VALUES (1, 'first');
        CREATE TABLE tasks (id TEXT PRIMARY KEY, title, user_id REFERENCES users);
        CREATE TABLE logins (token TEXT PRIMARY KEY, refreshToken, sshKey, access_key, user_id REFERENCES users);
    """
    app = application(schema, ["tasks", "logins"])

    app.query("INSERT INTO tasks VALUES ('007', 'Ship it', 1)")
    app.query("INSERT INTO logins VALUES ('canary', 'canary', 'canary', 'canary', 1)")

    assert [(row.row_id, row.detail) for row in app.query(FEED)] == [
        (None, "first"),
        ("007", "Ship it"),
    ]
    assert "canary" not in str(app.query(FEED))


def test_it_leaves_the_callers_transaction_open():
    engine = sa.create_engine("sqlite://")
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE TABLE notes (title)")
        connection.exec_driver_sql("INSERT INTO notes VALUES ('draft')")
        otel_agent.install_change_log(engine, ["notes"])
        connection.rollback()

        assert connection.exec_driver_sql("SELECT * FROM notes").all() == []
