"""`demo` and `run`: the commands that record."""

import os
import signal
import subprocess
from typing import Any

import click

from otel_agent import bootstrap, settings
from otel_agent.cli.common import BadInput, db_option, dollars, load_settings, printable
from otel_agent.tracing.recorder import new_session_id


@click.command()
@db_option
def demo(db: str | None) -> None:
    """Trace a small agent against a scripted model. Needs no key and no network."""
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
        _summarize(chosen.db, session, err=False)
        click.echo("The third request succeeded too, yet it searched in a loop and found nothing.")


@click.command(context_settings={"allow_interspersed_args": False})
@db_option
@click.option("--session", metavar="ID", help="The session's name.  [default: OTEL_AGENT_SESSION, else a new id]")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(db: str | None, session: str | None, command: tuple[str, ...]) -> None:
    """Run a Python program and record it, with no change to its code.

    For example: otel-agent run -- python app.py
    """
    chosen = load_settings(db=db, session=session)
    run_id = new_session_id()
    session = chosen.session or run_id
    variables = {"OTEL_AGENT_ENABLED": "1", "OTEL_AGENT_DB": chosen.db or "none", "OTEL_AGENT_SESSION": session}
    try:
        child = subprocess.Popen(command, env=os.environ | variables | {settings.RUN_VARIABLE: run_id}, close_fds=False)
    except OSError as error:
        hint = "; for a script, use: otel-agent run -- python " + command[0] if command[0].endswith(".py") else ""
        raise BadInput(f"cannot run {command[0]}: {error.strerror}{hint}") from None
    status = _wait(child)
    if chosen.db:
        _summarize(chosen.db, run_id, err=True)
    raise SystemExit(status if status >= 0 else 128 - status)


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


_MOST_LINES = 20


def _summarize(db: str, run_id: str, *, err: bool) -> None:
    from otel_agent.store.migrations import StoreError
    from otel_agent.store.queries import recorded_chats

    try:
        chats = recorded_chats(db, run_id)
    except StoreError as error:
        click.echo(f"otel-agent: cannot read {db}: {error}", err=True)
        return
    if not chats:
        click.echo(
            "otel-agent: nothing was recorded. Either the program called no model that we capture, or it\n"
            "names a store of its own, or its Python has no otel-agent installed.",
            err=True,
        )
        return
    lines = [f"{'request':<38}{'calls':>7}{'tools':>7}{'tokens':>12}{'cost':>14}"]
    lines += [_line(printable(chat.user_message, 37) or "-", [chat]) for chat in chats[:_MOST_LINES]]
    if len(chats) > _MOST_LINES:
        lines.append(_line(f"{len(chats) - _MOST_LINES} more", chats[_MOST_LINES:]))
    lines.append(_line("total", chats))
    if unpriced := sum(chat.unpriced_calls for chat in chats):
        lines.append(f"Calls of unknown cost, left out of the total: {unpriced}")
    sessions = printable(", ".join(dict.fromkeys(chat.session_id for chat in chats)), 60)
    shown = os.path.relpath(db) if db.startswith(os.getcwd() + os.sep) else db
    click.echo("\n".join([*lines, "", f"Recorded in {shown} as {sessions}."]), err=err)


def _line(title: str, chats: list[Any]) -> str:
    def total(column: str) -> Any:
        known = [value for chat in chats if (value := getattr(chat, column)) is not None]
        return sum(known) if known else None

    tokens, cost = total("total_tokens"), dollars(total("estimated_cost_usd"), total("unpriced_calls"))
    counts = f"{total('llm_calls_count'):>7}{total('tool_calls_count'):>7}"
    return f"{title:<38}{counts}{'-' if tokens is None else f'{tokens:,}':>12}{cost:>14}"
