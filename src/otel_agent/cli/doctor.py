"""`doctor`: why is nothing being recorded?"""

import json

import click

from otel_agent import settings
from otel_agent.cli.common import BadInput, db_option, json_option, printable


@click.command()
@db_option
@json_option
def doctor(db: str | None, as_json: bool) -> None:
    """Show the settings in force, the store's state, the libraries hooked, and whether OTLP answers.

    Exits 1 if something is wrong. It changes no file.
    """
    from otel_agent import checkup

    try:
        report = checkup.examine(settings.load({"db": db}))
    except ValueError as error:
        raise BadInput(f"--{error}") from None
    if as_json:
        click.echo(json.dumps({title.lower(): [line._asdict() for line in lines] for title, lines in report.items()}))
    else:
        for title, lines in report.items():
            click.secho(title, bold=True)
            for line in lines:
                note = click.style(printable(line.note, 400), fg=None if line.ok else "red", dim=line.ok)
                mark = " " if line.ok else "!"
                click.echo(f"{mark} {printable(line.name, 40):<18} {printable(line.value, 400):<16} {note}".rstrip())
    raise SystemExit(0 if all(line.ok for lines in report.values() for line in lines) else 1)
