"""The option `--by`, which takes the same values in `usage` and `trends`."""

from collections.abc import Callable
from typing import Any

import click

from otel_agent.analysis.selection import ATTRIBUTE_PREFIX, GROUPINGS, TIME_UNITS
from otel_agent.cli.terminal import one_line

# The released name for "agent". It is still accepted, and JSON and CSV repeat it.
AGENT_ALIAS = "helper"

_ALL_CHOICES = [*GROUPINGS, f"{ATTRIBUTE_PREFIX}NAME"]
_LISTED_CHOICES = [choice for choice in _ALL_CHOICES if choice != AGENT_ALIAS]


class _Grouping(click.Choice):  # type: ignore[type-arg]  # it takes no type argument in click 8.1
    """One of the groupings, or any attribute. An error lists only the choices that help lists."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        names_an_attribute = value.startswith(ATTRIBUTE_PREFIX) and value != ATTRIBUTE_PREFIX
        if names_an_attribute or value == AGENT_ALIAS:
            return str(value)
        return str(click.Choice(_LISTED_CHOICES).convert(value, param, ctx))


def by_option(**details: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return the option `--by`."""
    metavar = f"[{'|'.join(_LISTED_CHOICES)}]"
    return click.option("--by", type=_Grouping(_ALL_CHOICES), metavar=metavar, **details)


def column_title(by: str) -> str:
    """Return the title of the column that names the groups."""
    if by == AGENT_ALIAS:
        return "agent"
    return by


def marked_title(by: str) -> str:
    """Return that title for `Printer.table`. A name may be cut to fit, but a time may not."""
    mark = "<" if by in TIME_UNITS else "~"
    return mark + one_line(column_title(by))


def group_name(by: str, key: str | None) -> str:
    """Return what a table calls a group."""
    if not key:
        return "(none)"
    if by in TIME_UNITS:
        return key[: len("2026-01-31T09:00")].replace("T", " ")
    return key
