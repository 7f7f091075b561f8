"""Findings about the messages that were sent to the model: large ones, and lost ones."""

import statistics
from collections import Counter
from collections.abc import Iterator

from otel_agent.analysis.findings.finding import MAX_EXAMPLES, Finding, about, agent_of
from otel_agent.analysis.profile import division
from otel_agent.analysis.profile.division import SentMessage, Share
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.session.compressions import reported_drops
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.histories import HistoryMessage, HistoryNode, as_text
from otel_agent.analysis.session.lineage import Drop
from otel_agent.analysis.session.tree import Session
from otel_agent.analysis.words import a_or_an, count, excerpt, times
from otel_agent.store.read.records import Record

_LARGE_CHARACTERS = 20_000
_TIMES_THE_MEDIAN = 5
_SHARE_OF_ITS_KIND = 0.5
_SHARE_THAT_MATTERS = 0.25  # of all that was sent
_DROPS_OF_A_WINDOW = 3


def large_messages(session: Session) -> Iterator[Finding]:
    """Yield a finding for each source of large messages that stand out.

    Thirty long files, all read on purpose, are only a long job.
    """
    yield from _large_in_histories(session)
    yield from _large_in_tool_rows(session)


def _large_in_histories(session: Session) -> Iterator[Finding]:
    first_nodes: dict[HistoryMessage, HistoryNode] = {}
    for node in session.histories.nodes:
        first_nodes.setdefault(node.message, node)
    large = [node for node in first_nodes.values() if _is_large(node.message)]
    if not large:
        return
    sent = division.of_session(Ledger.of(session)).messages()
    large = [node for node in large if node.message in sent]  # a growing prompt is many messages
    peers = grouped(first_nodes.values(), _source)
    for source, nodes in grouped(large, _source).items():
        sizes = [node.message.size for node in peers[source]]
        found = []
        for node in nodes:
            is_avoidable = node.message.role == "tool" or sent[node.message].sendings > 1
            if is_avoidable and _stands_out(node.message.size, sizes):
                found.append(node)
        if found:
            found.sort(key=lambda node: -node.message.size)
            yield _about_large(session, found, sent)


def _is_large(message: HistoryMessage) -> bool:
    return message.size >= _LARGE_CHARACTERS and message.role in ("tool", "user")


def _source(node: HistoryNode) -> tuple[str, str | None]:
    return node.message.role, node.name


def _stands_out(size: int, peer_sizes: list[int]) -> bool:
    if size >= _SHARE_OF_ITS_KIND * sum(peer_sizes):
        return True
    return size >= _TIMES_THE_MEDIAN * statistics.median(peer_sizes)


def _about_large(
    session: Session, nodes: list[HistoryNode], sent: dict[HistoryMessage, SentMessage]
) -> Finding:
    """Make the finding about the large messages of one source, given the largest first."""
    largest = nodes[0]
    records = [_record_of(session, node) for node in nodes]
    if largest.message.role == "tool":
        cause = f"Large results of {largest.name or 'a tool'}"
    else:
        cause = f"Large messages to {agent_of(session, records[0])}"
    finding = about(
        session,
        records,
        _describe_large(largest, resent=sent[largest.message].sendings - 1, others=len(nodes) - 1),
        evidence=[_quote(node) for node in nodes[:MAX_EXAMPLES]],
        command=f"context --call {session.call_numbers[largest.first_call]} --filter large",
        cause=cause,
    )

    share = Share()
    for node in nodes:
        share.add(sent[node.message].share)
    all_input = sum(call.all_input or 0 for call in session.histories.of)
    if share.tokens:  # otherwise no call that sent them has reported its usage
        finding.cost_usd = share.cost_usd
    finding.estimated = True
    finding.minor = share.tokens < _SHARE_THAT_MATTERS * all_input
    return finding


def _describe_large(largest: HistoryNode, *, resent: int, others: int) -> str:
    if largest.name:
        subject = f"{a_or_an(largest.name)} result"
    elif largest.message.role == "tool":
        subject = "a tool's result"
    else:
        subject = "a user message"
    verb = f"resent {times(resent)}" if resent else "sent"
    description = f"{subject} of {largest.message.size:,} characters was {verb}"
    if others:
        description += f", and {others:,} more like it"
    return description


def _quote(node: HistoryNode) -> str:
    """Return a line of evidence: where a message came from, its size and its start."""
    request = node.answered_request()
    origin = f"message {node.length}"
    if request:
        origin = f"{request.name}({excerpt(request.arguments, 50)})"
    return f"{origin}, {node.message.size:,} characters: {excerpt(node.message.text, 40)}"


def _record_of(session: Session, node: HistoryNode) -> Record:
    """Return the tool call that a message is the result of, or else the call that first sent it."""
    call = node.first_call
    chat = session.chat_of.get(call)
    tool_call_id = node.message.tool_call_id
    if chat and tool_call_id:
        for tool in reversed(chat.tools):
            if tool.tool_call_id == tool_call_id and tool.start_us <= call.start_us:
                return tool
    return call


def _large_in_tool_rows(session: Session) -> Iterator[Finding]:
    """Find large results in the chats whose calls were not recorded."""
    chats = [chat for chat in session.chats if not chat.has_calls]
    tools = [tool for chat in chats for tool in chat.tools]
    for name, runs in grouped(tools, lambda tool: tool.tool_name).items():
        size_of = {tool: len(as_text(tool.result)) for tool in runs}
        sizes = list(size_of.values())
        large = [tool for tool in runs if size_of[tool] >= _LARGE_CHARACTERS]
        found = [tool for tool in large if _stands_out(size_of[tool], sizes)]
        if not found:
            continue
        found.sort(key=lambda tool: -size_of[tool])
        evidence = [
            f"{name}({excerpt(tool.args_json, 50)}), {size_of[tool]:,} characters"
            for tool in found[:MAX_EXAMPLES]
        ]
        yield about(
            session,
            found,
            f"{a_or_an(name)} result had {size_of[found[0]]:,} characters",
            evidence=evidence,
            command="events",
            cause=f"Large results of {name}",
        )


def truncations(session: Session) -> Iterator[Finding]:
    """Yield a finding if the history lost messages. A reported compression was meant."""
    reported = set(reported_drops(session).values())
    drops = [drop for drop in session.lineage.drops if drop not in reported]
    lost = [drop for drop in drops if not drop.is_summarized]
    if lost:
        finding = _about_drops(session, lost, what_happened="the history lost")
        finding.minor = _is_harmless_window(session, lost)
        yield finding
    summarized = [drop for drop in drops if drop.is_summarized]
    if summarized:
        finding = _about_drops(session, summarized, what_happened="a summary replaced")
        finding.minor = True  # the agent meant to
        yield finding


def _about_drops(session: Session, drops: list[Drop], *, what_happened: str) -> Finding:
    dropped = [node.message for drop in drops for node in drop.dropped]
    by_role = Counter(message.role for message in dropped)
    roles = ", ".join(f"{how_many:,} {role}" for role, how_many in by_role.most_common())
    description = f"{what_happened} {count(len(dropped), 'message')} ({roles})"
    if len(drops) > 1:
        description += f" in {len(drops):,} steps"

    before = session.call_numbers[drops[0].before]
    after = session.call_numbers[drops[0].after]
    evidence = [f"first between calls {before} and {after}"]
    for message in sorted(dropped, key=_most_missed_first)[:MAX_EXAMPLES]:
        evidence.append(f"dropped, {message.role}: {excerpt(message.content)}")

    calls = [drop.after for drop in drops]
    return about(
        session,
        calls,
        description,
        evidence=evidence,
        command=f"context --call {before}",
        cause=[f"The history of {agent_of(session, call)} loses messages" for call in calls],
    )


def _most_missed_first(message: HistoryMessage) -> int:
    """Rank a dropped message. What the user said is what the model will miss most."""
    return {"user": 0, "tool": 1}.get(message.role, 2)


def _is_harmless_window(session: Session, drops: list[Drop]) -> bool:
    """Whether the drops come from a sliding window, which is the program's design.

    A window does harm once it slides past the message that is being worked on.
    """
    if len(drops) < _DROPS_OF_A_WINDOW and any(_is_shorter(session, drop) for drop in drops):
        return False
    return not any(_loses_user_message(session, drop) for drop in drops)


def _is_shorter(session: Session, drop: Drop) -> bool:
    contexts = session.histories.of
    return contexts[drop.after].tip.length < contexts[drop.before].tip.length


def _loses_user_message(session: Session, drop: Drop) -> bool:
    """Whether the message that started the chat was dropped, and no other one quotes it."""
    chat = session.chat_of.get(drop.after)
    if chat is None or not chat.record.user_message:
        return False
    text = chat.record.user_message
    if not any(node.message.text == text for node in drop.dropped):
        return False
    kept = session.histories.of[drop.after].tip.upwards()
    return not any(text in node.message.text for node in kept)
