"""The `logs` command, which prints the change log."""

import contextlib
import time
from datetime import tzinfo

import click

from otel_agent.analysis import stores
from otel_agent.analysis.times import clock
from otel_agent.analysis.words import count, dollars, number
from otel_agent.base.controls import escape_controls
from otel_agent.change_log import changes
from otel_agent.cli.common import (
    BadInput,
    explaining_store_errors,
    for_json,
    json_option,
    tz_option,
    zone_for,
)
from otel_agent.cli.terminal import Printer
from otel_agent.cli.terminal import as_json as json_text
from otel_agent.settings import shown_path

_POLL_SECONDS = 0.3


@click.command()
@click.argument("entry", type=click.IntRange(1, 1 << 62), required=False)
@click.option("--table", metavar="NAME", help="Only this table.")
@click.option(
    "--action",
    type=click.Choice(["INSERT", "UPDATE"], case_sensitive=False),
    metavar="[insert|update]",  # click 8.1 would show the choices in capitals
    help="Only this action.",
)
@click.option(
    "--limit",
    type=click.IntRange(1, 1 << 31),
    default=changes.PAGE_SIZE,
    metavar="N",
    show_default=True,
    help="How many.",
)
@click.option(
    "--follow", "-f", is_flag=True, help="Keep printing new entries. With --json, each is one line."
)
@click.option(
    "--db", metavar="PATH", help="The store, or an application's database.  [default: the store]"
)
@tz_option
@json_option
def logs(
    entry: int | None,
    table: str | None,
    action: changes.ChangeAction | None,
    limit: int,
    follow: bool,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Show the latest changes, or with ENTRY the snapshot of one."""
    out = Printer()
    zone = zone_for(tz)
    with explaining_store_errors(db) as path:
        if entry:
            change = _read_entry(path, entry)
            if as_json:
                out.json(for_json(change, tz))
            else:
                _show_entry(out, change, zone)
            return
        with stores.snapshot(path, is_store=False) as database:
            feed = changes.read_feed(database, table=table, action=action, limit=limit)
        if follow:
            _follow(out, path, feed, table=table, action=action, as_json=as_json, tz=tz)
            return
    if as_json:
        out.json(for_json(feed, tz))
    else:
        _show_feed(out, feed, path, zone)


def _read_entry(path: str, entry_id: int) -> changes.Change:
    with stores.snapshot(path, is_store=False) as database:
        change = changes.read_entry(database, entry_id)
    if change is None:
        raise BadInput(f"There is no entry {entry_id}; only the last 10,000 are kept.")
    return change


def _show_feed(out: Printer, feed: changes.Feed, path: str, zone: tzinfo) -> None:
    """Print a table of the entries, or say why there are none."""
    if not feed.installed:
        advice = "It gets one when otel-agent writes it, or from install_change_log."
        out.say(f"{shown_path(path)} has no change log. {advice}")
    elif feed.entries:
        columns = ["#", f"<time ({zone})", "~table", "<action", "~detail"]
        out.table(columns, [_table_row(change, zone) for change in feed.entries])
    elif feed.tables:
        out.say(f"There are no such entries. The tables are: {', '.join(feed.tables)}")
    else:
        out.say("There are no entries yet.")


def _table_row(change: changes.Change, zone: tzinfo) -> list[str]:
    """Return the cells of an entry. The detail of a chat starts with its cost, if that is known."""
    detail = change.detail
    if change.chat and change.chat.cost_usd is not None:
        detail = f"{dollars(change.chat.cost_usd, change.chat.unpriced_calls)} {detail}"
    time_without_year = clock(change.ts, zone)[len("2025-") :]
    return [str(change.id), time_without_year, change.table_name, change.action, detail]


def _show_entry(out: Printer, change: changes.Change, zone: tzinfo) -> None:
    """Print one entry in full, with the snapshot of its row."""
    when = f"{clock(change.ts, zone)} {zone}"
    out.say(f"{change.action} in {change.table_name}, row {change.row_id}, at {when}", bold=True)
    out.say(change.detail)
    chat = change.chat
    if chat:
        tools = ", ".join(chat.tools) or "none"
        if chat.tool_calls:
            tools += f" ({count(chat.tool_calls, 'call')})"
        cost = dollars(chat.cost_usd, chat.unpriced_calls)
        out.facts([("tokens", number(chat.total_tokens)), ("cost", cost), ("tools", tools)], "  ")
    out.write(escape_controls(json_text(change.snapshot, indent=2)))


def _follow(
    out: Printer,
    path: str,
    feed: changes.Feed,
    *,
    table: str | None,
    action: changes.ChangeAction | None,
    as_json: bool,
    tz: tzinfo | None,
) -> None:
    """Print a feed, the oldest entry first, and then each new entry until Ctrl-C."""
    zone = zone_for(tz)
    last_id = 0
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            for change in reversed(feed.entries):
                last_id = change.id
                if as_json:
                    out.write(json_text(for_json(change, tz)))
                else:
                    _show_line(out, change, zone)
            time.sleep(_POLL_SECONDS)
            with stores.snapshot(path, is_store=False) as database:
                feed = changes.read_feed(
                    database, table=table, action=action, limit=None, after=last_id
                )


def _show_line(out: Printer, change: changes.Change, zone: tzinfo) -> None:
    """Print the cells of an entry outside a table. A long detail wraps."""
    *first_cells, detail = _table_row(change, zone)
    out.say(detail, escape_controls("  ".join(first_cells) + "  "), "    ")
