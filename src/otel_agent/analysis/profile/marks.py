"""Choosing where the requests of an agent should mark the end of what an opt-in cache holds.

A write costs more than plain input, so a mark pays only where a later call reads up to it. One
choice holds for all the calls with the same head, as it would in the agent's code.
"""

from collections import Counter

from msgspec.structs import replace

from otel_agent.analysis.profile.cache_rules import MarkedPart
from otel_agent.analysis.profile.calls import Call, Mark
from otel_agent.analysis.profile.prompts import Link, tools_in
from otel_agent.analysis.session.figures import grouped
from otel_agent.store.read.records import CallRecord

# As shares of the price of input. They are near enough to every provider's to choose by.
_SAVED_BY_A_READ = 0.9
_ADDED_BY_A_WRITE = 0.25


def with_marks(calls: list[Call]) -> list[Call]:
    """Give a mark to each call that a change has told to use an opt-in cache."""
    asking = [call for call in calls if call.cache and call.rules.is_opt_in and call.has_messages]
    if not asking:
        return calls
    by_head = grouped(asking, lambda call: (call.model, call.prompt.head))
    heads_by_tools = Counter((model, tools_in(head)) for model, head in by_head)
    marks: dict[Call, Mark] = {}
    for (model, head), its_calls in by_head.items():
        shares_its_tools = heads_by_tools[model, tools_in(head)] > 1
        marks |= dict.fromkeys(its_calls, _choose(its_calls, shares_its_tools=shares_its_tools))
    return [replace(call, mark=marks.get(call)) for call in calls]


def _choose(calls: list[Call], *, shares_its_tools: bool) -> Mark:
    """Choose the mark for calls that have the same head."""
    head = calls[0].prompt.head
    has_system_prompt = head is not tools_in(head)
    if len(calls) > 1:
        common = _common_history(calls)
        if _is_conversation(calls, common):
            return Mark(MarkedPart.CONVERSATION)
        if common.depth:
            return Mark(MarkedPart.COMMON_START, history_tokens=common.end)
    elif shares_its_tools:  # so its system prompt changes from call to call
        return Mark(MarkedPart.TOOLS)
    if has_system_prompt:
        return Mark(MarkedPart.SYSTEM_PROMPT)
    return Mark(MarkedPart.TOOLS)


def _common_history(calls: list[Call]) -> Link:
    common = calls[0].prompt.history
    for call in calls:
        common = common.shared_with(call.prompt.history)
    return common


def _is_conversation(calls: list[Call], common: Link) -> bool:
    """Whether it pays to cache each whole prompt, and not only the start that they all have."""
    by_record: dict[CallRecord | None, Call] = {}
    read = 0
    written = 0
    goes_on = False
    for call in calls:
        cached_until = common.end
        previous = by_record.get(call.previous)
        if previous and call.prompt.starts_with(previous.prompt):
            cached_until = previous.prompt.history.end
            goes_on = True
        read += cached_until - common.end
        written += call.prompt.history.end - cached_until
        by_record[call.record] = call
    # A short conversation has had no time to earn its writes back, but a longer one will.
    is_unbroken = goes_on and all(
        call.prompt.starts_with(by_record[call.previous].prompt)
        for call in calls
        if call.previous in by_record
    )
    return is_unbroken or read * _SAVED_BY_A_READ > written * _ADDED_BY_A_WRITE
