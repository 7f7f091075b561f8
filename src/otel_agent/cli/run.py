"""The `run` command, which records a program and prints its receipt."""

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from otel_agent import settings
from otel_agent.analysis.session.tree import find
from otel_agent.cli.common import (
    BadInput,
    db_option,
    load_settings,
    need_store_for_budgets,
    reading,
)
from otel_agent.cli.event_relay import relayed_to
from otel_agent.cli.limit_options import limit_options, warn_only_option
from otel_agent.cli.run_summary import show_notices, summarize
from otel_agent.cli.supervisor import Notices, Outcome, supervise
from otel_agent.cli.terminal import Printer
from otel_agent.rules.replay import ReplayError, ReplayMode
from otel_agent.settings import Settings, new_session_id
from otel_agent.tracing.notices import PROCESS

if TYPE_CHECKING:
    from otel_agent.analysis.files.run_difference import RunFigures

_REPLAY_FAILED_STATUS = 1
_LIMIT_STATUS = 3
_SIGNAL_STATUS_BASE = 128  # a shell adds the signal's number to this
_UNENFORCED = (
    "the limit was not enforced on calls that we did not record, such as those of a program that "
    "is not Python. To limit those, send them through `otel-agent proxy`, and give it the limit."
)


@click.command(context_settings={"allow_interspersed_args": False})
@db_option
@click.option(
    "--session",
    metavar="ID",
    help="The session's name.  [default: OTEL_AGENT_SESSION, else a new id]",
)
@click.option(
    "--events",
    metavar="FILE",
    help="Also write the events to this file. With -, they go to stdout and the program's "
    "output to stderr.",
)
@limit_options(
    max_cost_usd="The most that the whole run may cost, with all its threads and processes."
)
@warn_only_option
@click.option(
    "--replay", metavar="SESSION", help="Answer model calls from this session, or exported file."
)
@click.option(
    "--by-order",
    "replay_by_order",
    is_flag=True,
    default=None,
    help="Replay in order, whatever is asked.",
)
@click.option(
    "--live-from",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="With --replay: answer the calls before the Nth in order, and send the rest.",
)
@click.option(
    "--resume",
    metavar="SESSION",
    help="Answer from this session while it matches, then go live in it.",
)
@click.option("--resume-recent", is_flag=True, help="Resume the latest session.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    db: str | None,
    session: str | None,
    events: str | None,
    live_from: int | None,
    resume: str | None,
    resume_recent: bool,
    max_cost_usd: str | None,
    command: tuple[str, ...],
    **flags: object,
) -> None:
    """Run a Python program and record it, with no change to its code.

    For example: otel-agent run -- python app.py

    It exits with the program's status, or with 3 if a limit stopped it or the run cost more than
    --max-cost-usd.
    """
    is_resuming = resume is not None or resume_recent
    if is_resuming:
        if session or flags["replay"] or (resume is not None and resume_recent):
            raise BadInput("Give only one of --resume, --resume-recent, --replay and --session.")
        with reading(db) as store:
            session = find(store, resume)
        flags["replay"] = session
    chosen = load_settings(db=db, session=session, **flags)
    max_run_cost = None
    if max_cost_usd is not None:
        max_run_cost = load_settings(max_cost_usd=max_cost_usd).max_cost_usd
    mode = ReplayMode(by_order=chosen.replay_by_order, resumes=is_resuming, live_from=live_from)
    _check_before_starting(chosen, events, mode)
    recorded = None
    if live_from:
        recorded = _prepare_to_go_live(chosen, session, live_from)

    run_id = new_session_id()
    variables = _variables(chosen, flags, run_id, mode)
    if live_from:
        variables["OTEL_AGENT_SESSION"] = session or run_id
    has_limits = chosen.has_limits or max_run_cost is not None
    may_refuse_calls = bool(chosen.replay) or has_limits
    with contextlib.ExitStack() as stack:
        if events:
            variables["OTEL_AGENT_EVENTS"] = stack.enter_context(relayed_to(events))
        outcome = supervise(
            command,
            variables,
            max_run_cost,
            ends_if_refused=may_refuse_calls,
            keeps_stdout=events != "-",
        )

    notices = outcome.notices
    if "overrun" in notices and not chosen.warn_only:
        overrun = notices.pop("overrun")
        notices.setdefault("limit", f"was passed: {overrun}")
    if has_limits and not _could_enforce_limits(notices):
        notices["unenforced"] = _UNENFORCED
    err = Printer(err=True)
    with contextlib.suppress(BrokenPipeError):  # the program's status is what counts
        if chosen.db:
            killed = outcome.status < 0 or "ended" in notices
            summarize(
                err,
                chosen.db,
                run_id,
                db,
                notices,
                killed=killed,
                resumed=mode.goes_live,
                recorded=recorded,
            )
        show_notices(err, notices)
    raise SystemExit(_exit_status(outcome))


def _could_enforce_limits(notices: Notices) -> bool:
    """Whether some call has asked the limits for permission, and none is known to have got past."""
    if "unrecorded" in notices:
        return False
    return any(kind in ("limit", "replay") or kind.startswith(PROCESS) for kind in notices)


def _check_before_starting(chosen: Settings, events: str | None, mode: ReplayMode) -> None:
    """Stop at a mistake that would otherwise show only once the program runs."""
    need_store_for_budgets(chosen)
    if mode.live_from and (mode.resumes or not chosen.replay):
        raise BadInput("--live-from needs --replay SESSION.")
    if chosen.replay and not mode.resumes:
        _check_recording(chosen.replay, chosen.db, mode)
    if events and chosen.db and os.path.realpath(events) == os.path.realpath(chosen.db):
        raise BadInput("--events would overwrite the store; name another file.")


def _check_recording(source: str, db: str | None, mode: ReplayMode) -> None:
    # Only a replay needs the code that reads exported files, so other runs start without it.
    from otel_agent.analysis.files import recorded_answers

    try:
        recorded_answers.answers(source, db, mode)
    except ReplayError as error:
        raise BadInput(f"--replay: {error}") from None


def _prepare_to_go_live(chosen: Settings, session: str | None, live_from: int) -> "RunFigures":
    """Return the figures of the recording, to set the new run against."""
    from otel_agent.analysis.files import run_difference

    if session == chosen.replay:
        raise BadInput("--live-from makes a new session, so --session needs another name.")
    return run_difference.figures_of_recording(chosen.replay or "", chosen.db, live_from)


def _variables(
    chosen: Settings, flags: Mapping[str, object], run_id: str, mode: ReplayMode
) -> dict[str, str]:
    """Return the environment variables that switch recording on, and pass the flags along."""
    variables = {
        "OTEL_AGENT_ENABLED": "1",
        "OTEL_AGENT_DB": chosen.db or "none",
        "OTEL_AGENT_SESSION": chosen.session or run_id,
        settings.RUN_VARIABLE: run_id,
        settings.RESUME_VARIABLE: "1" if mode.resumes else "",
        settings.LIVE_FROM_VARIABLE: str(mode.live_from or ""),
        settings.FILE_VARIABLE: settings.file_path(),
    }
    for name, given in flags.items():
        if given is not None:
            variable = settings.VARIABLES[name][0]
            variables[variable] = str(getattr(chosen, name))
    return variables


def _exit_status(outcome: Outcome) -> int:
    """Return the program's status, unless a limit or a failed replay overrides it."""
    if "limit" in outcome.notices:
        return _LIMIT_STATUS
    failed_by_itself = outcome.status != 0 and "ended" not in outcome.notices
    if "replay" in outcome.notices and not failed_by_itself:
        return _REPLAY_FAILED_STATUS
    if outcome.status < 0:
        return _SIGNAL_STATUS_BASE - outcome.status
    return outcome.status
