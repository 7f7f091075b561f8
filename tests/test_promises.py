"""Programs written against a release keep working, and what it stored opens whole."""

import json
from pathlib import Path

import pytest

import otel_agent
from otel_agent.base.compression import zstd
from otel_agent.store.db import migrations
from support import cli, release
from support.store import Store

FORMATS = [release.FOLDER / str(number + 1) for number in range(len(migrations.STEPS))]
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def test_the_public_surface():
    """A line may be added, or gain an optional argument. None may go."""
    assert release.surface() == (release.FOLDER / "surface.txt").read_text().splitlines()


def as_in(old, new):
    """`new` without the keys that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_in(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_in, old, new))
    return new


def unpacked(folder):
    Path("evals.sqlite").write_bytes(zstd.decompress((folder / "evals.sqlite.zst").read_bytes()))
    return Store("evals.sqlite")


def shape(store):
    columns = "SELECT t.name, c.name AS part, c.type FROM sqlite_master t LEFT JOIN pragma_table_info(t.name) c"
    return {tuple(vars(row).values()) for row in store.query(columns)}


@each_format
def test_a_released_store_reads_the_same_and_takes_new_rows(provider, folder):
    store, expected = unpacked(folder), json.loads((folder / "readings.json").read_text("utf-8"))
    tables = [row.name for row in store.query("SELECT name FROM sqlite_master WHERE type = 'table'")]
    tables = [name for name in tables if name not in ("sqlite_sequence", "otel_agent_migrations")]
    before = {name: list(map(vars, store.query(f"SELECT * FROM {name}"))) for name in tables}
    assert all(before.values())
    assert as_in(expected, release.readings("evals.sqlite")) == expected

    otel_agent.init(db="evals.sqlite")
    assert otel_agent.flush()  # which migrates it
    assert as_in(before, {name: list(map(vars, store.query(f"SELECT * FROM {name}"))) for name in tables}) == before
    assert as_in(expected, release.readings("evals.sqlite")) == expected
    provider.ask()

    assert store.chats()[-1].total_tokens == 120


@each_format
def test_a_change_of_the_schema_comes_with_a_migration(folder):
    old = unpacked(folder)
    for db in (old.path, "new.sqlite"):
        otel_agent.init(db=db)
        otel_agent.shutdown()

    assert shape(old) == shape(Store("new.sqlite"))


@each_format
@pytest.mark.both_stores
def test_a_released_export_reads_the_same(default_store, folder):
    expected = json.loads((folder / "readings.json").read_text("utf-8"))
    del expected["usage"]  # of the whole store

    cli.command("import", folder / "session.jsonl.zst")

    found = json.dumps(release.readings(default_store.address))
    assert as_in(expected, json.loads(found.replace(default_store.address, "evals.sqlite"))) == expected
    assert otel_agent.load_messages(release.SESSION)[0]["role"] == "user"
