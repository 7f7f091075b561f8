"""Two chats with their steps lined up, and the first point where they differ."""

import difflib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from otel_agent.analysis.differences import legible
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.chat_in_session import load_chat
from otel_agent.analysis.session.histories import HistoryNode, as_text
from otel_agent.analysis.session.tree import ChatNode, NotFound, Session
from otel_agent.analysis.words import excerpt, shortened
from otel_agent.protocols import genai, lenient_json
from otel_agent.rules.steps import common_prefix_length
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, lookup
from otel_agent.store.read.records import CallRecord, ChatRecord, Record, ToolRecord, step_key

MAX_STEPS = 1000
_SHOWN_CHARACTERS = 400
_CHARACTERS_AROUND = 80  # on each side of a difference
_MAX_NUMBER_DIGITS = 11
_MIN_TRACE_PREFIX = 6
_COMPARED_FIELDS = 3  # of a step: its kind, label and text


class _Step(NamedTuple):
    kind: str  # system, tools, history, user, call, tool, result or agent
    label: str
    text: str
    record: Record


_Pair = tuple[_Step | None, _Step | None]


class Side(Struct):
    """Holds one chat's step.

    Its text is in three parts, and the second is where it differs from the other chat's.
    """

    label: str
    step: str
    start: str
    differing: str = ""
    end: str = ""


class Row(Struct):
    """Holds two steps side by side, or a step that only one chat took."""

    kind: str
    same: bool
    a: Side | None
    b: Side | None


class Compared(Struct):
    """Holds the figures of one of the two chats."""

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
    answer: str | None
    error: str | None


class ChatComparison(Struct):
    a: Compared
    b: Compared
    rows: list[Row]
    first_difference: int | None  # an index into the rows
    same_answer: bool
    same_error: bool


def find(store: Snapshot, given: str) -> ChatRecord:
    """Find a chat by its number, or by the start of its trace id. Raises NotFound."""
    given = given.strip()
    found = []
    if given.isdecimal() and len(given) <= _MAX_NUMBER_DIGITS:
        found = loading.read_chats(store, [int(given)])
    if not found and len(given) >= _MIN_TRACE_PREFIX:
        found = loading.read_chats(store, lookup.first_chats(store, given))
    if len(found) != 1:
        problem = "fits several chats" if found else "is no chat"
        raise NotFound(
            f'"{excerpt(given)}" {problem}. Give a chat\'s number, or the start of its trace id.'
        )
    return found[0]


def compare(store: Snapshot, a: ChatRecord, b: ChatRecord) -> ChatComparison:
    """Line up the steps of two chats."""
    left = load_chat(store, a)
    right = load_chat(store, b)
    left_steps = list(_steps(left.session, left.chat))
    right_steps = list(_steps(right.session, right.chat))
    pairs = _line_up(left_steps[:MAX_STEPS], right_steps[:MAX_STEPS], _COMPARED_FIELDS)
    rows = [_row(left_step, right_step) for left_step, right_step in pairs]
    if all(row.same for row in rows):  # the program may have made its own answer of the model's
        endings = zip(_endings(a), _endings(b), strict=True)
        rows += [_row(one, other) for one, other in endings if one.text != other.text]
    differences = [index for index, row in enumerate(rows) if not row.same]
    return ChatComparison(
        a=_summary(left.chat, len(left_steps)),
        b=_summary(right.chat, len(right_steps)),
        rows=rows,
        first_difference=min(differences, default=None),
        same_answer=a.assistant_message == b.assistant_message,
        same_error=_error_of(a) == _error_of(b),
    )


def _endings(record: ChatRecord) -> list[_Step]:
    return [
        _Step("call", "answer", record.assistant_message or "", record),
        _Step("result", "error", _error_of(record) or "", record),
    ]


def _error_of(record: ChatRecord) -> str | None:
    """Return a chat's error, or its status if it ended badly without one."""
    if record.error or record.status in ("ok", "unknown", "running"):
        return record.error
    return record.status


def _summary(chat: ChatNode, steps: int) -> Compared:
    record = chat.record
    family = chat.family()
    totals = figures.totals_of(family)
    calls = [call for member in family for call in member.calls]
    return Compared(
        id=record.id or 0,
        ts=record.ts,
        trace_id=record.trace_id,
        user_message=excerpt(record.user_message, 200),
        status=record.status,
        helper=record.helper_name,
        model=record.model,
        prompt_version=record.prompt_version,
        cost_usd=totals.cost_usd,
        unpriced_calls=totals.unpriced_calls,
        llm_calls=len(calls),
        tool_calls=sum(member.tool_count for member in family),
        latency_ms=record.latency_ms,
        steps_left_out=max(0, steps - MAX_STEPS),
        has_text=all(call.request_frame_id for call in calls),
        answer=record.assistant_message,
        error=_error_of(record),
    )


def _steps(session: Session, chat: ChatNode) -> Iterator[_Step]:
    """Yield the steps of a chat and its sub-agents.

    Where no call's messages are stored, the texts in the chat's own row stand in.
    """
    record = chat.record
    has_messages = any(call in session.histories.of for call in chat.calls)
    if not has_messages and record.system_message:
        yield _Step("system", "system prompt", record.system_message, record)
    if not has_messages and record.user_message:
        yield _Step("user", "user", record.user_message, record)
    yield from _inner_steps(session, chat)
    if not has_messages and record.assistant_message:
        yield _Step("call", "answer", record.assistant_message, record)


def _inner_steps(session: Session, chat: ChatNode) -> Iterator[_Step]:
    """Yield the steps of a chat's calls, tool calls and sub-agents, in order of time."""
    sub_agents = {sub_agent.record: sub_agent for sub_agent in chat.sub_agents}
    records: list[Record] = [*chat.calls, *chat.tools, *sub_agents]
    previous_call = None
    for record in sorted(records, key=lambda record: record.start_us):
        if isinstance(record, ChatRecord):
            yield _Step("agent", f"sub-agent {record.helper_name or ''}", "", record)
            yield from _steps(session, sub_agents[record])
        elif isinstance(record, ToolRecord):
            yield from _tool_steps(record)
        elif isinstance(record, CallRecord):
            if record in session.histories.of:
                yield from _prompt_steps(session, record, previous_call)
                previous_call = record
            text = record.error or _answer_text(session, chat, record)
            yield _Step("call", record.model or "model", text, record)


def _tool_steps(tool: ToolRecord) -> Iterator[_Step]:
    arguments = tool.arguments
    if type(arguments) is dict:
        arguments = dict(sorted(arguments.items()))  # their order means nothing
    yield _Step("tool", tool.tool_name, as_text(arguments), tool)
    yield _Step("result", f"result of {tool.tool_name}", tool.error or as_text(tool.result), tool)


def _answer_text(session: Session, chat: ChatNode, call: CallRecord) -> str:
    """Return a call's answer. Tools that ran are only named, as their own steps have the rest."""
    answer = session.histories.answer(call)
    tools_ran = bool(chat.tools) and chat.tools[-1].start_us >= call.start_us
    if not answer.tool_requests or not tools_ran:
        return answer.content
    if answer.text:
        return f"{answer.text}\nasks for {answer.asks_for}"
    return f"asks for {answer.asks_for}"


def _prompt_steps(
    session: Session, call: CallRecord, previous: CallRecord | None
) -> Iterator[_Step]:
    """Yield what is new in a call's prompt, given the previous call of its chat."""
    system = _system_prompt(session, call)
    if system and (previous is None or system != _system_prompt(session, previous)):
        yield _Step("system", "system prompt", system, call)
    if previous is None or previous.tools_id != call.tools_id:
        tools = _offered_tools(session, call)
        if tools and (previous is None or tools != _offered_tools(session, previous)):
            yield _Step("tools", "tools offered", tools, call)

    if previous is None:
        history = session.histories.of[call].tip.history()
        start = _after_last_answer(history)
        new = history[start:]
        earlier = [f"{node.message.role}: {node.message.content}" for node in history[:start]]
        if earlier:
            yield _Step("history", "earlier messages", "\n".join(earlier), call)
    else:
        new = session.lineage.new_since_previous(call)
    for node in new:
        if node.message.role in ("user", "system"):
            yield _Step("user", node.message.role, node.message.text, call)


def _system_prompt(session: Session, call: CallRecord) -> str:
    return "\n\n".join(message.text for message in session.histories.of[call].system)


def _offered_tools(session: Session, call: CallRecord) -> str:
    sent = lenient_json.decode(session.histories.tools_json(call) or "[]")
    return "\n".join(as_text(tool) for tool in genai.tool_definitions(sent))


def _after_last_answer(history: list[HistoryNode]) -> int:
    """Return the index that follows the model's last message, or 0 if it has none."""
    for index in reversed(range(len(history))):
        if history[index].message.role == "assistant":
            return index + 1
    return 0


def _line_up(left: list[_Step], right: list[_Step], fields: int) -> Iterator[_Pair]:
    """Pair the steps that agree in their first `fields`. Between those, fewer have to agree."""
    start = 0
    for left_step, right_step in zip(left, right, strict=False):
        if left_step[:fields] != right_step[:fields]:
            break
        yield left_step, right_step
        start += 1
    left = left[start:]
    right = right[start:]

    matcher = difflib.SequenceMatcher(
        a=[step[:fields] for step in left], b=[step[:fields] for step in right]
    )
    for tag, left_start, left_end, right_start, right_end in matcher.get_opcodes():
        left_part = left[left_start:left_end]
        right_part = right[right_start:right_end]
        if tag == "equal":
            yield from zip(left_part, right_part, strict=True)
        elif fields > 1:
            yield from _line_up(left_part, right_part, fields - 1)
        else:
            yield from ((step, None) for step in left_part)
            yield from ((None, step) for step in right_part)


def _row(a: _Step | None, b: _Step | None) -> Row:
    if a and b:
        same = a[:_COMPARED_FIELDS] == b[:_COMPARED_FIELDS]
        return Row(a.kind, same=same, a=_side(a, other=b), b=_side(b, other=a))
    if a:
        return Row(a.kind, same=False, a=_side(a, other=None), b=None)
    assert b
    return Row(b.kind, same=False, a=None, b=_side(b, other=None))


def _side(step: _Step, other: _Step | None) -> Side:
    """Split a step's text at where it differs from that of the other chat's step."""
    text, other_text = legible(step.text, other.text if other else "")
    key = step_key(step.record)
    if other and other_text == text:
        return Side(step.label, key, start=shortened(text, _SHOWN_CHARACTERS))

    differs_from = 0
    differs_until = len(text)
    if other:
        differs_from = common_prefix_length(text, other_text)
        rest = text[differs_from:]
        other_rest = other_text[differs_from:]
        differs_until -= common_prefix_length(rest[::-1], other_rest[::-1])
    start = text[:differs_from]
    if len(start) > _CHARACTERS_AROUND:
        start = f"...{start[-_CHARACTERS_AROUND:]}"
    return Side(
        step.label,
        key,
        start=start,
        differing=shortened(text[differs_from:differs_until], _SHOWN_CHARACTERS),
        end=shortened(text[differs_until:], _CHARACTERS_AROUND),
    )
