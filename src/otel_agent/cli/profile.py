"""The `profile` command, which says what a bill was for and what a change would save."""

import contextlib
import gc
import shlex
from collections.abc import Iterator
from datetime import tzinfo

import click

from otel_agent.analysis import words
from otel_agent.analysis.findings import about_cache
from otel_agent.analysis.profile import changes, lines, periods, report
from otel_agent.analysis.profile.changes import Changes
from otel_agent.analysis.profile.prompts import UNSEEN, Source
from otel_agent.analysis.profile.report import Profile, WhatIf
from otel_agent.analysis.selection import Condition
from otel_agent.analysis.session.tree import load
from otel_agent.analysis.words import count, dollars, number, percent
from otel_agent.cli.common import (
    BadInput,
    db_flag,
    db_option,
    for_json,
    json_option,
    period,
    reading,
    session_argument,
    since_option,
    store_path,
    tz_option,
    until_option,
    where_option,
    zone_for,
)
from otel_agent.cli.receipt import note_unpriced
from otel_agent.cli.terminal import Printer, progress


def _parse_changes(context: click.Context, option: object, given: tuple[str, ...]) -> Changes:
    try:
        return changes.parse(given)
    except ValueError as error:
        raise BadInput(f"--what-if: {error}.") from None


@click.command()
@session_argument
@click.option(
    "--what-if",
    metavar="CHANGE",
    multiple=True,
    callback=_parse_changes,
    help=f"Bill the same calls after a change: {', '.join(changes.KNOWN)}. Repeat it.",
)
@click.option(
    "--all", "with_all", is_flag=True, help="List every source, and not only the dearest."
)
@since_option
@until_option
@where_option
@db_option
@tz_option
@json_option
def profile(
    session: str | None,
    what_if: Changes,
    with_all: bool,
    since: str | None,
    until: str | None,
    where: tuple[Condition, ...],
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Divide the cost among its sources, and price the fixes.

    With --since or --where, it takes all the chats of that period, and not one session.
    """
    if since or until or where:
        if session:
            raise BadInput(
                "--since, --until and --where look across sessions, so they take no SESSION."
            )
        selected = period(since, until, where, zone_for(tz))
        with reading(db) as store, progress("Reading chats:") as show_progress:
            found = periods.profile(store, store_path(db), selected, what_if, show_progress)
        handle = None
    else:
        with reading(db) as store, _without_collecting():
            loaded = load(store, session)
            found = report.of_chats(loaded, loaded.chats, what_if)
            found.notes += about_cache.notes_for_a_profile(loaded)
        handle = loaded.handle

    out = Printer()
    if as_json:
        out.json(for_json(found, tz))
    elif not found.chats:
        out.say("There are no chats that match.")
    elif found.what_if:
        _show_heading(out, found)
        _show_what_if(out, found, found.what_if)
    else:
        _show_heading(out, found)
        _show_sources(out, found, with_all=with_all)
        _show_messages(out, found, handle, db)
        _show_savings(out, found)
        for note in found.notes:
            out.write()
            out.say(note)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector. All that is made of one session lives until it is printed."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _show_heading(out: Printer, found: Profile) -> None:
    subject = count(found.chats, "chat")
    if found.session_id:
        subject = f"Session {found.session_id}"
    if found.cost_usd is None:
        out.say(f"{subject}: the cost is unknown", bold=True)
    else:
        out.say(f"{subject}: {dollars(found.cost_usd, found.unpriced_calls)}", bold=True)


def _show_sources(out: Printer, found: Profile, *, with_all: bool) -> None:
    if not found.sources:
        out.say("No call has reported its usage.")
        return
    shown = lines.each(found.sources) if with_all else lines.overview(found.sources)
    rows = [
        [
            line.label,
            number(line.tokens),
            dollars(line.cost_usd, line.unpriced_tokens),
            percent(line.share),
        ]
        for line in shown
    ]
    out.write()
    out.table(["~source", "tokens", "cost", "share"], rows)
    if found.cost_usd is None:
        out.say("These calls have no price, so the shares are those of their tokens.", dim=True)
    else:
        note_unpriced(out, found.unpriced_calls)
    if any(source.kind == UNSEEN for source in found.sources):
        out.say("What is unseen was billed, but is in no recorded message.", dim=True)


def _show_messages(out: Printer, found: Profile, handle: str | None, db: str | None) -> None:
    if not found.messages:
        return
    rows = []
    for message in found.messages:
        origin = message.name or lines.label(Source(message.kind))
        figures = [dollars(message.cost_usd), number(message.tokens), number(message.sendings)]
        rows.append([*figures, origin, message.excerpt])
    out.write()
    out.say("The dearest messages", bold=True)
    out.table(["cost", "tokens", "sent", "~from", "~text"], rows)
    dearest = found.messages[0]
    if dearest.call:
        session = handle or shlex.quote(dearest.session_id)
        out.suggest(f"otel-agent context {session} --call {dearest.call}{db_flag(db)}")


def _show_savings(out: Printer, found: Profile) -> None:
    if not found.savings:
        return
    titles = {
        False: "Fixes that leave the model's input as it is",
        True: "Fixes that change the model's input, and need a test",
    }
    for needs_test, title in titles.items():
        savings = [saving for saving in found.savings if saving.needs_test == needs_test]
        if savings:
            out.write()
            out.say(title, bold=True)
        for saving in savings:
            saved = _amount(saving.saves_usd, found.cost_usd)
            out.say(f"{saving.change} saves {saved}", first="  ", fg="green")
            out.say(saving.advice, first="    ")
    out.write()
    if found.savings_together:
        saved = _amount(found.savings_together.saves_usd, found.cost_usd)
        text = f"Together they save {saved}."
        if found.savings_together.better_alone:
            text += f" {found.savings_together.better_alone} saves more alone."
        out.say(text, bold=True)
    out.say("A saving assumes that the agent would take the same steps.", dim=True)


def _amount(usd: float, whole_usd: float | None) -> str:
    """Write an amount with its share of the bill."""
    if not whole_usd:
        return dollars(usd)
    share = usd / whole_usd
    if share > 1:
        return f"{dollars(usd)} ({words.whole_percent(share)})"
    return f"{dollars(usd)} ({percent(share)})"


def _show_what_if(out: Printer, found: Profile, what_if: WhatIf) -> None:
    changed = f"With {words.listed(what_if.changes)}"
    if what_if.cost_usd is None:
        out.say(f"{changed}, the cost is unknown. {what_if.reason}")
        return
    text = f"{changed}: {dollars(what_if.cost_usd, what_if.unpriced_calls)}"
    saved = what_if.saves_usd
    if saved is None:
        text += "."
    elif saved > 0:
        text += f", which saves {_amount(saved, found.cost_usd)}."
    elif saved < 0:
        text += f", which costs {_amount(-saved, found.cost_usd)} more."
    else:
        text += ", which is the same."
    out.say(text)
    note_unpriced(out, what_if.unpriced_calls)
    out.say(" ".join(what_if.notes), dim=True)
