"""The `context` command, which lists the messages that a model saw."""

import click

from otel_agent.analysis.reports import context as contexts
from otel_agent.analysis.session.tree import load
from otel_agent.analysis.words import count, dollars, number, size
from otel_agent.cli.common import (
    db_option,
    json_option,
    reading,
    session_argument,
)
from otel_agent.cli.terminal import Printer


@click.command()
@session_argument
@click.option(
    "--filter",
    "only",
    type=click.Choice(contexts.FILTERS),
    help="Only one role, or those over 1,000 characters.",
)
@click.option(
    "--call", metavar="CALL", help="At this call: its number or its span id.  [default: the last]"
)
@db_option
@json_option
def context(
    session: str | None,
    only: contexts.Filter | None,
    call: str | None,
    db: str | None,
    as_json: bool,
) -> None:
    """List the messages as the model last saw them. With --json they come whole."""
    with reading(db) as store:
        loaded = load(store, session)
        record = loaded.call(call) if call else None
        seen = contexts.context(loaded, record, only)
    out = Printer()
    if as_json:
        out.json(seen)
    elif seen.total_messages:
        _show_heading(out, seen)
        _show_messages(out, seen.messages, only)
        _show_definitions(out, seen.tool_definitions)
    elif seen.call:
        out.say(f"Call {seen.call} of session {seen.session_id} has no stored messages.")
    else:
        out.say(f"Session {seen.session_id} has no stored messages.")


def _show_heading(out: Printer, seen: contexts.Seen) -> None:
    place = "last chat (its calls were not recorded)"
    if seen.call:
        place = f"call {seen.call} to {seen.model}"
    out.say(f"Session {seen.session_id}, {place}", bold=True)
    sizes = f"{count(seen.total_messages, 'message')}, {count(seen.total_size, 'character')}"
    if seen.input_tokens is not None:
        sizes += f", {number(seen.input_tokens)} input tokens"
    out.say(sizes)


def _show_messages(
    out: Printer, messages: list[contexts.SeenMessage], only: contexts.Filter | None
) -> None:
    """Print a row for each message that passed the filter. Large ones show what was resent."""
    if not messages:
        if only == "large":
            out.say("None is over 1,000 characters.")
        else:
            out.say(f"None has the role {only}.")
        return
    has_tokens = any(message.tokens is not None for message in messages)
    titles = ["#", "<role", "~tool", "size"]
    if has_tokens:
        titles += ["tokens", "cost"]
    if only == "large":
        titles.append("resent")
    rows = []
    for message in messages:
        row = [str(message.position), message.role, message.name or "", number(message.size)]
        if has_tokens:
            row += [number(message.tokens), dollars(message.cost_usd)]
        if only == "large":
            row.append(number(message.resent))
        rows.append([*row, _content(message)])
    out.write()
    out.table([*titles, "~content"], rows)
    if has_tokens:
        out.say("A cost is that of all the times that the session sent the message.", dim=True)


def _show_definitions(out: Printer, definitions: list[contexts.SeenMessage]) -> None:
    if not definitions:
        return
    rows = [
        [tool.name or "", number(tool.size), number(tool.tokens), dollars(tool.cost_usd)]
        for tool in definitions
    ]
    out.write()
    out.table(["~tool definition", "size", "tokens", "cost"], rows)


def _content(message: contexts.SeenMessage) -> str:
    """Return a message's text, after a label such as [image/png, 2 kB] for each attachment."""
    labels = ""
    for attachment in message.attachments:
        label = attachment.media_type or attachment.kind
        if attachment.bytes:
            label += f", {size(attachment.bytes)}"
        labels += f"[{label}] "
    return (labels + message.content) or "(empty)"
