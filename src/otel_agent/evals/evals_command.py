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
    header_option,
    json_option,
    load_settings,
    store_path,
)
from otel_agent.cli.private_files import open_private
from otel_agent.cli.terminal import Printer
from otel_agent.evals import gate, markdown, run_report
from otel_agent.evals.baseline_file import BaselineWriter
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


def _open_summary_file(
    context: click.Context, option: object, path: str | None
) -> IO[bytes] | None:
    """Open the file to append to it, since other steps of the job may have written there."""
    if not path:
        return None
    try:
        return context.with_resource(open_private(path, "ab", keeps_mode=True))
    except OSError as error:
        raise BadInput(f"--summary: cannot write {path}: {error.strerror}.") from None


def _parse_limits(
    context: click.Context, option: object, given: tuple[str, ...]
) -> list[gate.Limit]:
    try:
        return gate.parse(given)
    except ValueError as error:
        raise BadInput(f"--max-increase: {error}") from None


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
@header_option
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
    "--baseline",
    metavar="FILE|RUN",
    help="Compare with a saved baseline, or with an earlier run: its number or label, or last.",
)
@click.option(
    "--save-baseline",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Save this run's figures, to commit them.",
)
@click.option(
    "--max-increase",
    "max_increases",
    metavar="NAME=PERCENT",
    multiple=True,
    callback=_parse_limits,
    help="Fail if cost, tokens, calls or latency rises more over the baseline, as in cost=20%.",
)
@click.option(
    "--summary",
    envvar="GITHUB_STEP_SUMMARY",
    callback=_open_summary_file,
    metavar="FILE",
    help="Add a summary in Markdown to this file.  [default: GITHUB_STEP_SUMMARY]",
)
@click.option("--junit", callback=_open_junit_file, metavar="FILE", help="Also write JUnit XML.")
@db_option
@json_option
def evals(
    file: Path,
    target: str | None,
    url: str | None,
    headers: dict[str, str],
    categories: tuple[str, ...],
    ids: tuple[str, ...],
    repeat: int,
    min_pass_rate: float,
    concurrency: int,
    timeout: str | None,
    label: str | None,
    baseline: str | None,
    save_baseline: Path | None,
    max_increases: list[gate.Limit],
    summary: IO[bytes] | None,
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
        max_increases=max_increases,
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
            writer = BaselineWriter(save_baseline, dataset.id) if save_baseline else None
            setup = run_setup.prepare(file, dataset, selection.to_run, flags, settings, cleanup)
            runner = Runner(dataset.id, setup, options, progress=run_report.show_progress)
            with explaining_store_errors(setup.settings.db):
                run = runner.run(selection.to_run)
        except SetupError as error:
            raise BadInput(str(error)) from None

    _sort_as_in_file(run, dataset)
    disabled = len(selection.disabled_ids)
    line = run_report.summary_line(run, disabled=disabled, is_replay=bool(setup.settings.replay))
    if junit:
        from otel_agent.evals.junit import to_xml

        junit.write(to_xml(run, selection.disabled_ids))
    if as_json:
        Printer().json(run)
    else:
        run_report.show(Printer(), run, line, db)
    if summary:
        summary.write(markdown.to_markdown(run, line).encode(errors="replace"))
    if writer:
        _save_baseline(writer, run, dataset)
    if not run.passed:
        raise SystemExit(1)


def _save_baseline(writer: BaselineWriter, run: Comparison, dataset: Dataset) -> None:
    """Save a run's figures, unless the gate failed, or an error made a scenario look cheap."""
    err = Printer(err=True)
    if any(pair.now and pair.now.verdict == "error" for pair in run.scenarios):
        err.say("The baseline was not saved, because a scenario ended in an error.", fg="red")
        return
    if not all(check.passed for check in run.gate):
        advice = "To accept the rise, save it without --max-increase."
        err.say(f"The baseline was not saved, because the gate failed. {advice}", fg="red")
        return
    try:
        writer.save(run, {scenario.id for scenario in dataset.scenarios})
    except OSError as error:
        raise BadInput(f"Cannot write {writer.path}: {error.strerror}.") from None
    err.say(f"Saved the baseline in {writer.path}.")


def _timeout_seconds(timeout: str | None, settings: Settings) -> float:
    if not timeout:
        return settings.evals_timeout_ms / 1000
    try:
        return values.read_duration(timeout)
    except ValueError as error:
        raise BadInput(f"--timeout: {error}") from None


def _sort_as_in_file(run: Comparison, dataset: Dataset) -> None:
    """Put scenarios and results in the file's order. Those of the baseline alone come last."""
    positions = {scenario.id: position for position, scenario in enumerate(dataset.scenarios)}
    run.scenarios.sort(key=lambda pair: positions.get(pair.scenario_id, len(positions)))
    run.results.sort(key=lambda result: (positions[result.scenario_id], result.attempt))
