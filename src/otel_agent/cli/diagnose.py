"""The `diagnose` command, which lists a session's findings or a period's problems."""

from datetime import tzinfo

import click

from otel_agent.analysis import findings
from otel_agent.analysis.selection import Condition
from otel_agent.analysis.session.tree import load
from otel_agent.analysis.words import count
from otel_agent.cli.common import (
    BadInput,
    db_flag,
    db_option,
    json_option,
    period,
    reading,
    session_argument,
    since_option,
    tests_option,
    tz_option,
    until_option,
    where_option,
    zone_for,
)
from otel_agent.cli.problem_list import show_problems
from otel_agent.cli.terminal import Printer


@click.command()
@session_argument
@click.option(
    "--all",
    "with_minor",
    is_flag=True,
    help="Also list minor findings, which are true but change little.",
)
@since_option
@until_option
@where_option
@tests_option
@db_option
@tz_option
@json_option
def diagnose(
    session: str | None,
    with_minor: bool,
    since: str | None,
    until: str | None,
    where: tuple[Condition, ...],
    with_tests: bool,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Find what wasted money or time, the worst first.

    With --since or --where, it groups the findings of all sessions by their cause.
    """
    if since or until or where:
        if session or with_minor:
            raise BadInput(
                "--since, --until and --where look across sessions, "
                "so they take no SESSION and no --all."
            )
        selected = period(since, until, where, zone_for(tz))
        if not with_tests:
            selected = selected.without_tests()
        show_problems(selected, tz, db, as_json=as_json)
        return
    minor_kinds = findings.KINDS if with_minor else ()
    with reading(db) as store:
        diagnosis = findings.diagnose(load(store, session), with_minor=minor_kinds)
    if as_json:
        Printer().json(diagnosis)
    else:
        _show_diagnosis(Printer(), diagnosis, db)


def _show_diagnosis(out: Printer, diagnosis: findings.Diagnosis, db: str | None) -> None:
    how_many = "no findings"
    if diagnosis.findings:
        how_many = count(len(diagnosis.findings), "finding")
    out.say(f"Session {diagnosis.session_id}: {how_many}", bold=True)
    for rank, finding in enumerate(diagnosis.findings, 1):
        title = f"{rank}. {finding.kind}"
        if finding.minor:
            title += " (minor)"
        out.write()
        out.write(out.style(title, bold=True, fg="yellow"))
        out.say(finding.message, first="   ")
        for line in finding.evidence:
            out.say(line, first="     ", rest="       ", dim=True)
        out.suggest(finding.command + db_flag(db), indent="   ")
    for note in diagnosis.notes:
        out.write()
        out.say(note, dim=True)
