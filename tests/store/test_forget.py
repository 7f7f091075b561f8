"""`forget` erases, or fails."""

import contextlib
import functools
from pathlib import Path

import pytest

import otel_agent
from otel_agent.store.db.database import open_database
from support import cli

EMAILS = "[redact]\nemail = '[\\w.]+@[\\w.]+'\nnumber = '\\d+'"


def ask_as(provider, user, question):
    with otel_agent.session("shop", user=user):
        provider.ask(question)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(
        "otel_agent.analysis.files.retention.open_database",
        functools.partial(open_database, patience=0.2),
    )


def test_it_fails_while_someone_reads_and_works_afterwards(provider, store, impatient):
    ask_as(provider, "ann", "my diagnosis")
    otel_agent.shutdown()

    with store.connect() as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM llm_chats").fetchall()
        assert (
            "Nothing was deleted, because another program keeps a transaction open"
            in cli.refusal("forget", "--user", "ann")
        )
        reader.execute("COMMIT")

        cli.command("forget", "--user", "ann")
        assert b"my diagnosis" not in store.every_byte()


def test_a_reader_who_comes_in_the_middle_fails_it_too(provider, store, impatient, monkeypatch):
    ask_as(provider, "ann", "my diagnosis")
    otel_agent.shutdown()

    with store.connect() as reader:

        @contextlib.contextmanager
        def begin_reading(label):
            yield (
                lambda *_: (
                    reader.in_transaction or reader.executescript("BEGIN; SELECT * FROM llm_chats")
                )
            )

        monkeypatch.setattr("otel_agent.cli.forget.progress", begin_reading)
        assert "their text is still on the disk" in cli.refusal("forget", "--user", "ann")
        reader.execute("COMMIT")

        cli.command("forget", "--user", "ann", status=1)
        assert b"my diagnosis" not in store.every_byte()


def test_old_versions_of_rows_go_too(provider, store):
    for user in ("ann", "bob") * 10:
        ask_as(provider, user, f"the diagnosis of {user} " * 40)
    otel_agent.shutdown()
    with store.connect() as writer:
        writer.execute("PRAGMA secure_delete = OFF")  # as some builds of SQLite have it
        for _ in range(5):
            writer.execute(
                "UPDATE llm_chats SET assistant_message = assistant_message || user_message"
            )

    cli.command("forget", "--user", "ann")

    assert b"diagnosis of ann" not in store.every_byte()
    assert len(store.chats()) == 10
    assert store.query("PRAGMA auto_vacuum")[0].auto_vacuum == 2


@pytest.mark.both_stores
def test_redacted_ids_stay_apart_and_can_be_forgotten(provider, default_store):
    Path("otel-agent.toml").write_text(EMAILS)
    otel_agent.init()
    ask_as(provider, "ann@example.com", "of ann")
    with otel_agent.session("bob@example.com"), otel_agent.chat():
        otel_agent.annotate(user="bob@example.com")
        provider.ask("of bob")

    assert len(cli.data("usage", "--by", "user")["groups"]) == 2
    assert cli.data("usage", "--where", "user=bob@example.com")["total"]["chats"] == 1
    assert cli.data("report", "bob@example.com")["chats"][0]["user_message"] == "of bob"
    assert b"example.com" not in default_store.every_byte()

    cli.command("forget", "--user", "ann@example.com")
    assert default_store.only_chat().user_message == "of bob"
    cli.command("forget", "--session", "bob@example.com")
    assert default_store.chats() == []


def test_it_names_the_chats_that_an_older_release_stored_under_one_redacted_id(provider, store):
    ask_as(provider, "ann", "hello")
    store.query("UPDATE llm_chats SET user_id = '[REDACTED:email]'")
    Path("otel-agent.toml").write_text(EMAILS)

    assert (
        '1 chat stored as "[REDACTED:email]"'
        in cli.command("forget", "--user", "ann@example.com", status=1).stderr
    )
    cli.command("forget", "--user", "[REDACTED:email]")


def test_it_lists_the_scenario_runs_that_it_cannot_reach_and_their_files_are_private(
    provider, store
):
    ask_as(provider, "ann", "my diagnosis")
    Path("agent_of_ann.py").write_text(
        "import otel_agent\nask = otel_agent.traced_chat(lambda message: 'ok')"
    )
    Path("junit.xml").touch(0o644)
    cli.command("scenarios", "--where", "user=ann", "--good", "-o", "ann.yaml")
    cli.CliRunner().invoke(
        cli.main, ["evals", "ann.yaml", "--target", "agent_of_ann:ask", "--junit", "junit.xml"]
    )

    not_reached = cli.data("forget", "--user", "ann")["not_reached"]

    assert not_reached[0].startswith("1 scenario run with one of their questions (run 1)")
    assert [Path(name).stat().st_mode & 0o777 for name in ("ann.yaml", "junit.xml")] == [
        0o600,
        0o600,
    ]
    assert Path("junit.xml").read_text().endswith("</testsuites>\n")


@pytest.mark.both_stores
def test_a_user_who_is_named_inside_a_chat_is_forgotten_too(provider, store):
    with otel_agent.session("batch", user="bob"), otel_agent.chat():
        provider.ask()
        ask_as(provider, "ann", "my diagnosis")

    assert "includes 1 chat with calls of other users too" in " ".join(
        cli.text("forget", "--user", "ann").split()
    )

    assert b"my diagnosis" not in store.every_byte()
