"""`check`, and the flags for limits that it shares with `run`."""

from collections.abc import Callable
from typing import Any

import click

from otel_agent import settings
from otel_agent.analysis.reports import offences
from otel_agent.analysis.words import count, excerpt
from otel_agent.cli.common import BadInput, db_option, explained, json_option, load_settings, session_argument
from otel_agent.cli.terminal import Printer
from otel_agent.rules.limits import Limits

_LIMITS = {
    "max_cost_usd": ("USD", "The most that a request may cost, with its sub-agents."),
    "max_tokens": ("N", "The most tokens for a request: input, cached and output together."),
    "max_llm_calls": ("N", "The most model calls for a request. Retries count."),
    "max_tool_calls": ("N", "The most tool calls for a request."),
    "max_repeats": ("N", "The longest loop that a request may have."),
    "max_seconds": ("S", "The longest that a request may run."),
    "max_session_cost_usd": ("USD", "The most that a whole session may cost."),
}


warn_only_option = click.option("--warn-only", is_flag=True, default=None, help="At a limit, warn and go on.")


def limit_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for name, (metavar, text) in reversed(_LIMITS.items()):
        command = click.option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)(command)
    return command


@click.command()
@session_argument
@limit_options
@click.option(
    "--fail-on",
    metavar="KIND",
    multiple=True,
    help="A kind of finding, or any; or the status error, limited or interrupted. Repeat it, or use commas.  "
    "[default: any, if no limit is set]",
)
@db_option
@json_option
def check(session: str | None, fail_on: tuple[str, ...], db: str | None, as_json: bool, **flags: str | None) -> None:
    """Judge a recorded session, for CI. Exits 1 if it fails, or is empty."""
    chosen = load_settings(db=db, **flags)
    kinds = {kind.strip().lower().replace("-", "_") for given in fail_on for kind in given.split(",")} - {""}
    for kind in kinds - {*offences.FAIL_ON}:
        raise BadInput(f"--fail-on: {settings.unknown('kind', kind, offences.FAIL_ON)}")
    limits, session_cost = next(iter(chosen.limits), Limits()), chosen.max_session_cost_usd
    kinds = kinds if kinds or chosen.limits or session_cost is not None else {"any"}
    with explained(db) as path:
        judged = offences.check_stored(path, session, limits, session_cost, kinds)
    Printer().json(judged) if as_json else _show(Printer(), judged)
    raise SystemExit(0 if judged.passed else 1)


def _show(out: Printer, judged: offences.Judgement) -> None:
    shown = None
    for offence in judged.offences:
        if offence.request and offence.request != shown:
            trace = f" (trace {offence.trace_id[:12]})" if offence.trace_id else ""
            out.say(f"request {offence.request}: {excerpt(offence.user_message) or '(no text)'}{trace}", bold=True)
        out.say(offence.message, "  " * bool(offence.request), fg="red")
        shown = offence.request
    what = f"Session {judged.session_id}" if judged.requests else "The check"
    outcome = f"passed: {count(judged.requests, 'request')} checked" if judged.passed else "failed"
    out.say(f"{what} {outcome}.", fg="green" if judged.passed else "red")
