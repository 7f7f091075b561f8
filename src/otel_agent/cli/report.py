"""`sessions`, `report`, `diagnose` and `info`: a session at a glance."""

from datetime import tzinfo
from typing import get_args

import click

from otel_agent.analysis import findings as checks
from otel_agent.analysis.reports import info as infos
from otel_agent.analysis.reports import report as reports
from otel_agent.analysis.reports import session_list
from otel_agent.analysis.selection import Condition
from otel_agent.analysis.session.tree import load
from otel_agent.analysis.times import clock
from otel_agent.analysis.words import count, dollars, duration, number, percent, times
from otel_agent.base.controls import escape_controls
from otel_agent.cli import trends as across_sessions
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
from otel_agent.cli.terminal import Printer

_CHECKING_SECONDS = 0.4  # the next command goes on from there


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
@where_option
@db_option
@tz_option
@json_option
def sessions(
    limit: int,
    search: str,
    sort: session_list.Sort,
    since: str | None,
    where: tuple[Condition, ...],
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """List the recent sessions, the latest first."""
    zone = zone_for(tz)
    with reading(db) as store:
        among = session_list.matching(store, search, period(since, None, where, zone))
        found = session_list.sessions(
            store, store_path(db), among, sort, slice(0, limit), _CHECKING_SECONDS
        )
    out, shown = Printer(), found.sessions
    if as_json:
        return out.json({"sessions": for_json(shown, tz)})
    if not shown and (since or where or search):
        return out.say("No session has a chat that matches.")
    if not shown:
        return out.say(
            "The store has no chats yet; record some with: otel-agent run -- python app.py"
        )
    costs = {one.session_id: dollars(one.cost_usd, one.unpriced_calls) for one in shown}
    rows = [
        [
            one.session_id,
            clock(one.ts, zone)[:16],
            number(one.chats),
            costs[one.session_id],
            one.status,
        ]
        for one in shown
    ]
    titles = ["~session", f"<start ({zone})", "chats", "cost", "<state"]
    out.table(titles, rows, notes=[_about(one) for one in shown])
    note_unpriced(out, sum(one.unpriced_calls for one in shown if one.cost_usd is not None))
    if found.has_more:
        out.say("There are more; raise --limit to see them.", dim=True)
    return None


def _about(one: session_list.SessionSummary) -> str:
    kinds = "not checked yet" if one.findings is None else ", ".join(one.findings)
    facts = (one.user, duration(one.duration_ms) if one.duration_ms is not None else None, kinds)
    return f"{'; '.join(filter(None, facts))}: {one.user_message or '(no text)'}".removeprefix(": ")


@click.command()
@session_argument
@where_option
@db_option
@json_option
def report(
    session: str | None, where: tuple[Condition, ...], db: str | None, as_json: bool
) -> None:
    """Print a receipt, with a row for each user request."""
    with reading(db) as store:
        found = (
            reports.of_matching(load(store, session), where)
            if where
            else reports.report(load(store, session))
        )
    out = Printer()
    if as_json:
        out.json(found)
    else:
        out.say(f"Session {found.session_id}", bold=True)
        show_receipt(out, found.chats, found)


@click.command()
@session_argument
@click.option(
    "--all",
    "with_minor",
    is_flag=True,
    help="Also list minor findings, which are true but change little.",
)
@since_option
@until_option
@where_option
@db_option
@tz_option
@json_option
def diagnose(
    session: str | None,
    with_minor: bool,
    since: str | None,
    until: str | None,
    where: tuple[Condition, ...],
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Find what wasted money or time, the worst first.

    With --since or --where, it groups the findings of all sessions by their cause.
    """
    if since or until or where:
        if session or with_minor:
            raise BadInput(
                "--since, --until and --where look across sessions, so they take no SESSION and no --all."
            )
        return across_sessions.show_problems(
            period(since, until, where, zone_for(tz)), tz, db, as_json
        )
    with reading(db) as store:
        found = checks.diagnose(load(store, session), with_minor=checks.KINDS if with_minor else ())
    out = Printer()
    if as_json:
        return out.json(found)
    how_many = count(len(found.findings), "finding") if found.findings else "no findings"
    out.say(f"Session {found.session_id}: {how_many}", bold=True)
    for place, finding in enumerate(found.findings, 1):
        out.write()
        out.write(
            out.style(
                f"{place}. {finding.kind}" + " (minor)" * finding.minor, bold=True, fg="yellow"
            )
        )
        out.say(finding.message, "   ")
        for line in finding.evidence:
            out.say(line, "     ", "       ", dim=True)
        out.write(
            f"   next: {out.style(escape_controls(finding.command + db_flag(db)), fg='cyan')}"
        )
    for note in found.notes:
        out.write()
        out.say(note, dim=True)
    return None


@click.command()
@session_argument
@db_option
@tz_option
@json_option
def info(session: str | None, tz: tzinfo | None, db: str | None, as_json: bool) -> None:
    """Show a session's models, tokens, cache use and sub-agents."""
    with reading(db) as store:
        found = infos.info(load(store, session))
    out, zone = Printer(), zone_for(tz)
    if as_json:
        return out.json(for_json(found, tz))
    start = f"{clock(found.ts, zone)[:16]} {zone}"
    out.say(
        f"Session {found.session_id}: {count(found.requests, 'request')}, from {start}", bold=True
    )
    _show_use(out, found)
    for agent in found.sub_agents:
        out.write()
        out.say(
            f"Sub-agent {agent.helper or '(unnamed)'}: ran {times(agent.chats)}, and is included above",
            bold=True,
        )
        _show_use(out, agent)
    if done := found.compression:
        out.write()
        out.say(f"The context was compressed {times(done.count)}", bold=True)
        more = "+" * done.incomplete
        removed, saved = (
            number(n) + more * (n is not None) for n in (done.messages_removed, done.tokens_saved)
        )
        ratio = f"{done.mean_ratio:.1f} to 1" if done.mean_ratio else "unknown"
        out.facts(
            [("messages removed", removed), ("tokens saved", saved), ("mean ratio", ratio)], "  "
        )
    return None


def _show_use(out: Printer, use: infos.Use) -> None:
    def model(one: infos.ModelUse) -> str:
        figures = (
            f" ({number(one.total_tokens)} tokens, {dollars(one.cost_usd, one.unpriced_calls)})"
        )
        return (one.model or "unknown") + figures * (len(use.models) > 1)

    tokens, saved = use.tokens, use.cache_saved_usd
    cost, total = dollars(use.cost_usd, use.unpriced_calls), number(tokens.total)
    if use.unpriced_calls and use.cost_usd is not None:
        cost += f" (leaves out {count(use.unpriced_calls, 'call')} of unknown cost)"
    if use.calls_without_usage and tokens.total is not None:
        total += f"+ (usage is missing for {count(use.calls_without_usage, 'call')})"
    parts = {
        name: getattr(tokens, name)
        for name in ("input", "output", "cache_read", "cache_write", "reasoning")
    }
    parts |= {"not split": tokens.unsplit} if tokens.unsplit else {}
    facts = [
        ("" if n else "model" + "s" * (len(use.models) > 1), model(one))
        for n, one in enumerate(use.models)
    ]
    facts += [
        ("calls", number(use.llm_calls)),
        ("tool calls", number(use.tool_calls)),
        ("cost", cost),
    ]
    facts += [
        (
            "cache saved",
            dollars(saved) + " (writing it cost more than reading it saved)" * ((saved or 0) < 0),
        )
    ]
    speed = (
        f"{use.tokens_per_second:,.1f} output tokens per second"
        if use.tokens_per_second
        else "unknown"
    )
    out.facts([*facts, ("speed", speed), ("tokens", total)], "  ", 14)
    if tokens.total:
        widest = max(len(number(value)) for value in parts.values())
        for name, value in parts.items():
            share = percent(value / tokens.total) if value else ""
            out.write(
                f"    {name.replace('_', ' '):<14}{number(value):>{widest}}  {share:>5}".rstrip()
            )


def show_receipt(out: Printer, requests: list[reports.ReceiptRow], whole: reports.Report) -> None:
    """`requests` may be only some of the report's."""

    def cells(one: reports.Figures) -> list[str]:
        tool_time = "~" * one.inferred_tools + duration(one.tool_ms)
        cost = dollars(one.cost_usd, one.unpriced_calls)
        return [cost, number(one.tool_calls), duration(one.task_ms), duration(one.ai_ms), tool_time]

    def title(one: reports.ReceiptRow) -> str:
        return ("" if one.status == "ok" else f"[{one.status}] ") + (
            one.user_message or "(no text)"
        )

    rows = [[str(one.request), title(one), *cells(one)] for one in requests]
    if left_out := len(whole.chats) - len(requests):
        rows.append(["", f"and {left_out:,} cheaper", *[""] * 5])
    titles = ["#", "~request", "cost", "tools", "time", "model", "in tools"]
    out.table(titles, [*rows, ["", "total", *cells(whole.total)]], has_total=True)
    note_unpriced(out, whole.total.unpriced_calls if whole.total.cost_usd is not None else 0)
    if whole.total.inferred_tools:
        out.say(
            "~ Not measured: the gap between the model's request and the tool's result.", dim=True
        )
    if whole.replayed_calls:
        out.say(f"Replayed, and so free: {count(whole.replayed_calls, 'call')}.", dim=True)
    if whole.tool_calls_outside_chats:
        out.say(
            f"Left out: {count(whole.tool_calls_outside_chats, 'tool call')} outside any chat.",
            dim=True,
        )


def note_unpriced(out: Printer, calls: int) -> None:
    if calls:
        out.say(f"+ Leaves out {count(calls, 'call')} of unknown cost.", dim=True)
