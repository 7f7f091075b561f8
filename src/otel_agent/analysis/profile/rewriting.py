"""Making a change to a list of calls. Each change returns a new list, and leaves the old one be."""

from collections.abc import Callable
from typing import NamedTuple, cast

from msgspec.structs import replace

from otel_agent.analysis.profile import cache_rules, changes, marks
from otel_agent.analysis.profile.calls import CacheSetting, Call
from otel_agent.analysis.profile.changes import Change, Changes
from otel_agent.analysis.profile.price_lists import PriceBook, PriceList
from otel_agent.analysis.profile.prompts import (
    ASSISTANT,
    ATTACHMENT,
    FRAMING_TOKENS,
    TOOL_DEFINITIONS,
    TOOL_RESULT,
    Hidden,
    Link,
    Part,
    Rewriter,
    Source,
)
from otel_agent.store.read.records import CallRecord

PLACEHOLDER_TOKENS = 10
_MAX_SUMMARY_TOKENS = 2000
_SUMMARY_SHARE = 0.2  # of the size at which a history is compacted


def apply(calls: list[Call], wanted: Changes, price_book: PriceBook) -> list[Call]:
    """Make some changes to a list of calls."""
    for change in sorted(wanted, key=lambda change: changes.ORDER.index(change.name)):
        if change.name == changes.MODEL:
            calls = _with_model(calls, change.word, price_book)
        else:
            calls = _REWRITERS[change.name](calls, change)
    return marks.with_marks(calls)


def _with_history(call: Call, history: Link) -> Call:
    if history is call.prompt.history:
        return call
    return replace(call, prompt=replace(call.prompt, history=history))


def _drop_tools(calls: list[Call], change: Change) -> list[Call]:
    dropped = {Source(TOOL_DEFINITIONS, name) for name in change.tools}

    def unless_dropped(part: Part) -> Part | None:
        if part.source in dropped:
            return None
        return part

    rewrite = Rewriter(unless_dropped)
    return [
        replace(call, prompt=replace(call.prompt, head=rewrite(call.prompt.head))) for call in calls
    ]


def _cap_results(calls: list[Call], change: Change) -> list[Call]:
    limit = (change.number or 0) + FRAMING_TOKENS

    def capped(part: Part) -> Part:
        tool = part.source.name
        is_meant = change.word in ("", tool) and tool not in change.tools
        if is_meant and part.source.kind == TOOL_RESULT and part.tokens > limit:
            return replace(part, tokens=limit)
        return part

    rewrite = Rewriter(capped)
    return [_with_history(call, rewrite(call.prompt.history)) for call in calls]


class _Window(NamedTuple):
    """Holds a history in which only the last results are kept."""

    start: Link  # the history up to the first result that is kept
    history: Link
    changed: Link


def _keep_results(calls: list[Call], change: Change) -> list[Call]:
    """Replace all but the last results with placeholders.

    What is kept moves with each new result, so it is added as one part. Copying its links for each
    call would take time in proportion to their number.
    """
    mask = Rewriter(_masked)
    windows: dict[CallRecord | None, _Window] = {}
    changed_calls = []
    for call in calls:
        history = call.prompt.history
        start = _before_the_last_results(history, change.number or 0)
        if not start.results:
            changed_calls.append(call)
            continue
        window = windows.get(call.previous)
        if window is None or window.start is not start or not history.starts_with(window.history):
            window = _Window(start, history=start, changed=mask(start))
        changed = window.changed
        if history is not window.history:
            changed = Link(changed, Part(Source(ASSISTANT), history.end - window.history.end))
        windows[call.record] = _Window(start, history, changed)
        changed_calls.append(_with_history(call, changed))
    return changed_calls


def _before_the_last_results(history: Link, how_many: int) -> Link:
    """Return a history up to the first of its last few results."""
    if not how_many:
        return history
    older_results = history.results - how_many
    return history.first(lambda link: link.results > older_results).parent


def _masked(part: Part) -> Part | None:
    if part.source.kind == TOOL_RESULT:
        return replace(part, tokens=PLACEHOLDER_TOKENS)
    if part.source.kind == ATTACHMENT and part.origin and part.origin.message.role == "tool":
        return None
    return part


class _Compaction(NamedTuple):
    """Holds the last summary in a conversation."""

    replaced: Link  # the history that it stands for
    reasoning: int  # the resent reasoning that went with it
    rewrite: Rewriter


def _compact_at(calls: list[Call], change: Change) -> list[Call]:
    """Replace each history that passes a size with a summary, which one more call writes."""
    limit = change.number or 0
    summary_tokens = min(_MAX_SUMMARY_TOKENS, round(limit * _SUMMARY_SHARE))
    compactions: dict[CallRecord | None, _Compaction] = {}
    changed_calls = []
    for call in calls:
        changed = call
        compaction = compactions.get(call.previous)
        if compaction and call.prompt.history.starts_with(compaction.replaced):
            changed = _after(compaction, call)
            compactions[call.record] = compaction
        if changed.has_messages and changed.prompt.history.end > limit:
            changed_calls.append(replace(changed, output=summary_tokens, reasoning=0, extra_usd=0))
            compactions[call.record] = _summarize(call, summary_tokens)
            changed = _after(compactions[call.record], call)
        changed_calls.append(changed)
    return changed_calls


def _summarize(call: Call, tokens: int) -> _Compaction:
    history = call.prompt.history
    empty = history.first(lambda _: True)
    rewrite = Rewriter(lambda part: part)
    rewrite.start(history, empty.then(Part(Source(ASSISTANT), tokens)))
    return _Compaction(history, call.prompt.hidden.reasoning, rewrite)


def _after(compaction: _Compaction, call: Call) -> Call:
    """Return a call with a summary in place of the start of its history."""
    prompt = call.prompt
    reasoning = max(0, prompt.hidden.reasoning - compaction.reasoning)
    added = prompt.added._replace(reasoning=min(prompt.added.reasoning, reasoning))
    carried = Hidden(prompt.carried.unseen, reasoning - added.reasoning)
    history = compaction.rewrite(prompt.history)
    return replace(call, prompt=replace(prompt, carried=carried, history=history, added=added))


def _with_model(calls: list[Call], model: str, price_book: PriceBook) -> list[Call]:
    """Send the calls to another model. Embeddings, images and the like stay with theirs."""
    was_cached = {call.model for call in calls if call.recorded.use.end}
    changed_calls = []
    for call in calls:
        if not call.record.is_chat or model in (call.model, call.record.model):
            changed_calls.append(call)
            continue
        tariff = price_book.of_model(model, call.record)
        rules = cache_rules.rules_for(model)
        changed = replace(call, model=model, prices=tariff and PriceList(tariff), rules=rules)
        # An automatic cache needs no asking, and who has a cache will ask for it at the new model.
        is_other_kind = rules.is_opt_in != call.rules.is_opt_in
        if is_other_kind and (call.model in was_cached or not rules.is_opt_in):
            changed.cache = "on"
        changed_calls.append(changed)
    return changed_calls


def _with_cache(calls: list[Call], change: Change) -> list[Call]:
    """Use the cache. Where a request cannot make it last longer, it has its usual lifetime."""
    changed_calls = []
    for call in calls:
        setting = cast(CacheSetting, change.word)
        if not call.rules.has_parameters:
            setting = "on"
        changed_calls.append(replace(call, cache=setting))
    return changed_calls


_REWRITERS: dict[str, Callable[[list[Call], Change], list[Call]]] = {
    changes.DROP_TOOLS: _drop_tools,
    changes.CAP_RESULTS: _cap_results,
    changes.COMPACT_AT: _compact_at,
    changes.KEEP_RESULTS: _keep_results,
    changes.CACHE: _with_cache,
}
