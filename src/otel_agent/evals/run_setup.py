"""Turning the flags of `evals` into the scenarios to run, their targets and their evaluators."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from otel_agent import bootstrap
from otel_agent.cli.common import BadInput
from otel_agent.evals.dataset import Dataset, Scenario
from otel_agent.evals.expectations import Evaluators
from otel_agent.evals.judge import Judge
from otel_agent.evals.runner import RunSetup
from otel_agent.evals.targets import ApplicationTarget, FunctionTarget, Target
from otel_agent.evals.user_code import UserCheck
from otel_agent.settings import RA_H_PATH, RA_H_URL_VARIABLE, Settings, new_session_id, values
from otel_agent.tracing import state


class Selection(Struct):
    """The scenarios that `--category` and `--id` ask for."""

    to_run: list[Scenario]
    disabled_ids: list[str]  # of those that would run if they were enabled


class TargetFlags(Struct):
    """The values of `--target`, `--url` and `--header`."""

    function: str | None
    url: str | None
    headers: dict[str, str]


def select(dataset: Dataset, *, categories: Sequence[str], ids: Sequence[str]) -> Selection:
    """Select the scenarios that have one of these categories or ids, or all if none is given.

    A disabled scenario runs only if its id is given.
    """
    known_categories = []
    for scenario in dataset.scenarios:
        known_categories += scenario.categories
    _reject_unknown("category", categories, known=list(dict.fromkeys(known_categories)))
    _reject_unknown("id", ids, known=[scenario.id for scenario in dataset.scenarios])

    wants_all = not ids and not categories
    selection = Selection(to_run=[], disabled_ids=[])
    for scenario in dataset.scenarios:
        if scenario.id in ids:
            selection.to_run.append(scenario)
        elif wants_all or any(name in categories for name in scenario.categories):
            if scenario.enabled:
                selection.to_run.append(scenario)
            else:
                selection.disabled_ids.append(scenario.id)
    if not selection.to_run:
        raise BadInput("There is nothing to run: these scenarios are all disabled.")
    return selection


def _reject_unknown(flag: str, names: Sequence[str], known: list[str]) -> None:
    """Refuse a value of a flag that no scenario has."""
    if names and not known:
        raise BadInput(f"--{flag}: no scenario has one")
    for name in names:
        if name not in known:
            raise BadInput(f"--{flag}: {values.unknown_name_message(flag, name, known)}")


def prepare(
    file: Path,
    dataset: Dataset,
    scenarios: list[Scenario],
    flags: TargetFlags,
    settings: Settings,
    cleanup: contextlib.ExitStack,
) -> RunSetup:
    """Load the targets and the evaluators of some scenarios. Raises SetupError or BadInput.

    If the targets are functions, this starts recording in our process, and `cleanup` stops it.
    """
    functions = {}
    for scenario in scenarios:
        function = flags.function or scenario.target or dataset.target
        if function:
            functions[scenario.id] = function
    all_have_functions = len(functions) == len(scenarios)
    url = _application_url(flags, settings, all_have_functions=all_have_functions)
    sys.path[:0] = [os.getcwd(), str(file.parent.absolute())]  # where the user's modules are

    targets: dict[str, Target]
    if url:
        application = _application_target(url, flags.headers, settings)
        targets = {scenario.id: application for scenario in scenarios}
    elif all_have_functions:
        _start_recording(settings, cleanup)
        targets = {scenario_id: FunctionTarget(name) for scenario_id, name in functions.items()}
        settings = _settings_in_force()
    elif functions:
        lacking = next(scenario.id for scenario in scenarios if scenario.id not in functions)
        raise BadInput(f'{file}, scenario "{lacking}": give it a target, or disable it.')
    else:
        raise BadInput(
            f"Say what to run: --target module:function, --url URL, or a target in {file}."
        )
    return RunSetup(targets=targets, evaluators=_evaluators(scenarios, settings), settings=settings)


def _application_url(
    flags: TargetFlags, settings: Settings, *, all_have_functions: bool
) -> str | None:
    """Return the URL to post the inputs to, or None if functions are to be run."""
    if flags.function:
        return None
    if flags.url:
        return flags.url
    url = settings.evals_url
    if url is None or settings.sources["evals_url"] != RA_H_URL_VARIABLE:
        return url

    # RA-H's variable gives way to the file's targets, and may name only the server.
    if all_have_functions:
        return None
    _scheme, _, host_and_path = url.rstrip("/").partition("//")
    if "/" in host_and_path:
        return url
    return url.rstrip("/") + RA_H_PATH


def _application_target(url: str, headers: dict[str, str], settings: Settings) -> Target:
    if settings.replay:
        raise BadInput(
            "A replay happens in the application; set OTEL_AGENT_REPLAY there, and not here."
        )
    return ApplicationTarget(url, headers)


def _start_recording(settings: Settings, cleanup: contextlib.ExitStack) -> None:
    """Record this process's calls into the store, as if the variable had switched us on."""
    os.environ["OTEL_AGENT_DB"] = settings.db or ""
    os.environ["OTEL_AGENT_SESSION"] = settings.session or f"evals-{new_session_id()[:6]}"
    bootstrap.start_automatically(anew=True)
    cleanup.callback(bootstrap.shutdown)


def _settings_in_force() -> Settings:
    """Return the recorder's settings. A target's module may have changed them by calling `init`."""
    recorder = state.ready()
    if recorder is None or not recorder.settings.db:
        raise BadInput("Recording or its store is switched off, so nothing could be judged.")
    return recorder.settings


def _evaluators(scenarios: list[Scenario], settings: Settings) -> Evaluators:
    """Load the checks that some scenarios name, and the judge if any of them needs it."""
    evaluators = Evaluators(judge=None, checks={})
    for scenario in scenarios:
        for name in scenario.expected_items("check"):
            if name not in evaluators.checks:
                evaluators.checks[name] = UserCheck(name)
    if any(scenario.expected_items("judge") for scenario in scenarios):
        evaluators.judge = Judge(settings)
    return evaluators
