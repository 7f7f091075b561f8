"""`otel-agent run`, which records a program and prints its receipt."""

import contextlib
import os

import click

from otel_agent import settings
from otel_agent.analysis import stores, words
from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.reports.report import report
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import Session, find, load_run
from otel_agent.analysis.words import count
from otel_agent.base.controls import escape_controls
from otel_agent.base.errors import NoStore, StoreError
from otel_agent.cli.check import limit_options, warn_only_option
from otel_agent.cli.common import (
    BadInput,
    db_flag,
    db_option,
    load_settings,
    need_store_for_budgets,
    reading,
)
from otel_agent.cli.events import relayed_to
from otel_agent.cli.report import show_receipt
from otel_agent.cli.supervisor import Notices, supervise
from otel_agent.cli.terminal import Printer, one_line
from otel_agent.rules.replay import ReplayError
from otel_agent.settings import new_session_id, shown_path

_MAX_REQUESTS = 20
_MAX_FINDINGS = 3
_NOTICE_OPENINGS = {
    "unrecorded": "",
    "overrun": "",
    "limit": "a limit ",
    "replay": "the replay failed: ",
    "ended": "",
}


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
    help="Also write the events to this file. With -, they go to stdout and the program's output to stderr.",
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
    resume: str | None,
    resume_recent: bool,
    max_cost_usd: str | None,
    command: tuple[str, ...],
    **flags: object,
) -> None:
    """Run a Python program and record it, with no change to its code.

    For example: otel-agent run -- python app.py

    It exits with the program's status, or with 3 if a limit stopped it or the run cost more than --max-cost-usd.
    """
    if resumes := resume is not None or resume_recent:
        if session or flags["replay"] or (resume is not None and resume_recent):
            raise BadInput("Give only one of --resume, --resume-recent, --replay and --session.")
        with reading(db) as store:
            session = flags["replay"] = find(store, resume)
    chosen = load_settings(db=db, session=session, **flags)
    run_cost = (
        None if max_cost_usd is None else load_settings(max_cost_usd=max_cost_usd).max_cost_usd
    )
    refuses = bool(chosen.replay) or chosen.has_limits or run_cost is not None
    need_store_for_budgets(chosen)
    if chosen.replay and not resumes:
        _check_recording(chosen.replay, chosen.db)
    if events and chosen.db and os.path.realpath(events) == os.path.realpath(chosen.db):
        raise BadInput("--events would overwrite the store; name another file.")
    run_id = new_session_id()
    session = chosen.session or run_id
    variables = {
        "OTEL_AGENT_ENABLED": "1",
        "OTEL_AGENT_DB": chosen.db or "none",
        "OTEL_AGENT_SESSION": session,
    }
    variables |= {settings.RUN_VARIABLE: run_id, settings.RESUME_VARIABLE: "1" * resumes}
    variables[settings.FILE_VARIABLE] = settings.file_path()
    variables |= {
        settings.VARIABLES[name][0]: str(getattr(chosen, name))
        for name in flags
        if flags[name] is not None
    }
    with relayed_to(events) if events else contextlib.nullcontext() as spool:
        variables |= {"OTEL_AGENT_EVENTS": spool} if spool else {}
        status, notices = supervise(
            command, variables, run_cost, ends_if_refused=refuses, keeps_stdout=events != "-"
        )
    if "overrun" in notices and not chosen.warn_only:
        notices.setdefault("limit", f"was passed: {notices.pop('overrun')}")
    with contextlib.suppress(BrokenPipeError):  # the program's status is what counts
        if chosen.db:
            killed = status < 0 or "ended" in notices
            summarize(
                Printer(err=True), chosen.db, run_id, db, notices, killed=killed, resumed=resumes
            )
        _show_notices(Printer(err=True), notices)
    if "limit" in notices or ("replay" in notices and (not status or "ended" in notices)):
        raise SystemExit(3 if "limit" in notices else 1)
    raise SystemExit(128 - status if status < 0 else status)


def _check_recording(source: str, db: str | None) -> None:
    from otel_agent.analysis.files import recordings

    try:
        recordings.answers(source, db)
    except ReplayError as error:
        raise BadInput(f"--replay: {error}") from None


def _show_notices(out: Printer, notices: Notices) -> None:
    for kind, opening in _NOTICE_OPENINGS.items():
        if kind in notices:
            sentence, *lines_to_copy = notices[kind].split("\n")
            out.say(f"otel-agent: {opening}{sentence}", fg="red")
            for line in lines_to_copy:
                out.write(f"  {one_line(line)}")


def _show_resumption(out: Printer, session: Session, reason: str | None) -> None:
    replayed = [call for call in session.calls if call.replayed]
    bill = figures.bill_as_recorded(replayed)
    saved = (
        words.dollars(bill.cost_usd, bill.unpriced_calls)
        if bill.cost_usd is not None
        else "an unknown amount"
    )
    saving = f", which saved {saved}" if replayed else ""
    out.say(f"Resumed: the recording answered {count(len(replayed), 'call')}{saving}.")
    live = next(
        (number for call, number in session.call_numbers.items() if not call.replayed), None
    )
    since = f", since {reason}" if reason else ""
    out.say(f"It went live at call {live}{since}." if live else "It never went live.")


def summarize(
    out: Printer,
    path: str,
    run_id: str,
    db: str | None,
    notices: Notices,
    killed: bool = False,
    resumed: bool = False,
) -> None:
    if trouble := stores.catch_up(path, patience=1):
        return out.say(f"otel-agent: there is no receipt yet, since {trouble}")
    try:
        with stores.snapshot(path) as store:
            session = load_run(store, run_id)
            receipt, findings = (
                (report(session), diagnose(session).findings) if session else (None, [])
            )
        if killed and session:  # a writer marks the rows, for those who read the tables themselves
            stores.prepare(path)
    except NoStore:
        session = receipt = None
    except StoreError as error:
        return out.say(f"otel-agent: cannot read {shown_path(path)}: {error}")
    if session is None or receipt is None:
        if "unrecorded" in notices or "replay" in notices:
            return out.say("otel-agent: nothing was recorded.")
        if "connected" in notices:
            return out.say(
                f"otel-agent: nothing was recorded, though {notices['connected'].partition(', and')[0]}."
            )
        return out.say(
            "otel-agent: nothing was recorded. Either the program called no model that we capture, or it "
            "names a store of its own, or its Python has no otel-agent installed."
        )
    dearest = sorted(receipt.chats, key=lambda request: -(request.cost_usd or 0))[:_MAX_REQUESTS]
    if resumed or "replay" in notices:  # the run as a whole was not free
        receipt.replayed_calls = 0
    show_receipt(out, sorted(dearest, key=lambda request: request.request), receipt)
    if resumed:
        _show_resumption(out, session, notices.get("live"))
    out.write()
    for finding in findings[:_MAX_FINDINGS]:
        out.say(f"{finding.kind}, {finding.message}", "! ", fg="yellow")
    if findings[_MAX_FINDINGS:]:
        out.say(f"And {len(findings) - _MAX_FINDINGS} more.", "! ", fg="yellow")
    if findings:
        out.write()
    names = list(dict.fromkeys(chat.record.session_id for chat in session.chats))
    where = f"session {session.id}" if len(names) == 1 else count(len(names), "session")
    calls, tokens = count(len(session.calls), "call"), words.number(receipt.total.total_tokens)
    out.say(f"Recorded {calls} and {tokens} tokens in {shown_path(path)}, as {where}.")
    command = (
        f"{'diagnose' if findings else 'info'} {session.handle}" if len(names) == 1 else "sessions"
    )
    return out.write(
        f"next: {out.style(escape_controls(f'otel-agent {command}{db_flag(db)}'), fg='cyan')}"
    )
