"""`diagnose --since` and `trends`: what a period's sessions have in common."""

import math
import shlex
from datetime import tzinfo
from typing import Any, get_args

import click

from otel_agent.analysis import words
from otel_agent.analysis.findings import problems
from otel_agent.analysis.selection import TIME_UNITS, Condition, Period
from otel_agent.analysis.times import clock
from otel_agent.analysis.usage import buckets
from otel_agent.analysis.usage import trends as analysis
from otel_agent.analysis.words import count, dollars, duration, number
from otel_agent.base.controls import escape_controls
from otel_agent.cli import common
from otel_agent.cli.common import for_json
from otel_agent.cli.terminal import Printer, progress

_MAX_SHOWN, _MAX_IN_JSON, _MAX_IN_A_TREND = 10, 1000, 14
_TITLES = {"cost_usd": "cost", "llm_calls": "calls", "error_rate": "errors"}
_TITLES |= {"median_ms": "median", "p95_ms": "p95", "cache_hit_rate": "cache hit"}


def show_problems(period: Period, tz: tzinfo | None, db: str | None, as_json: bool) -> None:
    with common.reading(db) as store, progress("Checking chats:") as show:
        part = slice(0, _MAX_IN_JSON if as_json else _MAX_SHOWN)
        found = problems.problems(store, common.store_path(db), period, part, progress=show)
    out = Printer()
    if as_json:
        return out.json(for_json(found, tz))
    out.say(
        f"{count(found.total, 'problem')}, the worst first" if found.total else "No problems",
        bold=True,
    )
    for place, one in enumerate(found.problems, 1):
        out.write()
        out.say(f"{one.title} ({one.kind})", f"{place}. ", bold=True, fg="yellow")
        out.facts(_facts(one, period.zone, bool(found.unchecked_older_chats)), "   ")
        for example in one.examples:
            out.say(
                f"chat {example.chat_id}: {example.user_message or '(no text)'}",
                "     ",
                "       ",
                dim=True,
            )
        if trace_id := one.examples[0].trace_id:
            command = f"otel-agent diagnose {shlex.quote(trace_id[:12])}{common.db_flag(db)}"
            out.write(f"   next: {out.style(escape_controls(command), fg='cyan')}")
    if more := found.total - len(found.problems):
        out.say(f"--json has the other {more:,}.", dim=True)
    if found.problems and found.unchecked_older_chats:
        older = count(found.unchecked_older_chats, "older chat")
        out.say(
            f"It did not check {older}. To learn when a problem began, give an earlier --since.",
            dim=True,
        )
    return None


def _facts(one: problems.Problem, zone: tzinfo, may_be_older: bool) -> list[tuple[str, str]]:
    first, size = one.first_seen, math.ceil(len(one.trend) / _MAX_IN_A_TREND)
    wasted = [f"about {dollars(one.cost_usd, one.unpriced_requests)}"] * (one.cost_usd is not None)
    wasted += [duration(one.ms)] * bool(one.ms)
    before = (
        "" if one.requests_before is None else f"; {one.requests_before:,} in the period before"
    )
    trend = (
        sum(point.requests for point in one.trend[at : at + size])
        for at in range(0, len(one.trend), size)
    )
    setup = (f"prompt {first.prompt_version}" if first.prompt_version else None, first.model)
    facts = {
        "wasted": " and ".join(wasted),
        "seen in": f"{count(one.requests, 'request')} of {count(one.sessions, 'session')}{before}",
        "trend": " ".join(map(str, trend)),
        "first seen": ", ".join(
            filter(None, (clock(first.ts, zone)[:16] + " or earlier" * may_be_older, *setup))
        ),
        "what to do": one.advice,
    }
    return [(name, value) for name, value in facts.items() if value]


@click.command()
@common.by_option(help="What to give a row for, in place of each day.")
@click.option(
    "--every",
    type=click.Choice(get_args(buckets.Size)),
    default="day",
    show_default=True,
    help="A row's time.",
)
@common.since_option
@common.until_option
@common.where_option
@common.db_option
@common.tz_option
@common.json_option
def trends(
    by: Any,
    every: buckets.Size,
    since: str | None,
    until: str | None,
    where: tuple[Condition, ...],
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Show cost, errors, latency and cache hits over time."""
    period = common.period(since, until, where, common.zone_for(tz))
    if by in TIME_UNITS:
        by, every = None, by
    with common.reading(db) as store:
        found = analysis.trends(store, period, by, every)
    out, total = Printer(), found.total
    if as_json:
        return out.json(for_json(found, tz))
    if not total.now.chats:
        return out.say("No chat matches.")
    rows = [[line.key or "(none)", *_cells(line.now)] for line in found.lines]
    rows = rows or [
        [point.key[:16].replace("T", " "), *_cells(point)]
        for point in total.over_time
        if point.chats
    ]
    rows.append(["total", *_cells(total.now)])
    if total.change:
        rows.append(
            [
                "change",
                *(
                    words.change(name, total.change[name]) if name in total.change else "-"
                    for name in _TITLES
                ),
            ]
        )
    out.table([f"~{by or found.bucket}", *_TITLES.values()], rows)
    if found.more:
        out.say(f"The total includes {found.more:,} more, which `usage --by {by}` lists.", dim=True)
    against = " The change is against the period before." * bool(total.change)
    return out.say(
        f"Latency and errors are those of chats. Times are in {period.zone}.{against}", dim=True
    )


def _cells(of: analysis.Measures) -> list[str]:
    errors, hits = (
        "-" if rate is None else words.percent(rate) for rate in (of.error_rate, of.cache_hit_rate)
    )
    return [
        dollars(of.cost_usd, of.unpriced_calls),
        number(of.llm_calls),
        errors,
        duration(of.median_ms),
        duration(of.p95_ms),
        hits,
    ]
