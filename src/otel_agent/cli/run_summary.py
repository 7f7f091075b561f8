"""What `run` and `demo` print after the program: its receipt, findings and notices."""

from typing import TYPE_CHECKING, NamedTuple

from otel_agent.analysis import stores, words
from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.findings.finding import Finding
from otel_agent.analysis.reports.report import ReceiptRow, Report, report
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import Session, load_run
from otel_agent.analysis.words import count
from otel_agent.base.errors import NoStore, StoreError
from otel_agent.cli.common import db_flag
from otel_agent.cli.receipt import show_receipt
from otel_agent.cli.supervisor import Notices
from otel_agent.cli.terminal import Printer, folded_row, one_line
from otel_agent.settings import shown_path

if TYPE_CHECKING:
    from otel_agent.analysis.files.run_difference import RunFigures

_MAX_CHANGED_ANSWERS = 5
_MAX_REQUESTS = 20
_MAX_FINDINGS = 3
# The kinds of notices that are printed, in order, and the words that go before each one's text.
_NOTICE_OPENINGS = {
    "unrecorded": "",
    "unenforced": "",
    "overrun": "",
    "limit": "a limit ",
    "replay": "the replay failed: ",
    "ended": "",
}


class _RecordedRun(NamedTuple):
    session: Session
    receipt: Report
    findings: list[Finding]


def summarize(
    out: Printer,
    path: str,
    run_id: str,
    db: str | None,
    notices: Notices,
    killed: bool = False,
    resumed: bool = False,
    recorded: "RunFigures | None" = None,
) -> None:
    """Print a run's receipt, its worst findings, and the command to run next.

    `path` is the store's, and `db` is the --db that the user gave, for that command. `recorded`
    are the figures of the run that this one replayed a part of.
    """
    trouble = stores.catch_up(path, patience=1)
    if trouble:
        out.say(f"otel-agent: there is no receipt yet, since {trouble}")
        return
    try:
        run = _read_run(path, run_id)
        if run and killed:  # a writer marks the rows, for those who read the tables themselves
            stores.prepare(path)
    except NoStore:
        run = None
    except StoreError as error:
        out.say(f"otel-agent: cannot read {shown_path(path)}: {error}")
        return
    if run is None:
        out.say(f"otel-agent: {_nothing_recorded(notices)}")
        return
    if resumed or "replay" in notices:  # the run as a whole was not free
        run.receipt.replayed_calls = 0
    show_receipt(out, _costliest_requests(run.receipt), run.receipt)
    if resumed:
        _show_replayed_calls(out, run.session, "Replayed" if recorded else "Resumed")
        _show_first_live_call(out, run.session, reason=notices.get("live"))
    out.write()
    _show_findings(out, run.findings)
    _show_where_recorded(out, run, path, db)
    if recorded:
        _show_difference(out, recorded, run.session)


def show_notices(out: Printer, notices: Notices) -> None:
    """Print each notice's sentence. Its further lines are left unwrapped, to be copied."""
    for kind, opening in _NOTICE_OPENINGS.items():
        if kind in notices:
            sentence, *lines_to_copy = notices[kind].split("\n")
            out.say(f"otel-agent: {opening}{sentence}", fg="red")
            for line in lines_to_copy:
                out.write(f"  {one_line(line)}")


def _read_run(path: str, run_id: str) -> _RecordedRun | None:
    with stores.snapshot(path) as store:
        session = load_run(store, run_id)
        if session is None:
            return None
        return _RecordedRun(session, report(session), diagnose(session).findings)


def _nothing_recorded(notices: Notices) -> str:
    """Say that nothing was recorded, and what we know of the cause."""
    if "unrecorded" in notices or "replay" in notices:  # the notice follows, with the cause
        return "nothing was recorded."
    if "connected" in notices:
        connection = notices["connected"].partition(", and")[0]
        return f"nothing was recorded, though {connection}."
    return (
        "nothing was recorded. Either the program called no model that we capture, or it "
        "names a store of its own, or its Python has no otel-agent installed."
    )


def _costliest_requests(receipt: Report) -> list[ReceiptRow]:
    """Return the requests that cost the most, in the order in which they ran."""
    by_cost = sorted(receipt.chats, key=lambda row: row.cost_usd or 0, reverse=True)
    return sorted(by_cost[:_MAX_REQUESTS], key=lambda row: row.request)


def _show_replayed_calls(out: Printer, session: Session, verb: str) -> None:
    replayed = [call for call in session.calls if call.replayed]
    bill = figures.bill_as_recorded(replayed)
    if not replayed:
        saving = ""
    elif bill.cost_usd is None:
        saving = ", which saved an unknown amount"
    else:
        saving = f", which saved {words.dollars(bill.cost_usd, bill.unpriced_calls)}"
    out.say(f"{verb}: the recording answered {count(len(replayed), 'call')}{saving}.")


def _show_first_live_call(out: Printer, session: Session, reason: str | None) -> None:
    live_calls = [number for call, number in session.call_numbers.items() if not call.replayed]
    if not live_calls:
        out.say("It never went live.")
    elif reason:
        out.say(f"It went live at call {live_calls[0]}, since {reason}.")
    else:
        out.say(f"It went live at call {live_calls[0]}.")


def _show_difference(out: Printer, recorded: "RunFigures", session: Session) -> None:
    """Print a run's cost, steps and changed answers beside those of its recording."""
    from otel_agent.analysis.files import run_difference

    now = run_difference.figures_of(session)
    changed = run_difference.changed_endings(recorded, now)
    cost = words.dollars(now.cost_usd, now.unpriced_calls)
    is_priced = not (recorded.unpriced_calls or now.unpriced_calls)
    if is_priced and recorded.cost_usd and now.cost_usd is not None:
        cost += f" {words.growth(now.cost_usd / recorded.cost_usd - 1)}"
    rows = [
        ("cost", words.dollars(recorded.cost_usd, recorded.unpriced_calls), cost),
        ("calls", f"{recorded.llm_calls:,}", f"{now.llm_calls:,}"),
        ("tool calls", f"{recorded.tool_calls:,}", f"{now.tool_calls:,}"),
    ]
    for one in changed[:_MAX_CHANGED_ANSWERS]:
        rows.append(folded_row(f"answer {one.request}", one.recorded, one.now))
    out.write()
    out.side_by_side(["recorded", "now"], rows)
    if not changed:
        out.say("No answer has changed.")
    elif len(changed) > _MAX_CHANGED_ANSWERS:
        out.say(f"And {len(changed) - _MAX_CHANGED_ANSWERS:,} more answers have changed.")
    out.say("A replayed call counts here for what it once cost.", dim=True)


def _show_findings(out: Printer, findings: list[Finding]) -> None:
    if not findings:
        return
    for finding in findings[:_MAX_FINDINGS]:
        out.say(f"{finding.kind}, {finding.message}", first="! ", fg="yellow")
    if len(findings) > _MAX_FINDINGS:
        out.say(f"And {len(findings) - _MAX_FINDINGS} more.", first="! ", fg="yellow")
    out.write()


def _show_where_recorded(out: Printer, run: _RecordedRun, path: str, db: str | None) -> None:
    """Say which store and session hold the run, and suggest the command that shows more."""
    session = run.session
    session_ids = {chat.record.session_id for chat in session.chats}
    if len(session_ids) != 1:
        where = count(len(session_ids), "session")
        command = "sessions"
    elif run.findings:
        where = f"session {session.id}"
        command = f"diagnose {session.handle}"
    else:
        where = f"session {session.id}"
        command = f"info {session.handle}"
    calls = count(len(session.calls), "call")
    tokens = words.number(run.receipt.total.total_tokens)
    out.say(f"Recorded {calls} and {tokens} tokens in {shown_path(path)}, as {where}.")
    out.suggest(f"otel-agent {command}{db_flag(db)}")
