"""One step of a chat, in full."""

from typing import Any, Literal

from msgspec import Struct, structs

from otel_agent.analysis.findings.about_tools import failed
from otel_agent.analysis.pages.chat_list import ChatSummary, summary
from otel_agent.analysis.reports import call_list
from otel_agent.analysis.reports.context import SeenMessage, context
from otel_agent.analysis.session import figures, histories
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.spans import CHAT_FIELDS
from otel_agent.store.read.records import (
    CallRecord,
    ChatRecord,
    Record,
    SpanRecord,
    ToolRecord,
    step_key,
)

MessageView = Literal["new", "context", "size", "raw"]

_LABELS = [
    *(field.column for field in CHAT_FIELDS if field.keyword not in (None, "helper")),
    "provider",
]


class Timing(figures.Times):
    """With its sub-agents. The three parts add up to the whole."""

    other_ms: int | None
    inferred_tools: bool
    first_chunk_ms: int | None
    first_token_ms: int | None
    phases: dict[str, int]


class ChatStep(ChatSummary, tag="chat"):
    system_message: str | None
    user_message: str | None
    assistant_message: str | None
    error: str | None
    tokens: figures.Tokens
    cache_saved_usd: float | None
    timing: Timing
    attributes: dict[str, Any]


class ModelAnswer(Struct):
    text: str
    reasoning: str
    tool_requests: list[dict[str, Any]]


class CallStep(call_list.CallSummary, tag="call"):
    cache_saved_usd: float | None
    earlier_attempts: list[str]  # their steps
    previous_call: int | None
    dropped_messages: int
    total_messages: int
    messages: list[SeenMessage] | None  # as the view asks; None if they are not stored
    answer: ModelAnswer
    bodies: dict[str, str | None] | None
    cut: bool


class ToolStep(Struct, tag="tool"):
    name: str
    ts: str
    span_id: str | None
    tool_call_id: str | None
    server: str | None
    arguments: Any
    result: Any
    has_result: bool
    error: str | None
    success: bool | None
    latency_ms: int | None
    inferred: bool


class SpanStep(Struct, tag="span"):
    name: str
    kind: str
    ts: str
    span_id: str | None
    latency_ms: int | None
    error: str | None
    attributes: dict[str, Any]


Detail = ChatStep | CallStep | ToolStep | SpanStep


def detail(session: Session, record: Record, view: MessageView) -> Detail:
    if isinstance(record, ChatRecord):
        return chat_step(session, next(chat for chat in session.chats if chat.record is record))
    if isinstance(record, CallRecord):
        return _call(session, record, view)
    if isinstance(record, ToolRecord):
        return tool_step(record)
    assert isinstance(record, SpanRecord)
    return SpanStep(
        record.name,
        record.kind,
        record.ts,
        record.span_id,
        record.latency_ms,
        record.error,
        record.fields,
    )


def tool_step(record: ToolRecord) -> ToolStep:
    success = False if failed(record) else None if record.success is None else True
    return ToolStep(
        *(record.tool_name, record.ts, record.span_id, record.tool_call_id, record.server),
        *(record.arguments, record.result, record.result_json is not None, record.error, success),
        *(record.latency_ms, bool(record.inferred)),
    )


def chat_step(session: Session, chat: ChatNode) -> ChatStep:
    record, items = chat.record, figures.billed([chat])
    labels = {name: value for name in _LABELS if (value := getattr(record, name)) is not None}
    return ChatStep(
        *(record.system_message, record.user_message, record.assistant_message, record.error),
        *(
            figures.Tokens.of(figures.add_up(items)),
            figures.add_up(items).exact_cache_saved_usd,
            _timing(session, chat),
        ),
        labels | lenient_json.obj(lenient_json.decode(record.attributes_json or "{}")),
        **summary(record) | {"tool_calls": chat.tool_count},  # type: ignore[arg-type]
    )


def _timing(session: Session, chat: ChatNode) -> Timing:
    record, family = chat.record, chat.family()
    whole, ai, tools = structs.astuple(figures.times(session, family))
    return Timing(
        *(whole, ai, tools, None if None in (whole, ai, tools) else max(0, whole - ai - tools)),
        any(tool.inferred for member in family for tool in member.tools),
        *(record.first_chunk_latency_ms, record.first_token_latency_ms),
        {
            phase: ms
            for phase in attr.PHASE_MS
            if (ms := getattr(record, f"{phase}_ms")) is not None
        },
    )


def _call(session: Session, call: CallRecord, view: MessageView) -> CallStep:
    said, previous = histories.response(session.store, call), session.lineage.previous.get(call)
    requests = [
        {"name": r.name, "arguments": lenient_json.structure(r.arguments)}
        for r in said.tool_requests
    ]
    messages = context(session, call).messages if call in session.histories.of else None
    bodies = None
    if view == "raw":
        stored = call_list.bodies(session, call).parts.items()
        bodies = {
            part: None if body is None else body.decode(errors="backslashreplace")
            for part, body in stored
        }
    return CallStep(
        **structs.asdict(call_list.describe(session, call)),
        cache_saved_usd=call.cache_saved_usd,
        earlier_attempts=list(map(step_key, _earlier_attempts(session, call))),
        previous_call=session.call_numbers[previous] if previous else None,
        dropped_messages=sum(
            len(drop.dropped) for drop in session.lineage.drops if drop.after is call
        ),
        total_messages=len(messages or ()),
        messages=messages and _in_view(session, call, messages, view),
        answer=ModelAnswer(said.text or said.refusal, said.reasoning, requests),
        bodies=bodies,
        cut=bool(call.cut),
    )


def _in_view(
    session: Session, call: CallRecord, messages: list[SeenMessage], view: MessageView
) -> list[SeenMessage]:
    if view != "new":
        return (
            sorted(messages, key=lambda m: -m.size)
            if view == "size"
            else messages
            if view == "context"
            else []
        )
    system, previous = session.histories.of[call].system, session.lineage.previous.get(call)
    known = session.histories.of[previous].system if previous else ()
    new = [index for index, said in enumerate(system) if said not in known]
    new += [len(system) + node.length - 1 for node in session.lineage.new_since_previous(call)]
    return [messages[index] for index in new]


def _earlier_attempts(session: Session, call: CallRecord) -> list[CallRecord]:
    found = [call]
    for one in reversed(session.chat_of[call].calls if call in session.chat_of else ()):
        if (
            one.outcome == "error"
            and (one.attempt or 1) + 1 == found[-1].attempt
            and one.end_us <= found[-1].start_us
        ):
            found.append(one)
    return found[:0:-1]
