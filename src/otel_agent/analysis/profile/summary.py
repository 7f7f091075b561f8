"""The figures of a profile for some chats. They quote no message, and those of chats add up."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from otel_agent.analysis.profile import billing, rewriting, tool_use
from otel_agent.analysis.profile.cache_rules import MarkedPart, rules_for
from otel_agent.analysis.profile.changes import MODEL, Changes
from otel_agent.analysis.profile.division import Division, Share
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.profile.prompts import SYSTEM, TOOL_DEFINITIONS, TOOL_RESULT, Source
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode
from otel_agent.store.read import recent_calls
from otel_agent.store.read.records import CallRecord


class Summary(Struct, array_like=True):
    """Holds the cost of some chats by source, and what tells which changes are worth trying."""

    chats: int = 0
    known_cost_usd: float | None = None
    unpriced_calls: int = 0
    sources: dict[Source, Share] = {}
    largest_results: dict[str, int] = {}  # in tokens, by tool; "" if the tool is unknown
    most_results: int = 0  # in one prompt
    longest_history: int = 0  # in tokens
    offered_tools: dict[str, int] = {}  # with the number of calls that offered each
    called_tools: set[str] = set()
    stored_prompts: int = 0
    longest_pause_us: int = 0  # between the starts of two calls
    has_cache_parameters: bool = False  # some call went to a model whose cache has any
    # The cost of each chat's dearest message. In sum, no message has cost more.
    dearest_messages_usd: float = 0.0

    @property
    def cost_usd(self) -> float | None:
        if self.known_cost_usd is None and self.unpriced_calls:
            return None
        return round(self.known_cost_usd or 0.0, 12)

    @property
    def unused_tools(self) -> tuple[str, ...]:
        return tuple(sorted(self.offered_tools.keys() - self.called_tools))

    @staticmethod
    def sum(summaries: Iterable["Summary"]) -> "Summary":
        whole = Summary()
        for summary in summaries:
            whole._add(summary)
        return whole

    def _add(self, other: "Summary") -> None:
        self.chats += other.chats
        if other.known_cost_usd is not None:
            self.known_cost_usd = (self.known_cost_usd or 0) + other.known_cost_usd
        self.unpriced_calls += other.unpriced_calls
        for source, share in other.sources.items():
            if source not in self.sources:
                self.sources[source] = Share()
            self.sources[source].add(share)
        for tool, tokens in other.largest_results.items():
            self.largest_results[tool] = max(tokens, self.largest_results.get(tool, 0))
        self.most_results = max(self.most_results, other.most_results)
        self.longest_history = max(self.longest_history, other.longest_history)
        for tool, calls in other.offered_tools.items():
            self.offered_tools[tool] = self.offered_tools.get(tool, 0) + calls
        self.called_tools |= other.called_tools
        self.stored_prompts += other.stored_prompts
        self.longest_pause_us = max(self.longest_pause_us, other.longest_pause_us)
        self.has_cache_parameters |= other.has_cache_parameters
        self.dearest_messages_usd += other.dearest_messages_usd


class Route(NamedTuple):
    """Holds all that the advice on the cache of a call depends on."""

    model: str | None
    protocol: str | None
    marked: MarkedPart | None


class Outcome(Struct, array_like=True):
    """Holds what some chats would cost after a change."""

    known_cost_usd: float = 0.0
    unpriced_calls: int = 0  # which that cost leaves out
    billed_again: int = 0  # calls whose cost was worked out anew
    without_messages: int = 0  # calls that count as recorded, because their text is not stored
    without_prices: int = 0  # calls that count as recorded, because only their cost is known
    without_new_price: int = 0  # calls to a new model that has no price
    saved_usd: dict[Route, float] = {}

    @staticmethod
    def sum(outcomes: Iterable["Outcome"]) -> "Outcome":
        whole = Outcome()
        for outcome in outcomes:
            whole.known_cost_usd += outcome.known_cost_usd
            whole.unpriced_calls += outcome.unpriced_calls
            whole.billed_again += outcome.billed_again
            whole.without_messages += outcome.without_messages
            whole.without_prices += outcome.without_prices
            whole.without_new_price += outcome.without_new_price
            for route, usd in outcome.saved_usd.items():
                whole.saved_usd[route] = whole.saved_usd.get(route, 0) + usd
        return whole


def summarize(ledger: Ledger, chats: Sequence[ChatNode], division: Division) -> Summary:
    """Return the summary of some chats, given the division of their bill."""
    totals = figures.totals_of(chats)
    summary = Summary(
        chats=len(chats),
        known_cost_usd=totals.known_cost_usd,
        unpriced_calls=totals.unpriced_calls,
        sources={
            source: share for source, share in division.sources.items() if share.tokens or share.usd
        },
    )
    for part, share in division.parts.items():
        if part.source.kind == TOOL_RESULT:
            tool = part.source.name or ""
            summary.largest_results[tool] = max(part.tokens, summary.largest_results.get(tool, 0))
            summary.called_tools.add(tool)  # perhaps before the recording began
        if is_listed_as_a_message(part.source):
            summary.dearest_messages_usd = max(summary.dearest_messages_usd, share.usd)

    calls = [call for chat in chats for call in chat.calls]
    summary.called_tools.update(tool_use.requested_by(calls))
    summary.called_tools.update(tool.tool_name for chat in chats for tool in chat.tools)
    _add_prompts(summary, ledger, [call for call in calls if call in ledger.builder.prompts])
    return summary


def is_listed_as_a_message(source: Source) -> bool:
    """Whether this is for the list of dear messages. A prompt's head is a source of its own."""
    return source.kind not in (SYSTEM, TOOL_DEFINITIONS)


def _add_prompts(summary: Summary, ledger: Ledger, calls: list[CallRecord]) -> None:
    for call in calls:
        history = ledger.prompt(call).history
        summary.most_results = max(summary.most_results, history.results)
        summary.longest_history = max(summary.longest_history, history.end)
    for same_tools in figures.grouped(calls, lambda call: call.tools_id).values():
        for tool in ledger.offered_tools(same_tools[0]):
            summary.offered_tools[tool] = summary.offered_tools.get(tool, 0) + len(same_tools)
    summary.stored_prompts = len(calls)
    for same_model in figures.grouped(calls, lambda call: call.model).values():
        for earlier, later in itertools.pairwise(same_model):
            summary.longest_pause_us = max(
                summary.longest_pause_us, later.start_us - earlier.start_us
            )
    summary.has_cache_parameters = any(rules_for(call.model).has_parameters for call in calls)


class ChangedBill:
    """Bills a session's calls under some changes, and adds up the result for any of its chats."""

    def __init__(self, ledger: Ledger, changes: Changes, *, with_other_sessions: bool) -> None:
        """With `with_other_sessions`, what those sent shortly before may be in the cache."""
        sent_elsewhere = None
        if with_other_sessions:
            store = ledger.session.store
            sent_elsewhere = functools.partial(recent_calls.sent_the_same_start, store)
        calls = rewriting.apply(ledger.calls, changes, ledger.price_book)
        self._marked = {call.record: call.mark.part for call in calls if call.mark}
        self._costs = billing.bill(calls, sent_elsewhere)
        self._ledger = ledger
        self._changes_model = any(change.name == MODEL for change in changes)
        self._needs_messages = any(change.name != MODEL for change in changes)

    def outcome(self, chats: Iterable[ChatNode]) -> Outcome:
        return self.outcome_of(figures.billed(chats))

    def saved_in(self, calls: Iterable[CallRecord]) -> float:
        return round(sum(self.outcome_of(calls).saved_usd.values()), 12)

    def outcome_of(self, items: Iterable[figures.BillItem]) -> Outcome:
        outcome = Outcome()
        for item in items:
            if isinstance(item, CallRecord):
                self._add_call(outcome, item)
            else:
                outcome.known_cost_usd += item.estimated_cost_usd or 0
                outcome.unpriced_calls += item.unpriced_calls or 0
                outcome.without_messages += 1
        return outcome

    def _add_call(self, outcome: Outcome, call: CallRecord) -> None:
        cost = self._costs.get(call)
        if cost is None:
            outcome.known_cost_usd += call.estimated_cost_usd or 0
            outcome.unpriced_calls += bool(call.unpriced)
            if call in self._costs and self._changes_model and call.is_chat:
                outcome.without_new_price += 1
            elif call.estimated_cost_usd:
                outcome.without_prices += 1
            return
        outcome.known_cost_usd += cost
        if call.unpriced and call.estimated_cost_usd is not None:  # it is only a lower bound
            outcome.unpriced_calls += 1
        route = Route(call.model, call.protocol, self._marked.get(call))
        saved = (call.estimated_cost_usd or 0) - cost
        outcome.saved_usd[route] = outcome.saved_usd.get(route, 0) + saved
        lacks_messages = call not in self._ledger.builder.prompts and call.is_chat
        if self._needs_messages and lacks_messages:
            outcome.without_messages += 1
        else:
            outcome.billed_again += 1
