"""A session's calls with their prompts and the parts of their costs, worked out once."""

import functools

from otel_agent.analysis.profile import costs
from otel_agent.analysis.profile.cache_rules import rules_for
from otel_agent.analysis.profile.calls import CacheUse, Call, EarlierCalls, Recorded
from otel_agent.analysis.profile.costs import CallCost
from otel_agent.analysis.profile.price_lists import PriceBook
from otel_agent.analysis.profile.prompt_builder import PromptBuilder
from otel_agent.analysis.profile.prompts import USER, Hidden, Link, Part, Prompt, Source
from otel_agent.analysis.session.tree import Session
from otel_agent.store.read.records import CallRecord


class Ledger:
    """Holds the prompt and the cost of each call in a session."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.builder = PromptBuilder(session)
        self._costs: dict[CallRecord, CallCost] = {}

    @staticmethod
    def of(session: Session) -> "Ledger":
        """Return the ledger of a session. All that read the session share one."""
        if Ledger not in session.derived:
            session.derived[Ledger] = Ledger(session)
        ledger: Ledger = session.derived[Ledger]
        return ledger

    @functools.cached_property
    def price_book(self) -> PriceBook:
        return PriceBook()

    def prompt(self, call: CallRecord) -> Prompt:
        """Return a call's prompt. If its messages are not stored, all of it is unseen."""
        if call in self.builder.prompts:
            return self.builder.prompts[call]
        empty = self.builder.empty
        tokens = call.all_input or 0
        if not call.is_chat:  # there is nothing in it but the program's own text
            return Prompt(Hidden(), head=empty, history=Link(empty, Part(Source(USER), tokens)))
        return Prompt(Hidden(unseen=tokens), head=empty, history=empty)

    def cost(self, call: CallRecord) -> CallCost | None:
        """Return the parts of a call's cost, or None if it has no cost."""
        if call.estimated_cost_usd is None:
            return None
        if call not in self._costs:
            tariff = self.price_book.of_call(call)
            self._costs[call] = costs.take_apart(self.session.store, call, tariff)
        return self._costs[call]

    @functools.cached_property
    def calls(self) -> list[Call]:
        """The calls whose usage is known, in order. Replayed ones are free, and left out."""
        calls = []
        earlier = EarlierCalls()
        for record in self.session.calls:
            if record.all_input is None or record.output_tokens is None or record.replayed:
                continue
            call = self._call(record)
            if call.has_messages:
                call.recorded.overlap = earlier.overlap(call)
                earlier.add(call)
            calls.append(call)
        return calls

    def offered_tools(self, call: CallRecord) -> list[str]:
        """Return the names of the program's own tools that a call offered."""
        return [tool.name for tool in self.builder.definitions(call) if tool.is_function]

    def _call(self, record: CallRecord) -> Call:
        prompt = self.prompt(record)
        cost = self.cost(record)
        model = record.request_model or record.response_model
        rules = rules_for(record.model)
        use = _recorded_use(record, cost)
        if 0 < use.end < rules.minimum_tokens:  # what happened counts for more than the rule
            rules = rules._replace(minimum_tokens=0)
        output = record.output_tokens or 0
        call = Call(
            record=record,
            recorded=Recorded(prompt, rules, use),
            has_messages=record in self.builder.prompts,
            prompt=prompt,
            previous=self.builder.previous.get(record),
            output=output,
            reasoning=min(record.reasoning_tokens or 0, output),
            model=model,
            prices=cost.prices if cost else None,
            rules=rules,
        )
        for_tokens = call.cost(use)
        if for_tokens is not None:
            call.extra_usd = (record.estimated_cost_usd or 0) - for_tokens
        return call


def _recorded_use(call: CallRecord, cost: CallCost | None) -> CacheUse:
    """Return how a call used the cache. Its write was a long one if it paid nearer that price."""
    use = CacheUse(read=call.cache_read_tokens or 0, written=call.cache_write_tokens or 0)
    if not (use.written and cost and cost.rates and cost.prices):
        return use
    listed = cost.prices.rates(call.all_input or 0)
    if listed.long_cache_write <= listed.cache_write:
        return use
    halfway = (listed.cache_write + listed.long_cache_write) / 2
    return use._replace(is_long=cost.rates.cache_write > halfway)
