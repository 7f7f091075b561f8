"""`logs`: the change log."""

import contextlib
import time
from datetime import tzinfo
from typing import Any

import click

from otel_agent.analysis import stores
from otel_agent.analysis.times import clock
from otel_agent.analysis.words import count, dollars, number
from otel_agent.base.controls import escape_controls
from otel_agent.change_log import changes
from otel_agent.cli.common import BadInput, explained, for_json, json_option, tz_option, zone_for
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
    default=changes.LENGTH,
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
    action: Any,
    limit: int,
    follow: bool,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Show the latest changes, or with ENTRY the snapshot of one."""
    out, zone = Printer(), zone_for(tz)
    with explained(db) as path:
        with stores.snapshot(path, is_store=False) as database:
            found, one = (
                changes.feed(database, table, action, limit),
                changes.entry(database, entry) if entry else None,
            )
        if entry and not one:
            raise BadInput(f"There is no entry {entry}; only the last 10,000 are kept.")
        if one:
            return out.json(for_json(one, tz)) if as_json else _show_entry(out, one, zone)
        if follow:
            return _follow(out, path, found, table, action, as_json, tz)
    if as_json:
        return out.json(for_json(found, tz))
    if not found.installed:
        advice = "It gets one when otel-agent writes it, or from install_change_log."
        return out.say(f"{shown_path(path)} has no change log. {advice}")
    if not found.entries:
        tables = f"There are no such entries. The tables are: {', '.join(found.tables)}"
        return out.say(tables if found.tables else "There are no entries yet.")
    return out.table(
        ["#", f"<time ({zone})", "~table", "<action", "~detail"],
        [_cells(one, zone) for one in found.entries],
    )


def _cells(entry: changes.Change, zone: tzinfo) -> list[str]:
    known = entry.chat and entry.chat.cost_usd is not None
    cost = (
        f"{dollars(entry.chat.cost_usd, entry.chat.unpriced_calls)} "
        if entry.chat and known
        else ""
    )
    return [
        str(entry.id),
        clock(entry.ts, zone)[5:],
        entry.table_name,
        entry.action,
        cost + entry.detail,
    ]


def _show_entry(out: Printer, entry: changes.Change, zone: tzinfo) -> None:
    out.say(
        f"{entry.action} in {entry.table_name}, row {entry.row_id}, at {clock(entry.ts, zone)} {zone}",
        bold=True,
    )
    out.say(entry.detail)
    if chat := entry.chat:
        tools = ", ".join(chat.tools) or "none"
        tools += f" ({count(chat.tool_calls, 'call')})" if chat.tool_calls else ""
        cost = dollars(chat.cost_usd, chat.unpriced_calls)
        out.facts([("tokens", number(chat.total_tokens)), ("cost", cost), ("tools", tools)], "  ")
    out.write(escape_controls(json_text(entry.snapshot, 2)))


def _follow(
    out: Printer,
    path: str,
    found: changes.Feed,
    table: str | None,
    action: changes.ChangeAction | None,
    as_json: bool,
    tz: tzinfo | None,
) -> None:
    zone = zone_for(tz)
    last = 0
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            for entry in reversed(found.entries):
                last, (*start, detail) = entry.id, _cells(entry, zone)
                out.write(json_text(for_json(entry, tz))) if as_json else out.say(
                    detail, escape_controls("  ".join(start) + "  "), "    "
                )
            time.sleep(_POLL_SECONDS)
            with stores.snapshot(path, is_store=False) as database:
                found = changes.feed(database, table, action, None, last)
