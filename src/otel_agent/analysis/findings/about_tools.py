"""Findings about tool calls."""

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from otel_agent.analysis.findings.about_loops import all_loops, step_of
from otel_agent.analysis.findings.finding import (
    MAX_EXAMPLES,
    Finding,
    about,
    cost_of,
    see_tools,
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

_MIN_ERRORS, _MIN_ERROR_SHARE = 2, 0.2
_LASTING_ERRORS = 3  # with one message
_SLOW_MS, _MIN_SLOW_SHARE = 5000, 1 / 3


def tool_errors(session: Session) -> Iterator[Finding]:
    failing = {
        tool for tool in session.tools if failed(tool) and step_of(tool, None).no_result == "failed"
    }
    in_loops = {taken.record for loop in all_loops(session) for taken in loop} if failing else set()
    for name, tools in grouped(session.tools, lambda tool: tool.tool_name).items():
        failures = [tool for tool in tools if tool in failing]
        if len(failures) < max(_MIN_ERRORS, _MIN_ERROR_SHARE * len(tools)) or in_loops.issuperset(
            failures
        ):
            continue
        errors = Counter(
            excerpt(tool.error or as_text(tool.result), 120) or "no message" for tool in failures
        )
        evidence = (f"{times(n)}: {error}" for error, n in errors.most_common(MAX_EXAMPLES))
        around = [_calls_around(session, tool) for tool in failures]
        what = f"{name} failed {len(failures):,} of {len(tools):,} times"
        command = see_tools(session, around[-1][-1] if around[-1] else None, failures[-1])
        finding = about(session, failures, what, evidence, command, f"{name} keeps failing")
        finding.cost_usd = cost_of({call for calls in around for call in calls[:1]})
        finding.ms = time_of(session, failures)
        # Trying code and reading its errors is how an agent works, and a failure that it got past was noticed.
        got_past = tools[-1] not in failing and max(errors.values()) < _LASTING_ERRORS
        finding.minor = bool(failures[0].inferred) and (got_past or tool_results.runs_code(name))
        yield finding


def _calls_around(session: Session, tool: ToolRecord) -> list[CallRecord]:
    """The one that asked for it, and the one that read its result."""
    calls = chat.calls if (chat := session.chat_of.get(tool)) else []
    after = bisect.bisect(calls, tool.start_us, key=lambda call: call.start_us)
    return calls[max(0, after - 1) : after + 1]


def failed(tool: ToolRecord) -> bool:
    """Rows of other writers and of older releases may call a failure a success."""
    return tool.failed or bool(
        tool.inferred and tool_results.has_failed(tool.tool_name, tool.arguments, tool.result)
    )


def unanswered_results(session: Session) -> Iterator[Finding]:
    """The work was done and paid for, and nobody got an answer from it."""
    tools = []
    for chat in session.requests:
        tool = (
            chat.tools[-1]
            if chat.tools and chat.calls and chat.record.status in ("ok", "error")
            else None
        )
        if tool is None or tool.latency_ms is None or (tool.success is None and not tool.inferred):
            continue  # the provider ran it, or it has not ended, or it waits for a person
        later = [call for call in chat.calls if call.start_us > tool.start_us]
        if later:
            is_unanswered = not any(_has_answer(session, call) for call in later)
        else:  # a program may run a tool of its own accord, or take a tool's result for the answer
            is_asked_for = (
                tool.tool_call_id
                and not tool.inferred
                and not Action(tool.tool_name, None).is_final
            )
            is_unanswered = (
                bool(is_asked_for) and len(chat.calls) > 1 and not _is_the_answer(chat, tool)
            )
        tools += [tool] * is_unanswered
    if tools:
        what = f"the run ended on a result of {tools[0].tool_name}, which the model never answered"
        shown = (
            (one.tool_name, one.args_json, one.error or as_text(one.result))
            for one in tools[:MAX_EXAMPLES]
        )
        evidence = (
            f"{name}({excerpt(arguments, 50)}) -> {excerpt(result)}"
            for name, arguments, result in shown
        )
        causes = [f"Runs end on a result of {one.tool_name}, without an answer" for one in tools]
        yield about(session, tools, what, evidence, "calls", causes)


def _has_answer(session: Session, call: CallRecord) -> bool:
    if call.outcome == "error" or not call.has_ending:
        return False
    return bool(
        call.tool_requests or not call.response_body_id or session.histories.answer(call).size
    )


def _is_the_answer(chat: ChatNode, tool: ToolRecord) -> bool:
    return as_text(tool.result) == chat.record.assistant_message


def slow_tools(session: Session) -> Iterator[Finding]:
    lasting = [tool for tool in session.tools if time_of(session, [tool]) >= _SLOW_MS]
    # Tools that were asked for together and not measured share one gap, and any of them may be the slow one.
    together = grouped(
        lasting, lambda tool: (tool.parent_span_id, tool.start_us) if tool.inferred else tool
    )
    names = {
        tool: " or ".join(sorted({t.tool_name for t in tools}))
        for tools in together.values()
        for tool in tools
    }
    for name, tools in grouped(lasting, names.__getitem__).items():
        requests = {chat.request for tool in tools if (chat := session.chat_of.get(tool))}
        chats = [
            chat for number in sorted(requests) for chat in session.requests[number - 1].family()
        ]
        # A tool that runs a sub-agent is waiting for a model.
        calls = [call for chat in chats for call in chat.calls]
        ms = time_of(session, [*tools, *calls]) - time_of(session, calls)
        if ms < max(_SLOW_MS, _MIN_SLOW_SHARE * (figures.times(session, chats).task_ms or 0)):
            continue
        slowest = sorted(tools, key=lambda tool: -time_of(session, [tool]))[:MAX_EXAMPLES]
        evidence = [
            f"{tool.tool_name}({excerpt(tool.args_json, 50)}): {duration(time_of(session, [tool]))}"
            + ", not ended" * (not tool.ended)
            for tool in slowest
        ]
        roughly = "about " if any(tool.inferred for tool in tools) else ""
        what = f"{name} took {roughly}{duration(ms)} in {count(len(tools), 'slow run')}"
        finding = about(session, tools, what, evidence, "report", f"{name} is slow")
        finding.ms = ms
        yield finding


def unknown_tools(session: Session) -> Iterator[Finding]:
    offered: dict[str | None, set[str]] = {}
    unknown: dict[str, list[CallRecord]] = {}
    for call in session.calls:
        if not call.tool_requests or call not in session.histories.of:
            continue
        if call.tools_id not in offered:
            offered[call.tools_id] = _offered(
                lenient_json.decode(session.histories.tools_json(call) or "[]")
            )
        for name in {str(request.get("name")) for request in call.tool_requests}:
            if offered[call.tools_id] and name not in offered[call.tools_id]:
                unknown.setdefault(name, []).append(call)
    for name, calls in unknown.items():
        names = sorted(offered[calls[0].tools_id])
        evidence = [f"offered: {excerpt(', '.join(names), 200)}"]
        evidence += [
            f"the nearest is {near}" for near in difflib.get_close_matches(name, names, n=1)
        ]
        what = f"the model asked {times(len(calls))} for {name}, a tool that it was not offered"
        cause = f"The model asks for {excerpt(name)}, which it was not offered"
        finding = about(
            session, calls, what, evidence, f"calls {session.call_numbers[calls[0]]} --raw", cause
        )
        finding.cost_usd, finding.ms = cost_of(calls), time_of(session, calls)
        yield finding


def _offered(tools: Any) -> set[str]:
    """The names in any protocol's list of tools. Empty if the model can also come by others."""
    names, waiting = set(), [tools]
    for value in waiting:
        if type(value) is list:
            waiting += value
        elif type(value) is dict:
            if "tool_search" in str(value.get("type")) or "toolset" in str(value.get("type")):
                return set()
            names |= {value["name"]} if lenient_json.name(value.get("name")) else set()
            holders = (
                "function",
                "custom",
                "tools",
                "toolSpec",
                "functionDeclarations",
                "function_declarations",
            )
            waiting += [value[key] for key in holders if key in value]
            if {"computerUse", "computer_use", "mcpServers"} & value.keys():
                return set()
    return names
