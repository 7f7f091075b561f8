"""The `usage` command, which adds up the whole store."""

import csv
import io
import re
from datetime import tzinfo
from typing import Any

import click

from otel_agent.analysis import words
from otel_agent.analysis.selection import PER_CHAT, TIME_UNITS, Condition
from otel_agent.analysis.usage import usage_totals
from otel_agent.analysis.usage.budgets import BudgetUse, most_used
from otel_agent.analysis.usage.usage_totals import Group, ToolGroup, UsageTotals
from otel_agent.analysis.words import dollars, duration, number
from otel_agent.base.controls import escape_controls
from otel_agent.cli.common import (
    BadInput,
    db_option,
    for_json,
    json_option,
    load_settings,
    period,
    reading,
    since_option,
    store_path,
    tests_option,
    tz_option,
    until_option,
    where_option,
    zone_for,
)
from otel_agent.cli.grouping import AGENT_ALIAS, by_option, group_name, marked_title
from otel_agent.cli.receipt import note_unpriced
from otel_agent.cli.terminal import Printer, clipped, one_line, progress

_MAX_SCORE_COLUMNS = 3
_MAX_SCORE_TITLE_WIDTH = 20
# The place before text that a spreadsheet would run as a formula, such as "=1+1". Where lists are
# written with semicolons, a cell starts after one too.
_FORMULA_START = re.compile(r"(^|[;\t\n])(?=[\s\"]*[-=+@\uff0b\uff0d\uff1d\uff20])")


@click.command()
@by_option(default=AGENT_ALIAS, help="What to group by.  [default: agent]")
@since_option
@until_option
@where_option
@tests_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@tz_option
@db_option
@json_option
def usage(
    by: Any,
    since: str | None,
    until: str | None,
    where: tuple[Condition, ...],
    with_tests: bool,
    as_csv: bool,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Add up tokens, cost and scores over all sessions.

    It also shows how much of each budget is used.
    """
    selected = period(since, until, where, zone_for(tz))
    if not with_tests:
        selected = selected.with_tests_apart()
    if as_csv and as_json:
        raise BadInput("Choose one of --csv and --json.")
    budgets = load_settings(db=db).budgets
    with reading(db) as store, progress("Reading chats:") as show_progress:
        totals = usage_totals.usage(store, store_path(db), by, selected, budgets, show_progress)
    out = Printer()
    if as_json:
        out.json(for_json(totals, tz))
        return
    if as_csv:
        _write_csv(totals)
        return
    has_period = bool(since or until)
    if totals.groups:
        _show_groups(out, totals, has_period=has_period)
    else:
        out.say(_nothing_found(by, has_conditions=bool(where), has_period=has_period))
    if totals.budgets:
        _show_budgets(out, totals.budgets)


def _nothing_found(by: str, *, has_conditions: bool, has_period: bool) -> str:
    what = "tool calls" if by == "tool" else "chats"
    if has_conditions:
        what += " that match"
    if has_period:
        what += " in that time"
    return f"There are no {what}."


def _show_groups(out: Printer, totals: UsageTotals, *, has_period: bool) -> None:
    scores = [score.name for score in totals.total.scores[:_MAX_SCORE_COLUMNS]]
    titles = [marked_title(totals.by)]
    if totals.by == "tool":
        titles += ["runs", "failed", "time", "chats", "cost", "per chat"]
    else:
        is_by_request = _has_sub_agents(totals) and totals.by not in PER_CHAT
        titles += [
            "chats",
            "calls",
            "tokens",
            "cost",
            "per request" if is_by_request else "per chat",
        ]
    titles += [clipped(one_line(name), _MAX_SCORE_TITLE_WIDTH) for name in scores]
    rows = [_row(group_name(totals.by, group.key), group, scores) for group in totals.groups]
    rows.append(_row("all chats" if totals.by == "tool" else "total", totals.total, scores))
    out.table(titles, rows, has_total=True)
    _show_footnotes(out, totals, has_period=has_period)


def _has_sub_agents(totals: UsageTotals) -> bool:
    return totals.total.requests not in (None, totals.total.chats)


def _row(name: str, group: Group, scores: list[str]) -> list[str]:
    row = [name]
    if isinstance(group, ToolGroup):
        time = duration(group.tool_ms)
        if group.inferred_tools and group.tool_ms is not None:
            time = f"~{time}"
        if not group.tool_calls:
            time = "-"
        row += [number(group.tool_calls), number(group.failures), time, number(group.chats)]
    else:
        row += [number(group.chats), number(group.llm_calls), number(group.total_tokens)]
    row += [dollars(group.cost_usd, group.unpriced_calls), dollars(group.mean_cost_usd)]
    means = {score.name: f"{words.score(score.mean)} ({score.count:,})" for score in group.scores}
    row += [means.get(score, "-") for score in scores]
    return row


def _show_footnotes(out: Printer, totals: UsageTotals, *, has_period: bool) -> None:
    total = totals.total
    if _has_sub_agents(totals):
        requests = words.count(total.requests or 0, "request")
        out.say(
            f"These chats are {requests} with sub-agents. The total's mean is per request.",
            dim=True,
        )
    if totals.tests and totals.by != "tool":
        cost = dollars(totals.tests.cost_usd, totals.tests.unpriced_calls)
        chats = words.count(totals.tests.chats, "chat")
        note = f"Of the total, tests cost {cost}: {chats} of scenarios, replays and reruns."
        out.say(note, dim=True)
    if total.scores:
        note = "A score is a mean, with the number of rated traces in brackets."
        if len(total.scores) > _MAX_SCORE_COLUMNS:
            note += " --json and --csv have the other scores."
        out.say(note, dim=True)
    if totals.judge_cost_usd:
        cost = dollars(totals.judge_cost_usd, totals.unpriced_verdicts)
        out.say(f"Judging them cost {cost} more.", dim=True)
    if total.cost_usd is not None:
        note_unpriced(out, total.unpriced_calls)
    if totals.by in TIME_UNITS or has_period:
        out.say(f"Days and times are in {totals.tz}.", dim=True)
    if totals.by == "tool":
        note = "A tool's cost is that of its definition and its results, in all the stored prompts."
        note += " Its mean is over all chats."
        out.say(note, dim=True)


def _show_budgets(out: Printer, budgets: list[BudgetUse]) -> None:
    shown, left_out = most_used(budgets)
    rows = []
    for use in shown:
        spent = dollars(use.cost_usd, use.unpriced_calls)
        rows.append([use.title, spent, dollars(use.max_cost_usd), words.whole_percent(use.share)])
    out.write()
    out.table(["~budget", "spent", "of", "used"], rows)
    if left_out:
        out.say(f"And {left_out:,} more, which --json lists.", dim=True)
    estimated_calls = sum(use.estimated_calls for use in shown)
    if estimated_calls:
        calls = words.count(estimated_calls, "call")
        out.say(f"That includes estimates, for {calls} of unknown cost.", dim=True)


def _write_csv(totals: UsageTotals) -> None:
    """Print a row of CSV for each group, with an empty cell for what is unknown.

    There is no row for the total, which a spreadsheet would add in again.
    """
    fields = [name for name in totals.total.__struct_fields__ if name not in ("key", "scores")]
    scores = [score.name for score in totals.total.scores]
    titles = [totals.by, *fields]
    for name in scores:
        titles += [f"score:{name}", f"rated:{name}"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, titles))
    for group in totals.groups:
        writer.writerow(map(_csv_cell, _csv_row(group, fields, scores)))
    click.echo(text.getvalue().encode(), nl=False)


def _csv_row(group: Group, fields: list[str], scores: list[str]) -> list[object]:
    row: list[object] = [group.key]
    row += [getattr(group, name) for name in fields]
    by_name = {score.name: score for score in group.scores}
    for name in scores:
        if name in by_name:
            row += [by_name[name].mean, by_name[name].count]
        else:
            row += [None, 0]
    return row


def _csv_cell(value: object) -> object:
    """Return a value in a form that a spreadsheet reads correctly, and does not run."""
    if isinstance(value, float):
        return f"{value:.12f}".rstrip("0").rstrip(".")
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, str):
        return _FORMULA_START.sub(r"\g<0>'", escape_controls(value))
    return value
