"""Findings about tool calls: errors, unanswered results, slow tools and unknown ones."""

import difflib
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from otel_agent.analysis.findings.about_loops import all_loops, step_of
from otel_agent.analysis.findings.finding import (
    MAX_EXAMPLES,
    Finding,
    about,
    calls_until,
    command_to_show,
    commonest,
    cost_of,
    request_numbers,
    time_of,
)
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.histories import as_text
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import count, duration, excerpt, times
from otel_agent.protocols import lenient_json
from otel_agent.rules import tool_results
from otel_agent.rules.actions import Action
from otel_agent.store.read.records import CallRecord, ToolRecord

_MIN_ERRORS = 2
MIN_ERROR_SHARE = 0.2
_LASTING_ERRORS = 3  # with one message
_SLOW_MS = 5000
_MIN_SLOW_SHARE = 1 / 3
# The keys under which the protocols nest the definitions of tools.
_NESTING_KEYS = (
    "function",
    "custom",
    "tools",
    "toolSpec",
    "functionDeclarations",
    "function_declarations",
)


def failed(tool: ToolRecord) -> bool:
    """Whether a tool call failed. Other writers and older releases may have stored a success."""
    if tool.failed:
        return True
    if not tool.inferred:
        return False
    return bool(tool_results.has_failed(tool.tool_name, tool.arguments, tool.result))


def tool_errors(session: Session) -> Iterator[Finding]:
    """Yield a finding for each tool that often fails, unless a loop accounts for all of that."""
    failing = {tool for tool in session.tools if _is_error(tool)}
    if not failing:
        return
    in_loops = {taken.record for loop in all_loops(session) for taken in loop}
    for runs in grouped(session.tools, lambda tool: tool.tool_name).values():
        failures = [tool for tool in runs if tool in failing]
        fails_often = len(failures) >= max(_MIN_ERRORS, MIN_ERROR_SHARE * len(runs))
        if fails_often and not in_loops.issuperset(failures):
            yield _about_errors(session, runs, failures)


def lasting_errors(request: ChatNode) -> list[ToolRecord]:
    """Return the last run of each tool in a request, if that failed.

    A tool that runs the model's own code is left out, since its errors are the model's.
    """
    tools = [tool for chat in request.family() for tool in chat.tools]
    last_runs = {tool.tool_name: tool for tool in sorted(tools, key=lambda tool: tool.start_us)}
    return [
        tool
        for name, tool in last_runs.items()
        if _is_error(tool) and not tool_results.runs_code(name)
    ]


def cause_of_errors(tool_name: str) -> str:
    return f"{tool_name} keeps failing"


def cost_of_asking_for(session: Session, tools: list[ToolRecord]) -> float | None:
    """Return the cost of the calls that asked for some tool calls."""
    around = [_calls_around(session, tool) for tool in tools]
    return cost_of({calls[0] for calls in around if calls})


def _is_error(tool: ToolRecord) -> bool:
    """Whether a tool call failed, and did not merely find nothing."""
    return failed(tool) and step_of(tool, turn=None).no_result == "failed"


def _about_errors(session: Session, runs: list[ToolRecord], failures: list[ToolRecord]) -> Finding:
    name = runs[0].tool_name
    errors = Counter(excerpt(_output(tool), 120) or "no message" for tool in failures)
    around_the_last = _calls_around(session, failures[-1])
    last_call = around_the_last[-1] if around_the_last else None
    finding = about(
        session,
        failures,
        f"{name} failed {len(failures):,} of {len(runs):,} times",
        evidence=commonest(errors),
        command=command_to_show(session, failures[-1], sent_by=last_call),
        cause=cause_of_errors(name),
    )
    finding.cost_usd = cost_of_asking_for(session, failures)
    finding.ms = time_of(session, failures)
    if failures[0].inferred:
        # Trying code and reading its errors is how an agent works, and a failure that it got past
        # was noticed.
        got_past = runs[-1] is not failures[-1] and max(errors.values()) < _LASTING_ERRORS
        finding.minor = got_past or tool_results.runs_code(name)
    return finding


def _output(tool: ToolRecord) -> str:
    return tool.error or as_text(tool.result)


def _invocation(tool: ToolRecord) -> str:
    return f"{tool.tool_name}({excerpt(tool.args_json, 50)})"


def _calls_around(session: Session, tool: ToolRecord) -> list[CallRecord]:
    """Return the call that asked for a tool and the call that read its result, if they exist."""
    chat = session.chat_of.get(tool)
    if chat is None:
        return []
    following = calls_until(chat, tool)
    return chat.calls[max(0, following - 1) : following + 1]


def unanswered_results(session: Session) -> Iterator[Finding]:
    """Yield a finding if requests ended on a tool's result.

    The work was done and paid for, and nobody got an answer from it.
    """
    tools = [chat.tools[-1] for chat in session.requests if _ends_unanswered(session, chat)]
    if not tools:
        return
    evidence = [f"{_invocation(tool)} -> {excerpt(_output(tool))}" for tool in tools[:MAX_EXAMPLES]]
    yield about(
        session,
        tools,
        f"the run ended on a result of {tools[0].tool_name}, which the model never answered",
        evidence=evidence,
        command="calls",
        cause=[f"Runs end on a result of {tool.tool_name}, without an answer" for tool in tools],
    )


def _ends_unanswered(session: Session, chat: ChatNode) -> bool:
    """Whether the model never answered the result of a chat's last tool call."""
    if not chat.tools or not chat.calls or chat.record.status not in ("ok", "error"):
        return False
    tool = chat.tools[-1]
    if tool.latency_ms is None or (tool.success is None and not tool.inferred):
        return False  # the provider ran it, or it has not ended, or it waits for a person
    later_calls = [call for call in chat.calls if call.start_us > tool.start_us]
    if later_calls:
        return not any(_has_answer(session, call) for call in later_calls)
    # A program may run a tool of its own accord, or take a tool's result for the answer.
    if not tool.tool_call_id or tool.inferred or Action(tool.tool_name, None).is_final:
        return False
    return len(chat.calls) > 1 and as_text(tool.result) != chat.record.assistant_message


def _has_answer(session: Session, call: CallRecord) -> bool:
    """Whether the model answered a call. If the response is not stored, we assume that it did."""
    if call.outcome == "error" or not call.has_ending:
        return False
    if call.tool_requests or not call.response_body_id:
        return True
    return session.histories.answer(call).size > 0


def slow_tools(session: Session) -> Iterator[Finding]:
    """Yield a finding for each tool whose slow runs took much of their requests' time."""
    for name, tools in _slow_runs_by_name(session).items():
        chats = []
        for number in request_numbers(session, tools):
            chats += session.requests[number - 1].family()
        # A tool that runs a sub-agent is waiting for a model.
        calls = [call for chat in chats for call in chat.calls]
        ms = time_of(session, [*tools, *calls]) - time_of(session, calls)
        requests_ms = figures.times(session, chats).task_ms or 0
        if ms < max(_SLOW_MS, _MIN_SLOW_SHARE * requests_ms):
            continue

        took = duration(ms)
        if any(tool.inferred for tool in tools):
            took = f"about {took}"
        slowest = sorted(tools, key=lambda tool: -time_of(session, [tool]))[:MAX_EXAMPLES]
        finding = about(
            session,
            tools,
            f"{name} took {took} in {count(len(tools), 'slow run')}",
            evidence=[_quote_slow_run(session, tool) for tool in slowest],
            command="report",
            cause=f"{name} is slow",
        )
        finding.ms = ms
        # A transcript does not tell a tool's own time from the wait for a person's permission.
        finding.minor = all(tool.is_from_a_transcript for tool in tools)
        yield finding


def _slow_runs_by_name(session: Session) -> dict[str, list[ToolRecord]]:
    """Group the slow tool calls by name. Those that share a timing are named as in "a or b"."""
    slow = [tool for tool in session.tools if time_of(session, [tool]) >= _SLOW_MS]
    names = {}
    for together in grouped(slow, _timing_of).values():
        name = " or ".join(sorted({tool.tool_name for tool in together}))
        names.update(dict.fromkeys(together, name))
    return grouped(slow, lambda tool: names[tool])


def _timing_of(tool: ToolRecord) -> Hashable:
    """Return a key for the measurement that a tool call's time comes from.

    Tools that were asked for together and not measured share one gap between calls, and any of
    them may be the slow one.
    """
    if tool.inferred:
        return tool.parent_span_id, tool.start_us
    return tool


def _quote_slow_run(session: Session, tool: ToolRecord) -> str:
    line = f"{_invocation(tool)}: {duration(time_of(session, [tool]))}"
    if not tool.ended:
        line += ", not ended"
    return line


def unknown_tools(session: Session) -> Iterator[Finding]:
    """Yield a finding for each tool that the model asked for and was not offered."""
    offered: dict[str | None, set[str]] = {}  # by the id of a list of tools
    asked_in: dict[str, list[CallRecord]] = {}
    for call in session.calls:
        if not call.tool_requests or call not in session.histories.of:
            continue
        if call.tools_id not in offered:
            definitions = lenient_json.decode(session.histories.tools_json(call) or "[]")
            offered[call.tools_id] = _offered_names(definitions)
        known = offered[call.tools_id]
        for name in {str(request.get("name")) for request in call.tool_requests}:
            if known and name not in known:
                asked_in.setdefault(name, []).append(call)
    for name, calls in asked_in.items():
        yield _about_unknown(session, name, calls, offered=sorted(offered[calls[0].tools_id]))


def _about_unknown(
    session: Session, name: str, calls: list[CallRecord], offered: list[str]
) -> Finding:
    evidence = [f"offered: {excerpt(', '.join(offered), 200)}"]
    for nearest in difflib.get_close_matches(name, offered, n=1):
        evidence.append(f"the nearest is {nearest}")
    finding = about(
        session,
        calls,
        f"the model asked {times(len(calls))} for {name}, a tool that it was not offered",
        evidence=evidence,
        command=f"calls {session.call_numbers[calls[0]]} --raw",
        cause=f"The model asks for {excerpt(name)}, which it was not offered",
    )
    finding.cost_usd = cost_of(calls)
    finding.ms = time_of(session, calls)
    return finding


def _offered_names(definitions: Any) -> set[str]:
    """Return the names in any protocol's list of tools, or none if the model can get others."""
    names = set()
    queue = [definitions]
    for value in queue:
        if type(value) is list:
            queue += value
        elif type(value) is dict:
            if _brings_unlisted_tools(value):
                return set()
            if lenient_json.name(value.get("name")):
                names.add(value["name"])
            queue += [value[key] for key in _NESTING_KEYS if key in value]
    return names


def _brings_unlisted_tools(definition: dict[str, Any]) -> bool:
    kind = str(definition.get("type"))
    if "tool_search" in kind or "toolset" in kind:
        return True
    return any(key in definition for key in ("computerUse", "computer_use", "mcpServers"))
