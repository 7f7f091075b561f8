"""The `compare` command, which shows where two chats first differ."""

import click

from otel_agent.analysis.reports import chat_comparison
from otel_agent.analysis.words import count, dollars, duration
from otel_agent.cli.common import (
    db_option,
    json_option,
    reading,
)
from otel_agent.cli.terminal import Printer, folded_row


@click.command()
@click.argument("a")
@click.argument("b")
@db_option
@json_option
def compare(a: str, b: str, db: str | None, as_json: bool) -> None:
    """Line up the steps of two chats, and show where they first differ.

    Give each chat's number, or the start of its trace id.
    """
    with reading(db) as store:
        chat_a = chat_comparison.find(store, a)
        chat_b = chat_comparison.find(store, b)
        comparison = chat_comparison.compare(store, chat_a, chat_b)
    out = Printer()
    if as_json:
        out.json(comparison)
        return
    _show_chat(out, "A", comparison.a)
    _show_chat(out, "B", comparison.b)
    _show_endings(out, comparison)
    _show_steps(out, comparison)
    _show_first_difference(out, comparison)


def _show_chat(out: Printer, letter: str, chat: chat_comparison.Compared) -> None:
    cost = dollars(chat.cost_usd, chat.unpriced_calls)
    figures = f"{cost}, {count(chat.tool_calls, 'tool call')}, {duration(chat.latency_ms)}"
    out.say(f"{chat.user_message or '(no text)'} ({figures})", first=f"{letter}: ", bold=True)
    if not chat.has_text or chat.steps_left_out:
        out.say(
            "A part of it could not be compared, since it is too long or its text is not stored.",
            first="   ",
        )


def _show_endings(out: Printer, comparison: chat_comparison.ChatComparison) -> None:
    """Print both answers, and both errors if there is one."""
    a, b = comparison.a, comparison.b
    rows = [folded_row("answer", a.answer, b.answer)]
    if a.error or b.error:
        rows.append(folded_row("error", a.error, b.error))
    out.write()
    out.side_by_side(["A", "B"], rows)
    if a.answer or b.answer:
        out.say("The answers are the same." if comparison.same_answer else "The answers differ.")
    out.write()


def _show_steps(out: Printer, comparison: chat_comparison.ChatComparison) -> None:
    """Print the steps side by side. The first difference is marked >, and later ones !."""
    rows = []
    for index, row in enumerate(comparison.rows):
        if row.same:
            mark = "="
        elif index == comparison.first_difference:
            mark = ">"
        else:
            mark = "!"
        rows.append([str(index + 1), mark, _step_text(row.a), _step_text(row.b)])
    out.table(["#", " ", "~A", "~B"], rows)


def _show_first_difference(out: Printer, comparison: chat_comparison.ChatComparison) -> None:
    index = comparison.first_difference
    if index is None:
        out.say("Nothing that could be compared differs.")
        return
    row = comparison.rows[index]
    out.say(f"They first differ at step {index + 1}:", bold=True)
    out.say(_step_text(row.a) or "no such step", first="A: ")
    out.say(_step_text(row.b) or "no such step", first="B: ")


def _step_text(side: chat_comparison.Side | None) -> str:
    if side is None:
        return ""
    return f"{side.label}: {side.start}{side.differing}{side.end}".removesuffix(": ")
