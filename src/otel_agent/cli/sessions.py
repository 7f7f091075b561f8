"""The `sessions` command, which lists the recent sessions."""

from datetime import tzinfo
from typing import get_args

import click

from otel_agent.analysis.reports import session_list
from otel_agent.analysis.selection import Condition
from otel_agent.analysis.words import dollars, duration, number
from otel_agent.cli.common import (
    db_option,
    for_json,
    json_option,
    period,
    reading,
    since_option,
    store_path,
    to_the_minute,
    tz_option,
    until_option,
    where_option,
    zone_for,
)
from otel_agent.cli.receipt import note_unpriced
from otel_agent.cli.terminal import Printer

_CHECKING_SECONDS = 0.4  # for findings in new chats; the next command goes on from there


@click.command()
@click.option(
    "--limit",
    type=click.IntRange(1, 1 << 31),
    default=20,
    metavar="N",
    show_default=True,
    help="How many.",
)
@click.option(
    "--search", metavar="WORDS", default="", help="Only sessions with a chat that has these words."
)
@click.option(
    "--sort",
    type=click.Choice(get_args(session_list.Sort)),
    default="time",
    help="The most comes first.",
)
@since_option
@until_option
@where_option
@db_option
@tz_option
@json_option
def sessions(
    limit: int,
    search: str,
    sort: session_list.Sort,
    since: str | None,
    until: str | None,
    where: tuple[Condition, ...],
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """List the recent sessions, the latest first."""
    zone = zone_for(tz)
    with reading(db) as store:
        matching = session_list.matching(store, search, period(since, until, where, zone))
        found = session_list.sessions(
            store, store_path(db), matching, sort, slice(0, limit), seconds=_CHECKING_SECONDS
        )
    out = Printer()
    if as_json:
        out.json({"sessions": for_json(found.sessions, tz)})
    elif found.sessions:
        _show_sessions(out, found, zone)
    elif since or until or where or search:
        out.say("No session has a chat that matches.")
    else:
        out.say("The store has no chats yet; record some with: otel-agent run -- python app.py")


def _show_sessions(out: Printer, found: session_list.SessionList, zone: tzinfo) -> None:
    rows = []
    unpriced_calls = 0
    for session in found.sessions:
        start = to_the_minute(session.ts, zone)
        cost = dollars(session.cost_usd, session.unpriced_calls)
        rows.append([session.session_id, start, number(session.chats), cost, session.status])
        if session.cost_usd is not None:
            unpriced_calls += session.unpriced_calls
    titles = ["~session", f"<start ({zone})", "chats", "cost", "<state"]
    out.table(titles, rows, notes=[_note(session) for session in found.sessions])
    note_unpriced(out, unpriced_calls)
    if found.has_more:
        out.say("There are more; raise --limit to see them.", dim=True)


def _note(session: session_list.SessionSummary) -> str:
    """Return the line below a session's row: its user, duration, findings and first message."""
    facts = []
    if session.user:
        facts.append(session.user)
    if session.duration_ms is not None:
        facts.append(duration(session.duration_ms))
    if session.findings is None:
        facts.append("not checked yet")
    elif session.findings:
        facts.append(", ".join(session.findings))
    message = session.user_message or "(no text)"
    if not facts:
        return message
    return f"{'; '.join(facts)}: {message}"
