"""What the commands share."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterator
from datetime import UTC, tzinfo
from typing import IO, Any

import click

from otel_agent import settings
from otel_agent.analysis import stores, times
from otel_agent.analysis.selection import ATTRIBUTE_PREFIX, GROUPINGS, Condition, Period
from otel_agent.analysis.session.tree import NotFound
from otel_agent.base.controls import escape_controls
from otel_agent.base.errors import NoStore, StoreError
from otel_agent.settings import shown_path

db_option = click.option(
    "--db",
    metavar="PATH",
    help="The store, or its URL.  [default: OTEL_AGENT_DB, else logs/evals.sqlite]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
session_argument = click.argument("session", required=False)


class BadInput(click.ClickException):
    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"Error: {escape_controls(self.message)}", err=True)


def _zone(context: click.Context, option: object, given: str | None) -> tzinfo | None:
    try:
        return None if given is None else times.zone_named(given)
    except ValueError as error:
        raise BadInput(f"--tz: {error}.") from None


tz_option = click.option(
    "--tz",
    metavar="ZONE",
    callback=_zone,
    help="The zone of days and times.  [default: this machine's, but JSON prints times in UTC]",
)


def _conditions(
    context: click.Context, option: object, given: tuple[str, ...]
) -> tuple[Condition, ...]:
    try:
        return tuple(map(Condition.parse, given))
    except ValueError as error:
        raise BadInput(f"--where: {error}.") from None


where_option = click.option(
    "--where",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_conditions,
    help="Only chats with this user, field, attribute or score, as in customer=acme or score:thumbs=0. Repeat it.",
)
since_option = click.option(
    "--since",
    metavar="WHEN",
    help="From this time: today, 2026-01-31, 2026-01-31T09:00, or an age such as 7d.",
)

until_option = click.option(
    "--until", metavar="WHEN", help="Up to this time. A date includes its day."
)


class _Grouping(click.Choice):  # type: ignore[type-arg]  # it takes no type argument in click 8.1
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value.startswith(ATTRIBUTE_PREFIX) and value != ATTRIBUTE_PREFIX:
            return str(value)
        return str(super().convert(value, param, ctx))


def by_option(**details: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return the option `--by`, which takes the same values in every command."""
    return click.option("--by", type=_Grouping([*GROUPINGS, f"{ATTRIBUTE_PREFIX}NAME"]), **details)


def zone_for(given: tzinfo | None) -> tzinfo:
    """Return the zone of dates and days. It selects the same chats whatever the form of output."""
    return given or times.machine_zone()


def for_json(report: Any, given: tzinfo | None) -> Any:
    """Return a report with its times in the zone that --tz gave, and otherwise in UTC."""
    return times.localized(report, given or UTC)


def moment(option: str, text: str | None, zone: tzinfo, *, end: bool = False) -> str | None:
    try:
        return None if text is None else times.moment(text, zone, end=end)
    except ValueError as error:
        raise BadInput(f"{option}: {error}.") from None


def period(
    since: str | None, until: str | None, where: tuple[Condition, ...], zone: tzinfo
) -> Period:
    start, end = moment("--since", since, zone), moment("--until", until, zone, end=True)
    if start and end and start >= end:
        raise BadInput("--since is not before --until.")
    return Period(start, end, zone, where)


def load_settings(**arguments: object) -> settings.Settings:
    """A command has somebody at the keyboard, so unlike a traced program it stops at a mistake."""
    try:
        chosen = settings.load(arguments)
    except ValueError as error:
        name, _, problem = str(error).partition(":")
        raise BadInput(f"--{name.replace('_', '-')}:{problem}") from None
    if chosen.problems:
        raise BadInput("\n".join(chosen.problems))
    return chosen


def need_recording() -> None:
    if settings.sdk_disabled():
        raise BadInput("OTEL_SDK_DISABLED is true, so nothing can be recorded; unset it")


def need_store_for_budgets(chosen: settings.Settings) -> None:
    if chosen.budgets and not chosen.db:
        raise BadInput(
            f"The [[budgets]] in {settings.FILE} are counted in the store, and db is none."
        )


def store_path(db: str | None) -> str:
    if (path := load_settings(db=db).db) is None:
        raise BadInput("The store is switched off (db is none); name one with --db.")
    return path


def db_flag(db: str | None) -> str:
    """For a command that we suggest."""
    return f" --db {shlex.quote(settings.without_password(db))}" if db else ""


@contextlib.contextmanager
def explained(db: str | None) -> Iterator[str]:
    """Gives the store's path, and turns what goes wrong with it into one sentence."""
    path = store_path(db)
    try:
        if trouble := stores.catch_up(path, patience=1):
            click.echo(f"Warning: {escape_controls(trouble)}.", err=True)
        yield path
    except NoStore:
        advice = "record a run with `otel-agent run -- python app.py`, or name a store with --db"
        raise BadInput(f"There is no store at {shown_path(path)}; {advice}.") from None
    except StoreError as error:
        raise BadInput(f"Cannot use {shown_path(path)}: {error}.") from None
    except NotFound as error:
        raise BadInput(
            re.sub(r"(?<=otel-agent )\w+", lambda name: name[0] + db_flag(db), str(error))
        ) from None


@contextlib.contextmanager
def reading(db: str | None) -> Iterator[stores.Snapshot]:
    with explained(db) as path, stores.snapshot(path) as store:
        yield store
