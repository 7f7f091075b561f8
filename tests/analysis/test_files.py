"""export, import and prune."""

import json
import random
from pathlib import Path

import pytest

import otel_agent
from otel_agent.base.compression import zstd
from otel_agent.evals import scenario_runs
from otel_agent.proxy import keys
from otel_agent.store.db.database import open_database
from support import cli, ra_h
from support.agent import Agent, runaway
from support.store import Store

pytestmark = pytest.mark.both_stores

REPORTS = ["sessions", "report", "info", "diagnose", "context", "calls --raw", "usage --by tool"]


def reports(*options):
    return [cli.data(*name.split(), *options) for name in REPORTS] + [cli.lines("events", *options)]


@pytest.fixture
def exported(agent, provider):
    with otel_agent.session("bug"):
        runaway(agent, greps=5)
        with otel_agent.chat("lead"), otel_agent.phase("prompt_build"), otel_agent.chat("sub"):
            otel_agent.event("skill", role="not a message", name="Größe\u2028")
            list(provider.ask("你好", stream=True))
    cli.command("export", "--output", "bug.jsonl")
    return Path("bug.jsonl")


def test_an_import_gives_the_same_reports_and_a_second_changes_nothing(exported):
    cli.command("export")

    assert cli.data("import", "bug.jsonl.zst", "--db", "new.sqlite")["new_chats"] == 4
    assert reports("--db", "new.sqlite") == reports()
    before = Store("new.sqlite").dump()
    assert cli.data("import", exported, "--db", "new.sqlite")["new_chats"] == 0
    assert Store("new.sqlite").dump() == before
    assert zstd.decompress(Path("bug.jsonl.zst").read_bytes()) == exported.read_bytes()


def test_each_message_is_a_line(exported):
    lines = [json.loads(line) for line in exported.read_bytes().splitlines()]

    assert lines[0]["version"] == 1
    assert lines[-1] == {"type": "end", "lines": len(lines) - 1}
    results = [(line["name"], line["content"]) for line in lines if line.get("role") == "tool"]
    assert results == [("read_file", "port = 1"), *[("grep", "[]")] * 5]
    assert {line.get("role") for line in lines} == {None, "system", "user", "assistant", "tool"}
    assert [line["session_tokens"] for line in lines if line.get("type") == "cost"][:3] == [
        120,
        240,
        360,
    ]


@pytest.mark.parametrize("tables", [ra_h.OLD_RA_H, ra_h.NEW_RA_H])
def test_an_ra_h_file_travels_too(tables):
    ra_h.write("ra-h.sqlite", tables)
    cli.command("export", "--db", "ra-h.sqlite", "-o", "all.jsonl")

    assert [cli.data("import", "all.jsonl")["new_chats"] for _ in range(2)] == [3, 0]
    assert reports() == reports("--db", "ra-h.sqlite")


def test_a_file_that_an_editor_saved_is_the_same(exported):
    Path("saved.jsonl").write_bytes(
        b"\xef\xbb\xbf" + exported.read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    )
    cli.command("import", "saved.jsonl", "--db", "new.sqlite")
    assert reports("--db", "new.sqlite") == reports()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda lines: [*lines[:6], lines[6][:20] + b"\n", *lines[7:]],
            "line 7: it is not a JSON object",
        ),
        (lambda lines: lines[:9], "line 10: the file ends before its session does"),
        (lambda lines: [lines[0], *lines[2:]], "lines before this one"),
        (
            lambda lines: [line.replace(b"port = 1", b"port = 2") for line in lines],
            "has changed since it was exported",
        ),
        (
            lambda lines: [lines[0].replace(b'"version": 1', b'"version": 2'), *lines[1:]],
            "line 1: its format is version 2",
        ),
        (lambda lines: [b'{"hello": 1}\n'], "line 1: it is not the start of a session"),
        (lambda lines: [zstd.compress(b"".join(lines))[:-9]], "the compressed data is cut off"),
        (
            lambda lines: [line.replace(b'"unpriced": 0, ', b"") for line in lines],
            '"unpriced" should be',
        ),
        (
            lambda lines: [line.replace(b'"ts": "2', b'"ts": "x') for line in lines],
            'line 2: "ts" should be a time',
        ),
        (lambda lines: [], "the file is empty"),
    ],
)
def test_a_damaged_file_is_refused_by_line(exported, damage, cause):
    exported.write_bytes(b"".join(damage(exported.read_bytes().splitlines(keepends=True))))

    assert cause in cli.refusal("import", exported, "--db", "new.sqlite")
    assert not Path("new.sqlite").exists()


def test_any_changed_field_is_refused_or_leaves_a_store_that_reads(exported):
    chance, original = random.Random(6), exported.read_bytes().splitlines()
    outcomes = set()
    for attempt in range(40):
        lines = [json.loads(line) for line in original]
        holder = chance.choice([line.get("row", line) for line in lines if "role" not in line])
        holder[chance.choice(list(holder))] = chance.choice(
            [None, -1, 1.5, "", "x", [], {}, 10**30]
        )
        exported.write_text("\n".join(map(json.dumps, lines)))
        done = cli.CliRunner().invoke(
            cli.main, f"import {exported} --db {attempt}.sqlite", catch_exceptions=False
        )
        outcomes.add(done.exit_code)
        if done.exit_code == 0:
            reports("--db", f"{attempt}.sqlite")
    assert outcomes == {0, 2}


@pytest.fixture
def three_days(provider, store, clock):
    clock.wait(-3 * 86_400)
    for day in range(3):
        with otel_agent.session(f"day{day}"):
            Agent(provider).user("the shared question").use(
                "read", {}, f"only on day {day}"
            ).answer()
        clock.wait(86_400)


def names():
    return [session["session_id"] for session in cli.data("sessions")["sessions"]]


@pytest.mark.parametrize(
    "options", [("--keep", 1), ("--older-than", "36h"), ("--keep", 0, "--older-than", "36h")]
)
def test_prune_frees_only_what_nothing_uses(three_days, store, options):
    raw = cli.text("calls", "day2", "--raw")
    assert cli.text("prune", *options, "--dry-run").startswith(
        "Would delete 2 chats from 2 sessions"
    )
    assert len(names()) == 3

    assert cli.data("prune", *options)["chats"] == 2

    assert names() == ["day2"]
    assert cli.text("calls", "--raw") == raw
    assert len(store.calls()) == 2
    assert len(store.tools()) == 1
    assert b"only on day 1" not in store.every_byte()
    assert b"only on day 2" in store.every_byte()


def test_prune_leaves_a_running_chat_and_its_writer_whole(agent, store):
    agent.user("earlier").answer()
    cli.command("prune", "--keep", 0)
    with otel_agent.chat():
        agent.user("later").answer()
        assert cli.data("prune", "--keep", 0)["chats"] == 0

    assert store.bodies(store.only_call())[0] == agent.provider.requests[-1].body


def test_prune_takes_a_request_whole_or_not_at_all(store, clock):
    clock.wait(-10 * 86_400)
    for days in (0, 9):
        with otel_agent.chat("lead"):
            clock.wait(days * 86_400)
            with otel_agent.chat("sub"):
                pass

    assert cli.data("prune", "--older-than", "5d")["chats"] == 2
    assert [chat.helper_name for chat in store.chats()] == ["lead", "sub"]


def test_prune_tells_ra_h_chats_with_one_id_apart():
    store = Store(ra_h.write("ra-h.sqlite"))
    cli.command("prune", "--older-than", "2026-01-31T09:05:30", "--db", store.path)
    assert [chat.total_tokens for chat in store.chats()] == [20, 1000]
    assert len(store.tools()) == 6
    assert len(store.query("SELECT * FROM eval_comments")) == 1


def test_prune_must_be_told_what_to_delete(three_days):
    assert "Say what to delete" in cli.refusal("prune")
    assert '"30" is not an age' in cli.refusal("prune", "--older-than", "30")
    assert "for months give days" in cli.refusal("prune", "--older-than", "6m")
    assert len(names()) == 3


@pytest.mark.both_stores
def test_moving_a_store_takes_its_scenario_runs_and_its_keys(default_store):
    def fill(connection):
        run_id = scenario_runs.begin(connection, "shop", "app:answer", 1.0, 1, "first")
        scenario_runs.add(
            connection,
            run_id,
            scenario_runs.Result("order", None, 1, "ab" * 16, "failed", ["too dear"]),
        )
        keys.revoke(connection, keys.issue(connection, "gone")[0].id)
        keys.issue(connection, "in use")

    def rest(store):
        tables = ("eval_runs", "eval_results", "proxy_keys")
        return [
            sorted(sorted(vars(row).items()) for row in store.query(f"SELECT * FROM {table}"))
            for table in tables
        ]

    with open_database("old.sqlite") as database:
        database.write(fill)
    cli.command("export", "--all", "--db", "old.sqlite")

    first, second = (cli.data("import", "sessions.jsonl.zst") for _ in range(2))

    assert [(done["new_runs"], done["new_keys"]) for done in (first, second)] == [(1, 2), (0, 0)]
    assert rest(default_store) == rest(Store("old.sqlite"))
