"""What `diagnose --since` prints: the problems that a period's sessions have in common."""

import math
import shlex
from datetime import tzinfo

from otel_agent.analysis.findings.problems import Problem, Problems, problems
from otel_agent.analysis.findings.versions import VersionChange
from otel_agent.analysis.selection import Period
from otel_agent.analysis.words import count, dollars, duration, listed, percent
from otel_agent.cli.common import (
    db_flag,
    for_json,
    note_tests_left_out,
    reading,
    store_path,
    to_the_minute,
)
from otel_agent.cli.terminal import Printer, progress

_MAX_IN_TEXT = 10
_MAX_IN_JSON = 1000
_MAX_TREND_POINTS = 14


def show_problems(period: Period, tz: tzinfo | None, db: str | None, *, as_json: bool) -> None:
    """Check the chats of a period, and print their problems, the worst first."""
    limit = _MAX_IN_JSON if as_json else _MAX_IN_TEXT
    with reading(db) as store, progress("Checking chats:") as show_progress:
        found = problems(store, store_path(db), period, slice(0, limit), progress=show_progress)
    if as_json:
        Printer().json(for_json(found, tz))
    else:
        _show_list(Printer(), found, period.zone, db)


def _show_list(out: Printer, found: Problems, zone: tzinfo, db: str | None) -> None:
    checked = f"{count(found.checked_chats, 'chat')} checked"
    if found.total:
        out.say(f"{count(found.total, 'problem')}, the worst first ({checked})", bold=True)
    elif found.checked_chats:
        out.say(f"No problems ({checked})", bold=True)
    else:
        out.say(f"No chat matches ({checked})", bold=True)
    if found.tests_left_out:
        note_tests_left_out(out, found.tests_left_out)
    may_be_older = bool(found.unchecked_older_chats)
    for rank, problem in enumerate(found.problems, 1):
        out.write()
        colour = "green" if problem.state == "fixed" else "yellow"
        out.say(f"{problem.title} ({problem.kind})", first=f"{rank}. ", bold=True, fg=colour)
        out.facts(_facts(problem, zone, may_be_older=may_be_older), indent="   ")
        if problem.version_change:
            _show_change(out, problem.version_change)
        _show_examples(out, problem, db)
    left_out = found.total - len(found.problems)
    if left_out:
        out.say(f"--json has the other {left_out:,}.", dim=True)
    if found.problems and may_be_older:
        older = count(found.unchecked_older_chats, "older chat")
        out.say(
            f"It did not check {older}. To learn when a problem began, give an earlier --since.",
            dim=True,
        )


def _show_change(out: Printer, change: VersionChange) -> None:
    """Print what changed from one version of the prompt to the next."""
    out.say(f"From prompt {change.before} to {change.after}:", first="   ")
    for line in change.removed_lines:
        out.say(line, first="     - ", fg="red")
    for line in change.added_lines:
        out.say(line, first="     + ", fg="green")
    if change.more_lines:
        out.say(f"and {count(change.more_lines, 'more line')}", first="     ", dim=True)
    tools = {"-": change.removed_tools, "+": change.added_tools, "~": change.changed_tools}
    for sign, names in tools.items():
        if names:
            out.say(f"tools: {listed(names)}", first=f"     {sign} ")
    out.say("Examples:", first="   ")


def _show_examples(out: Printer, problem: Problem, db: str | None) -> None:
    """Print some chats that have the problem, and the command that explains the first."""
    for example in problem.examples:
        line = f"chat {example.chat_id}: {example.user_message or '(no text)'}"
        out.say(line, first="     ", rest="       ", dim=True)
    trace_id = problem.examples[0].trace_id
    if trace_id:
        out.suggest(f"otel-agent diagnose {shlex.quote(trace_id[:12])}{db_flag(db)}", indent="   ")


def _facts(problem: Problem, zone: tzinfo, *, may_be_older: bool) -> list[tuple[str, str]]:
    facts = {
        "state": _state(problem),
        "wasted": _wasted(problem),
        "seen in": _seen_in(problem),
        "trend": _trend(problem),
        "first seen": _first_seen(problem, zone, may_be_older=may_be_older),
        "what to do": "" if problem.state == "fixed" else problem.advice,
    }
    return [(name, value) for name, value in facts.items() if value]


def _state(problem: Problem) -> str:
    if problem.state == "back":  # its detail opens with that word
        return problem.state_detail
    return f"{problem.state}: {problem.state_detail}"


def _wasted(problem: Problem) -> str:
    amounts = []
    if problem.cost_usd is not None:
        amounts.append(f"about {dollars(problem.cost_usd, problem.unpriced_requests)}")
    if problem.ms:
        amounts.append(duration(problem.ms))
    return " and ".join(amounts)


def _seen_in(problem: Problem) -> str:
    text = f"{count(problem.requests, 'request')} of {count(problem.sessions, 'session')}"
    rate = percent(problem.requests / problem.agent_requests)
    text += f", {rate} of the agent's {problem.agent_requests:,}"
    if problem.requests_before is not None:
        text += f"; {problem.requests_before:,} in the period before"
    return text


def _trend(problem: Problem) -> str:
    """Return the number of requests over time. Neighbouring points are added up to fit a line."""
    requests = [point.requests for point in problem.trend]
    step = math.ceil(len(requests) / _MAX_TREND_POINTS)
    sums = [sum(requests[start : start + step]) for start in range(0, len(requests), step)]
    return " ".join(map(str, sums))


def _first_seen(problem: Problem, zone: tzinfo, *, may_be_older: bool) -> str:
    """Say when the problem first appeared, and with which prompt and model."""
    first = problem.first_seen
    text = to_the_minute(first.ts, zone)
    if may_be_older:
        text += " or earlier"
    if first.prompt_version:
        text += f", prompt {first.prompt_version}"
    if first.model:
        text += f", {first.model}"
    return text
