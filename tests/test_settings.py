import codecs
from pathlib import Path

import pytest

import otel_agent
from otel_agent import settings

FILE = Path("otel-agent.toml")


def test_argument_then_environment_then_file(monkeypatch):
    assert settings.load().db == str(Path("logs/evals.sqlite").absolute())
    FILE.write_text('session = "file"')
    assert settings.load().session == "file"
    monkeypatch.setenv("OTEL_AGENT_SESSION", "environment")
    assert settings.load().session == "environment"
    assert settings.load({"session": "argument"}).session == "argument"


def test_forms_of_db(tmp_path):
    assert settings.load({"db": "None"}).db is None
    assert settings.load({"db": "sqlite:///a/b.db"}).db == str(tmp_path / "a" / "b.db")
    assert settings.load({"db": f"sqlite:///{tmp_path}/c.db"}).db == str(tmp_path / "c.db")


def test_a_file_saved_on_windows():
    FILE.write_bytes(codecs.BOM_UTF8 + 'session = "é"\r\ncontent = false\r\n'.encode())
    chosen = settings.load()
    assert chosen.session == "é"
    assert chosen.content is False
    assert chosen.problems == []


@pytest.mark.parametrize(
    ("text", "problem", "content"),
    [
        ('sesion = "x"', 'unknown setting "sesion"; did you mean "session"?', True),
        (
            "[prices.m]\ninput = 1\noutptu = 2",
            'prices "m": unknown rate "outptu"; did you mean "output"?',
            True,
        ),
        ("[prices.gpt-5.4]\ninput = 1\noutput = 2", "a model name with a dot needs quotes", True),
        (
            '[prices.m]\ninput = "$1"\noutput = 2',
            "input must be a number of USD per million tokens",
            True,
        ),
        ("[prices.m]\ninput = 1", "both input and output are needed", True),
        ('content = "of"', "content: expected true or false, not 'of'", False),
        ("[redact]\nid = '(open'", 'redact "id": not a regular expression', False),
        ('[redact]\nid = "\\bID"', "put the pattern in single quotes", False),
        ("[redact]\ncontent = false", "move it above [redact]", False),
        ("[redacts]\nid = 'x'", 'did you mean "redact"?', False),
        ("db = logs", "line 1", False),
    ],
)
def test_a_mistake_is_named_and_the_run_is_still_recorded(
    provider, default_store, caplog, text, problem, content
):
    FILE.write_text(text)

    otel_agent.init()
    provider.ask()

    assert problem in caplog.text
    chat = default_store.only_chat()
    assert chat.total_tokens == 120
    assert chat.user_message == ("hello" if content else None)
