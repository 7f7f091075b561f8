"""`check`, and the flags for limits that it shares with `run`."""

import contextlib
import time
from collections.abc import Callable
from datetime import tzinfo
from typing import Any

import click

from otel_agent import settings
from otel_agent.analysis import stores
from otel_agent.analysis.reports import violations
from otel_agent.analysis.reports.alerts import Watch
from otel_agent.analysis.selection import Condition
from otel_agent.analysis.words import count, excerpt
from otel_agent.base.errors import StoreError
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explained,
    json_option,
    load_settings,
    period,
    session_argument,
    tz_option,
    where_option,
    zone_for,
)
from otel_agent.cli.terminal import Printer, one_line
from otel_agent.cli.terminal import as_json as json_text
from otel_agent.rules.limits import Limits
from otel_agent.settings import values

_POLL_SECONDS = 1
_LIMITS = {
    "max_cost_usd": ("USD", "The most that a request may cost, with its sub-agents."),
    "max_tokens": ("N", "The most tokens for a request: input, cached and output together."),
    "max_llm_calls": ("N", "The most model calls for a request. Retries count."),
    "max_tool_calls": ("N", "The most tool calls for a request."),
    "max_repeats": ("N", "The longest loop that a request may have."),
    "max_seconds": ("S", "The longest that a request may run."),
    "max_session_cost_usd": ("USD", "The most that a whole session may cost."),
}


warn_only_option = click.option(
    "--warn-only", is_flag=True, default=None, help="At a limit, warn and go on."
)


def limit_options(**own_help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add a flag for each limit. `own_help` is for those that mean something else in this command."""

    def add(command: Callable[..., Any]) -> Callable[..., Any]:
        for name, (metavar, text) in reversed(_LIMITS.items()):
            flag = f"--{name.replace('_', '-')}"
            command = click.option(flag, metavar=metavar, help=own_help.get(name, text))(command)
        return command

    return add


@click.command()
@session_argument
@limit_options()
@click.option(
    "--fail-on",
    metavar="KIND",
    multiple=True,
    help="A kind of finding, or any; or the status error, limited or interrupted. Repeat it, or use commas.  "
    "[default: any, or limited if a limit is set]",
)
@click.option(
    "--since", metavar="WHEN", help="Check every request from this time, or from an age such as 1h."
)
@where_option
@click.option(
    "--watch",
    is_flag=True,
    help="Keep running. Report each offending request once, and each budget at 80% and 100%.",
)
@click.option("--notify", metavar="URL", help="With --watch, also post each alert to this webhook.")
@click.option(
    "--pages-url",
    metavar="URL",
    default="http://localhost:3000/evals",
    show_default=True,
    help="For an alert's link.",
)
@db_option
@tz_option
@json_option
def check(
    session: str | None,
    fail_on: tuple[str, ...],
    since: str | None,
    where: tuple[Condition, ...],
    watch: bool,
    notify: str | None,
    pages_url: str,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
    **flags: str | None,
) -> None:
    """Check a session or a period for CI, or watch for trouble. Exits 1 if it fails.

    An empty session fails, and a quiet period passes.
    """
    if session and (since or where or watch):
        raise BadInput("Name a session, or give --since, --where or --watch, but not both.")
    if notify and not watch:
        raise BadInput("--notify needs --watch.")
    chosen = load_settings(db=db, **flags)
    kinds = {
        kind.strip().lower().replace("-", "_") for given in fail_on for kind in given.split(",")
    } - {""}
    for kind in kinds - {*violations.FAIL_ON}:
        raise BadInput(
            f"--fail-on: {values.unknown_name_message('kind', kind, violations.FAIL_ON)}"
        )
    limits, session_cost = next(iter(chosen.limits), Limits()), chosen.max_session_cost_usd
    if not kinds:
        kinds = {"limited"} if chosen.limits or session_cost is not None else {"any"}
    rules, when = (
        violations.Rules(limits, session_cost, kinds),
        period(since, None, where, zone_for(tz)),
    )
    with explained(db) as path:
        if watch:
            return _watch(
                path,
                Watch(path, when, rules, chosen.budgets, pages_url.rstrip("/")),
                notify,
                as_json,
            )
        judged = (
            violations.check_period(path, when, rules)
            if since or where
            else violations.check_stored(path, session, rules)
        )
    Printer().json(judged) if as_json else _show(Printer(), judged)
    raise SystemExit(0 if judged.passed else 1)


def _watch(path: str, watch: Watch, url: str | None, as_json: bool) -> None:
    from otel_agent.cli.webhook import Webhook

    try:
        webhook = Webhook(url) if url and values.read_web_address(url.partition("?")[0]) else None
    except ValueError:
        raise BadInput(
            "--notify: expected an address that starts with http:// or https://."
        ) from None
    out, err, warned, is_first = Printer(), Printer(err=True), set[str](), True
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                stores.catch_up(path, patience=1)
                alerts, problems = watch.look(), watch.gaps
            except StoreError as error:
                alerts, problems = [], {str(error): f"the store cannot be read: {error}"}
            for kind in problems.keys() - warned:
                err.say(f"Warning: {problems[kind]}.")
            warned = set(problems)
            if is_first:
                err.say(f"Watching {settings.shown_path(path)}. Press Ctrl-C to stop.")
            for alert in alerts:
                if webhook:
                    webhook.post(alert)
                out.write(json_text(alert) if as_json else one_line(alert.text))
            is_first = False
            time.sleep(_POLL_SECONDS)
    if webhook:
        webhook.close()


def _show(out: Printer, judged: violations.CheckResult) -> None:
    shown: tuple[object, ...] = (None, None, None)
    for offence in judged.offences:
        if offence.session_id and offence.session_id != shown[0]:
            out.say(f"Session {offence.session_id}", bold=True)
        if offence.request and (offence.session_id, offence.request, offence.trace_id) != shown:
            trace = f" (trace {offence.trace_id[:12]})" if offence.trace_id else ""
            out.say(
                f"request {offence.request}: {excerpt(offence.user_message) or '(no text)'}{trace}",
                bold=True,
            )
        out.say(offence.message, "  " * bool(offence.request), fg="red")
        shown = (offence.session_id, offence.request, offence.trace_id)
    what = f"Session {judged.session_id}" if judged.requests and judged.session_id else "The check"
    outcome = f"passed: {count(judged.requests, 'request')} checked" if judged.passed else "failed"
    out.say(f"{what} {outcome}.", fg="green" if judged.passed else "red")
