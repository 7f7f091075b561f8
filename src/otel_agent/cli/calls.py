"""The `calls` command, which shows what went to the model and what came back."""

import click

from otel_agent.analysis.reports import call_list
from otel_agent.analysis.reports.call_list import CallSummary
from otel_agent.analysis.session.tree import Session, load, load_for_call
from otel_agent.analysis.words import count, dollars, duration, number
from otel_agent.base.controls import escape_controls
from otel_agent.cli.common import (
    BadInput,
    db_option,
    json_option,
    reading,
    session_argument,
)
from otel_agent.cli.terminal import Printer

_NOT_STORED = "was recorded without its text (OTEL_AGENT_CONTENT=0, or by another library)"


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

    CALL is its number in the list, the start of its span id, or its response's id.
    It can stand without SESSION.
    """
    out = Printer()
    with reading(db) as store:
        if session and not call:  # a lone argument may name a session or a call
            loaded, named_call = load_for_call(store, session)
        else:
            loaded = load(store, session)
            named_call = loaded.call(call) if call else None
        records = [named_call] if named_call else loaded.calls
        if part and (len(records) != 1 or as_json):
            example = f"otel-agent calls {loaded.handle} 1 --part {part}"
            raise BadInput(f"--part takes one call and no --json, as in: {example}")
        if as_json:
            listed = [call_list.as_json(loaded, record, with_bodies=raw) for record in records]
            out.json({"session_id": loaded.id, "calls": listed})
        elif not records:
            out.say(
                f"Session {loaded.id} has no recorded calls. "
                "RA-H records only chats and their tools."
            )
        elif raw or part:
            for record in records:
                bodies = call_list.bodies(loaded, record)
                _show_bodies(out, bodies, only=part, is_only_call=len(records) == 1)
        elif named_call:
            _show_call(out, call_list.describe(loaded, named_call))
        else:
            _show_calls(out, loaded)


def _show_bodies(
    out: Printer, call: call_list.Bodies, *, only: str | None, is_only_call: bool
) -> None:
    """Print both bodies of a call under headings, or `only` one of them with nothing added."""
    name = f"Call {call.number}"
    if is_only_call and call.parts["request"] is None:
        raise BadInput(f"{name} {_NOT_STORED}.")
    if call.cut:
        click.echo(f"{name} had a body over the limit, and only its start is stored.", err=True)
    if only:
        _write_body(out, call.parts[only], newline=out.is_terminal)
        return
    for part, body in call.parts.items():
        size = "not stored" if body is None else count(len(body), "byte")
        out.write(out.style(f"--- {name}, {part}: {size}", bold=True))
        _write_body(out, body, newline=True)


def _write_body(out: Printer, body: bytes | None, *, newline: bool) -> None:
    """Write a body's exact bytes to a pipe, or its text, made safe, to a terminal."""
    if body is None:
        return
    if out.is_terminal:
        click.echo(escape_controls(body.decode(errors="backslashreplace")), nl=newline)
    else:
        click.echo(body, nl=newline)


def _show_calls(out: Printer, session: Session) -> None:
    """Print a row for each call. Cache writes get a column only if there are any."""
    summaries = [call_list.describe(session, record) for record in session.calls]
    has_cache_writes = any(call.cache_write_tokens for call in summaries)
    titles = ["#", "input", "cached"]
    if has_cache_writes:
        titles.append("written")
    titles += ["output", "cost", "latency", "~result"]
    rows = []
    for call in summaries:
        row = [str(call.call), number(call.input_tokens), number(call.cache_read_tokens)]
        if has_cache_writes:
            row.append(number(call.cache_write_tokens))
        row += [
            number(call.output_tokens),
            dollars(call.cost_usd),
            duration(call.latency_ms),
            _result(call),
        ]
        rows.append(row)
    out.say(f"Session {session.id}: {count(len(rows), 'call')}", bold=True)
    out.table(titles, rows, headings=_headings(summaries))


def _headings(summaries: list[CallSummary]) -> dict[int, str]:
    """Return a heading for each row at which the request or the model changes, by its index."""
    headings = {}
    previous = None
    models = _answering_models(summaries)
    for index, call in enumerate(summaries):
        heading = (
            f"Request {call.request or 'unknown'}: "
            f"asked for {call.request_model}, got {models[index]}"
        )
        if heading != previous:
            headings[index] = heading
        previous = heading
    return headings


def _answering_models(summaries: list[CallSummary]) -> list[str]:
    """Return the model that answered each call.

    A failed attempt names no model. It takes that of the next answer, to stand with its retry.
    """
    next_answer: dict[str | None, str] = {}  # by the model that was asked for
    models = []
    for call in reversed(summaries):
        if call.response_model:
            next_answer[call.request_model] = call.response_model
        models.append(next_answer.get(call.request_model, "no name"))
    models.reverse()
    return models


def _result(call: CallSummary) -> str:
    """Say how a call ended: with an error, by asking for tools, or for its finish reason."""
    if call.outcome != "completed":
        result = f"{call.outcome} {call.error or ''}"
    else:
        result = ", ".join(call.tools) or call.finish_reason or "completed"
    if call.attempt and call.attempt > 1:
        return f"attempt {call.attempt}: {result}"
    return result


def _show_call(out: Printer, call: CallSummary) -> None:
    out.say(f"Call {call.call}, for request {call.request or 'unknown'}", bold=True)
    first_token = None
    if call.first_token_latency_ms:
        first_token = duration(call.first_token_latency_ms)
    facts = {
        "start": call.ts,
        "provider": call.provider,
        "requested model": call.request_model,
        "resolved model": call.response_model,
        "input tokens": number(call.input_tokens),
        "cache read tokens": number(call.cache_read_tokens),
        "cache write tokens": number(call.cache_write_tokens),
        "output tokens": number(call.output_tokens),
        "reasoning tokens": number(call.reasoning_tokens),
        "cost": dollars(call.cost_usd),
        "latency": duration(call.latency_ms),
        "first token": first_token,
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
    out.facts([(name, str(value)) for name, value in facts.items() if value], indent="  ")
