"""The receipt: a table of what each request cost, which `report`, `run` and tests print."""

from otel_agent.analysis.reports.report import Figures, ReceiptRow, Report
from otel_agent.analysis.words import count, dollars, duration, number
from otel_agent.cli.terminal import Printer

_FIGURE_TITLES = ["cost", "tools", "time", "model", "in tools"]


def show_receipt(out: Printer, requests: list[ReceiptRow], whole: Report) -> None:
    """Print a row for each request, and the report's total.

    `requests` may be only the costliest of the report's. One row then counts the others.
    """
    rows = [[str(row.request), _message_cell(row), *_figure_cells(row)] for row in requests]
    left_out = len(whole.chats) - len(requests)
    if left_out:
        blanks = [""] * len(_FIGURE_TITLES)
        rows.append(["", f"and {left_out:,} cheaper", *blanks])
    rows.append(["", "total", *_figure_cells(whole.total)])
    out.table(["#", "~message", *_FIGURE_TITLES], rows, has_total=True)
    _show_footnotes(out, whole)


def _message_cell(row: ReceiptRow) -> str:
    message = row.user_message or "(no text)"
    if row.status == "ok":
        return message
    return f"[{row.status}] {message}"


def _figure_cells(figures: Figures) -> list[str]:
    tool_time = duration(figures.tool_ms)
    if figures.inferred_tools:
        tool_time = f"~{tool_time}"
    return [
        dollars(figures.cost_usd, figures.unpriced_calls),
        number(figures.tool_calls),
        duration(figures.task_ms),
        duration(figures.ai_ms),
        tool_time,
    ]


def _show_footnotes(out: Printer, whole: Report) -> None:
    if whole.total.cost_usd is not None:
        note_unpriced(out, whole.total.unpriced_calls)
    if whole.total.inferred_tools:
        out.say(
            "~ Not measured: the gap between the model's reply and the tool's result.", dim=True
        )
    if whole.replayed_calls:
        out.say(f"Replayed, and so free: {count(whole.replayed_calls, 'call')}.", dim=True)
    if whole.tool_calls_outside_chats:
        tool_calls = count(whole.tool_calls_outside_chats, "tool call")
        out.say(f"Left out: {tool_calls} outside any chat.", dim=True)


def note_unpriced(out: Printer, calls: int) -> None:
    """Explain the + after a cost that leaves out calls, if there are any."""
    if calls:
        out.say(f"+ The cost of {count(calls, 'call')} is unknown or incomplete.", dim=True)
