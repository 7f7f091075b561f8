"""What a release promises: its public surface, and the files that it writes.

`PYTHONPATH=tests python -m support.release` rewrites surface.txt and json_keys.txt. With a number, it also makes
that format's fixtures, which needs PostgreSQL.
"""

import contextlib
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import click
from opentelemetry.sdk.trace.export import SpanExporter

import otel_agent
from otel_agent import settings
from otel_agent.base.compression import zstd
from otel_agent.cli import main
from otel_agent.proxy import keys
from otel_agent.proxy.admin import Admin
from otel_agent.server.app import routes
from otel_agent.store.db import migrations, schema
from otel_agent.store.db.database import open_database
from otel_agent.testing import AgentTrace
from otel_agent_exporters.evals import EvalsExporter
from otel_agent_exporters.jsonl import JsonlExporter
from support import cli
from support.agent import Agent, runaway
from support.postgres import running_postgres
from support.processes import ROOT
from support.provider import HELLO, WITH_USAGE, Provider
from support.web import Site

FOLDER = ROOT / "tests" / "released"
SESSION = "released"
COMMANDS = ("report", "info", "diagnose", "context", "calls")


def _signature(function):
    """Without annotations, which print differently in each Python."""
    parameters = [
        one.replace(annotation=one.empty) for one in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _api():
    for value in (
        *(getattr(otel_agent, name) for name in otel_agent.__all__),
        EvalsExporter,
        JsonlExporter,
    ):
        has_own = not inspect.isclass(value) or "__init__" in vars(value)
        yield f"python {value.__name__}{_signature(value) if has_own else ''}"
        if inspect.isclass(value) and not issubclass(value, SpanExporter):
            yield from (
                f"python {value.__name__}.{name}"
                for name in vars(value)
                if not name.startswith("_")
            )
    yield from (
        f"fixture agent_trace.{name}" for name in dir(AgentTrace) if not name.startswith("_")
    )


def _commands():
    context = click.Context(main)
    for name in main.list_commands(context):
        for one in main.get_command(context, name).params:
            given = one.name.upper() if isinstance(one, click.Argument) else " ".join(one.opts)
            yield f"command {name} {given} {'|'.join(getattr(one.type, 'choices', ()))}".strip()


def route_lines():
    for prefix, some in (("/evals", routes(settings.load())), ("", Admin(None, None).app.routes)):
        for route in some:
            methods = sorted(getattr(route, "methods", None) or {"GET"})
            yield from (
                f"route {method} {prefix}{route.path}" for method in methods if method != "HEAD"
            )


def _settings():
    for name in settings.NAMES:
        yield " ".join(("setting", name, *settings.VARIABLES.get(name, ())))


def surface():
    return sorted([*_api(), *_commands(), *route_lines(), *_settings()])


def readings(db):
    """What the commands say of the session."""
    return {name: cli.data(name, SESSION, "--db", db) for name in COMMANDS} | {
        "usage": cli.data("usage", "--db", db)
    }


def record(db):
    provider = Provider()
    otel_agent.init(db=db, session=SESSION)
    runaway(Agent(provider))
    with otel_agent.chat("lead", prompt_version="v2"), otel_agent.phase("tool_loop"):
        otel_agent.annotate(customer="Café 東京", user="ann")
        otel_agent.score("thumbs", False, comment="too slow")
        otel_agent.event("checkpoint", step=1)
        provider.fail(429)
        provider.reply("streamed", input=1000, cached=800)
        list(
            provider.openai(max_retries=1).chat.completions.create(
                model="gpt-5", messages=[HELLO], **WITH_USAGE
            )
        )
        with otel_agent.chat("researcher"):
            otel_agent.traced_tool(name="fetch")(lambda url: {"success": False, "error": "gone"})(
                "/page"
            )
            provider.anthropic().messages.create(
                model="claude-haiku-4-5", max_tokens=9, messages=[HELLO]
            )
    otel_agent.shutdown()
    Site(otel_agent.evals_app(db)).put("/evals/api/chats/1/comment", json={"comment": "a loop"})
    with open_database(db) as database:
        database.write(lambda store: keys.issue(store, "a key"))
        joined = {"trace_id": "ab" * 16, "into_trace_id": "cd" * 16}
        database.write(lambda store: store.execute(schema.joined_traces.insert().values(joined)))
    Path("agent.py").write_text(
        "import otel_agent\ndef ask(message): otel_agent.record_call('gpt-5', text='ok')"
    )
    Path("set.yaml").write_text(
        "dataset_id: set\ntarget: agent:ask\nscenarios: [{id: one, input: hello, expectations: {max_tool_calls: 0}}]"
    )
    cli.command("evals", "set.yaml", "--label", "first", "--db", db)


def _write_readings(path, db):
    text = json.dumps(readings(db), ensure_ascii=False)
    path.write_text(re.sub(r'(?<=\}), (?="\w+": \{")', ",\n", text) + "\n", "utf-8")


def refuse_existing(numbers):
    """Stop unless each number is that of a migration step without fixtures."""
    for number in numbers:
        if (FOLDER / number).exists():
            sys.exit(f"Format {number} has fixtures already, and those never change.")
        if number != str(len(migrations.STEPS)):
            sys.exit(f"Today's code writes format {len(migrations.STEPS)}, and not {number}.")


def make_fixtures(folder):
    folder.mkdir()
    record("evals.sqlite")
    cli.command("export", SESSION, "--db", "evals.sqlite", "--output", folder / "session.jsonl.zst")
    _write_readings(folder / "readings.json", "evals.sqlite")
    (folder / "evals.sqlite.zst").write_bytes(zstd.compress(Path("evals.sqlite").read_bytes(), 19))
    with running_postgres() as server:
        record((store := server.new_database()).address)
        _write_readings(folder / "postgresql-readings.json", store.address)
        (folder / "postgresql.sql.zst").write_bytes(zstd.compress(server.dump(store).encode(), 19))


if __name__ == "__main__":
    from support import json_keys

    refuse_existing(sys.argv[1:])
    (FOLDER / "surface.txt").write_text("\n".join(surface()) + "\n")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        (FOLDER / "json_keys.txt").write_text(
            "\n".join(json_keys.lines(json_keys.outputs())) + "\n"
        )
        for number in sys.argv[1:]:
            make_fixtures(FOLDER / number)
