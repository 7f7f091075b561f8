"""Billing a list of calls, which may have been changed, as their providers would.

Where a change leaves the cache as it was, each call gets the cache that it really got, moved to its
new prompt. Where a change switches the cache on, the provider's rules say what is read and written.
"""

from collections.abc import Callable
from typing import NamedTuple

from otel_agent.analysis.profile.cache_rules import LONG_LIFETIME_US, MarkedPart
from otel_agent.analysis.profile.calls import CacheUse, Call, EarlierCalls, Overlap
from otel_agent.analysis.profile.prompts import Link, Prompt, tools_in
from otel_agent.store.read.records import CallRecord

# Says whether another session sent the start of a call's prompt within so many microseconds.
SentElsewhere = Callable[[CallRecord, int], bool]

_SLACK_TOKENS = 256  # by which a cache that works may differ from the shared prefix


def bill(
    calls: list[Call], sent_elsewhere: SentElsewhere | None = None
) -> dict[CallRecord, float | None]:
    """Return the cost of each call, with that of any call that a change has added for it."""
    earlier = EarlierCalls()
    cache = _Cache(earlier, sent_elsewhere)
    costs: dict[CallRecord, float | None] = {}
    for call in calls:
        use = call.recorded.use
        if call.has_messages:
            use = _as_recorded(call, earlier.overlap(call))
            if call.cache:
                use = cache.use(call, use)
            earlier.add(call)
        cost = call.cost(use)
        if cost is not None:
            cost += costs.get(call.record) or 0
        costs[call.record] = cost
    return costs


def _as_recorded(call: Call, overlap: Overlap) -> CacheUse:
    """Return how a changed call uses a cache that works as well as it really did."""
    recorded = call.recorded
    rules = call.rules
    if call.prompt is recorded.prompt and overlap == recorded.overlap and rules is recorded.rules:
        return recorded.use
    if rules.is_opt_in != recorded.rules.is_opt_in:
        return CacheUse()
    could_read = recorded.rules.cacheable(recorded.overlap.shared)
    if not recorded.use.end and (could_read or rules.is_opt_in):
        return CacheUse()  # it was off, or it failed

    end = _moved(recorded.use.end, recorded.prompt, call.prompt)
    read = min(_read_as_recorded(call, overlap, could_read), call.prompt.tokens)
    if read < rules.minimum_tokens:
        read = 0
    if end < rules.minimum_tokens:
        end = 0
    return CacheUse(read, written=max(0, end - read), is_long=recorded.use.is_long)


def _read_as_recorded(call: Call, overlap: Overlap, could_read: int) -> int:
    """Return what a changed call reads. `could_read` is the most that the real one could have."""
    recorded = call.recorded
    really_read = recorded.use.read
    ceiling = call.prompt.tokens
    # An opt-in cache holds only what ended at a mark, so a new break leaves nothing but the head.
    if call.rules.is_opt_in and overlap.lost > recorded.overlap.lost + _SLACK_TOKENS:
        ceiling = call.prompt.head_tokens
    shared_prefix = call.rules.cacheable(min(overlap.shared, ceiling))
    same_stretch = min(_moved(really_read, recorded.prompt, call.prompt), ceiling)

    was_filled_by_other_sessions = really_read > recorded.overlap.shared + _SLACK_TOKENS
    if was_filled_by_other_sessions:
        return max(shared_prefix, same_stretch)
    worked_fully = really_read >= could_read - _SLACK_TOKENS
    if worked_fully:
        return max(0, shared_prefix + really_read - could_read)
    return min(shared_prefix, same_stretch)


def _moved(position: int, old: Prompt, new: Prompt) -> int:
    """Return the place in a changed prompt that corresponds to a place in the recorded one."""
    old_head = old.head_tokens
    new_head = new.head_tokens
    if position <= old_head:
        return position * new_head // max(1, old_head)
    into_the_rest = (position - old_head) / max(1, old.tokens - old_head)
    return new_head + round(into_the_rest * (new.tokens - new_head))


class _Entry(NamedTuple):
    """Holds the time during which a prefix can be read from the cache."""

    ready_us: int
    last_used_us: int


class _Cache:
    """Follows a provider's cache through the calls that a change has told to use it."""

    def __init__(self, earlier: EarlierCalls, sent_elsewhere: SentElsewhere | None) -> None:
        self._earlier = earlier
        self._sent_elsewhere = sent_elsewhere
        self._entries: dict[tuple[str | None, Link], _Entry] = {}

    def use(self, call: Call, as_recorded: CacheUse) -> CacheUse:
        """Return how a call uses the cache, which is never worse than it really did."""
        lifetime_us = call.rules.lifetime_us
        is_long = call.cache == "1h" or as_recorded.is_long
        if is_long:
            lifetime_us = LONG_LIFETIME_US
        in_the_cache = max(
            self._of_the_head(call, lifetime_us), self._of_the_history(call, lifetime_us)
        )
        read = max(as_recorded.read, call.rules.cacheable(in_the_cache))
        end = max(as_recorded.end, call.rules.cacheable(_marked_tokens(call)))
        if _was_fully_marked(call) and not self._follows_a_pause(call):
            # It missed for a reason that we cannot see, and would miss again.
            read = as_recorded.read
        return CacheUse(read, written=max(0, end - read), is_long=is_long)

    def _of_the_head(self, call: Call, lifetime_us: int) -> int:
        """Return how much of a call's head is in the cache, and note that it is used now."""
        prompt = call.prompt
        tools = tools_in(prompt.head)
        has_tools = self._touch(call, tools, lifetime_us)
        if tools is prompt.head:
            has_head = has_tools
        else:
            has_head = self._touch(call, prompt.head, lifetime_us)
        if has_head and call.mark and call.mark.part is not MarkedPart.CONVERSATION:
            return _marked_tokens(call)
        if has_head or self._was_sent_elsewhere(call, lifetime_us):
            return min(_marked_tokens(call), round(prompt.head.end * prompt.scale))
        if has_tools:
            return round(tools.end * prompt.scale)
        return 0

    def _touch(self, call: Call, prefix: Link, lifetime_us: int) -> bool:
        """Use a prefix, and return whether it could be read."""
        start_us = call.record.start_us
        entry = self._entries.get((call.model, prefix))
        if entry is None or start_us > entry.last_used_us + lifetime_us:
            self._entries[call.model, prefix] = _Entry(_ready_us(call.record), start_us)
            return False
        self._entries[call.model, prefix] = _Entry(entry.ready_us, start_us)
        return entry.ready_us <= start_us

    def _was_sent_elsewhere(self, call: Call, lifetime_us: int) -> bool:
        if self._sent_elsewhere is None or not call.rules.is_opt_in:
            return False  # an automatic cache has shown in the usage what it had
        if call.prompt.head.end < call.rules.minimum_tokens:
            return False
        has_system_prompt = call.prompt.head is not tools_in(call.prompt.head)
        if has_system_prompt and not call.record.system_id:
            return False  # it is one of the messages, which the store cannot compare quickly
        return self._sent_elsewhere(call.record, lifetime_us)

    def _of_the_history(self, call: Call, lifetime_us: int) -> int:
        """Return how much of a call's prompt an earlier call has left in the cache."""
        most = 0
        for earlier in {self._earlier.previous(call), self._earlier.alike(call)}:
            if earlier is None or not _is_alive(earlier.record, call.record, lifetime_us):
                continue
            if _is_held(earlier, call):
                most = max(most, call.prompt.shared_tokens(earlier.prompt))
        return most

    def _follows_a_pause(self, call: Call) -> bool:
        """Whether the cache had expired by the usual lifetime."""
        earlier = self._earlier.previous(call) or self._earlier.alike(call)
        if earlier is None:
            return True
        return call.record.start_us - earlier.record.start_us > call.rules.lifetime_us


def _marked_tokens(call: Call) -> int:
    """Count the tokens that a call asks the cache to hold. An automatic cache holds them all."""
    prompt = call.prompt
    if call.mark is None or call.mark.part is MarkedPart.CONVERSATION:
        return prompt.tokens
    if call.mark.part is MarkedPart.TOOLS:
        return round(tools_in(prompt.head).end * prompt.scale)
    return prompt.head_tokens + round(call.mark.history_tokens * prompt.scale)


def _is_held(earlier: Call, call: Call) -> bool:
    """Whether the cache can serve all that a call has in common with an earlier one."""
    if earlier.mark is None:
        return not call.rules.is_opt_in
    return earlier.mark.part is MarkedPart.CONVERSATION and call.prompt.starts_with(earlier.prompt)


def _was_fully_marked(call: Call) -> bool:
    """Whether the real call already asked an opt-in cache to hold all of its prompt."""
    recorded = call.recorded
    if not (recorded.rules.is_opt_in and call.rules.is_opt_in and recorded.use.end):
        return False
    return recorded.use.end >= recorded.prompt.tokens - _SLACK_TOKENS


def _ready_us(call: CallRecord) -> int:
    """Return when a call's prompt is in the cache, which is once the answer begins."""
    if call.first_chunk_latency_ms is None:
        return call.end_us
    return min(call.end_us, call.start_us + 1000 * call.first_chunk_latency_ms)


def _is_alive(earlier: CallRecord, call: CallRecord, lifetime_us: int) -> bool:
    return _ready_us(earlier) <= call.start_us <= earlier.start_us + lifetime_us
