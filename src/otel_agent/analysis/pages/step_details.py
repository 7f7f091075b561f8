"""One step of a chat, in full."""

from typing import Any, Literal

from msgspec import Struct, structs

from otel_agent.analysis.findings.about_calls import is_retry_of
from otel_agent.analysis.findings.about_tools import failed
from otel_agent.analysis.pages.chat_list import ChatSummary, summary
from otel_agent.analysis.reports import call_list
from otel_agent.analysis.reports.context import Seen, SeenAttachment, SeenMessage, context
from otel_agent.analysis.session import figures, histories, step_times
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.base import attributes as attr
from otel_agent.protocols import attachments, lenient_json
from otel_agent.protocols.types import Response
from otel_agent.rules.documents import Document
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

# The columns that a program can set. The agent's name is shown elsewhere.
_LABELS = [field.column for field in CHAT_FIELDS if field.keyword not in (None, "helper")]
_LABELS.append("provider")


class Timing(figures.Times):
    """Holds a chat's time, with its sub-agents. Its parts add up to the whole."""

    steps: dict[str, int]  # the own time of the slowest nodes and retrievals, by name
    waited_ms: int | None  # for a person, which is no part of the whole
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
    other_answers: list[ModelAnswer]  # where several choices were asked for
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
    attachments: list[SeenAttachment]  # in its result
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
    query: str | None  # these three are a retrieval's
    documents: list[Document] | None
    dropped_documents: list[Document] | None


Detail = ChatStep | CallStep | ToolStep | SpanStep


def detail(session: Session, record: Record, view: MessageView) -> Detail:
    """Return all about a step. For a call, `view` chooses which messages to show."""
    if isinstance(record, ChatRecord):
        chat = session.owner_of(record)
        assert chat
        return chat_step(session, chat)
    if isinstance(record, CallRecord):
        return _call_step(session, record, view)
    if isinstance(record, ToolRecord):
        return tool_step(record)
    assert isinstance(record, SpanRecord)
    return _span_step(record)


def _span_step(record: SpanRecord) -> SpanStep:
    attributes = dict(record.fields)
    query = attributes.pop(attr.RETRIEVAL_QUERY, None)
    documents = _take_documents(attributes, attr.RETRIEVAL_DOCUMENTS)
    dropped_documents = _take_documents(attributes, attr.DROPPED_DOCUMENTS)
    return SpanStep(
        name=record.name,
        kind=record.kind,
        ts=record.ts,
        span_id=record.span_id,
        latency_ms=record.latency_ms,
        error=record.error,
        attributes=attributes,
        query=lenient_json.name(query),
        documents=documents,
        dropped_documents=dropped_documents,
    )


def _take_documents(attributes: dict[str, Any], name: str) -> list[Document] | None:
    if name not in attributes:
        return None
    return lenient_json.objects(attributes.pop(name))


def tool_step(record: ToolRecord) -> ToolStep:
    """Return all about a tool call."""
    success = None
    if failed(record):
        success = False
    elif record.success is not None:
        success = True
    return ToolStep(
        name=record.tool_name,
        ts=record.ts,
        span_id=record.span_id,
        tool_call_id=record.tool_call_id,
        server=record.server,
        arguments=record.arguments,
        result=record.result,
        has_result=record.result_json is not None,
        attachments=[SeenAttachment.of(one) for one in attachments.in_result(record.result)],
        error=record.error,
        success=success,
        latency_ms=record.latency_ms,
        inferred=bool(record.inferred),
    )


def chat_step(session: Session, chat: ChatNode) -> ChatStep:
    """Return all about a chat. Its tokens leave out those of its sub-agents."""
    record = chat.record
    totals = figures.totals_of([chat])
    summary_fields: dict[str, Any] = summary(record) | {"tool_calls": chat.tool_count}
    return ChatStep(
        system_message=record.system_message,
        user_message=record.user_message,
        assistant_message=record.assistant_message,
        error=record.error,
        tokens=figures.Tokens.of(totals),
        cache_saved_usd=totals.exact_cache_saved_usd,
        timing=_timing(session, chat),
        attributes=_attributes(record),
        **summary_fields,
    )


def _attributes(record: ChatRecord) -> dict[str, Any]:
    """Return the labels that a chat has, and its own attributes."""
    labels = {}
    for name in _LABELS:
        value = getattr(record, name)
        if value is not None:
            labels[name] = value
    return labels | lenient_json.obj(lenient_json.decode(record.attributes_json or "{}"))


def _timing(session: Session, chat: ChatNode) -> Timing:
    record = chat.record
    family = chat.family()
    times = figures.times(session, family)
    steps = step_times.slowest(session, family)
    other_ms = None
    if times.task_ms is not None and times.ai_ms is not None and times.tool_ms is not None:
        other_ms = max(0, times.task_ms - times.ai_ms - times.tool_ms - sum(steps.values()))
    phases = {}
    for phase in attr.PHASE_MS:
        ms = getattr(record, f"{phase}_ms")
        if ms is not None:
            phases[phase] = ms
    return Timing(
        task_ms=times.task_ms,
        ai_ms=times.ai_ms,
        tool_ms=times.tool_ms,
        steps=steps,
        waited_ms=record.waited_ms,
        other_ms=other_ms,
        inferred_tools=any(tool.inferred for member in family for tool in member.tools),
        first_chunk_ms=record.first_chunk_latency_ms,
        first_token_ms=record.first_token_latency_ms,
        phases=phases,
    )


def _call_step(session: Session, call: CallRecord, view: MessageView) -> CallStep:
    previous = session.lineage.previous.get(call)
    drops = [drop for drop in session.lineage.drops if drop.after is call]
    response = histories.response(session.store, call)
    step = CallStep(
        **structs.asdict(call_list.describe(session, call)),
        cache_saved_usd=call.cache_saved_usd,
        earlier_attempts=[step_key(attempt) for attempt in _earlier_attempts(session, call)],
        previous_call=session.call_numbers[previous] if previous else None,
        dropped_messages=sum(len(drop.dropped) for drop in drops),
        total_messages=0,
        messages=None,
        answer=_answer(response),
        other_answers=[_answer(choice) for choice in response.other_choices],
        bodies=None,
        cut=bool(call.cut),
    )
    if call in session.histories.of:
        seen = context(session, call)
        step.total_messages = seen.total_messages
        step.messages = _in_view(session, call, seen, view)
    if view == "raw":
        step.bodies = _bodies_as_text(session, call)
    return step


def _answer(response: Response) -> ModelAnswer:
    tool_requests = [
        {"name": tool.name, "arguments": lenient_json.structure(tool.arguments)}
        for tool in response.tool_requests
    ]
    return ModelAnswer(response.text or response.refusal, response.reasoning, tool_requests)


def _bodies_as_text(session: Session, call: CallRecord) -> dict[str, str | None]:
    texts: dict[str, str | None] = {}
    for part, body in call_list.bodies(session, call).parts.items():
        texts[part] = None if body is None else body.decode(errors="backslashreplace")
    return texts


def _in_view(
    session: Session, call: CallRecord, seen: Seen, view: MessageView
) -> list[SeenMessage]:
    """Return those of a call's messages that a view shows, in its order."""
    messages = seen.messages
    if view == "context":
        return messages
    if view == "size":
        everything = messages + seen.tool_definitions
        return sorted(everything, key=lambda message: (-(message.tokens or 0), -message.size))
    if view != "new":
        return []
    system = session.histories.of[call].system
    new_system = session.lineage.new_system_messages(call)
    indexes = [index for index, message in enumerate(system) if message in new_system]
    for node in session.lineage.new_since_previous(call):
        indexes.append(len(system) + node.length - 1)
    return [messages[index] for index in indexes]


def _earlier_attempts(session: Session, call: CallRecord) -> list[CallRecord]:
    """Return the failed calls that this one repeats, in order."""
    chat = session.chat_of.get(call)
    if chat is None:
        return []
    attempts = []
    retry = call
    for earlier in reversed(chat.calls):
        if is_retry_of(retry, earlier):
            attempts.append(earlier)
            retry = earlier
    return attempts[::-1]
