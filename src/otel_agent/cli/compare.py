"""`compare`."""

import click

from otel_agent.analysis.reports import chat_comparison
from otel_agent.analysis.words import count, dollars, duration
from otel_agent.cli.common import db_option, json_option, reading
from otel_agent.cli.terminal import Printer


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
        found = chat_comparison.compare(
            store, chat_comparison.find(store, a), chat_comparison.find(store, b)
        )
    out, first = Printer(), found.first_difference
    if as_json:
        return out.json(found)
    for letter, chat in (("A", found.a), ("B", found.b)):
        used = (
            f"{dollars(chat.cost_usd, chat.unpriced_calls)}, {count(chat.tool_calls, 'tool call')}"
        )
        out.say(
            f"{chat.user_message or '(no text)'} ({used}, {duration(chat.latency_ms)})",
            f"{letter}: ",
            bold=True,
        )
        if not chat.has_text or chat.steps_left_out:
            out.say(
                "A part of it could not be compared, since it is too long or its text is not stored.",
                "   ",
            )
    rows = [
        [
            str(number),
            "=" if row.same else ">" if number - 1 == first else "!",
            _cell(row.a),
            _cell(row.b),
        ]
        for number, row in enumerate(found.rows, 1)
    ]
    out.table(["#", " ", "~A", "~B"], rows)
    if first is None:
        return out.say("Nothing that could be compared differs.")
    out.say(f"They first differ at step {first + 1}:", bold=True)
    for letter, side in (("A", found.rows[first].a), ("B", found.rows[first].b)):
        out.say(_cell(side) or "no such step", f"{letter}: ")
    return None


def _cell(side: chat_comparison.Side | None) -> str:
    return (
        f"{side.label}: {side.start}{side.differing}{side.end}".removesuffix(": ") if side else ""
    )
