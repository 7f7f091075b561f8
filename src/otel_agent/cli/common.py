"""What the commands share."""

import click

from otel_agent import settings

db_option = click.option("--db", metavar="PATH", help="The store.  [default: OTEL_AGENT_DB, else logs/evals.sqlite]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class BadInput(click.ClickException):
    exit_code = 2


def load_settings(**arguments: object) -> settings.Settings:
    """A command has somebody at the keyboard, so unlike a traced program it stops at a mistake."""
    try:
        chosen = settings.load(arguments)
    except ValueError as error:
        raise BadInput(f"--{error}") from None
    if chosen.problems:
        raise BadInput("\n".join(chosen.problems))
    return chosen


def printable(text: str | None, width: int) -> str:
    """One line of recorded text, with nothing in it that a terminal would act on."""
    line = "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in " ".join((text or "")[:1000].split()))
    return line if len(line) <= width else f"{line[: width - 3]}..."


def dollars(cost: float | None, unpriced: int = 0) -> str:
    """Small costs keep their digits. A total that leaves calls out says so."""
    if cost is None:
        return "unknown" if unpriced else "-"
    decimals = 2 if cost >= 1 or cost == 0 else max(4, 2 - int(f"{cost:e}".partition("e")[2]))
    return f"${cost:.{decimals}f}{'+' if unpriced else ''}"
