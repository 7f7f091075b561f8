"""Dividing the cost of some calls among the parts of their prompts, their output and their fees.

A cache serves a prefix. So the first tokens of a prompt get the price of a cache read, the next
that of a cache write, and the last the full price.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from otel_agent.analysis.profile import costs
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.profile.prompts import (
    ASSISTANT,
    ATTACHMENT,
    UNSEEN,
    Hidden,
    Link,
    Origin,
    Part,
    Prompt,
    Source,
)
from otel_agent.analysis.session.figures import BillItem
from otel_agent.analysis.session.histories import HistoryMessage
from otel_agent.store.read.records import CallRecord, ChatRecord
from otel_agent.store.read.totals import Totals


class Share(Struct, array_like=True):
    """Holds what something has cost, and its tokens in all the calls that sent it."""

    tokens: float = 0.0
    usd: float = 0.0
    unpriced_tokens: float = 0.0  # those of its tokens that `usd` leaves out

    @property
    def cost_usd(self) -> float | None:
        """Its cost, or None if none of its tokens has a price."""
        if self.unpriced_tokens and self.unpriced_tokens >= self.tokens and not self.usd:
            return None
        return self.usd

    def add(self, other: "Share", times: float = 1) -> None:
        self.tokens += other.tokens * times
        self.usd += other.usd * times
        self.unpriced_tokens += other.unpriced_tokens * times


class SentMessage(Struct):
    """Holds one message, with what all its sendings have cost."""

    origin: Origin
    source: Source
    tokens: int  # in one sending, with its attachments
    sendings: int
    share: Share


class _Weight(Struct):
    """Holds what the calls that sent a chain have paid for each token in it."""

    per_token: Share
    sendings: int = 0


class Division:
    """Holds the shares of each part and each source in some lines of a bill."""

    def __init__(self, ledger: Ledger, items: Iterable[BillItem]) -> None:
        self._ledger = ledger
        self._weights: dict[Link, _Weight] = defaultdict(lambda: _Weight(Share()))
        self.parts: dict[Part, Share] = defaultdict(Share)
        self.sendings: dict[Part, int] = defaultdict(int)
        self.sources: dict[Source, Share] = defaultdict(Share)
        for item in items:
            if isinstance(item, ChatRecord):
                self._add_chat(item)
            else:
                self._add_call(item)
        self._pass_weights_down()
        for part, share in self.parts.items():
            self.sources[part.source].add(share)

    def messages(self) -> dict[HistoryMessage, SentMessage]:
        """Return each message and each tool's definition that was sent."""
        messages: dict[HistoryMessage, SentMessage] = {}
        for part, share in self.parts.items():
            if part.origin is None:
                continue
            message = part.origin.message
            if message not in messages:
                messages[message] = SentMessage(part.origin, part.source, 0, 0, Share())
            sent = messages[message]
            sent.share.add(share)
            if part.source.kind != ATTACHMENT:
                sent.source = part.source
                sent.sendings += self.sendings[part]
            if part.origin is sent.origin:  # otherwise it is the same message for another model
                sent.tokens += part.tokens
        return messages

    def _add_chat(self, chat: ChatRecord) -> None:
        """Add a chat of which only the totals were recorded."""
        totals = Totals.of_record(chat)
        tokens = totals.total_tokens or 0
        share = Share(tokens, usd=chat.estimated_cost_usd or 0)
        if chat.estimated_cost_usd is None:
            share.unpriced_tokens = tokens
        self.sources[Source(UNSEEN)].add(share)

    def _add_call(self, call: CallRecord) -> None:
        prompt = self._ledger.prompt(call)
        cost = self._ledger.cost(call)
        rates = cost.rates if cost else None
        self._weights[prompt.head].sendings += 1
        self._weights[prompt.history].sendings += 1
        if cost:
            for source, usd in cost.others.items():
                self.sources[source].usd += usd

        each_token = Share(tokens=1, unpriced_tokens=float(rates is None))
        for source, tokens in costs.output_tokens(call).items():
            self.sources[source].add(each_token, times=tokens)
        if not call.all_input:
            return
        if rates is None:
            self._charge(prompt, call.all_input, each_token)
            return

        # All of it costs the full price, and each of two prefixes makes a difference to that.
        read = call.cache_read_tokens or 0
        written = call.cache_write_tokens or 0
        self._charge(prompt, call.all_input, Share(tokens=1, usd=rates.input))
        rate_after_the_read = rates.input
        if written:
            self._charge(prompt, read + written, Share(usd=rates.cache_write - rates.input))
            rate_after_the_read = rates.cache_write
        if read:
            self._charge(prompt, read, Share(usd=rates.cache_read - rate_after_the_read))

    def _charge(self, prompt: Prompt, tokens: int, per_token: Share) -> None:
        """Charge the first tokens of a prompt to the parts that they are in."""
        if prompt.scale != 1:
            scaled = Share()
            scaled.add(per_token, times=prompt.scale)
            per_token = scaled
        left = tokens / prompt.scale
        left = self._charge_hidden(prompt.carried, left, per_token)
        left = self._charge_chain(prompt.head, left, per_token)
        left = self._charge_chain(prompt.history, left, per_token)
        self._charge_hidden(prompt.added, left, per_token)

    def _charge_hidden(self, hidden: Hidden, tokens: float, per_token: Share) -> float:
        """Charge up to so many hidden tokens, and return how many are left to charge."""
        if not hidden.tokens:
            return tokens
        for kind, size in ((UNSEEN, hidden.unseen), (ASSISTANT, hidden.reasoning)):
            charged = min(size, tokens)
            self.sources[Source(kind)].add(per_token, times=charged)
            tokens -= charged
        return tokens

    def _charge_chain(self, chain: Link, tokens: float, per_token: Share) -> float:
        """Charge up to so many tokens of a chain, and return how many are left to charge."""
        if tokens >= chain.end:
            self._weights[chain].per_token.add(per_token)
            return tokens - chain.end
        if tokens > 0:
            last = chain.first(lambda link: link.end >= tokens)
            self._weights[last.parent].per_token.add(per_token)
            self.parts[last.part].add(per_token, times=tokens - last.parent.end)
        return 0

    def _pass_weights_down(self) -> None:
        """Give each part its share. A call that sent a link also sent all the links before it."""
        weights = self._weights
        for chain in list(weights):
            for link in chain.parent.upwards():
                if link in weights:
                    break
                weights[link] = _Weight(Share())
        for link in sorted(weights, key=lambda link: link.depth, reverse=True):
            if not link.depth:
                break
            weight = weights[link]
            self.parts[link.part].add(weight.per_token, times=link.part.tokens)
            self.sendings[link.part] += weight.sendings
            before = weights[link.parent]
            before.per_token.add(weight.per_token)
            before.sendings += weight.sendings


def of_session(ledger: Ledger) -> Division:
    """Return the division of all a session's calls. All that read the session share one."""
    derived = ledger.session.derived
    if Division not in derived:
        derived[Division] = Division(ledger, ledger.session.calls)
    division: Division = derived[Division]
    return division
