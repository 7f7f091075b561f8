"""The options, errors and ways to open the store that the commands share."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from datetime import UTC, tzinfo
from typing import IO, Any

import click

from otel_agent import settings
from otel_agent.analysis import stores, times, words
from otel_agent.analysis.selection import Condition, Period
from otel_agent.analysis.session.tree import NotFound
from otel_agent.base.controls import escape_controls
from otel_agent.base.errors import NoStore, StoreError
from otel_agent.cli.terminal import Printer
from otel_agent.settings import shown_path

# The name of a command in a suggestion, such as "sessions" in "otel-agent sessions".
_SUGGESTED_COMMAND = re.compile(r"(?<=otel-agent )\w+")


class BadInput(click.ClickException):
    """A mistake that the user can correct. It is shown as one sentence, without a traceback."""

    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"Error: {escape_controls(self.message)}", err=True)


def _parse_zone(context: click.Context, option: object, given: str | None) -> tzinfo | None:
    if given is None:
        return None
    try:
        return times.zone_named(given)
    except ValueError as error:
        raise BadInput(f"--tz: {error}.") from None


def _parse_conditions(
    context: click.Context, option: object, given: tuple[str, ...]
) -> tuple[Condition, ...]:
    try:
        return tuple(Condition.parse(text) for text in given)
    except ValueError as error:
        raise BadInput(f"--where: {error}.") from None


def _parse_headers(
    context: click.Context, option: object, lines: tuple[str, ...]
) -> dict[str, str]:
    headers = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not name.strip() or not colon or not (line.isascii() and line.isprintable()):
            raise BadInput("--header: write it as 'Name: value', in ASCII.")
        headers[name.strip()] = value.strip()
    return headers


header_option = click.option(
    "--header",
    "headers",
    metavar="'NAME: VALUE'",
    multiple=True,
    callback=_parse_headers,
    help="An HTTP header to send.",
)
tests_option = click.option(
    "--with-tests", is_flag=True, help="Count scenarios, replays and reruns as real traffic."
)
session_argument = click.argument("session", required=False)
db_option = click.option(
    "--db",
    metavar="PATH",
    help="The store, or its URL.  [default: OTEL_AGENT_DB, else logs/evals.sqlite]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tz_option = click.option(
    "--tz",
    metavar="ZONE",
    callback=_parse_zone,
    help="The zone of days and times.  [default: this machine's, but JSON prints times in UTC]",
)
where_option = click.option(
    "--where",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_conditions,
    help="Only chats with this user, field, attribute or score, as in customer=acme or "
    "score:thumbs=0. Repeat it.",
)
since_option = click.option(
    "--since",
    metavar="WHEN",
    help="From this time: today, 2026-01-31, 2026-01-31T09:00, or an age such as 7d.",
)
until_option = click.option(
    "--until", metavar="WHEN", help="Up to this time. A date includes its day."
)


def zone_for(given: tzinfo | None) -> tzinfo:
    """Return the zone of dates and days. It selects the same chats whatever the form of output."""
    return given or times.machine_zone()


def for_json(report: Any, given: tzinfo | None) -> Any:
    """Return a report with its times in the zone that --tz gave, and otherwise in UTC."""
    return times.localized(report, given or UTC)


def to_the_minute(timestamp: str, zone: tzinfo) -> str:
    """Return a time in a zone without its seconds, as in 2026-01-31 09:00."""
    return times.clock(timestamp, zone)[:16]


def moment(option: str, text: str | None, zone: tzinfo, *, end: bool = False) -> str | None:
    """Return the timestamp that an option's text means. With `end`, a date includes its day."""
    if text is None:
        return None
    try:
        return times.moment(text, zone, end=end)
    except ValueError as error:
        raise BadInput(f"{option}: {error}.") from None


def period(
    since: str | None, until: str | None, where: tuple[Condition, ...], zone: tzinfo
) -> Period:
    """Return the period that --since, --until and --where select."""
    start = moment("--since", since, zone)
    end = moment("--until", until, zone, end=True)
    if start and end and start >= end:
        raise BadInput("--since is not before --until.")
    return Period(start, end, zone, where)


def note_tests_left_out(out: Printer, chats: int) -> None:
    left_out = words.count(chats, "chat")
    out.say(f"Left out: {left_out} of tests. --with-tests counts those too.", dim=True)


def load_settings(**arguments: object) -> settings.Settings:
    """Load the settings with a command's flags on top, and stop at any mistake in them.

    A traced program goes on after a mistake, but a command has somebody at the keyboard.
    """
    try:
        chosen = settings.load(arguments)
    except ValueError as error:
        name, _, problem = str(error).partition(":")
        raise BadInput(f"--{name.replace('_', '-')}:{problem}") from None
    if chosen.problems:
        raise BadInput("\n".join(chosen.problems))
    return chosen


def need_recording() -> None:
    """Stop the command if OpenTelemetry is switched off."""
    if settings.sdk_disabled():
        raise BadInput("OTEL_SDK_DISABLED is true, so nothing can be recorded; unset it")


def need_store_for_budgets(chosen: settings.Settings) -> None:
    """Stop the command if there are budgets, and no store to count them in."""
    if chosen.budgets and not chosen.db:
        raise BadInput(
            f"The [[budgets]] in {settings.FILE} are counted in the store, and db is none."
        )


def store_path(db: str | None) -> str:
    """Return the path or URL of the store, from --db or else from the settings."""
    path = load_settings(db=db).db
    if path is None:
        raise BadInput("The store is switched off (db is none); name one with --db.")
    return path


def db_flag(db: str | None) -> str:
    """Return the --db to append to a command that we suggest, or nothing if none was given."""
    if not db:
        return ""
    return f" --db {shlex.quote(settings.without_password(db))}"


@contextlib.contextmanager
def explaining_store_errors(db: str | None) -> Iterator[str]:
    """Yield the store's path, and turn what goes wrong with the store into one sentence."""
    path = store_path(db)
    try:
        trouble = stores.catch_up(path, patience=1)
        if trouble:
            click.echo(f"Warning: {escape_controls(trouble)}.", err=True)
        yield path
    except NoStore:
        advice = "record a run with `otel-agent run -- python app.py`, or name a store with --db"
        raise BadInput(f"There is no store at {shown_path(path)}; {advice}.") from None
    except StoreError as error:
        raise BadInput(f"Cannot use {shown_path(path)}: {error}.") from None
    except NotFound as error:
        message = _SUGGESTED_COMMAND.sub(lambda name: name[0] + db_flag(db), str(error))
        raise BadInput(message) from None


@contextlib.contextmanager
def reading(db: str | None) -> Iterator[stores.Snapshot]:
    """Yield a snapshot of the store, and turn what goes wrong with it into one sentence."""
    with explaining_store_errors(db) as path, stores.snapshot(path) as store:
        yield store
