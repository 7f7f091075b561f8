"""What went wrong in a session, ranked by the money or time at stake.

A false alarm is a fault.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from msgspec import Struct

from otel_agent.analysis import words
from otel_agent.analysis.findings import (
    about_cache,
    about_calls,
    about_loops,
    about_messages,
    about_tools,
    about_waste,
)
from otel_agent.analysis.findings.finding import Finding
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import Session
from otel_agent.store.read.totals import Totals

_NOTICEABLE_MS = 1000


class Check(NamedTuple):
    """Describes one kind of finding: how it is found, and what to do about it."""

    kind: str
    find: Callable[[Session], Iterable[Finding]]
    advice: str
    needs_text: bool = False  # so without stored text, finding nothing proves nothing


CHECKS = (
    Check(
        "loop",
        about_loops.loops,
        "Have the tool say what to try instead, tell the agent when to give up, "
        "and set max_repeats.",
        needs_text=True,
    ),
    Check(
        "unanswered_result",
        about_tools.unanswered_results,
        "Allow one more step, or ask for an answer before the last step.",
    ),
    Check(
        "large_message",
        about_messages.large_messages,
        "Shorten it or split it into pages, and drop it from the history once it is used.",
        needs_text=True,
    ),
    Check(
        "context_truncated",
        about_messages.truncations,
        "Keep the user's request when you shorten the history, and summarize the rest.",
        needs_text=True,
    ),
    Check(
        "cache_miss",
        about_cache.cache_misses,
        "Keep the start of the prompt the same. Move what changes, such as the time, to its end.",
        needs_text=True,
    ),
    Check(
        "cache_off",
        about_waste.caches_that_are_off,
        "Ask for the cache in each request. The profile of an example names the parameter.",
        needs_text=True,
    ),
    Check(
        "unused_tools",
        about_waste.unused_tools,
        "Offer only the tools that the agent needs. The profile of an example names the others.",
        needs_text=True,
    ),
    Check(
        "model_mismatch", about_calls.model_mismatches, "Check the gateway's routes and fallbacks."
    ),
    Check(
        "unknown_tool",
        about_tools.unknown_tools,
        "Offer the tool, or take its name out of the prompt.",
        needs_text=True,
    ),
    Check(
        "tool_errors",
        about_tools.tool_errors,
        "Read the errors. Fix the tool, or describe its arguments more exactly.",
    ),
    Check(
        "slow_tools",
        about_tools.slow_tools,
        "Cache its results, give it a timeout, or run it beside other work.",
    ),
    Check(
        "retries",
        about_calls.retries,
        "After a 429, send less at once or raise your quota. Otherwise add a fallback model.",
    ),
    Check(
        "output_cut",
        about_calls.cut_outputs,
        "Allow more output tokens, or ask for a shorter answer.",
    ),
    Check(
        "unknown_cost",
        about_calls.unknown_costs,
        "Give the price under [prices] in otel-agent.toml, or ask streams for their usage.",
    ),
)
KINDS = tuple(check.kind for check in CHECKS)
# The others depend on shares of the whole, or on what the request does next.
SURE_WHILE_RUNNING = ("loop", "model_mismatch", "unknown_tool")


class Diagnosis(Struct):
    """Holds a session's findings, the worst first."""

    session_id: str
    findings: list[Finding]
    notes: list[str]  # what could not be checked, and failures that were not silent


def diagnose(
    session: Session, called: str = "session", with_minor: Collection[str] = ()
) -> Diagnosis:
    """Run every check on a session.

    `called` is what messages call the whole. `with_minor` are the kinds whose minor findings are
    wanted too.
    """
    whole = figures.totals_of(session.chats)
    whole_ms = figures.times(session, session.chats).task_ms
    shown = []
    hidden = 0
    for check in CHECKS:
        for finding in check.find(session):
            finding.kind = check.kind
            _weigh(finding, whole, whole_ms, called)
            if finding.minor and finding.kind not in with_minor:
                hidden += 1
            else:
                shown.append(finding)
    shown.sort(key=lambda finding: (finding.minor, -finding.share))

    notes = _notes(session)
    if hidden:
        command = f"otel-agent diagnose {session.handle} --all"
        notes.append(f"To see {words.count(hidden, 'minor finding')}, run: {command}")
    return Diagnosis(session.id, shown, notes)


def lacks_text_for(session: Session, kinds: Collection[str]) -> bool:
    """Whether a check of these kinds needs the text of a call that was stored without it."""
    if not any(check.needs_text and check.kind in kinds for check in CHECKS):
        return False
    return any(call.request_frame_id is None and call.has_ending for call in session.calls)


def _weigh(finding: Finding, whole: Totals, whole_ms: int | None, called: str) -> None:
    """Set a finding's share of the whole, and add what is at stake to its description."""
    cost_share = _share(finding.cost_usd, whole.cost_usd)
    time_share = _share(finding.ms, whole_ms)
    is_noticeable = (finding.ms or 0) >= _NOTICEABLE_MS
    # Time decides only if there is enough of it to matter, or no money to go by.
    if cost_share and not is_noticeable:
        time_share = 0.0
    finding.share = round(max(cost_share, time_share), 4)

    stakes = []
    if cost_share:
        cost = words.dollars(finding.cost_usd)
        if finding.estimated:
            cost = f"about {cost}"
        whole_name = "known cost" if whole.unpriced_calls else called
        stakes.append(f"{cost}, {words.percent(cost_share)} of the {whole_name}")
    if time_share > cost_share and is_noticeable:
        duration = words.duration(finding.ms)
        stakes.append(f"{duration}, {words.percent(time_share)} of the {called}'s time")
    if stakes:
        finding.describe(f"{finding.description} ({'; '.join(stakes)})")


def _share(part: float | None, whole: float | None) -> float:
    if not part or not whole:
        return 0.0
    return min(1.0, part / whole)


def _notes(session: Session) -> list[str]:
    """Return the notes about what could not be checked, and about failures that were not silent."""
    notes = []
    if not all(chat.has_calls for chat in session.chats):
        notes.append(
            "Some chats were recorded without their calls, as RA-H does, "
            "so only their tools were checked."
        )
    if lacks_text_for(session, KINDS):
        notes.append(
            "Some calls have no stored text, "
            "so their messages, cache use and tool results were not checked."
        )
    return notes + ending_notes(session)


def ending_notes(session: Session) -> list[str]:
    """Return the notes about requests that ended in an error or at a limit."""
    notes = []
    failed = [chat.record for chat in session.requests if chat.record.status == "error"]
    if failed:
        last = words.excerpt(failed[-1].error, 160) or "no message"
        notes.append(f"{words.count(len(failed), 'request')} ended in an error; the last: {last}")
    stopped = [chat.record for chat in session.requests if chat.record.status == "limited"]
    if stopped:
        last = words.excerpt(stopped[-1].error, 200).removeprefix("LimitExceeded: ")
        notes.append(f"{words.count(len(stopped), 'request')} ended at a limit; the last: {last}")
    return notes
