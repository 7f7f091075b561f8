"""The `check` command, which fails CI at a limit or a finding, or watches for them."""

import contextlib
import time
from datetime import tzinfo
from typing import TYPE_CHECKING

import click

from otel_agent import settings
from otel_agent.analysis import stores
from otel_agent.analysis.reports import violations
from otel_agent.analysis.reports.alerts import Watch
from otel_agent.analysis.selection import Condition
from otel_agent.analysis.words import count, excerpt
from otel_agent.base.errors import StoreError
from otel_agent.cli import common, terminal
from otel_agent.cli.common import (
    BadInput,
    db_option,
    json_option,
    session_argument,
    tz_option,
    where_option,
)
from otel_agent.cli.limit_options import limit_options
from otel_agent.cli.terminal import Printer, one_line
from otel_agent.rules.limits import Limits
from otel_agent.settings import values

if TYPE_CHECKING:
    from otel_agent.cli.webhook import Webhook

_POLL_SECONDS = 1


@click.command()
@session_argument
@limit_options()
@click.option(
    "--fail-on",
    metavar="KIND",
    multiple=True,
    help="A kind of finding, or any; or the status error, limited or interrupted. "
    "Repeat it, or use commas.  [default: any, or limited if a limit is set]",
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
@common.tests_option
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
    with_tests: bool,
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
    chosen = common.load_settings(db=db, **flags)
    rules = _rules(chosen, fail_on)
    period = common.period(since, None, where, common.zone_for(tz))
    with common.explaining_store_errors(db) as path:
        if watch:
            if not with_tests:
                period = period.without_tests()
            watcher = Watch(path, period, rules, chosen.budgets, pages_url.rstrip("/"))
            _watch(path, watcher, _webhook_at(notify), as_json=as_json)
            return
        if since or where:
            result = violations.check_period(path, period, rules)
        else:
            result = violations.check_stored(path, session, rules)
    if as_json:
        Printer().json(result)
    else:
        _show_violations(Printer(), result.offences)
        _show_verdict(Printer(), result)
    if not result.passed:
        raise SystemExit(1)


def _rules(chosen: settings.Settings, fail_on: tuple[str, ...]) -> violations.Rules:
    """Return the limits to check against, and the kinds that fail the check."""
    limits = chosen.limits[0] if chosen.limits else Limits()
    session_cost = chosen.max_session_cost_usd
    kinds = _parse_kinds(fail_on)
    if not kinds:
        has_limits = bool(chosen.limits) or session_cost is not None
        kinds = {"limited"} if has_limits else {"any"}
    return violations.Rules(limits, session_cost, kinds)


def _parse_kinds(fail_on: tuple[str, ...]) -> set[str]:
    """Return the kinds that the --fail-on options name. Each may list several, with commas."""
    kinds = set()
    for name in ",".join(fail_on).split(","):
        kind = name.strip().lower().replace("-", "_")
        if not kind:
            continue
        if kind not in violations.FAIL_ON:
            problem = values.unknown_name_message("kind", kind, violations.FAIL_ON)
            raise BadInput(f"--fail-on: {problem}")
        kinds.add(kind)
    return kinds


def _webhook_at(url: str | None) -> "Webhook | None":
    """Start posting to the address of --notify, if one was given."""
    if not url:
        return None
    try:
        values.read_web_address(url.partition("?")[0])
    except ValueError:
        raise BadInput(
            "--notify: expected an address that starts with http:// or https://."
        ) from None
    from otel_agent.cli.webhook import Webhook  # its HTTP client is slow to import

    return Webhook(url)


def _watch(path: str, watcher: Watch, webhook: "Webhook | None", *, as_json: bool) -> None:
    """Print and post each new alert, until Ctrl-C."""
    out = Printer()
    err = Printer(err=True)
    warned_of: set[str] = set()
    is_first_poll = True
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                stores.catch_up(path, patience=1)
                alerts = watcher.look()
                warnings = watcher.gaps
            except StoreError as error:
                alerts = []
                warnings = {str(error): f"the store cannot be read: {error}"}
            for kind in warnings.keys() - warned_of:
                err.say(f"Warning: {warnings[kind]}.")
            warned_of = set(warnings)
            if is_first_poll:
                err.say(f"Watching {settings.shown_path(path)}. Press Ctrl-C to stop.")
                is_first_poll = False
            for alert in alerts:
                if webhook:
                    webhook.post(alert)
                if as_json:
                    out.write(terminal.as_json(alert))
                else:
                    out.write(one_line(alert.text))
            time.sleep(_POLL_SECONDS)
    if webhook:
        webhook.close()


def _show_violations(out: Printer, found: list[violations.Violation]) -> None:
    """Print each violation, under a heading for its session and one for its request."""
    last_session = None
    last_request = None
    for violation in found:
        request = (violation.session_id, violation.request, violation.trace_id)
        if violation.session_id and violation.session_id != last_session:
            out.say(f"Session {violation.session_id}", bold=True)
        if violation.request:
            if request != last_request:
                out.say(_request_heading(violation), bold=True)
            out.say(violation.message, first="  ", fg="red")
        else:
            out.say(violation.message, fg="red")
        last_session = violation.session_id
        last_request = request


def _request_heading(violation: violations.Violation) -> str:
    heading = f"request {violation.request}: {excerpt(violation.user_message) or '(no text)'}"
    if violation.trace_id:
        heading += f" (trace {violation.trace_id[:12]})"
    return heading


def _show_verdict(out: Printer, result: violations.CheckResult) -> None:
    subject = "The check"
    if result.requests and result.session_id:
        subject = f"Session {result.session_id}"
    if result.passed:
        out.say(f"{subject} passed: {count(result.requests, 'request')} checked.", fg="green")
    else:
        out.say(f"{subject} failed.", fg="red")
