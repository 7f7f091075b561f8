"""Programs written against a release keep working, and what it stored opens whole."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import otel_agent
from otel_agent.base.compression import zstd
from otel_agent.spans import CHAT_FIELDS
from otel_agent.store.db import migrations, schema
from otel_agent.store.db.database import open_database
from support import cli, json_keys, release
from support.flushing import flush
from support.processes import CALL, run, script
from support.store import Store

FORMATS = [release.FOLDER / str(number + 1) for number in range(len(migrations.STEPS))]
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def test_the_public_surface():
    """A line may be added, or gain an optional argument. None may go."""
    assert release.surface() == (release.FOLDER / "surface.txt").read_text().splitlines()


def test_the_keys_of_all_json():
    """A key may be added. None may go."""
    outputs = json_keys.outputs()
    offered = {
        " ".join(line.split()[: 2 if line.startswith("command") else 3])
        for line in release.surface()
        if re.match(r"command .* --json$|route \w+ (/evals/api|/v1/admin)/", line)
    }

    assert [
        one
        for one in offered
        if not any(f"{source} ".startswith(f"{one} ") for source, _ in outputs)
    ] == []
    assert json_keys.lines(outputs) == (release.FOLDER / "json_keys.txt").read_text().splitlines()


def test_the_fixtures_of_a_format_are_never_overwritten():
    with pytest.raises(SystemExit, match="Format 2 has fixtures already"):
        release.refuse_existing(["2"])


def as_in(old, new):
    """`new` without the keys that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_in(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_in, old, new))
    return new


def unpacked(folder, name):
    return zstd.decompress((folder / name).read_bytes())


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def released(request, folder):
    """A store as a release wrote it, with its `readings`, a `new` store, and the `definition` of either."""
    if request.param == "sqlite":
        Path("evals.sqlite").write_bytes(unpacked(folder, "evals.sqlite.zst"))
        store, readings = Store("evals.sqlite"), "readings.json"
        store.new = lambda: Store("new.sqlite")
        store.definition = lambda one: {
            row.sql for row in one.query("SELECT sql FROM sqlite_master")
        }
        store.tables = (
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'sqlite_sequence'"
        )
    else:
        server = request.getfixturevalue("postgres")
        store, readings = (
            server.new_database(unpacked(folder, "postgresql.sql.zst").decode()),
            "postgresql-readings.json",
        )
        store.new = server.new_database
        store.definition = lambda one: server.dump(one, "--schema-only").splitlines()
        store.tables = "SELECT tablename AS name FROM pg_tables WHERE schemaname = current_schema()"
    store.readings = json.loads((folder / readings).read_text("utf-8"))
    _apply_upgrade_steps(store.readings)
    return store


def _apply_upgrade_steps(readings):
    """Change what the changelog says has changed. The mean is now that of a request."""
    total = readings["usage"]["total"]
    if "requests" not in total:
        (sub_agent,) = [one for one in readings["usage"]["groups"] if one["key"] == "researcher"]
        # Each call of unknown cost is a request of its own here.
        priced_requests = total["chats"] - sub_agent["chats"] - total["unpriced_calls"]
        total["mean_cost_usd"] = pytest.approx(total["cost_usd"] / priced_requests)


def rows(store):
    names = {row.name for row in store.query(store.tables)} - {"otel_agent_migrations"}
    return {
        name: list(map(vars, store.query(f"SELECT * FROM {name} ORDER BY 1"))) for name in names
    }


def reads_as_released(store):
    return as_in(store.readings, release.readings(store.address)) == store.readings


@each_format
def test_a_released_store_reads_the_same_and_takes_new_rows(provider, released):
    before = rows(released)
    empty = {name for name, its_rows in before.items() if not its_rows}
    assert empty <= {"otel_agent_days"}  # which nothing writes since format 7
    assert reads_as_released(released)

    otel_agent.init(db=released.address)
    flush()  # which migrates it
    assert as_in(before, rows(released)) == before
    assert reads_as_released(released)
    provider.ask()

    assert released.chats()[-1].total_tokens == 120


@each_format
def test_the_steps_still_build_exactly_what_was_released(released, folder, monkeypatch):
    monkeypatch.setattr(migrations, "STEPS", migrations.STEPS[: int(folder.name)])
    new = released.new()

    with open_database(new.address) as database:
        database.read(lambda _: None)

    assert released.definition(new) == released.definition(released)


def test_each_field_of_a_chat_has_a_column_of_its_kind():
    columns = schema.llm_chats.c
    assert [(f.column, f.kind) for f in CHAT_FIELDS] == [
        (f.column, columns[f.column].type.python_type) for f in CHAT_FIELDS
    ]


# The next release, as docs/contributing.md would have it made: a field of a chat, and a table.
NEXT_RELEASE = """
import sys, types
import sqlalchemy as sa
from otel_agent import spans
from otel_agent.store.db import migrations
from otel_agent.store.db.migrations.step_1 import TEXT

def extend(metadata):
    metadata.tables["llm_chats"].append_column(sa.Column("aisle", TEXT))
    metadata.tables["histories"].append_column(sa.Column("shelf", TEXT))
    sa.Table("shelves", metadata, sa.Column("id", TEXT, primary_key=True))

migrations.STEPS.append(types.SimpleNamespace(extend=extend))
spans.CHAT_FIELDS.append(spans.ChatField("aisle", "otel_agent.aisle", "aisle"))
"""
READS = """
import json
from support import cli, release
from support.web import Site
import otel_agent
from otel_agent.store.db import schema, snapshots

db = sys.argv[1]
site = Site(otel_agent.evals_app(db))
for path in ("", "/chats/2", "/sessions/released", "/analytics", "/runs/1", "/logs"):
    site.words(path, q="flaky", sort="cost", model="gpt-5")
for command in ("sessions", "events", "export released -o -", "prune --keep 1 --dry-run", *sys.argv[2:]):
    cli.command(*command.split(), "--db", db)
with snapshots.snapshot(db) as store:
    assert store.execute(schema.tables["shelves"].select()).all() == []
newest = site.data(f"/chats/{site.data('/chats')['chats'][0]['id']}")
print(json.dumps([release.readings(db), newest["chat"]["attributes"]]))
"""
WRITES = """
import otel_agent
otel_agent.init(db=sys.argv[1])
with otel_agent.chat():
    otel_agent.annotate(aisle="seven")
    call()
"""


@pytest.mark.slow
@each_format
def test_a_later_release_reads_it_without_writing_and_then_migrates_it(released, monkeypatch):
    def next_release(*program, also=()):
        return run(sys.executable, script(NEXT_RELEASE, *program), released.address, *also).stdout

    monkeypatch.setenv("PYTHONPATH", str(release.FOLDER.parent), prepend=os.pathsep)
    definition = released.definition(released)
    dump = released.dump()
    before = rows(released)

    readings, _ = json.loads(
        next_release(READS, also=["doctor", "diagnose --since 2020-01-01", "trends"])
    )
    assert as_in(released.readings, readings) == released.readings
    assert released.definition(released) == definition
    assert released.dump() == dump

    next_release(CALL, WRITES)
    assert [chat.aisle for chat in released.chats()] == [None] * len(before["llm_chats"]) + [
        "seven"
    ]
    readings, attributes = json.loads(next_release(READS))
    assert as_in(released.readings["report"], readings["report"]) == released.readings["report"]
    assert attributes["aisle"] == "seven"
    assert "a newer otel-agent wrote it" in cli.refusal("sessions", "--db", released.address)


@each_format
@pytest.mark.both_stores
def test_a_released_export_reads_the_same(default_store, folder):
    expected = json.loads((folder / "readings.json").read_text("utf-8"))
    del expected["usage"]  # of the whole store

    cli.command("import", folder / "session.jsonl.zst")

    found = json.dumps(release.readings(default_store.address))
    assert (
        as_in(expected, json.loads(found.replace(default_store.address, "evals.sqlite")))
        == expected
    )
    assert otel_agent.load_messages(release.SESSION)[0]["role"] == "user"
