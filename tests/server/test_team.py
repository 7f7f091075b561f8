"""Several servers on one PostgreSQL, behind a Collector."""

import concurrent.futures
import contextlib
import itertools
import os
import subprocess
import sys
import threading

import httpx2
import pytest

import otel_agent
from otel_agent.store.db import migrations
from otel_agent.store.db.database import open_database
from support import cli, jaegers, otlp
from support.agent import Agent, runaway
from support.postgres import PASSWORD
from support.processes import BIN, CALL, eventually, free_ports, run, run_python, script
from support.provider import QuietHandler, serving
from support.web import serve

TOKEN = "a-long-secret-for-tests"
AUTHORIZED = {"authorization": f"Bearer {TOKEN}"}
AGENT = """
    import sys, otel_agent

    @otel_agent.traced_chat
    def ask(message):
        for number in range(3):
            call(message), otel_agent.traced_tool(name="read")(str)(number)
            otel_agent.flush(60)  # so that the spans of one chat travel apart

    for line in sys.stdin:
        ask(line)
        print(flush=True)
"""


@pytest.fixture
def shared_store(postgres, monkeypatch):
    store = postgres.new_store()
    monkeypatch.setenv("OTEL_AGENT_DB", store.address)
    return store


def test_every_span_arrives_once_though_a_receiver_is_killed(shared_store, jaeger, tmp_path):
    *ports, grpc, http = free_ports(4)
    turns, stored_by = itertools.cycle(ports), []

    class Balancer(QuietHandler):
        def do_POST(self):
            body, port, status = (
                self.rfile.read(int(self.headers["content-length"])),
                next(turns),
                503,
            )
            with contextlib.suppress(httpx2.TransportError):
                status = client.post(
                    f"http://127.0.0.1:{port}{self.path}",
                    content=body,
                    headers=self.headers.items(),
                ).status_code
            stored_by.append(port if status == 200 else None)
            self.send_response(status)
            self.send_header("content-length", "0")
            self.end_headers()

    def receiver(port):
        command = [BIN / "otel-agent", "serve", "--port", str(port)]
        process = stack.enter_context(
            subprocess.Popen(
                command, env=os.environ | {"OTEL_AGENT_TOKEN": TOKEN}, stdout=subprocess.PIPE
            )
        )
        stack.callback(process.kill)
        return process

    def everybody_asks(times):
        for _ in range(times):
            for agent in agents:
                print("hello", file=agent.stdin, flush=True)
            assert all(agent.stdout.readline() for agent in agents)

    def total(port):
        return client.get(
            f"http://127.0.0.1:{port}/evals/api/analytics", headers=AUTHORIZED
        ).json()["total"]

    with contextlib.ExitStack() as stack:
        client, balancer = (
            stack.enter_context(httpx2.Client(timeout=60)),
            stack.enter_context(serving(Balancer)),
        )
        receivers = [receiver(port) for port in ports]
        endpoints = {
            "JAEGER_ENDPOINT": jaeger.over("http")["OTEL_EXPORTER_OTLP_ENDPOINT"],
            "EVALS_ENDPOINT": balancer,
        }
        own = {
            "COLLECTOR_GRPC_PORT": str(grpc),
            "COLLECTOR_HTTP_PORT": str(http),
            "OTEL_AGENT_TOKEN": TOKEN,
        }
        stack.enter_context(
            jaegers.running("collector.yaml", tmp_path / "collector.log", endpoints | own)
        )
        variables = {
            "OTEL_AGENT_ENABLED": "1",
            "OTEL_AGENT_DB": "none",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{http}",
        }
        options = {
            "env": os.environ | variables,
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "text": True,
        }
        agents = [
            stack.enter_context(subprocess.Popen([sys.executable, script(CALL, AGENT)], **options))
            for _ in "abc"
        ]

        everybody_asks(5)
        eventually(lambda: {*ports} <= {*stored_by})
        receivers[0].kill()
        stored_by.clear()
        everybody_asks(5)
        eventually(lambda: None in stored_by)
        assert receiver(ports[0]).stdout.readline()
        everybody_asks(5)
        for agent in agents:
            agent.communicate()
        eventually(
            lambda: (
                [(c.status, c.llm_calls_count, c.tool_calls_count) for c in shared_store.chats()]
                == [("ok", 3, 3)] * 45
            ),
            180,
        )

        for port in ports:
            assert [
                total(port)[name] for name in ("chats", "llm_calls", "tool_calls", "cost_usd")
            ] == [
                45,
                135,
                135,
                0.043875,
            ]
        rows = [*shared_store.chats(), *shared_store.calls(), *shared_store.tools()]
        spans = [span for chat in shared_store.chats() for span in jaeger.spans(chat.trace_id, 7)]
    assert sorted(span.id for span in spans) == sorted(row.span_id for row in rows)
    assert sum(span.tags.get("operation.cost", 0) for span in spans) == pytest.approx(0.043875)


def test_a_coding_agent_gets_through_the_collector(default_store, tmp_path):
    grpc, http = free_ports(2)
    with open_database(default_store.address) as database:
        database.write(lambda _: None)
    with serve(OTEL_AGENT_TOKEN=TOKEN) as url:
        variables = {
            "JAEGER_ENDPOINT": url,  # which gets no logs
            "EVALS_ENDPOINT": url,
            "COLLECTOR_GRPC_PORT": str(grpc),
            "COLLECTOR_HTTP_PORT": str(http),
            "OTEL_AGENT_TOKEN": TOKEN,
        }
        with jaegers.running("collector.yaml", tmp_path / "collector.log", variables):
            collector = f"http://127.0.0.1:{http}/v1"
            httpx2.post(f"{collector}/metrics", json={"resourceMetrics": []}).raise_for_status()
            httpx2.post(f"{collector}/logs", json=otlp.fixture("claude-code")[0]).raise_for_status()
            eventually(lambda: len(default_store.calls()) == 6)


def test_writers_that_start_at_once_migrate_once(shared_store):
    everybody = threading.Barrier(6)

    def start(_):
        with open_database(shared_store.address) as database:
            everybody.wait()
            database.write(lambda _: None)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(start, range(6)))

    assert [
        row.version for row in shared_store.query("SELECT * FROM otel_agent_migrations")
    ] == list(range(1, len(migrations.STEPS) + 1))


def test_a_history_moves_over(provider, shared_store):
    otel_agent.init(db="old.sqlite")
    for name in ("monday", "tuesday"):
        with otel_agent.session(name):
            runaway(Agent(provider))

    cli.command("export", "--all", "--db", "old.sqlite", "-o", "all.jsonl.zst")
    cli.command("import", "all.jsonl.zst")

    for command in (["sessions"], ["report", "monday"], ["diagnose"], ["usage", "--by", "tool"]):
        assert cli.data(*command) == cli.data(*command, "--db", "old.sqlite")


def test_while_postgresql_restarts_the_program_goes_on_and_loses_nothing(
    provider, postgres, shared_store, caplog
):
    otel_agent.init()
    provider.ask("before")
    assert otel_agent.flush(60)

    postgres.stop()
    try:
        provider.ask("meanwhile")
        assert not otel_agent.flush()
    finally:
        postgres.start()

    eventually(otel_agent.flush)
    assert [chat.user_message for chat in shared_store.chats()] == ["before", "meanwhile"]
    assert "cannot write to postgresql://agent:***@" in caplog.text
    assert PASSWORD not in caplog.text


def test_names_too_long_for_an_index_and_nul(provider, shared_store):
    otel_agent.init(session=os.urandom(3000).hex())

    with otel_agent.chat(os.urandom(3000).hex()):
        provider.ask("a\0b")

    assert shared_store.only_chat().total_tokens == 120


@pytest.mark.slow
def test_no_command_shows_the_password(shared_store):
    run_python(CALL, "call()", OTEL_AGENT_ENABLED="1")
    wrong = shared_store.address.replace("/postgres?", "/nowhere?")

    said = [
        run(BIN / "otel-agent", "doctor").stdout,
        run(
            BIN / "otel-agent", "run", "--db", shared_store.address, sys.executable, "app.py"
        ).stderr,
        cli.refusal("report", "nobody", "--db", shared_store.address),
        cli.refusal("report", "--db", wrong),
    ]

    assert [text for text in said if "agent:***@" not in text or PASSWORD in text] == []
    assert 'database "nowhere" does not exist' in said[-1]


@pytest.mark.parametrize(
    "address",
    [
        f"host=127.0.0.1 password={PASSWORD}",
        f"postgresql:/agent:{PASSWORD}@127.0.0.1/a",
        f"postgresql://agent:p@{PASSWORD}@127.0.0.1/a",
        f"postgresql://127.0.0.1:1/a?password=p@{PASSWORD}",
    ],
)
def test_an_address_in_another_form_is_refused_unquoted(address):
    said = cli.refusal("report", "--db", address)

    assert "--db: write" in said
    assert PASSWORD not in said


@pytest.mark.slow
def test_a_database_that_cannot_hold_a_store_says_why(shared_store):
    shared_store.query("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    server = shared_store.address.partition("/postgres?")[0]

    for address, cause in (
        (f"{server}/latin", "its encoding is LATIN1"),
        (f"{shared_store.address}x", "CREATE SCHEMA"),
    ):
        assert (
            cause
            in run_python(CALL, "call()", OTEL_AGENT_ENABLED="1", OTEL_AGENT_DB=address).stderr
        )
