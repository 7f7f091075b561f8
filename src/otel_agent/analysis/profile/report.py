"""The profile as commands, pages and JSON show it."""

from collections.abc import Iterable

from msgspec import Struct

from otel_agent.analysis import words
from otel_agent.analysis.profile import changes, savings, tool_use
from otel_agent.analysis.profile.changes import Change, Changes
from otel_agent.analysis.profile.division import Division, SentMessage
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.profile.savings import Biller, Saving, Together
from otel_agent.analysis.profile.summary import (
    ChangedBill,
    Outcome,
    Summary,
    is_listed_as_a_message,
    summarize,
)
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.read.records import step_key

MAX_MESSAGES = 5
_EXCERPT_CHARACTERS = 80
_USD_DIGITS = 12


class SourceCost(Struct):
    """Holds what one source has cost."""

    kind: str
    name: str | None
    tokens: int  # in all the calls
    cost_usd: float | None
    unpriced_tokens: int  # which the cost leaves out


class DearMessage(Struct):
    """Holds a single message, with what all its sendings have cost."""

    kind: str
    name: str | None
    tokens: int  # in one sending
    sendings: int
    cost_usd: float | None
    excerpt: str
    session_id: str
    chat_id: int | None
    step: str  # the call that first sent it
    call: int | None  # that call's number in the session, if the whole session was read
    position: int  # among that call's messages


class WhatIf(Struct):
    """Holds what the same calls would have cost after some changes."""

    changes: list[str]
    cost_usd: float | None
    unpriced_calls: int
    saves_usd: float | None  # negative if it costs more
    reason: str | None  # why the cost is unknown
    notes: list[str]


class Profile(Struct, kw_only=True):
    """Holds what a session or a period has cost, by source, and what would make it cheaper."""

    session_id: str | None = None
    since: str | None = None
    until: str | None = None
    chats: int
    cost_usd: float | None
    unpriced_calls: int
    sources: list[SourceCost]  # the dearest first; they add up to the cost
    messages: list[DearMessage] = []
    savings: list[Saving]
    savings_together: Together | None
    notes: list[str] = []  # on the savings
    what_if: WhatIf | None = None


def of_chats(session: Session, chats: list[ChatNode], what_if: Changes = ()) -> Profile:
    """Return the profile of some of a session's chats."""
    ledger = Ledger.of(session)
    division = Division(ledger, figures.billed(chats))

    def bill(sets: Iterable[Changes]) -> list[Outcome]:
        bills = (ChangedBill(ledger, changes, with_other_sessions=False) for changes in sets)
        return [changed.outcome(chats) for changed in bills]

    summary = summarize(ledger, chats, division)
    if summary.unused_tools:  # but other chats may use them
        calls = [call for chat in chats for call in chat.calls if call in session.histories.of]
        unused = tool_use.of_calls(session, calls, tool_use.called_in(session)).unused
        summary.called_tools.update(summary.offered_tools.keys() - unused)
    profile = from_summary(summary, bill, what_if)
    profile.session_id = session.id
    profile.messages = dear_messages(session, division)
    return profile


def from_summary(summary: Summary, bill: Biller, what_if: Changes = ()) -> Profile:
    """Return a profile without its messages."""
    found, together = savings.find(summary, bill)
    profile = Profile(
        chats=summary.chats,
        cost_usd=summary.cost_usd,
        unpriced_calls=summary.unpriced_calls,
        sources=source_costs(summary),
        savings=found,
        savings_together=together,
    )
    if summary.cost_usd and not found:
        profile.notes.append(_why_no_savings(summary))
    if what_if:
        wanted = tuple(_with_unused_tools(change, summary) for change in what_if)
        (outcome,) = bill([wanted])
        profile.what_if = _what_if(wanted, summary, outcome)
    return profile


def _why_no_savings(summary: Summary) -> str:
    if not summary.stored_prompts:
        return "No fix could be tried, because the messages of these calls are not stored."
    return "None of the usual changes would save a twentieth."


def source_costs(summary: Summary) -> list[SourceCost]:
    """Return the sources, the dearest first. That one takes up what rounding has left."""
    sources = []
    for source, share in summary.sources.items():
        cost = share.cost_usd
        if cost is not None:
            cost = round(cost, _USD_DIGITS)
        tokens = round(share.tokens)
        unpriced_tokens = round(share.unpriced_tokens)
        sources.append(SourceCost(source.kind, source.name, tokens, cost, unpriced_tokens))
    sources.sort(key=lambda one: (-(one.cost_usd or 0), -one.tokens, one.kind, one.name or ""))
    if not sources:
        return sources

    dearest = sources[0]
    if dearest.cost_usd:
        rest = sum(source.cost_usd or 0 for source in sources[1:])
        dearest.cost_usd = round((summary.cost_usd or 0) - rest, _USD_DIGITS)
    largest = max(sources, key=lambda source: source.tokens)
    all_tokens = round(sum(share.tokens for share in summary.sources.values()))
    is_unpriced = largest.unpriced_tokens == largest.tokens
    largest.tokens += all_tokens - sum(source.tokens for source in sources)
    if is_unpriced:
        largest.unpriced_tokens = largest.tokens
    return sources


def dear_messages(session: Session, division: Division) -> list[DearMessage]:
    """Return the few messages that cost most, or without prices those with the most tokens."""
    sent = [
        message
        for message in division.messages().values()
        if is_listed_as_a_message(message.source) and message.share.tokens
    ]
    sent.sort(key=lambda message: (-message.share.usd, -message.share.tokens))
    return [_dear_message(session, message) for message in sent[:MAX_MESSAGES]]


def _dear_message(session: Session, sent: SentMessage) -> DearMessage:
    origin = sent.origin
    chat = session.chat_of.get(origin.call)
    labels = "".join(f"[{file.media_type}] " for file in origin.message.attachments)
    cost = sent.share.cost_usd
    return DearMessage(
        kind=sent.source.kind,
        name=sent.source.name,
        tokens=sent.tokens,
        sendings=sent.sendings,
        cost_usd=None if cost is None else round(cost, _USD_DIGITS),
        excerpt=words.excerpt(labels + origin.message.content, _EXCERPT_CHARACTERS),
        session_id=session.id,
        chat_id=chat.record.id if chat else None,
        step=step_key(origin.call),
        call=session.call_numbers[origin.call],
        position=origin.position,
    )


def _with_unused_tools(change: Change, summary: Summary) -> Change:
    if change.name == changes.DROP_TOOLS:
        return change._replace(tools=summary.unused_tools)
    return change


def _what_if(wanted: Changes, summary: Summary, outcome: Outcome) -> WhatIf:
    what_if = WhatIf(
        changes=[str(change) for change in wanted],
        cost_usd=None,
        unpriced_calls=outcome.unpriced_calls,
        saves_usd=None,
        reason=_why_unknown(wanted, summary, outcome),
        notes=[],
    )
    if what_if.reason:
        return what_if
    what_if.cost_usd = round(outcome.known_cost_usd, _USD_DIGITS)
    # A new model may put a price on calls that had none, and then the two bills are not alike.
    if summary.cost_usd is not None and outcome.unpriced_calls == summary.unpriced_calls:
        what_if.saves_usd = round(summary.cost_usd - what_if.cost_usd, _USD_DIGITS - 2) + 0.0
    what_if.notes = [*_notes_on_changes(wanted, summary), *_notes_on_calls(outcome)]
    return what_if


def _why_unknown(wanted: Changes, summary: Summary, outcome: Outcome) -> str | None:
    """Return why a what-if has no answer, or None if it has one."""
    if outcome.without_new_price:
        model = next(change.word for change in wanted if change.name == changes.MODEL)
        return (
            f"There is no price for {model}. "
            "Check its name, or give its price under [prices] in otel-agent.toml."
        )
    if outcome.billed_again or not summary.chats:
        return None
    if outcome.without_messages:
        return "The messages of these calls are not stored, so a change cannot be tried on them."
    if outcome.without_prices or outcome.unpriced_calls:
        return (
            "These calls have no prices for their tokens, or no usage. "
            "Give the price under [prices] in otel-agent.toml, or add model=NAME."
        )
    return None


def _notes_on_changes(wanted: Changes, summary: Summary) -> list[str]:
    notes = ["This assumes that the agent would take the same steps."]
    tools_with_results = {"", *summary.largest_results}  # "" means any tool
    for change in wanted:
        if change.name == changes.MODEL:
            notes.append("It also assumes that the other model counts the same tokens.")
        elif change.name == changes.DROP_TOOLS and not change.tools:
            notes.append("There is no unused tool to drop.")
        elif change == Change(changes.CACHE, "1h") and not summary.has_cache_parameters:
            notes.append("We know no way to keep this model's cache longer, so it lasts as usual.")
        elif change.name == changes.CAP_RESULTS and change.word not in tools_with_results:
            notes.append(f"No result of a tool named {change.word} was sent.")
    return notes


def _notes_on_calls(outcome: Outcome) -> list[str]:
    notes = []
    if outcome.without_messages:
        calls = words.count(outcome.without_messages, "call")
        notes.append(f"The prompts of {calls} are left as they were, since they are not stored.")
    if outcome.without_prices:
        calls = words.count(outcome.without_prices, "call")
        notes.append(f"The cost of {calls} is left as it was, since no price explains it.")
    return notes
