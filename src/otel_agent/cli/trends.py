"""The `trends` command, which shows cost, errors, latency and cache hits over time."""

from datetime import tzinfo
from typing import Any, get_args

import click

from otel_agent.analysis import words
from otel_agent.analysis.profile import periods
from otel_agent.analysis.selection import PER_CHAT, TIME_UNITS, Condition
from otel_agent.analysis.usage import buckets
from otel_agent.analysis.usage import trends as analysis
from otel_agent.analysis.words import dollars, duration, number
from otel_agent.cli import common
from otel_agent.cli.grouping import by_option, column_title, group_name, marked_title
from otel_agent.cli.terminal import Printer, progress

# The title of each measure's column.
_TITLES = {
    "cost_usd": "cost",
    "llm_calls": "calls",
    "error_rate": "errors",
    "median_ms": "median",
    "p95_ms": "p95",
    "cache_hit_rate": "cache hit",
}


@click.command()
@by_option(help="What to give a row for, in place of each day.")
@click.option(
    "--every",
    type=click.Choice(get_args(buckets.Size)),
    default="day",
    show_default=True,
    help="A row's time, unless --by is given.",
)
@common.since_option
@common.until_option
@common.where_option
@common.tests_option
@common.db_option
@common.tz_option
@common.json_option
def trends(
    by: Any,
    every: buckets.Size,
    since: str | None,
    until: str | None,
    where: tuple[Condition, ...],
    with_tests: bool,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Show cost, errors, latency and cache hits over time."""
    period = common.period(since, until, where, common.zone_for(tz))
    if not with_tests:
        period = period.without_tests()
    if by in TIME_UNITS:  # `--by month` means `--every month`
        every = by
        by = None
    with common.reading(db) as store:
        found = analysis.trends(store, period, split=by, size=every)
        if by == "tool":
            with (
                progress("Reading chats:") as show_progress,
                periods.opened(store, common.store_path(db), progress=show_progress) as reader,
            ):
                analysis.add_tool_costs(found, period, reader)
    out = Printer()
    if as_json:
        out.json(common.for_json(found, tz))
    elif found.total.now.chats:
        _show_trends(out, found, by, period.zone)
    else:
        out.say("No chat matches.")
    if found.tests_left_out and not as_json:
        common.note_tests_left_out(out, found.tests_left_out)


def _show_trends(out: Printer, found: analysis.Trends, by: str | None, zone: tzinfo) -> None:
    title = column_title(by or found.bucket)
    out.table([marked_title(by or found.bucket), *_TITLES.values()], _rows(found))
    if found.more:
        note = f"The total includes {found.more:,} more, which `usage --by {title}` lists."
        out.say(note, dim=True)
    unit = "chats" if by in PER_CHAT else "requests"
    note = f"Latency and errors are those of {unit}. Times are in {zone}."
    if by == "tool":
        note += " A tool's cost is its own, and its other figures are those of its chats."
    if found.total.change:
        note += " The change is against the period before."
    out.say(note, dim=True)


def _rows(found: analysis.Trends) -> list[list[str]]:
    """Return a row for each group or else for each time with chats, then the total and change."""
    total = found.total
    rows = []
    if found.lines:
        for line in found.lines:
            rows.append([line.key or "(none)", *_cells(line.now)])
    else:
        for point in total.over_time:
            if point.chats:
                rows.append([group_name(found.bucket, point.key), *_cells(point)])
    rows.append(["total", *_cells(total.now)])
    if total.change:
        rows.append(["change", *[_change(total, measure) for measure in _TITLES]])
    return rows


def _cells(measures: analysis.Measures) -> list[str]:
    return [
        dollars(measures.cost_usd, measures.unpriced_calls),
        number(measures.llm_calls),
        _rate(measures.error_rate),
        duration(measures.median_ms),
        duration(measures.p95_ms),
        _rate(measures.cache_hit_rate),
    ]


def _rate(rate: float | None) -> str:
    if rate is None:
        return "-"
    return words.percent(rate)


def _change(line: analysis.Line, measure: str) -> str:
    if measure not in line.change:
        return "-"
    return words.change(measure, line.change[measure])
