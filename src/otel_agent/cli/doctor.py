"""`doctor`: why is nothing being recorded?"""

import click

from otel_agent import settings
from otel_agent.cli.common import BadInput, db_option, json_option
from otel_agent.cli.terminal import Printer, one_line


@click.command()
@db_option
@json_option
def doctor(db: str | None, as_json: bool) -> None:
    """Find out why nothing is being recorded.

    It shows the settings in force, the store's state, the libraries that can be hooked, and whether OTLP answers.
    It changes no file, and exits with 1 if something is wrong.
    """
    from otel_agent.cli import checkup

    try:
        report = checkup.examine(settings.load({"db": db}))
    except ValueError as error:
        raise BadInput(f"--{error}") from None
    out = Printer()
    if as_json:
        out.json(
            {title.lower(): [line._asdict() for line in lines] for title, lines in report.items()}
        )
    else:
        for title, lines in report.items():
            out.say(title, bold=True)
            for line in lines:
                note = out.style(one_line(line.note), fg=None if line.ok else "red", dim=line.ok)
                mark = " " if line.ok else "!"
                out.write(
                    f"{mark} {one_line(line.name):<18} {one_line(line.value):<16} {note}".rstrip()
                )
    raise SystemExit(0 if all(line.ok for lines in report.values() for line in lines) else 1)
