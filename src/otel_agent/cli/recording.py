"""`demo` and `run`: the commands that record."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from otel_agent import settings
from otel_agent.analysis import words
from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.report import report
from otel_agent.analysis.session import load_run
from otel_agent.analysis.words import count
from otel_agent.cli.checking import limit_options, warn_only_option
from otel_agent.cli.common import BadInput, db_flag, db_option, load_settings, shown_path
from otel_agent.cli.events import relayed_to
from otel_agent.cli.explaining import show_receipt
from otel_agent.cli.serving import address_options, serve_until_stopped
from otel_agent.cli.terminal import Page, safe
from otel_agent.replaying import ReplayError
from otel_agent.settings import new_session_id
from otel_agent.store import pending
from otel_agent.store.database import open_database
from otel_agent.store.errors import NoStore, StoreError
from otel_agent.store.reading import snapshot

_MOST_REQUESTS = 20
_MOST_FINDINGS = 3


@click.command()
@db_option
@click.option("--no-serve", is_flag=True, help="Stop after the receipt.")
@address_options
def demo(db: str | None, no_serve: bool, host: str, port: int) -> None:
    """Trace a small agent against a scripted model, and serve the pages. Needs no key and no network."""
    from otel_agent import bootstrap
    from otel_agent import demo as agent

    chosen, session = load_settings(db=db), f"demo-{new_session_id()[:6]}"
    if settings.sdk_disabled():
        raise BadInput("OTEL_SDK_DISABLED is true, so nothing can be recorded; unset it")
    click.echo(f"The model is scripted: no key, no network, no charge. Its costs are what\n{agent.MODEL} would bill.\n")
    os.environ[settings.RUN_VARIABLE] = session
    bootstrap.init(db=db, session=session, service_name=chosen.service_name or "otel-agent-demo")
    agent.run()
    stored = bootstrap.flush()
    bootstrap.shutdown()
    if not stored:
        raise BadInput("the run could not be recorded")
    if chosen.db:
        _summarize(Page(), chosen.db, session, db)
    del os.environ[settings.RUN_VARIABLE]
    if chosen.db and not no_serve:
        click.echo()
        serve_until_stopped(chosen, host, port)


@click.command(context_settings={"allow_interspersed_args": False})
@db_option
@click.option("--session", metavar="ID", help="The session's name.  [default: OTEL_AGENT_SESSION, else a new id]")
@click.option(
    "--events",
    metavar="FILE",
    help="Also write the events there. With -, they take stdout, and the program's goes to stderr.",
)
@limit_options
@warn_only_option
@click.option("--replay", metavar="SESSION", help="Answer model calls from this session, or exported file.")
@click.option("--by-order", "replay_by_order", is_flag=True, default=None, help="Replay in order, whatever is asked.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(db: str | None, session: str | None, events: str | None, command: tuple[str, ...], **flags: object) -> None:
    """Run a Python program and record it, with no change to its code.

    For example: otel-agent run -- python app.py

    It exits with the program's status, or 3 if a limit stopped it.
    """
    chosen = load_settings(db=db, session=session, **flags)
    if settings.sdk_disabled() and (chosen.replay or chosen.limits or chosen.max_session_cost_usd is not None):
        raise BadInput("OTEL_SDK_DISABLED is true, so limits and replay would have no effect; unset it")
    if chosen.replay:
        _check_recording(chosen.replay, chosen.db)
    if events and chosen.db and os.path.realpath(events) == os.path.realpath(chosen.db):
        raise BadInput("--events would overwrite the store; name another file.")
    run_id = new_session_id()
    session = chosen.session or run_id
    variables = {"OTEL_AGENT_ENABLED": "1", "OTEL_AGENT_DB": chosen.db or "none", "OTEL_AGENT_SESSION": session}
    variables[settings.RUN_VARIABLE] = run_id
    variables |= {f"OTEL_AGENT_{name.upper()}": str(getattr(chosen, name)) for name in flags if flags[name] is not None}
    with relayed_to(events) if events else contextlib.nullcontext() as spool, tempfile.TemporaryDirectory() as folder:
        variables[settings.STOPPED_VARIABLE] = folder
        variables |= {"OTEL_AGENT_EVENTS": spool} if spool else {}
        stdout = sys.stderr if events == "-" else None
        try:
            child = subprocess.Popen(command, env=os.environ | variables, stdout=stdout, close_fds=False)
        except OSError as error:
            hint = "; for a script, use: otel-agent run -- python " + command[0] if command[0].endswith(".py") else ""
            raise BadInput(f"cannot run {command[0]}: {error.strerror}{hint}") from None
        status = _wait(child)
        refused = {file.name: file.read_text("utf-8", "replace") for file in Path(folder).iterdir()}
    with contextlib.suppress(BrokenPipeError):  # the program's status is what counts
        if chosen.db:
            _summarize(Page(err=True), chosen.db, run_id, db, killed=status < 0)
        for kind, reason in refused.items():
            Page(err=True).say(
                f"otel-agent: {'a limit' if kind == 'limit' else 'the replay failed:'} {reason}", fg="red"
            )
    raise SystemExit(3 if "limit" in refused else 128 - status if status < 0 else status or int(bool(refused)))


def _check_recording(source: str, db: str | None) -> None:
    from otel_agent.analysis import recordings

    try:
        recordings.answers(source, db)
    except ReplayError as error:
        raise BadInput(f"--replay: {error}") from None


def _wait(child: "subprocess.Popen[bytes]") -> int:
    def forward(number: int, _: object) -> None:
        # Ctrl-C at a terminal has reached the program already, and twice can mean something else to it.
        if number != signal.SIGINT or not any(map(os.isatty, (0, 1, 2))):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        return child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _summarize(page: Page, path: str, run_id: str, db: str | None, *, killed: bool = False) -> None:
    if trouble := pending.catch_up(path, patience=1):
        return page.say(f"otel-agent: there is no receipt yet, since {trouble}")
    try:
        with snapshot(path) as store:
            session = load_run(store, run_id)
            receipt, findings = (report(session), diagnose(session).findings) if session else (None, [])
        if killed and session:  # a writer marks the rows, for those who read the tables themselves
            with open_database(path) as database:
                database.read(lambda _: None)
    except NoStore:
        session = receipt = None
    except StoreError as error:
        return page.say(f"otel-agent: cannot read {shown_path(path)}: {error}")
    if session is None or receipt is None:
        return page.say(
            "otel-agent: nothing was recorded. Either the program called no model that we capture, or it "
            "names a store of its own, or its Python has no otel-agent installed."
        )
    dearest = sorted(receipt.chats, key=lambda request: -(request.cost_usd or 0))[:_MOST_REQUESTS]
    show_receipt(page, sorted(dearest, key=lambda request: request.request), receipt)
    page.write()
    for finding in findings[:_MOST_FINDINGS]:
        page.say(f"{finding.kind}, {finding.message}", "! ", fg="yellow")
    if findings[_MOST_FINDINGS:]:
        page.say(f"And {len(findings) - _MOST_FINDINGS} more.", "! ", fg="yellow")
    if findings:
        page.write()
    names = list(dict.fromkeys(chat.record.session_id for chat in session.chats))
    where = f"session {session.id}" if len(names) == 1 else count(len(names), "session")
    calls, tokens = count(len(session.calls), "call"), words.number(receipt.total.total_tokens)
    page.say(f"Recorded {calls} and {tokens} tokens in {shown_path(path)}, as {where}.")
    command = f"{'diagnose' if findings else 'info'} {session.handle}" if len(names) == 1 else "sessions"
    return page.write(f"next: {page.style(safe(f'otel-agent {command}{db_flag(db)}'), fg='cyan')}")
