"""`calls` and `context`: what went to the model, and what came back."""

import click

from otel_agent.analysis.reports import call_list as described
from otel_agent.analysis.reports import context as contexts
from otel_agent.analysis.session.tree import Session, load, load_for_call
from otel_agent.analysis.words import count, dollars, duration, number, size
from otel_agent.base.controls import escape_controls
from otel_agent.cli.common import BadInput, db_option, json_option, reading, session_argument
from otel_agent.cli.terminal import Printer

_NOT_STORED = "was recorded without its text (OTEL_AGENT_CONTENT=0, or by another library)"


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
        seen = contexts.context(loaded, loaded.call(call) if call else None, only)
    out = Printer()
    if as_json:
        return out.json(seen)
    if not seen.total_messages:
        subject = f"Call {seen.call} of session" if seen.call else "Session"
        return out.say(f"{subject} {seen.session_id} has no stored messages.")
    place = (
        f"call {seen.call} to {seen.model}"
        if seen.call
        else "last chat (its calls were not recorded)"
    )
    out.say(f"Session {seen.session_id}, {place}", bold=True)
    tokens = f", {number(seen.input_tokens)} input tokens" if seen.input_tokens is not None else ""
    out.say(
        f"{count(seen.total_messages, 'message')}, {count(seen.total_size, 'character')}{tokens}"
    )
    if not seen.messages:
        return out.say(
            "None is over 1,000 characters." if only == "large" else f"None has the role {only}."
        )
    rows = []
    for one in seen.messages:
        sizes = [one.size, one.resent] if only == "large" else [one.size]
        files = [
            f"[{a.media_type or a.kind}{f', {size(a.bytes)}' if a.bytes else ''}] "
            for a in one.attachments
        ]
        content = "".join(files) + one.content or "(empty)"
        rows.append([str(one.position), one.role, one.name or "", *map(number, sizes), content])
    out.write()
    return out.table(
        ["#", "<role", "~tool", "size", *["resent"] * (only == "large"), "~content"], rows
    )


@click.command()
@session_argument
@click.argument("call", required=False)
@click.option("--raw", is_flag=True, help="Print the request and response bodies.")
@click.option(
    "--part", type=click.Choice(["request", "response"]), help="Print just that body of one call."
)
@db_option
@json_option
def calls(
    session: str | None,
    call: str | None,
    raw: bool,
    part: str | None,
    db: str | None,
    as_json: bool,
) -> None:
    """List a session's calls, or show one.

    CALL is its number in the list, the start of its span id, or its response's id. It can stand without SESSION.
    """
    out = Printer()
    with reading(db) as store:
        loaded, one = (
            load_for_call(store, session) if session and not call else (load(store, session), None)
        )
        one = loaded.call(call) if call else one
        chosen = [one] if one else loaded.calls
        if part and (len(chosen) != 1 or as_json):
            example = f"otel-agent calls {loaded.handle} 1 --part {part}"
            raise BadInput(f"--part takes one call and no --json, as in: {example}")
        if as_json:
            return out.json(
                {
                    "session_id": loaded.id,
                    "calls": [described.as_json(loaded, one, raw) for one in chosen],
                }
            )
        if not chosen:
            return out.say(
                f"Session {loaded.id} has no recorded calls. RA-H records only chats and their tools."
            )
        if raw or part:
            for record in chosen:
                _show_bodies(out, described.bodies(loaded, record), part, len(chosen) == 1)
            return None
        rows = [described.describe(loaded, record) for record in chosen]
    return _show_call(out, rows[0]) if one else _show_calls(out, loaded, rows)


def _show_bodies(out: Printer, call: described.Bodies, only: str | None, is_alone: bool) -> None:
    name = f"Call {call.number}"
    if is_alone and call.parts["request"] is None:
        raise BadInput(f"{name} {_NOT_STORED}.")
    if call.cut:
        click.echo(f"{name} had a body over the limit, and only its start is stored.", err=True)
    for part, body in call.parts.items():
        if only is None:
            size = "not stored" if body is None else count(len(body), "byte")
            out.write(out.style(f"--- {name}, {part}: {size}", bold=True))
        if only in (None, part) and body is not None:
            shown = (
                escape_controls(body.decode(errors="backslashreplace")) if out.is_terminal else body
            )
            click.echo(shown, nl=out.is_terminal or only is None)


def _show_calls(out: Printer, session: Session, rows: list[described.CallSummary]) -> None:
    out.say(f"Session {session.id}: {count(len(rows), 'call')}", bold=True)
    written = {"written": "cache_write"} if any(row.cache_write_tokens for row in rows) else {}
    parts = {"input": "input", "cached": "cache_read", **written, "output": "output"}
    headings: dict[int, str] = {}
    served: dict[str | None, str | None] = {}
    last = None
    for index, row in reversed(
        list(enumerate(rows))
    ):  # an attempt that failed stands with its retry
        served[row.request_model] = row.response_model or served.get(row.request_model)
        got = served[row.request_model] or "no name"
        name = f"Request {row.request or 'unknown'}: asked for {row.request_model}, got {got}"
        if name == last:
            del headings[index + 1]
        headings[index] = last = name
    cells = []
    for row in rows:
        tokens = (number(getattr(row, f"{part}_tokens")) for part in parts.values())
        cells.append(
            [str(row.call), *tokens, dollars(row.cost_usd), duration(row.latency_ms), _result(row)]
        )
    out.table(["#", *parts, "cost", "latency", "~result"], cells, headings=headings)


def _result(call: described.CallSummary) -> str:
    attempt = f"attempt {call.attempt}: " if (call.attempt or 1) > 1 else ""
    if call.outcome != "completed":
        return f"{attempt}{call.outcome} {call.error or ''}"
    return attempt + (", ".join(call.tools) or call.finish_reason or "completed")


def _show_call(out: Printer, call: described.CallSummary) -> None:
    out.say(f"Call {call.call}, for request {call.request or 'unknown'}", bold=True)
    parts = ("input", "cache_read", "cache_write", "output", "reasoning")
    facts = {
        "start": call.ts,
        "provider": call.provider,
        "requested model": call.request_model,
        "resolved model": call.response_model,
        **{
            f"{part.replace('_', ' ')} tokens": number(getattr(call, f"{part}_tokens"))
            for part in parts
        },
        "cost": dollars(call.cost_usd),
        "latency": duration(call.latency_ms),
        "first token": call.first_token_latency_ms and duration(call.first_token_latency_ms),
        "outcome": call.outcome,
        "HTTP status": call.http_status,
        "attempt": call.attempt,
        "finish reason": call.finish_reason,
        "asks for": ", ".join(call.tools),
        "error": call.error,
        "response id": call.response_id,
        "span id": call.span_id,
        "trace id": call.trace_id,
    }
    out.facts([(name, str(value)) for name, value in facts.items() if value], "  ")
