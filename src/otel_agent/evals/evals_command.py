"""`evals`: running scenarios."""

import contextlib
import os
import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from otel_agent import settings
from otel_agent.analysis.words import count, dollars, duration, excerpt, growth, mean, score
from otel_agent.base.controls import escape_controls
from otel_agent.cli.common import (
    BadInput,
    db_flag,
    db_option,
    explained,
    json_option,
    load_settings,
    store_path,
)
from otel_agent.cli.private_files import open_private
from otel_agent.cli.terminal import Printer, one_line
from otel_agent.evals import comparison
from otel_agent.settings import values

if TYPE_CHECKING:
    from otel_agent.evals.dataset import Dataset, Scenario
    from otel_agent.evals.expectations import Examiners
    from otel_agent.evals.targets import Target


def _junit_file(context: click.Context, option: object, path: str | None) -> IO[bytes] | None:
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
@click.option("--junit", callback=_junit_file, metavar="FILE", help="Also write JUnit XML.")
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
    from otel_agent.evals import dataset as datasets
    from otel_agent.evals.runner import Runner

    chosen = load_settings(db=store_path(db))
    seconds = _seconds(timeout, chosen)
    if url and target:
        raise BadInput("Give --target or --url, not both.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # whatever the target prints
        try:
            dataset = datasets.load(file)
            selected, skipped = _select(dataset, categories, ids)
            functions = {one.id: target or one.target or dataset.target for one in selected}
            url = None if target else url or _configured_url(chosen, all(functions.values()))
            sys.path[:0] = [os.getcwd(), str(file.parent.absolute())]
            subjects, chosen = _targets(url, headers, functions, file, chosen, stack)
            examiners = _examiners(selected, chosen)
        except datasets.Mistake as error:
            raise BadInput(str(error)) from None
        runner = Runner(subjects, examiners, dataset.id, chosen, seconds, _show_progress)
        with explained(chosen.db):
            found = runner.run(selected, repeat, concurrency, min_pass_rate, baseline, label)
    order = {scenario.id: place for place, scenario in enumerate(dataset.scenarios)}
    found.scenarios.sort(key=lambda pair: order.get(pair.scenario_id, len(order)))
    if junit:
        from otel_agent.evals.junit import write

        junit.write(write(found, skipped))
    Printer().json(found) if as_json else _show(
        Printer(), found, len(skipped), db, bool(chosen.replay)
    )
    raise SystemExit(0 if found.passed else 1)


def _show_progress(done: int, planned: int, verdict: str, scenario_id: str) -> None:
    click.echo(f"[{done}/{planned}] {verdict:<6} {one_line(scenario_id)}", err=True)


def _seconds(timeout: str | None, chosen: settings.Settings) -> float:
    try:
        return values.read_duration(timeout) if timeout else chosen.evals_timeout_ms / 1000
    except ValueError as error:
        raise BadInput(f"--timeout: {error}") from None


def _select(
    dataset: "Dataset", categories: tuple[str, ...], ids: tuple[str, ...]
) -> "tuple[list[Scenario], list[str]]":
    """Those to run, and the ids of those that would run if they were enabled."""
    every = dataset.scenarios
    for flag, given, known in (
        (
            "category",
            categories,
            list(dict.fromkeys(name for one in every for name in one.categories)),
        ),
        ("id", ids, [one.id for one in every]),
    ):
        for name in {*given} - {*known}:
            raise BadInput(
                f"--{flag}: {values.unknown_name_message(flag, name, known) if known else 'no scenario has one'}"
            )
    named = [
        one
        for one in every
        if one.id in ids or {*one.categories} & {*categories} or not (ids or categories)
    ]
    if not (selected := [one for one in named if one.enabled or one.id in ids]):
        raise BadInput("There is nothing to run: these scenarios are all disabled.")
    return selected, [one.id for one in named if not (one.enabled or one.id in ids)]


def _configured_url(chosen: settings.Settings, has_target: bool) -> str | None:
    if chosen.evals_url is None or chosen.sources["evals_url"] != settings.RA_H_URL_VARIABLE:
        return chosen.evals_url
    has_path = "/" in chosen.evals_url.rstrip("/").partition("//")[2]
    return (
        None
        if has_target
        else chosen.evals_url
        if has_path
        else chosen.evals_url.rstrip("/") + settings.RA_H_PATH
    )


def _examiners(scenarios: "list[Scenario]", chosen: settings.Settings) -> "Examiners":
    from otel_agent.evals.expectations import Examiners
    from otel_agent.evals.judge import Judge
    from otel_agent.evals.user_code import UsersCheck

    checks = {
        name: UsersCheck(name)
        for name in {name for one in scenarios for name in one.expects("check")}
    }
    return Examiners(
        Judge(chosen) if any(one.expects("judge") for one in scenarios) else None, checks
    )


def _targets(
    url: str | None,
    headers: tuple[str, ...],
    functions: dict[str, str | None],
    file: Path,
    chosen: settings.Settings,
    stack: contextlib.ExitStack,
) -> "tuple[dict[str, Target], settings.Settings]":
    """By scenario. Also the settings in force, since a module may call `init` when it is imported."""
    from otel_agent import bootstrap
    from otel_agent.evals import targets
    from otel_agent.tracing import state

    if url and chosen.replay:
        raise BadInput(
            "A replay happens in the application; set OTEL_AGENT_REPLAY there, and not here."
        )
    if url:
        pairs = [header.partition(":") for header in headers]
        if not all(
            name.strip() and colon and f"{name}{value}".isascii() for name, colon, value in pairs
        ):
            raise BadInput("--header: write it as 'Name: value', in ASCII.")
        application = targets.ApplicationTarget(
            url, {name.strip(): value.strip() for name, _, value in pairs}
        )
        return dict.fromkeys(functions, application), chosen
    if not all(functions.values()):
        raise BadInput(
            f"Say what to run: --target module:function, --url URL, or a target in {file}."
        )
    os.environ["OTEL_AGENT_DB"] = chosen.db or ""
    os.environ["OTEL_AGENT_SESSION"] = chosen.session or f"evals-{settings.new_session_id()[:6]}"
    bootstrap.start_automatically(anew=True)
    stack.callback(bootstrap.shutdown)
    subjects: dict[str, Target] = {
        name: targets.FunctionTarget(str(one)) for name, one in functions.items()
    }
    if (active := state.ready()) is None or not active.settings.db:
        raise BadInput("Recording or its store is switched off, so nothing could be judged.")
    return subjects, active.settings


def _name(run: comparison.RunSummary) -> str:
    return f"{run.run_id} ({run.label})" if run.label else str(run.run_id)


def _answer(outcome: comparison.ScenarioOutcome) -> str:
    return excerpt(outcome.answer, 300) + "".join(
        f" [{one.name} {score(one.mean)}]" for one in outcome.scores
    )


def _show(
    out: Printer, run: comparison.Comparison, skipped: int, db: str | None, replayed: bool
) -> None:
    rows = []
    for pair in run.scenarios:
        if (one := pair.now) is None:
            rows.append([pair.scenario_id, "missing", *[""] * len(comparison.FIGURES)])
            continue
        figures = (
            dollars(one.cost_usd, one.unpriced_calls),
            mean(one.total_tokens),
            mean(one.tool_calls),
        )
        cells = dict(zip(comparison.FIGURES, (*figures, duration(one.latency_ms)), strict=True))
        verdict = f"{one.verdict} {one.passes}/{one.attempts}" if one.attempts > 1 else one.verdict
        changes = {name: growth(share) for name, share in pair.growth.items()}
        verdict += f" ({pair.change})" if pair.change else ""
        rows.append(
            [
                one.scenario_id,
                verdict,
                *(f"{cell} {changes.get(name, '')}" for name, cell in cells.items()),
            ]
        )
    out.write()
    out.table(["~scenario", "<verdict", "cost", "tokens", "tools", "time"], rows)
    for pair in run.scenarios:
        if (one := pair.now) is None:
            continue
        answers = (
            [_answer(pair.before), _answer(one)]
            if pair.before and pair.before.answer and one.answer
            else []
        )
        if not (one.problems or one.warnings or len({*answers}) == 2):
            continue
        out.write()
        out.say(f"{one.scenario_id}{f': {one.name}' if one.name else ''}", bold=True)
        if len({*answers}) == 2:
            out.facts(list(zip(("was", "now"), answers, strict=True)), "  ")
        for problem in one.problems:
            out.say(problem, "  ", "    ", fg="red")
        for warning in one.warnings:
            out.say(f"warning: {warning}", "  ", "    ", fg="yellow")
        if one.problems and one.tool_calls is not None:
            out.write(
                f"  next: {out.style(escape_controls(f'otel-agent report {one.trace_id[:12]}{db_flag(db)}'), fg='cyan')}"
            )
    out.write()
    scenarios = count(run.scenarios_run, "scenario")
    words = f"Run {_name(run)} of {run.dataset_id}: {run.scenarios_passed:,} of {scenarios} passed"
    words += f", {skipped:,} disabled" * bool(skipped)
    words += (
        f", for {dollars(run.cost_usd, run.unpriced_calls)}" if run.cost_usd is not None else ""
    )
    words += " when it was recorded" * (replayed and run.cost_usd is not None)
    words += f"; compared with run {_name(run.baseline)}" if run.baseline else ""
    missing = sum(pair.now is None for pair in run.scenarios)
    words += f", of which {count(missing, 'scenario')} did not run this time" * bool(missing)
    out.say(f"{words}.", fg="green" if run.passed else "red")
