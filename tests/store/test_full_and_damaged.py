"""A store whose disk is full, or whose file is damaged: the loss shows, and there is a way out."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest

import otel_agent
from otel_agent.store.write import losses
from support import cli
from support.flushing import flush
from support.processes import BIN, CALL, eventually, run, run_python

ON = {"OTEL_AGENT_ENABLED": "1"}
SESSIONS = """
    import os, otel_agent
    for n in range({count}):
        with otel_agent.session(f"run-{{n}}"):
            call(os.urandom(40_000).hex())
        otel_agent.flush()
    otel_agent.shutdown()
"""


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "none", folder]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    otel_agent.shutdown()
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder, leaving=0):
    with contextlib.suppress(OSError), open(folder / "filler", "wb", buffering=0) as file:
        file.write(bytes(shutil.disk_usage(folder).free - leaving))


def sessions():
    return [one["session_id"] for one in cli.data("sessions", "--limit", "100")["sessions"]]


def doctor(status):
    return {
        line["name"]: line
        for line in json.loads(run(BIN / "otel-agent", "doctor", "--json", status=status).stdout)[
            "store"
        ]
    }


@pytest.mark.slow
def test_spans_lost_to_a_full_disk_are_reported_from_then_on(small_disk, default_store, site):
    run_python(CALL, "call()", **ON)
    fill(small_disk)
    for _ in range(2):
        assert "6 spans did not reach" in run_python(CALL, "call(), call(), call()", **ON).stderr

    assert "its disk is full" in doctor(1)["state"]["note"]
    assert "12 spans were lost because the disk was full" in site.words("")

    (small_disk / "filler").unlink()
    run_python(CALL, "call()", **ON)

    assert doctor(1)["state"]["value"] == "ready"
    assert doctor(1)["lost"]["value"] == "12 spans"
    assert "12 spans were lost" in site.words("/analytics")
    assert list(small_disk.glob("*lost*")) == []
    assert len(sessions()) == 2


@pytest.mark.both_stores
def test_a_process_that_goes_on_losing_counts_once(default_store, site, monkeypatch):
    marker = losses.Marker(default_store.address)
    for count in (9, 16, 300):
        marker.note(count, "the queue was full")
        otel_agent.init()
        otel_agent.shutdown()
    marker.note(301, "the queue was full")

    assert [(loss["spans"], loss["cause"]) for loss in site.data("/chats")["losses"]] == [
        (301, "the queue was full")
    ]
    assert doctor(1)["lost"]["value"] == "301 spans"
    monkeypatch.setattr(losses, "SHOWN_DAYS", 0)
    assert site.data("/chats")["losses"] == []


@pytest.mark.slow
def test_prune_on_a_disk_that_is_nearly_full(small_disk, default_store):
    run_python(CALL, SESSIONS.format(count=20), **ON)
    fill(small_disk, leaving=500_000)
    before = sessions()

    done = cli.data("prune", "--keep", "2")

    assert done["chats"] == len(before) - 2
    assert done["freed_bytes"] > 1_000_000
    assert sessions() == before[:2]
    assert default_store.query("PRAGMA integrity_check")[0].integrity_check == "ok"
    assert os.stat(default_store.address).st_mode & 0o777 == 0o600
    assert run_python(CALL, "call()", **ON).stderr == ""


@pytest.mark.slow
def test_a_backlog_goes_in_as_far_as_there_is_room(small_disk, provider, default_store):
    otel_agent.init()
    flush()
    fill(small_disk)
    for _ in range(100):
        provider.ask(os.urandom(40_000).hex())
    (small_disk / "filler").unlink()

    def stored():
        otel_agent.flush(1)
        with default_store.connect() as connection:
            return connection.execute("SELECT COUNT(*) FROM llm_calls").fetchone()[0]

    eventually(lambda: stored() > 10)


@pytest.mark.slow
def test_prune_on_a_full_disk_says_how_much_room_to_free(small_disk, default_store):
    run_python(CALL, SESSIONS.format(count=3), **ON)
    fill(small_disk)

    megabytes = re.search(r"free (\d+) MB on it", cli.refusal("prune", "--keep", "1"))[1]
    assert len(sessions()) == 3

    filler = small_disk / "filler"
    os.truncate(filler, filler.stat().st_size - int(megabytes) * 10**6)
    assert cli.data("prune", "--keep", "1")["chats"] == 2


@pytest.mark.parametrize("table", ["sqlite_master", "llm_calls"])
def test_a_damaged_store_loses_no_new_span(provider, default_store, caplog, table):
    otel_agent.init()
    provider.ask("before")
    otel_agent.shutdown()
    path = Path(default_store.address)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        (page,) = connection.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = ?", [table]
        ).fetchone() or [1]
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)

    otel_agent.init()
    for question in ("one", "two"):
        provider.ask(question)
        assert not otel_agent.flush()

    assert (
        len(list(Path("logs/evals.sqlite-pending").iterdir())) == 1
    )  # already, in case the process is killed
    assert "move it away" in caplog.text
    assert ".recover" in doctor(1)["state"]["note"]

    path.rename("damaged.sqlite")
    provider.ask("three")

    assert {(chat.user_message, chat.total_tokens) for chat in default_store.chats()} == {
        (question, 120) for question in ("one", "two", "three")
    }
