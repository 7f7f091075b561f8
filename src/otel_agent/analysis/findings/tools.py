"""Findings about tool calls."""

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from otel_agent import loops as looping
from otel_agent import results
from otel_agent.analysis import figures
from otel_agent.analysis.contexts import as_text
from otel_agent.analysis.findings.finding import MOST_EXAMPLES, Finding, about, cost_of, grouped, time_of
from otel_agent.analysis.session import Chat, Session
from otel_agent.analysis.words import count, duration, excerpt, times
from otel_agent.protocols import loose
from otel_agent.store.records import CallRecord, ToolRecord

_LEAST_ERRORS, _LEAST_ERROR_SHARE = 2, 0.2
_SLOW_MS, _LEAST_SLOW_SHARE = 5000, 1 / 3


def runs_in(chat: Chat) -> list[tuple[ToolRecord, looping.Run]]:
    starts = [call.start_us for call in chat.calls]
    ended = enumerate(tool for tool in chat.tools if tool.ended)
    return [(tool, run_of(tool, bisect.bisect(starts, tool.start_us) if starts else index)) for index, tool in ended]


def streaks(chat: Chat) -> Iterator[tuple[list[ToolRecord], list[looping.Run]]]:
    """The chat's loops."""
    pairs = runs_in(chat)
    tools, runs = [tool for tool, _ in pairs], [run for _, run in pairs]
    watch = looping.Watch()
    reached = 0
    for streak in dict.fromkeys(map(watch.add, runs)):
        if streak and streak.is_loop:
            part = slice(max(reached, streak.first), streak.first + streak.length)
            reached = part.stop
            yield tools[part], runs[part]


def run_of(tool: ToolRecord, step: int | None) -> looping.Run:
    if tool.result_json is None and (tool.args_json is None or not tool.failed):
        return looping.Run(tool.tool_name, None, "failed" if tool.failed else None, step)
    result = tool.error if tool.result_json is None else tool.result
    run = looping.Run.of(tool.tool_name, tool.arguments, result, tool.failed, step)
    return run if tool.args_json is not None else looping.Run(run.name, None, run.vain, step)


def loops(session: Session) -> Iterator[Finding]:
    for chat in session.chats:
        for tools, runs in streaks(chat):
            calls = _calls_around(chat, tools)
            examples = list(dict.fromkeys(map(_describe, tools)))
            shown = (
                examples
                if len(examples) <= MOST_EXAMPLES + 1
                else [*examples[:MOST_EXAMPLES], f"and {len(examples) - MOST_EXAMPLES:,} other forms"]
            )
            finding = about(session, tools, describe_loop(runs), shown, _see_tools(session, calls[-1:]))
            inside = [sub for sub in chat.sub_agents if tools[0].start_us <= sub.record.start_us <= tools[-1].end_us]
            spent = [*calls, *(call for sub in inside for member in sub.family() for call in member.calls)]
            finding.cost_usd, finding.ms = cost_of(spent), time_of(session, [*calls, *tools])
            if not chat.has_calls and chat.record.estimated_cost_usd:
                finding.cost_usd, finding.estimated = (
                    chat.record.estimated_cost_usd * len(tools) / chat.tool_count,
                    True,
                )
            yield finding


def describe_loop(runs: Sequence[looping.Run]) -> str:
    runs = [run for run in runs if not run.only_thinks] or runs
    names = list(dict.fromkeys(run.name for run in runs))
    who = (
        names[0] if len(names) == 1 else f"{', '.join(names[:-1][:4])} and {names[-1] if len(names) <= 5 else 'others'}"
    )
    ran, vain, forms = f"{who} ran {times(len(runs))}", {run.vain for run in runs}, len({run.signature for run in runs})
    if None not in vain:
        outcome = (
            "found nothing" if "failed" not in vain else "failed" if vain == {"failed"} else "failed or found nothing"
        )
        return f"{ran} and {outcome} each time"
    if forms == 1:
        return f"{ran} with the same arguments and the same result"
    if any(vain) and 2 * forms > len(runs):
        return f"{ran} and brought nothing new"
    return f"{ran} in a cycle of {forms} calls with the same results"


def _calls_around(chat: Chat, tools: Sequence[ToolRecord]) -> list[CallRecord]:
    """From the one that asked for the first tool to the one that read the last result."""
    first = bisect.bisect(chat.calls, tools[0].start_us, key=lambda call: call.start_us)
    last = bisect.bisect(chat.calls, tools[-1].start_us, key=lambda call: call.start_us)
    return chat.calls[max(0, first - 1) : last + 1]


def _see_tools(session: Session, calls: Sequence[CallRecord]) -> str:
    if calls and calls[0] in session.contexts.of:
        return f"context --call {session.call_numbers[calls[0]]} --filter tool"
    return "events"


def _describe(tool: ToolRecord) -> str:
    result = tool.error if tool.failed else as_text(tool.result)
    return f"{tool.tool_name}({excerpt(tool.args_json, 50)}) -> {excerpt(result, 60) or 'nothing'}"


def tool_errors(session: Session) -> Iterator[Finding]:
    in_loops = {
        tool for chat in session.chats if any(map(failed, chat.tools)) for tools, _ in streaks(chat) for tool in tools
    }
    for name, tools in grouped(session.tools, lambda tool: tool.tool_name).items():
        failures = list(filter(failed, tools))
        if len(failures) < max(_LEAST_ERRORS, _LEAST_ERROR_SHARE * len(tools)) or in_loops.issuperset(failures):
            continue
        errors = Counter(excerpt(tool.error or as_text(tool.result), 120) or "no message" for tool in failures)
        evidence = (f"{times(n)}: {error}" for error, n in errors.most_common(MOST_EXAMPLES))
        around = [_calls_around(chat, [tool]) for tool in failures if (chat := session.chat_of.get(tool))]
        what = f"{name} failed {len(failures):,} of {len(tools):,} times"
        finding = about(session, failures, what, evidence, _see_tools(session, around[-1][-1:] if around else []))
        finding.cost_usd, finding.ms = (
            cost_of({call for calls in around for call in calls[:1]}),
            time_of(session, failures),
        )
        yield finding


def failed(tool: ToolRecord) -> bool:
    return tool.failed or (bool(tool.inferred) and results.reads_as_an_error(tool.result))


def slow_tools(session: Session) -> Iterator[Finding]:
    lasting = [tool for tool in session.tools if time_of(session, [tool]) >= _SLOW_MS]
    # Tools that were asked for together and not measured share one gap, and any of them may be the slow one.
    together = grouped(lasting, lambda tool: (tool.parent_span_id, tool.start_us) if tool.inferred else tool)
    names = {tool: " or ".join(sorted({t.tool_name for t in tools})) for tools in together.values() for tool in tools}
    for name, tools in grouped(lasting, names.__getitem__).items():
        requests = {chat.request for tool in tools if (chat := session.chat_of.get(tool))}
        chats = [chat for number in sorted(requests) for chat in session.requests[number - 1].family()]
        # A tool that runs a sub-agent is waiting for a model.
        calls = [call for chat in chats for call in chat.calls]
        ms = time_of(session, [*tools, *calls]) - time_of(session, calls)
        if ms < max(_SLOW_MS, _LEAST_SLOW_SHARE * (figures.times(session, chats).task_ms or 0)):
            continue
        slowest = sorted(tools, key=lambda tool: -time_of(session, [tool]))[:MOST_EXAMPLES]
        evidence = [
            f"{tool.tool_name}({excerpt(tool.args_json, 50)}): {duration(time_of(session, [tool]))}"
            + ", not ended" * (not tool.ended)
            for tool in slowest
        ]
        roughly = "about " if any(tool.inferred for tool in tools) else ""
        finding = about(
            session,
            tools,
            f"{name} took {roughly}{duration(ms)} in {count(len(tools), 'slow run')}",
            evidence,
            "report",
        )
        finding.ms = ms
        yield finding


def unknown_tools(session: Session) -> Iterator[Finding]:
    offered: dict[str | None, set[str]] = {}
    unknown: dict[str, list[CallRecord]] = {}
    for call in session.calls:
        if not call.tool_requests or call not in session.contexts.of:
            continue
        if call.tools_id not in offered:
            offered[call.tools_id] = _offered(loose.decode(session.contexts.tools_json(call) or "[]"))
        for name in {str(request.get("name")) for request in call.tool_requests}:
            if offered[call.tools_id] and name not in offered[call.tools_id]:
                unknown.setdefault(name, []).append(call)
    for name, calls in unknown.items():
        names = sorted(offered[calls[0].tools_id])
        evidence = [f"offered: {excerpt(', '.join(names), 200)}"]
        evidence += [f"the nearest is {near}" for near in difflib.get_close_matches(name, names, n=1)]
        what = f"the model asked {times(len(calls))} for {name}, a tool that it was not offered"
        finding = about(session, calls, what, evidence, f"calls {session.call_numbers[calls[0]]} --raw")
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
            names |= {value["name"]} if loose.name(value.get("name")) else set()
            holders = ("function", "custom", "tools", "toolSpec", "functionDeclarations", "function_declarations")
            waiting += [value[key] for key in holders if key in value]
            if {"computerUse", "computer_use", "mcpServers"} & value.keys():
                return set()
    return names
