"""Findings about what was sent to the model."""

import itertools
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.findings.finding import MAX_EXAMPLES, Finding, about, agent_of
from otel_agent.analysis.session.compressions import told_drops
from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.session.histories import HistoryNode, Said, as_text
from otel_agent.analysis.session.lineage import Drop
from otel_agent.analysis.session.sendings import sendings
from otel_agent.analysis.session.tree import Session
from otel_agent.analysis.words import a_or_an, count, excerpt, times
from otel_agent.protocols import lenient_json
from otel_agent.rules.steps import common_prefix_length
from otel_agent.store.read.records import CallRecord, Record

_LARGE_CHARACTERS = 20_000
_TIMES_THE_MEDIAN, _SHARE_OF_CONTEXT = 5, 0.5
_SHARE_THAT_MATTERS = 0.25  # of all that was sent
_DROPS_OF_A_WINDOW = 3
_MIN_CACHEABLE_TOKENS = 1024
_MARKED_CHARACTERS = 80
_NOT_USED = "the provider did not use it"
_CACHE_LIFETIME_US = 300_000_000
_CACHE_MARK = re.compile(r',?"cache_control":\{[^{}]*\}|,?\{"cachePoint":\{[^{}]*\}\}')


def large_messages(session: Session) -> Iterator[Finding]:
    """One that stands out. Thirty long files, all read on purpose, are a long job."""
    nodes: dict[Said, HistoryNode] = {}
    for node in session.histories.nodes:
        nodes.setdefault(node.said, node)
    large = [
        node
        for said, node in nodes.items()
        if said.size >= _LARGE_CHARACTERS and said.role in ("tool", "user")
    ]
    sent = sendings(session) if large else {}
    peers = grouped(nodes.values(), lambda node: (node.said.role, node.name))
    for (role, name), found in grouped(large, lambda node: (node.said.role, node.name)).items():
        sizes = [node.said.size for node in peers[role, name]]
        found = [node for node in found if role == "tool" or sent[node.said].times > 1]
        found = [node for node in found if _stands_out(node.said.size, sizes)]
        if not found:
            continue
        found.sort(key=lambda node: -node.said.size)
        biggest = found[0]
        source = (
            f"{a_or_an(name)} result"
            if name
            else "a tool's result"
            if role == "tool"
            else "a user message"
        )
        resent = sent[biggest.said].times - 1
        what = f"{source} of {biggest.said.size:,} characters was {f'resent {times(resent)}' if resent else 'sent'}"
        what += f", and {len(found) - 1:,} more like it" if found[1:] else ""
        shown = found[:MAX_EXAMPLES]
        evidence = (
            f"{_origin(one)}, {one.said.size:,} characters: {excerpt(one.said.text, 40)}"
            for one in shown
        )
        records = [_record_of(session, node) for node in found]
        command = f"context --call {session.call_numbers[biggest.first_call]} --filter large"
        kind = (
            f"results of {name or 'a tool'}"
            if role == "tool"
            else f"messages to {agent_of(session, records[0])}"
        )
        finding = about(session, records, what, evidence, command, f"Large {kind}")
        rates = ((node.said.size, sent[node.said].usd_a_character) for node in found)
        finding.cost_usd, finding.estimated = (
            known_sum(rate and size * rate for size, rate in rates),
            True,
        )
        characters = sum(node.said.size * sent[node.said].times for node in found)
        everything = sum(context.size for context in session.histories.of.values())
        finding.minor = characters < _SHARE_THAT_MATTERS * everything
        yield finding
    yield from _large_results(session)


def _stands_out(size: int, sizes: list[int]) -> bool:
    return size >= _SHARE_OF_CONTEXT * sum(sizes) or size >= _TIMES_THE_MEDIAN * statistics.median(
        sizes
    )


def _origin(node: HistoryNode) -> str:
    return (
        f"{node.request[0]}({excerpt(node.request[1], 50)})"
        if node.request
        else f"message {node.length}"
    )


def _record_of(session: Session, node: HistoryNode) -> Record:
    """The tool call that a message is the result of, else the call that first sent it."""
    call, chat = node.first_call, session.chat_of.get(node.first_call)
    earlier = [tool for tool in (chat.tools if chat else ()) if tool.start_us <= call.start_us]
    answered = node.said.answers
    return next(
        (tool for tool in reversed(earlier) if answered and tool.tool_call_id == answered), call
    )


def _large_results(session: Session) -> Iterator[Finding]:
    """Where calls were not recorded, the tools' rows must do."""
    tools = [tool for chat in session.chats if not chat.has_calls for tool in chat.tools]
    for name, runs in grouped(tools, lambda tool: tool.tool_name).items():
        sizes = {tool: len(as_text(tool.result)) for tool in runs}
        every = [*sizes.values()]
        found = [
            tool
            for tool, size in sizes.items()
            if size >= _LARGE_CHARACTERS and _stands_out(size, every)
        ]
        if found := sorted(found, key=lambda tool: -sizes[tool]):
            evidence = (
                f"{name}({excerpt(tool.args_json, 50)}), {sizes[tool]:,} characters"
                for tool in found[:MAX_EXAMPLES]
            )
            what = f"{a_or_an(name)} result had {sizes[found[0]]:,} characters"
            yield about(session, found, what, evidence, "events", f"Large results of {name}")


def truncations(session: Session) -> Iterator[Finding]:
    """A program that tells of a compression meant it."""
    told = set(told_drops(session).values())
    if not (drops := [drop for drop in session.lineage.drops if drop not in told]):
        return
    dropped = [node for drop in drops for node in drop.dropped]
    roles = ", ".join(
        f"{n:,} {role}" for role, n in Counter(node.said.role for node in dropped).most_common()
    )
    when = f" in {len(drops):,} steps" if drops[1:] else ""
    what = f"the history lost {count(len(dropped), 'message')} ({roles}){when}"
    # What the user said is what the model will miss most.
    telling = sorted(
        dropped, key=lambda node: (node.said.role != "user", node.said.role != "tool")
    )[:MAX_EXAMPLES]
    evidence = [f"dropped, {node.said.role}: {excerpt(node.said.content)}" for node in telling]
    numbers = [session.call_numbers[call] for call in (drops[0].before, drops[0].after)]
    evidence.insert(0, "first between calls {} and {}".format(*numbers))
    causes = [f"The history of {agent_of(session, drop.after)} loses messages" for drop in drops]
    finding = about(
        session,
        [drop.after for drop in drops],
        what,
        evidence,
        f"context --call {numbers[0]}",
        causes,
    )
    # A window that slides is the program's design, unless it slides past the request that is being worked on.
    slides = len(drops) >= _DROPS_OF_A_WINDOW or not any(
        _is_shorter(session, drop) for drop in drops
    )
    finding.minor = slides and not any(_loses_the_request(session, drop) for drop in drops)
    yield finding


def _is_shorter(session: Session, drop: Drop) -> bool:
    return (
        session.histories.of[drop.after].tip.length < session.histories.of[drop.before].tip.length
    )


def _loses_the_request(session: Session, drop: Drop) -> bool:
    request = chat.record.user_message if (chat := session.chat_of.get(drop.after)) else None
    if not request or all(node.said.text != request for node in drop.dropped):
        return False
    return all(
        request not in node.said.text for node in session.histories.of[drop.after].tip.upwards()
    )


class _Miss(NamedTuple):
    call: CallRecord
    tokens: int
    cause: str
    evidence: list[str]
    prompt: str = ""  # a mark of the part of a changing system prompt that stays


def cache_misses(session: Session) -> Iterator[Finding]:
    misses: list[_Miss] = []
    shortened = {drop.after for drop in session.lineage.drops}
    latest: dict[object, CallRecord] = {}
    for call in session.histories.of:
        if call.all_input is None:
            continue
        chat = session.chat_of.get(call)
        agent = (call.provider, call.request_model, chat and chat.record.helper_name)
        before, latest[agent] = session.lineage.previous.get(call) or latest.get(agent), call
        no_discount = call.input_price is not None and call.input_price == call.cache_read_price
        comparable = (
            before and before.request_model == call.request_model and before.end_us <= call.start_us
        )
        if before and comparable and not no_discount and call not in shortened:
            misses += filter(None, [_miss(session, before, call)])
    for cause, found in grouped(misses, lambda miss: miss.cause).items():
        first, calls = found[0], [miss.call for miss in found]
        tokens = sum(miss.tokens for miss in found)
        what = f"{count(len(found), 'call')} missed the cache for about {tokens:,} tokens, since {cause}"
        causes = [
            f"{agent_of(session, one.call)} misses the cache, since {cause}\n{one.prompt}"
            for one in found
        ]
        command = f"calls {session.call_numbers[first.call]} --raw"
        finding = about(session, calls, what, first.evidence, command, causes)
        finding.cost_usd, finding.estimated = known_sum(map(_lost, found)), True
        finding.minor = cause == _NOT_USED  # nothing in the program would change that
        yield finding


def _mark(was: str, now: str) -> str:
    """Of the end that two versions of a prompt share more of. Digits are left out, as a date there changes too."""
    at_start = common_prefix_length(was, now) > common_prefix_length(was[::-1], now[::-1])
    letters = re.sub(
        r"\d+", "", now[:_MARKED_CHARACTERS] if at_start else now[-_MARKED_CHARACTERS:]
    )
    return f"{zlib.crc32(ascii(letters).encode()):08x}"


def _lost(miss: _Miss) -> float | None:
    call = miss.call
    if call.input_price is None or call.cache_read_price is None:
        return None
    discount = (call.input_price - call.cache_read_price) / 1e6
    # What was written to the cache again cost more than plain input.
    surcharge = (call.cache_read_tokens or 0) * discount - (call.cache_saved_usd or 0)
    rewritten = min(1, miss.tokens / call.cache_write_tokens) if call.cache_write_tokens else 0
    return miss.tokens * discount + rewritten * surcharge


def _parted(old: HistoryNode, new: HistoryNode) -> list[tuple[HistoryNode, HistoryNode]]:
    """Their messages side by side, from where the histories part. The old one's last is left out."""
    length = min(old.length - 1, new.length)
    lines = (itertools.islice(tip.upwards(), tip.length - length, None) for tip in (old, new))
    return list(itertools.takewhile(lambda pair: pair[0] is not pair[1], zip(*lines, strict=True)))[
        ::-1
    ]


def _miss(session: Session, before: CallRecord, call: CallRecord) -> _Miss | None:
    histories, read = session.histories, call.cache_read_tokens or 0
    old, new = histories.of[before], histories.of[call]
    systems = ["\n\n".join(said.text for said in context.system) for context in (old, new)]
    reusable = min(before.all_input or 0, call.all_input or 0)
    if session.lineage.previous.get(call) is not before:
        # Another conversation can reuse only the system prompt, and not one that is a different prompt altogether.
        start, end = (
            common_prefix_length(*systems),
            common_prefix_length(*(text[::-1] for text in systems)),
        )
        changed_early = systems[0] != systems[1] and end > max(start, len(systems[1]) / 2)
        reusable = (call.all_input or 0) * end // max(1, new.size) if changed_early else 0
    if reusable - read < _MIN_CACHEABLE_TOKENS or 2 * read >= reusable:
        return None
    names = [f"call {session.call_numbers[one]}" for one in (before, call)]
    pairs = [("the system prompt", "", *systems)]
    if before.tools_id != call.tools_id:
        tools = [
            _CACHE_MARK.sub("", as_text(lenient_json.decode(histories.tools_json(one))))
            for one in (before, call)
        ]
        pairs.insert(0, ("the list of tools", "", *tools))
    for a, b in _parted(old.tip, new.tip):
        place = f" in message {len(new.system) + b.length} ({b.said.role})"
        pairs.append(("an earlier message", place, a.said.content, b.said.content))
    for part, place, was, now in pairs:
        if was != now:
            at = common_prefix_length(was, now)
            shown = [
                f"{'...' * (at > 20)}{excerpt(text[max(0, at - 20) :], 56)}" for text in (was, now)
            ]
            evidence = [f"the first difference is{place or f' in {part}'}, at character {at + 1:,}"]
            evidence += map("{}: {}".format, names, shown)
            return _Miss(
                call,
                reusable - read,
                f"{part} changed",
                evidence,
                _mark(was, now) * (now is systems[1]),
            )
    # With nothing changed, only a cache that has been working can be said to miss.
    cached = min(reusable, (before.cache_read_tokens or 0) + (before.cache_write_tokens or 0))
    if cached - read < _MIN_CACHEABLE_TOKENS or 2 * read >= cached:
        return None
    idle = call.start_us - before.end_us > _CACHE_LIFETIME_US
    cause = "it expired during a pause of over five minutes" if idle else _NOT_USED
    return _Miss(
        call, cached - read, cause, [f"{names[1]} began with the same prompt as {names[0]}"]
    )
