"""The `doctor` command, which finds out why nothing is being recorded."""

from typing import TYPE_CHECKING

import click

from otel_agent import settings
from otel_agent.cli.common import BadInput, db_option, json_option
from otel_agent.cli.terminal import Printer, one_line

if TYPE_CHECKING:
    from otel_agent.analysis.reports.health import DoctorLine


@click.command()
@db_option
@json_option
def doctor(db: str | None, as_json: bool) -> None:
    """Find out why nothing is being recorded.

    It shows the settings in force, the store's state, the libraries that can be hooked, and whether
    OTLP answers. It changes no file, and exits with 1 if something is wrong.
    """
    from otel_agent.cli import checkup  # its imports are slow, and no other command needs them

    try:
        report = checkup.examine(settings.load({"db": db}))
    except ValueError as error:
        raise BadInput(f"--{error}") from None
    if as_json:
        _print_json(report)
    else:
        _print_text(report)
    for lines in report.values():
        if not all(line.ok for line in lines):
            raise SystemExit(1)


def _print_json(report: "dict[str, list[DoctorLine]]") -> None:
    parts = {}
    for title, lines in report.items():
        parts[title.lower()] = [line._asdict() for line in lines]
    Printer().json(parts)


def _print_text(report: "dict[str, list[DoctorLine]]") -> None:
    out = Printer()
    for title, lines in report.items():
        out.say(title, bold=True)
        for line in lines:
            if line.ok:
                mark = " "
                note = out.style(one_line(line.note), fg=None, dim=True)
            else:
                mark = "!"
                note = out.style(one_line(line.note), fg="red", dim=False)
            text = f"{mark} {one_line(line.name):<18} {one_line(line.value):<16} {note}"
            out.write(text.rstrip())
