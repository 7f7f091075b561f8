"""What a release promises: its public surface, and the files that it writes.

`PYTHONPATH=tests python -m support.release` rewrites surface.txt and json_keys.txt. With a number,
it also makes that format's fixtures, which needs PostgreSQL.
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
    """Return a signature without annotations, which print differently in each Python."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def _public(names):
    return [name for name in names if not name.startswith("_")]


def _api():
    """Yield a line for each public function, class and member."""
    exported = [getattr(otel_agent, name) for name in otel_agent.__all__]
    for value in (*exported, EvalsExporter, JsonlExporter):
        is_class = inspect.isclass(value)
        if is_class and "__init__" not in vars(value):
            yield f"python {value.__name__}"
        else:
            yield f"python {value.__name__}{_signature(value)}"
        if is_class and not issubclass(value, SpanExporter):
            for name in _public(vars(value)):
                yield f"python {value.__name__}.{name}"
    for name in _public(dir(AgentTrace)):
        yield f"fixture agent_trace.{name}"


def _commands():
    """Yield a line for each argument and option of each command."""
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            choices = "|".join(getattr(parameter.type, "choices", ()))
            yield f"command {name} {_spelling(parameter)} {choices}".strip()


def _spelling(parameter):
    if isinstance(parameter, click.Argument):
        return parameter.name.upper()
    return " ".join(parameter.opts)


def route_lines():
    """Yield a line for each method of each route of the server and of the proxy's admin API."""
    by_prefix = {"/evals": routes(settings.load()), "": Admin(None, None).app.routes}
    for prefix, mounted in by_prefix.items():
        for route in mounted:
            methods = set(getattr(route, "methods", None) or {"GET"})
            for method in sorted(methods - {"HEAD"}):
                yield f"route {method} {prefix}{route.path}"


def _settings():
    for name in settings.NAMES:
        yield " ".join(("setting", name, *settings.VARIABLES.get(name, ())))


def surface():
    """Return the lines of surface.txt."""
    return sorted([*_api(), *_commands(), *route_lines(), *_settings()])


def readings(db):
    """Return what each command says of the released session."""
    outputs = {name: cli.data(name, SESSION, "--db", db) for name in COMMANDS}
    outputs["usage"] = cli.data("usage", "--with-tests", "--db", db)
    return outputs


def record(db):
    """Fill a store with something of everything."""
    _record_session(db)
    Site(otel_agent.evals_app(db)).put("/evals/api/chats/1/comment", json={"comment": "a loop"})
    with open_database(db) as database:
        database.write(lambda store: keys.issue(store, "a key"))
        joined = {"trace_id": "ab" * 16, "into_trace_id": "cd" * 16}
        database.write(lambda store: store.execute(schema.joined_traces.insert().values(joined)))
    _run_a_scenario(db)


def _record_session(db):
    provider = Provider()
    otel_agent.init(db=db, session=SESSION)
    runaway(Agent(provider))
    with otel_agent.chat("lead", prompt_version="v2"), otel_agent.phase("tool_loop"):
        otel_agent.annotate(customer="Café 東京", user="ann")
        otel_agent.score("thumbs", False, comment="too slow")
        otel_agent.event("checkpoint", step=1)
        provider.fail(429)
        provider.reply("streamed", input=1000, cached=800)
        client = provider.openai(max_retries=1)
        list(client.chat.completions.create(model="gpt-5", messages=[HELLO], **WITH_USAGE))
        with otel_agent.chat("researcher"):

            @otel_agent.traced_tool(name="fetch")
            def fetch(url):
                return {"success": False, "error": "gone"}

            fetch("/page")
            provider.anthropic().messages.create(
                model="claude-haiku-4-5", max_tokens=9, messages=[HELLO]
            )
    otel_agent.shutdown()


def _run_a_scenario(db):
    Path("agent.py").write_text(
        "import otel_agent\ndef ask(message): otel_agent.record_call('gpt-5', text='ok')"
    )
    Path("set.yaml").write_text(
        "dataset_id: set\n"
        "target: agent:ask\n"
        "scenarios: [{id: one, input: hello, expectations: {max_tool_calls: 0}}]"
    )
    cli.command("evals", "set.yaml", "--label", "first", "--db", db)


def _write_readings(path, db):
    text = json.dumps(readings(db), ensure_ascii=False)
    # Break the line between two objects, as at the comma in `}, "info": {"`.
    in_lines = re.sub(r'(?<=\}), (?="\w+": \{")', ",\n", text)
    path.write_text(in_lines + "\n", "utf-8")


def refuse_existing(numbers):
    """Stop unless each number is that of a migration step without fixtures."""
    for number in numbers:
        if (FOLDER / number).exists():
            sys.exit(f"Format {number} has fixtures already, and those never change.")
        if number != str(len(migrations.STEPS)):
            sys.exit(f"Today's code writes format {len(migrations.STEPS)}, and not {number}.")


def make_fixtures(folder):
    """Write a store of each kind and an export, with what the commands say of them."""
    folder.mkdir()
    record("evals.sqlite")
    cli.command("export", SESSION, "--db", "evals.sqlite", "--output", folder / "session.jsonl.zst")
    _write_readings(folder / "readings.json", "evals.sqlite")
    (folder / "evals.sqlite.zst").write_bytes(zstd.compress(Path("evals.sqlite").read_bytes(), 19))
    with running_postgres() as server:
        store = server.new_database()
        record(store.address)
        _write_readings(folder / "postgresql-readings.json", store.address)
        (folder / "postgresql.sql.zst").write_bytes(zstd.compress(server.dump(store).encode(), 19))


if __name__ == "__main__":
    from support import json_keys

    refuse_existing(sys.argv[1:])
    (FOLDER / "surface.txt").write_text("\n".join(surface()) + "\n")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        key_lines = json_keys.lines(json_keys.outputs())
        (FOLDER / "json_keys.txt").write_text("\n".join(key_lines) + "\n")
        for number in sys.argv[1:]:
            make_fixtures(FOLDER / number)
