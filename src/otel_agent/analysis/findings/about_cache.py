"""The `cache_miss` finding: calls that paid in full for a prompt that could have been cached."""

import re
import zlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from otel_agent.analysis.findings.finding import Finding, about, agent_of
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.session.histories import CACHE_MARK, HistoryNode, as_text
from otel_agent.analysis.session.tree import Session
from otel_agent.analysis.words import count, dollars, excerpt
from otel_agent.protocols import lenient_json
from otel_agent.rules.steps import common_prefix_length
from otel_agent.store.read.records import CallRecord

_MIN_CACHEABLE_TOKENS = 1024
_CACHE_LIFETIME_US = 300_000_000
_FINGERPRINTED_CHARACTERS = 80
_SHOWN_BEFORE_DIFFERENCE = 20
_SYSTEM_PROMPT = "the system prompt"
_NOT_USED = "the provider did not use it"
_EXPIRED = "it expired during a pause of over five minutes"


class _Miss(NamedTuple):
    """Holds a call that read fewer tokens from the cache than it could have."""

    call: CallRecord
    tokens: int
    cause: str
    evidence: list[str]
    fingerprint: str = ""  # of the part of a changing system prompt that stays


class _Part(NamedTuple):
    """Holds one part of a prompt, as two calls sent it."""

    name: str
    place: str
    old: str
    new: str


def cache_misses(session: Session) -> Iterator[Finding]:
    """Yield a finding for each cause of cache misses."""
    for cause, misses in grouped(_misses(session), lambda miss: miss.cause).items():
        tokens = sum(miss.tokens for miss in misses)
        causes = [
            f"{agent_of(session, miss.call)} misses the cache, since {cause}\n{miss.fingerprint}"
            for miss in misses
        ]
        finding = about(
            session,
            [miss.call for miss in misses],
            f"{count(len(misses), 'call')} missed the cache for about {tokens:,} tokens, "
            f"since {cause}",
            evidence=misses[0].evidence,
            command=f"calls {session.call_numbers[misses[0].call]} --raw",
            cause=causes,
        )
        finding.cost_usd = known_sum(_extra_cost(session, miss) for miss in misses)
        finding.estimated = True
        finding.minor = cause == _NOT_USED  # nothing in the program would change that
        yield finding


def notes_for_a_profile(session: Session) -> list[str]:
    """Point to the misses that a changing prompt causes. No what-if can price their fix."""
    notes = []
    for finding in cache_misses(session):
        if finding.cost_usd and not finding.minor and _EXPIRED not in finding.description:
            notes.append(
                f"Besides, {finding.description}. That cost about {dollars(finding.cost_usd)}. "
                "Fix it first, as it changes the other savings. `diagnose` shows the difference."
            )
    return notes


def _misses(session: Session) -> Iterator[_Miss]:
    """Compare each call with the one that it continues, or else with its agent's latest."""
    shortened = {drop.after for drop in session.lineage.drops}
    latest: dict[Hashable, CallRecord] = {}
    for call in session.histories.of:
        if call.all_input is None:
            continue
        chat = session.chat_of.get(call)
        agent_name = chat.record.helper_name if chat else None
        agent = (call.provider, call.request_model, agent_name)
        before = session.lineage.previous.get(call) or latest.get(agent)
        latest[agent] = call
        if before is None or call in shortened or not _could_save(before, call):
            continue
        miss = _miss(session, before, call)
        if miss:
            yield miss


def _could_save(before: CallRecord, call: CallRecord) -> bool:
    """Whether a call could have saved money by reading what an earlier one cached."""
    if call.input_price is not None and call.input_price == call.cache_read_price:
        return False
    return before.request_model == call.request_model and before.end_us <= call.start_us


def _miss(session: Session, before: CallRecord, call: CallRecord) -> _Miss | None:
    """Return how a call missed the cache that an earlier one filled, if it did."""
    read = call.cache_read_tokens or 0
    reusable = _reusable_tokens(session, before, call)
    if not _falls_short(read, reusable):
        return None
    old_name = f"call {session.call_numbers[before]}"
    new_name = f"call {session.call_numbers[call]}"

    for part in _parts(session, before, call):
        if part.old == part.new:
            continue
        at = common_prefix_length(part.old, part.new)
        evidence = [
            f"the first difference is in {part.place}, at character {at + 1:,}",
            f"{old_name}: {_excerpt_around(part.old, at)}",
            f"{new_name}: {_excerpt_around(part.new, at)}",
        ]
        fingerprint = ""
        if part.name == _SYSTEM_PROMPT:
            fingerprint = _fingerprint(part.old, part.new)
        return _Miss(call, reusable - read, f"{part.name} changed", evidence, fingerprint)

    # With nothing changed, only a cache that has been working can be said to miss.
    cached = min(reusable, (before.cache_read_tokens or 0) + (before.cache_write_tokens or 0))
    if not _falls_short(read, cached):
        return None
    cause = _NOT_USED
    if call.start_us - before.end_us > _CACHE_LIFETIME_US:
        cause = _EXPIRED
    evidence = [f"{new_name} began with the same prompt as {old_name}"]
    return _Miss(call, cached - read, cause, evidence)


def _falls_short(read: int, possible: int) -> bool:
    """Whether under half of the possible tokens were read, and the rest is enough to cache."""
    return possible - read >= _MIN_CACHEABLE_TOKENS and 2 * read < possible


def _reusable_tokens(session: Session, before: CallRecord, call: CallRecord) -> int:
    """Estimate how many of a call's tokens an earlier call had sent already."""
    tokens = call.all_input or 0
    if session.lineage.previous.get(call) is before:
        return min(before.all_input or 0, tokens)
    # Another conversation can reuse only the system prompt, and not one that is a different
    # prompt altogether.
    old = _system_prompt(session, before)
    new = _system_prompt(session, call)
    same_end = _common_suffix_length(old, new)
    changed_early = old != new and same_end > max(common_prefix_length(old, new), len(new) / 2)
    if not changed_early:
        return 0
    builder = Ledger.of(session).builder
    system = session.histories.of[call].system
    in_system = sum(part.tokens for one in system for part in builder.parts_of(call, one))
    return min(tokens, in_system * same_end // len(new))


def _parts(session: Session, before: CallRecord, call: CallRecord) -> Iterator[_Part]:
    """Yield the parts in which two prompts may differ, in the order in which they are cached."""
    if before.tools_id != call.tools_id:
        name = "the list of tools"
        yield _Part(name, name, old=_tools(session, before), new=_tools(session, call))
    yield _Part(
        name=_SYSTEM_PROMPT,
        place=_SYSTEM_PROMPT,
        old=_system_prompt(session, before),
        new=_system_prompt(session, call),
    )
    context = session.histories.of[call]
    for old, new in _after_the_fork(session.histories.of[before].tip, context.tip):
        yield _Part(
            name="an earlier message",
            place=f"message {len(context.system) + new.length} ({new.message.role})",
            old=old.message.content,
            new=new.message.content,
        )


def _system_prompt(session: Session, call: CallRecord) -> str:
    return "\n\n".join(message.text for message in session.histories.of[call].system)


def _tools(session: Session, call: CallRecord) -> str:
    """Return the tools that a call offered, as JSON without cache marks."""
    tools = lenient_json.decode(session.histories.tools_json(call))
    return CACHE_MARK.sub("", as_text(tools))


def _after_the_fork(
    old_tip: HistoryNode, new_tip: HistoryNode
) -> list[tuple[HistoryNode, HistoryNode]]:
    """Pair the messages of two histories from where they part. The old one's last is left out."""
    length = min(old_tip.length - 1, new_tip.length)
    old_nodes = (node for node in old_tip.upwards() if node.length <= length)
    new_nodes = (node for node in new_tip.upwards() if node.length <= length)
    pairs = []
    for old, new in zip(old_nodes, new_nodes, strict=True):
        if old is new:
            break
        pairs.append((old, new))
    return pairs[::-1]


def _excerpt_around(text: str, at: int) -> str:
    start = max(0, at - _SHOWN_BEFORE_DIFFERENCE)
    shown = excerpt(text[start:], 56)
    if start:
        return f"...{shown}"
    return shown


def _fingerprint(old: str, new: str) -> str:
    """Hash the start or the end of a prompt, whichever its two versions share more of.

    Digits are left out, as a date there changes too.
    """
    if common_prefix_length(old, new) > _common_suffix_length(old, new):
        stable = new[:_FINGERPRINTED_CHARACTERS]
    else:
        stable = new[-_FINGERPRINTED_CHARACTERS:]
    letters = re.sub(r"\d+", "", stable)
    return f"{zlib.crc32(ascii(letters).encode()):08x}"


def _common_suffix_length(one: str, other: str) -> int:
    return common_prefix_length(one[::-1], other[::-1])


def _extra_cost(session: Session, miss: _Miss) -> float | None:
    """Return how much less a call would have paid, had it read the missed tokens too."""
    call = miss.call
    cost = Ledger.of(session).cost(call)
    if cost is None or cost.rates is None or call.replayed:
        return None
    tokens = call.all_input or 0
    read = call.cache_read_tokens or 0
    written = call.cache_write_tokens or 0
    paid = cost.rates.input_cost(tokens, read=read, written=written)
    without_the_miss = cost.rates.input_cost(
        tokens, read=read + miss.tokens, written=max(0, written - miss.tokens)
    )
    return paid - without_the_miss
