"""The `evals` command, which runs a file of scenarios."""

import contextlib
import sys
from pathlib import Path
from typing import IO

import click

from otel_agent.cli.common import (
    BadInput,
    db_option,
    explaining_store_errors,
    json_option,
    load_settings,
    store_path,
)
from otel_agent.cli.private_files import open_private
from otel_agent.cli.terminal import Printer
from otel_agent.evals import run_report
from otel_agent.evals.comparison import Comparison
from otel_agent.evals.dataset import Dataset
from otel_agent.evals.errors import SetupError
from otel_agent.settings import Settings, values


def _open_junit_file(context: click.Context, option: object, path: str | None) -> IO[bytes] | None:
    """Open the file before the scenarios run, so that a bad path wastes no run."""
    if path is None:
        return None
    try:
        return context.with_resource(open_private(path, "wb"))
    except OSError as error:
        raise BadInput(f"--junit: cannot write {path}: {error.strerror}.") from None


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--target", metavar="MODULE:FUNCTION", help="The function to run.  [default: the file's target]"
)
@click.option(
    "--url",
    metavar="URL",
    help="An application to post the inputs to.  [default: OTEL_AGENT_EVALS_URL]",
)
@click.option(
    "--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="A header to send it."
)
@click.option(
    "--category", "categories", metavar="NAME", multiple=True, help="Only these categories."
)
@click.option(
    "--id",
    "ids",
    metavar="ID",
    multiple=True,
    help="Only these scenarios, even if they are disabled.",
)
@click.option(
    "--repeat", type=click.IntRange(1, 10_000), default=1, metavar="N", help="Run each N times."
)
@click.option(
    "--min-pass-rate",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    metavar="SHARE",
    help="The share of a scenario's attempts that must pass, such as 0.8.  [default: all]",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 1000),
    default=1,
    metavar="N",
    help="How many run at once.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    help="For each attempt.  [default: OTEL_AGENT_EVALS_TIMEOUT_MS, else 60]",
)
@click.option(
    "--label", metavar="TEXT", help="A name for this run, such as that of its prompt or model."
)
@click.option(
    "--baseline", metavar="RUN", help="Compare with an earlier run: its number or label, or last."
)
@click.option("--junit", callback=_open_junit_file, metavar="FILE", help="Also write JUnit XML.")
@db_option
@json_option
def evals(
    file: Path,
    target: str | None,
    url: str | None,
    headers: tuple[str, ...],
    categories: tuple[str, ...],
    ids: tuple[str, ...],
    repeat: int,
    min_pass_rate: float,
    concurrency: int,
    timeout: str | None,
    label: str | None,
    baseline: str | None,
    junit: IO[bytes] | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Run a file of scenarios against a function or an application. Exits 1 if one fails."""
    from otel_agent.evals import dataset_file, run_setup
    from otel_agent.evals.runner import Runner, RunOptions

    settings = load_settings(db=store_path(db))
    options = RunOptions(
        repeat=repeat,
        concurrency=concurrency,
        timeout_seconds=_timeout_seconds(timeout, settings),
        min_pass_rate=min_pass_rate,
        baseline=baseline,
        label=label,
    )
    if url and target:
        raise BadInput("Give --target or --url, not both.")
    flags = run_setup.TargetFlags(function=target, url=url, headers=headers)

    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(contextlib.redirect_stdout(sys.stderr))  # whatever the target prints
        try:
            dataset = dataset_file.load(file)
            selection = run_setup.select(dataset, categories=categories, ids=ids)
            setup = run_setup.prepare(file, dataset, selection.to_run, flags, settings, cleanup)
        except SetupError as error:
            raise BadInput(str(error)) from None
        runner = Runner(dataset.id, setup, options, progress=run_report.show_progress)
        with explaining_store_errors(setup.settings.db):
            run = runner.run(selection.to_run)

    _sort_as_in_file(run, dataset)
    if junit:
        from otel_agent.evals.junit import to_xml

        junit.write(to_xml(run, selection.disabled_ids))
    if as_json:
        Printer().json(run)
    else:
        disabled = len(selection.disabled_ids)
        is_replay = bool(setup.settings.replay)
        run_report.show(Printer(), run, disabled=disabled, db=db, is_replay=is_replay)
    if not run.passed:
        raise SystemExit(1)


def _timeout_seconds(timeout: str | None, settings: Settings) -> float:
    if not timeout:
        return settings.evals_timeout_ms / 1000
    try:
        return values.read_duration(timeout)
    except ValueError as error:
        raise BadInput(f"--timeout: {error}") from None


def _sort_as_in_file(run: Comparison, dataset: Dataset) -> None:
    """Put a run's scenarios in the file's order. Those that only the baseline has come last."""
    positions = {scenario.id: position for position, scenario in enumerate(dataset.scenarios)}
    run.scenarios.sort(key=lambda pair: positions.get(pair.scenario_id, len(positions)))
