"""`usage`: totals over the whole store."""

import csv
import io
import re
from datetime import tzinfo
from typing import Any

import click

from otel_agent.analysis import words
from otel_agent.analysis.selection import TIME_UNITS, Condition
from otel_agent.analysis.usage import usage_totals as analysis
from otel_agent.analysis.usage.budgets import BudgetUse, most_used
from otel_agent.analysis.words import dollars, duration, number
from otel_agent.base.controls import escape_controls
from otel_agent.cli.common import (
    BadInput,
    by_option,
    db_option,
    for_json,
    json_option,
    load_settings,
    period,
    reading,
    since_option,
    tz_option,
    until_option,
    where_option,
    zone_for,
)
from otel_agent.cli.report import note_unpriced
from otel_agent.cli.terminal import Printer, clipped, one_line

_MAX_SCORES = 3
_FORMULA = re.compile(r"(^|[;\t\n])(?=[\s\"]*[-=+@\uff0b\uff0d\uff1d\uff20])")


@click.command()
@by_option(default="helper", help="What to group by.")
@since_option
@until_option
@where_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@tz_option
@db_option
@json_option
def usage(
    by: Any,
    since: str | None,
    until: str | None,
    where: tuple[Condition, ...],
    as_csv: bool,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Add up tokens, cost and scores over all sessions.

    It also shows how much of each budget is used.
    """
    zone = zone_for(tz)
    chosen = period(since, until, where, zone)
    if as_csv and as_json:
        raise BadInput("Choose one of --csv and --json.")
    with reading(db) as store:
        found = analysis.usage(store, by, chosen, load_settings(db=db).budgets)
    out = Printer()
    if as_json:
        return out.json(for_json(found, tz))
    if as_csv:
        return _write_csv(found)
    if found.groups:
        _show_groups(out, found, has_period=bool(since or until))
    else:
        what = "tool calls" if by == "tool" else "chats"
        out.say(
            f"There are no {what}{' that match' * bool(where)}{' in that time' * bool(since or until)}."
        )
    if found.budgets:
        _show_budgets(out, found.budgets)
    return None


def _show_groups(out: Printer, found: analysis.UsageTotals, *, has_period: bool) -> None:
    by = found.by
    titles = ("runs", "failed", "time", "chats") if by == "tool" else ("chats", "calls", "tokens")
    scores = [score.name for score in found.total.scores[:_MAX_SCORES]]
    rows = [
        [group.key or "(none)", *_cells(group), *_score_cells(group, scores)]
        for group in found.groups
    ]
    columns = [f"~{one_line(by)}", *titles, "their cost" if by == "tool" else "cost", "per chat"]
    columns += [clipped(one_line(name), 20) for name in scores]
    out.table(
        columns,
        [*rows, ["total", *_cells(found.total), *_score_cells(found.total, scores)]],
        has_total=True,
    )
    if scores:
        more = " --json and --csv have the other scores." * (len(found.total.scores) > len(scores))
        out.say(f"A score is a mean, with the number of rated traces in brackets.{more}", dim=True)
    if found.judge_cost_usd:
        out.say(
            f"Judging them cost {dollars(found.judge_cost_usd, found.unpriced_verdicts)} more.",
            dim=True,
        )
    note_unpriced(out, found.total.unpriced_calls if found.total.cost_usd is not None else 0)
    if by in TIME_UNITS or has_period:
        out.say(f"Days and times are in {found.tz}.", dim=True)
    if by == "tool":
        out.say(
            "A chat counts for each tool that it used. The total is that of all chats.", dim=True
        )


def _show_budgets(out: Printer, budgets: list[BudgetUse]) -> None:
    shown, more = most_used(budgets)
    rows = []
    for use in shown:
        spent = dollars(use.cost_usd, use.unpriced_calls)
        rows.append([use.title, spent, dollars(use.max_cost_usd), words.whole_percent(use.share)])
    out.write()
    out.table(["~budget", "spent", "of", "used"], rows)
    if more:
        out.say(f"And {more:,} more, which --json lists.", dim=True)
    if estimated := sum(use.estimated_calls for use in shown):
        out.say(
            f"That includes estimates, for {words.count(estimated, 'call')} of unknown cost.",
            dim=True,
        )


def _cells(group: analysis.Group) -> list[str]:
    money = [dollars(group.cost_usd, group.unpriced_calls), dollars(group.mean_cost_usd)]
    if isinstance(group, analysis.ToolGroup):
        time = "~" * (group.inferred_tools and group.tool_ms is not None) + duration(group.tool_ms)
        return [number(group.tool_calls), number(group.failures), time, number(group.chats), *money]
    return [*map(number, (group.chats, group.llm_calls, group.total_tokens)), *money]


def _score_cells(group: analysis.Group, names: list[str]) -> list[str]:
    known = {one.name: f"{words.score(one.mean)} ({one.count:,})" for one in group.scores}
    return [known.get(name, "-") for name in names]


def _write_csv(found: analysis.UsageTotals) -> None:
    """Unknown is an empty cell. There is no row for the total, which a spreadsheet would add in again."""
    writer = csv.writer(text := io.StringIO())
    fields, scores = (
        [name for name in found.total.__struct_fields__ if name != "scores"],
        found.total.scores,
    )
    titles = [f"{part}:{score.name}" for score in scores for part in ("score", "rated")]
    writer.writerow(map(_csv_cell, [found.by, *fields[1:], *titles]))
    for group in found.groups:
        known = {one.name: (one.mean, one.count) for one in group.scores}
        means = (cell for score in scores for cell in known.get(score.name, (None, 0)))
        writer.writerow(map(_csv_cell, [*(getattr(group, name) for name in fields), *means]))
    click.echo(text.getvalue().encode(), nl=False)


def _csv_cell(value: Any) -> object:
    if isinstance(value, float):
        return f"{value:.12f}".rstrip("0").rstrip(".")
    if not isinstance(value, str):
        return int(value) if isinstance(value, bool) else value
    # A spreadsheet runs a cell that starts so. Where lists are written with semicolons, a cell starts after one too.
    return _FORMULA.sub(r"\g<0>'", escape_controls(value))
