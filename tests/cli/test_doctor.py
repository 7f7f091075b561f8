import json
from pathlib import Path

import httpx

import otel_agent
from otel_agent.base.errors import Damaged
from otel_agent.cli import main
from support import cli
from support.processes import free_ports


def doctor(status=0):
    result = cli.runner().invoke(main, ["doctor", "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.stdout + result.stderr
    report = json.loads(result.stdout)
    return {
        part: {line["name"]: (line["value"], line["note"]) for line in lines}
        for part, lines in report.items()
    }


def test_it_says_where_each_setting_came_from_and_creates_nothing(monkeypatch, tmp_path):
    Path("otel-agent.toml").write_text("content = false")
    monkeypatch.setenv("OTEL_AGENT_SESSION", "mine")

    report = doctor()

    assert report["settings"]["content"] == ("false", "otel-agent.toml")
    assert report["settings"]["session"] == ("mine", "OTEL_AGENT_SESSION")
    assert report["settings"]["db"] == (str(tmp_path / "logs" / "evals.sqlite"), "default")
    assert report["store"]["state"][0] == "not there yet"
    assert report["libraries"]["httpx"] == (httpx.__version__, "hooked")
    assert not Path("logs").exists()


def test_it_counts_the_stores_chats(provider, store):
    provider.ask()
    otel_agent.shutdown()
    assert doctor()["store"]["chats"][0] == "1"


def test_it_names_what_is_wrong_and_shows_no_password(monkeypatch):
    Path("notes.txt").write_text("not a database\n" * 100)
    monkeypatch.setenv("OTEL_AGENT_DB", "notes.txt")
    monkeypatch.setenv("OTEL_AGENT_CONTENT", "maybe")
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://me:hunter2@127.0.0.1:{free_ports(1)[0]}"
    )
    monkeypatch.delattr(httpx.Client, "_send_single_request")

    report = doctor(status=1)

    assert "OTEL_AGENT_CONTENT: expected true or false" in report["settings"]["mistake"][1]
    assert report["store"]["state"] == ("unusable", str(Damaged("file is not a database")))
    assert "it has no Client._send_single_request" in report["libraries"]["httpx"][1]
    assert (
        report["otlp"]["endpoint"][1]
        == "did not get our spans (ConnectionError) over http/protobuf"
    )
    assert "hunter2" not in str(report)
