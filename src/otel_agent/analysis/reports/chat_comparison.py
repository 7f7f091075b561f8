"""Two chats with their steps lined up, and the first point where they differ."""

import difflib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.chat_in_session import load_chat
from otel_agent.analysis.session.histories import as_text
from otel_agent.analysis.session.tree import ChatNode, NotFound, Session
from otel_agent.analysis.words import excerpt, shortened
from otel_agent.protocols import genai, lenient_json
from otel_agent.rules.steps import common_prefix_length
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, lookup
from otel_agent.store.read.records import CallRecord, ChatRecord, Record, ToolRecord, step_key

MAX_STEPS = 1000
_SHOWN, _AROUND = 400, 80


class _Step(NamedTuple):
    kind: str  # system, tools, history, user, call, tool, result or agent
    label: str
    text: str
    record: Record


class Side(Struct):
    """One chat's step. Its text is in three parts, and the second is where it differs from the other chat's."""

    label: str
    step: str
    start: str
    differing: str = ""
    end: str = ""


class Row(Struct):
    kind: str
    same: bool
    a: Side | None
    b: Side | None


class Compared(Struct):
    id: int
    ts: str
    trace_id: str | None
    user_message: str
    status: str | None
    helper: str | None
    model: str | None
    prompt_version: str | None
    cost_usd: float | None  # like the counts, with its sub-agents
    unpriced_calls: int
    llm_calls: int
    tool_calls: int
    latency_ms: int | None
    steps_left_out: int
    has_text: bool  # without it, only the names of models and tools are compared


class ChatComparison(Struct):
    a: Compared
    b: Compared
    rows: list[Row]
    first_difference: int | None  # an index of those


def find(store: Snapshot, given: str) -> ChatRecord:
    """By its number, or the start of its trace id."""
    given = given.strip()
    found = loading.read_chats(store, [int(given)]) if given.isdecimal() and len(given) < 12 else []
    found = found or loading.read_chats(
        store, lookup.first_chats(store, given) if len(given) >= 6 else []
    )
    if len(found) != 1:
        problem = "fits several chats" if found else "is no chat"
        raise NotFound(
            f'"{excerpt(given)}" {problem}. Give a chat\'s number, or the start of its trace id.'
        )
    return found[0]


def compare(store: Snapshot, a: ChatRecord, b: ChatRecord) -> ChatComparison:
    found = [load_chat(store, record) for record in (a, b)]
    loaded = [(one.session, one.chat) for one in found]
    left, right = (list(_steps(*one)) for one in loaded)
    rows = [_row(*pair) for pair in _lined_up(left[:MAX_STEPS], right[:MAX_STEPS])]
    first = next((index for index, row in enumerate(rows) if not row.same), None)
    return ChatComparison(
        _summary(loaded[0][1], len(left)), _summary(loaded[1][1], len(right)), rows, first
    )


def _summary(chat: ChatNode, steps: int) -> Compared:
    record, family = chat.record, chat.family()
    bill, calls = (
        figures.bill(figures.billed(family)),
        [call for member in family for call in member.calls],
    )
    names = (record.helper_name, record.model, record.prompt_version)
    return Compared(
        *(
            record.id or 0,
            record.ts,
            record.trace_id,
            excerpt(record.user_message, 200),
            record.status,
            *names,
        ),
        cost_usd=bill.cost_usd,
        unpriced_calls=bill.unpriced_calls,
        llm_calls=len(calls),
        tool_calls=sum(member.tool_count for member in family),
        latency_ms=record.latency_ms,
        steps_left_out=max(0, steps - MAX_STEPS),
        has_text=all(call.request_frame_id for call in calls),
    )


def _steps(session: Session, chat: ChatNode) -> Iterator[_Step]:
    record, last = chat.record, dict[str, str]()
    has_messages = any(call in session.histories.of for call in chat.calls)
    if not has_messages:
        yield from _unless_empty("system", "system prompt", record.system_message, record)
        yield from _unless_empty("user", "user", record.user_message, record)
    below = {sub.record: sub for sub in chat.sub_agents}
    members: list[Record] = [*chat.calls, *chat.tools, *below]
    for member in sorted(members, key=lambda member: member.start_us):
        if isinstance(member, ChatRecord):
            yield _Step("agent", f"sub-agent {member.helper_name or ''}", "", member)
            yield from _steps(session, below[member])
        elif isinstance(member, ToolRecord):
            arguments = member.arguments  # whose order means nothing
            arguments = dict(sorted(arguments.items())) if type(arguments) is dict else arguments
            yield _Step("tool", member.tool_name, as_text(arguments), member)
            yield _Step(
                "result",
                f"result of {member.tool_name}",
                member.error or as_text(member.result),
                member,
            )
        elif isinstance(member, CallRecord):
            yield from _prompt(session, member, last) if member in session.histories.of else ()
            said = session.histories.answer(member)
            has_run = (
                chat.tools and chat.tools[-1].start_us >= member.start_us
            )  # then their own steps have the rest
            text = (
                "\n".join(filter(None, (said.text, f"asks for {said.asks_for}")))
                if said.requests and has_run
                else said.content
            )
            yield _Step("call", member.model or "model", member.error or text, member)
    if not has_messages:
        yield from _unless_empty("call", "answer", record.assistant_message, record)


def _prompt(session: Session, call: CallRecord, last: dict[str, str]) -> Iterator[_Step]:
    """What is new in it. `last` has what the chat's call before was sent."""
    context, new = session.histories.of[call], session.lineage.new_since_previous(call)
    tools = genai.tool_definitions(lenient_json.decode(session.histories.tools_json(call) or "[]"))
    now = {
        "system": "\n\n".join(said.text for said in context.system),
        "tools": "\n".join(map(as_text, tools)),
    }
    for kind, label in (("system", "system prompt"), ("tools", "tools offered")):
        yield from _unless_empty(
            kind, label, now[kind] if now[kind] != last.get(kind) else None, call
        )
    if not last:
        history = context.tip.history()
        new = list(
            itertools.takewhile(lambda node: node.said.role != "assistant", reversed(history))
        )[::-1]
        earlier = "\n".join(
            f"{node.said.role}: {node.said.content}" for node in history[: len(history) - len(new)]
        )
        yield from _unless_empty("history", "earlier messages", earlier, call)
    last |= now
    for said in (node.said for node in new if node.said.role in ("user", "system")):
        yield _Step("user", said.role, said.text, call)


def _unless_empty(kind: str, label: str, text: str | None, record: Record) -> list[_Step]:
    return [_Step(kind, label, text, record)] if text else []


def _lined_up(
    left: list[_Step], right: list[_Step], parts: int = 3
) -> Iterator[tuple[_Step | None, _Step | None]]:
    """Steps that agree in kind, label and text come together first. Between those, fewer `parts` have to agree."""
    start = sum(
        1
        for _ in itertools.takewhile(
            lambda pair: pair[0][:parts] == pair[1][:parts], zip(left, right, strict=False)
        )
    )
    yield from zip(left[:start], right[:start], strict=True)
    left, right = left[start:], right[start:]
    keys = ([step[:parts] for step in steps] for steps in (left, right))
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(None, *keys).get_opcodes():  # type: ignore[call-overload]
        if tag == "equal":
            yield from zip(left[a:a_end], right[b:b_end], strict=True)
        elif parts > 1:
            yield from _lined_up(left[a:a_end], right[b:b_end], parts - 1)
        else:
            yield from ((step, None) for step in left[a:a_end])
            yield from ((None, step) for step in right[b:b_end])


def _row(a: _Step | None, b: _Step | None) -> Row:
    same, either = bool(a and b and a[:3] == b[:3]), a or b
    assert either
    at = common_prefix_length(a.text, b.text) if a and b else 0
    shared_end = common_prefix_length(a.text[at:][::-1], b.text[at:][::-1]) if a and b else 0

    def side(step: _Step) -> Side:
        if a and b and a.text == b.text:
            return Side(step.label, step_key(step.record), shortened(step.text, _SHOWN))
        start, until = max(0, at - _AROUND), len(step.text) - shared_end
        parts = (
            "..." * (start > 0) + step.text[start:at],
            shortened(step.text[at:until], _SHOWN),
            shortened(step.text[until:], _AROUND),
        )
        return Side(step.label, step_key(step.record), *parts)

    return Row(either.kind, same, a and side(a), b and side(b))
