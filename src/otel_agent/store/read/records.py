"""Typed records for the rows of chats, calls, tool calls and other spans, whoever wrote them."""

import functools
import typing
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.protocols.genai import GENAI
from otel_agent.spans import CHAT_FIELDS
from otel_agent.store.db import rows
from otel_agent.store.db.rows import INTERRUPTED, RUNNING, Row, as_int


class Record(Struct, array_like=True, dict=True, eq=False):
    """The columns that chats, calls, tool calls and other spans all have."""

    id: int | None = None  # of the row, so it differs from store to store
    ts: str = ""
    ts_extra_us: int | None = None
    latency_ms: int | None = None
    latency_extra_us: int | None = None
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    session_id: str = ""
    error: str | None = None
    scope: str | None = None

    @property
    def is_from_a_transcript(self) -> bool:
        return (self.scope or "").startswith(attr.TRANSCRIPT_SCOPE)

    @functools.cached_property
    def start_us(self) -> int:
        return rows.start_us(self.ts, self.ts_extra_us)

    @property
    def end_us(self) -> int:
        """The time at which the span ended, or its start if it has not ended."""
        return self.start_us + max(0, rows.duration_us(self.latency_ms, self.latency_extra_us))


class Billed(Record):
    """A record with tokens and a cost, which is a chat or a call."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    estimated_cost_usd: float | None = None
    cache_saved_usd: float | None = None
    provider: str | None = None
    first_chunk_latency_ms: int | None = None
    first_token_latency_ms: int | None = None

    @property
    def all_input(self) -> int | None:
        """The number of input tokens, including those read from or written to the cache."""
        if self.input_tokens is None:
            return None
        return self.input_tokens + (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)


# `CHAT_FIELDS` become fields at run time, so that a new one need not be listed here.
if typing.TYPE_CHECKING:
    _WithChatFields = Billed
else:
    _WithChatFields = msgspec.defstruct(
        "_WithChatFields",
        [(field.column, field.kind | None, None) for field in CHAT_FIELDS],
        bases=(Billed,),
    )


class ChatRecord(_WithChatFields):
    """A row of `llm_chats`. It has all of `CHAT_FIELDS`, and repeats some for the type checker."""

    helper_name: str | None = None
    user_id: str | None = None
    prompt_version: str | None = None
    scenario_id: str | None = None
    model: str | None = None
    status: str | None = None
    success: int | None = None
    parent_chat_id: int | None = None
    parent_chat_span_id: str | None = None
    called_by: str | None = None
    trial: str | None = None
    waited_ms: int | None = None
    total_tokens: int | None = None
    llm_calls_count: int | None = None
    calls_made: int | None = None
    unpriced_calls: int | None = None
    tool_calls_count: int | None = None
    replayed_calls: int | None = None
    cache_savings_pct: int | None = None
    attributes_json: str | None = None
    system_message: str | None = None
    user_message: str | None = None
    assistant_message: str | None = None
    invocation_json: str | None = None

    @property
    def end_us(self) -> int:
        """The time at which it ended. Its latency leaves out any wait for a person."""
        return super().end_us + 1000 * max(0, self.waited_ms or 0)

    @property
    def is_a_test(self) -> bool:
        """Whether a scenario, a replay or a rerun made it. `filters.IS_A_TEST` says so in SQL."""
        if self.scenario_id or self.trial:
            return True
        return bool(self.replayed_calls) and self.replayed_calls == self.llm_calls_count

    @property
    def has_calls(self) -> bool:
        """Whether its calls have rows of their own. Otherwise only its totals were recorded."""
        return self.llm_calls_count is not None

    @property
    def lacks_usage(self) -> bool:
        """Whether no count of its tokens was recorded."""
        return self.output_tokens is None and self.total_tokens is None


class CallRecord(Billed):
    """A row of `llm_calls`, which is one call to a model."""

    chat_span_id: str | None = None
    operation: str | None = None
    request_model: str | None = None
    response_model: str | None = None
    response_id: str | None = None
    input_price: float | None = None
    cache_read_price: float | None = None
    unpriced: int | None = None
    tool_requests_json: str | None = None
    outcome: str | None = None
    completion_id: str | None = None
    finish_reason: str | None = None
    http_status: int | None = None
    attempt: int | None = None
    protocol: str | None = None
    history_id: str | None = None
    system_id: str | None = None
    tools_id: str | None = None
    request_frame_id: str | None = None
    response_body_id: str | None = None
    cut: int | None = None
    input_model: str | None = None  # as a client of the proxy named it
    key_id: str | None = None
    replayed: int | None = None
    replayed_cost_usd: float | None = None

    @property
    def model(self) -> str | None:
        return self.response_model or self.request_model

    @property
    def has_its_real_bodies(self) -> bool:
        """Whether its bodies were seen at the wire, and not rebuilt from a report of the call."""
        if self.protocol in (None, GENAI.name) or self.is_from_a_transcript:
            return False
        has_answered = self.outcome in ("completed", "closed")
        return bool(self.http_status) or not has_answered

    @property
    def is_chat(self) -> bool:
        """Whether it is a turn of a conversation, unlike one for an embedding or an image."""
        return self.operation not in attr.NON_CHAT_OPERATIONS

    @property
    def lacks_usage(self) -> bool:
        """Whether it was billed, or may have been, for tokens that we do not know."""
        is_billed = bool(self.unpriced) or self.estimated_cost_usd is not None
        return is_billed and self.output_tokens is None

    @property
    def is_running(self) -> bool:
        return self.outcome == RUNNING

    @property
    def has_ending(self) -> bool:
        """Whether it has ended. It never does if its process was killed meanwhile."""
        return self.outcome not in (RUNNING, INTERRUPTED)

    @functools.cached_property
    def tool_requests(self) -> list[lenient_json.Object]:
        """The tool calls that the model asked for in its reply."""
        return lenient_json.objects(lenient_json.decode(self.tool_requests_json or "[]"))


class ToolRecord(Record):
    """A row of `tool_calls`, which is one run of a tool."""

    tool_name: str = ""
    tool_call_id: str | None = None
    server: str | None = None
    direct_parent_span_id: str | None = None
    success: int | None = None
    inferred: int | None = None
    revision: int | None = None
    args_json: str | None = None
    result_json: str | None = None

    @property
    def chat_span_id(self) -> str | None:
        return self.parent_span_id

    @property
    def is_timed(self) -> bool:
        """Whether it has a latency, or will have one when it ends."""
        return self.latency_ms is not None or self.revision is not None

    @property
    def arguments(self) -> Any:
        return _decode_column(self.args_json)

    @property
    def result(self) -> Any:
        return _decode_column(self.result_json)

    @property
    def failed(self) -> bool:
        if self.success is None:
            return bool(self.error)
        return self.success == 0

    @property
    def ended(self) -> bool:
        """Whether the tool has ended. While it runs, its row has revision 0 and no `success`."""
        return self.revision != 0 or self.success is not None


class SpanRecord(Record):
    """A row of `spans`, such as a phase, an event, or another library's span."""

    name: str = ""
    kind: str = ""
    chat_span_id: str | None = None
    attributes_json: str | None = None

    @property
    def fields(self) -> lenient_json.Object:
        return lenient_json.obj(lenient_json.decode(self.attributes_json or "{}"))


class Records(Struct):
    """Some chats and their steps. Each list is in order of start."""

    chats: list[ChatRecord] = []
    calls: list[CallRecord] = []
    tools: list[ToolRecord] = []
    spans: list[SpanRecord] = []
    chat_of: dict[Record, ChatRecord] = {}  # for each call, tool call and span that has one


R = TypeVar("R", bound=Record)
_STEP_KINDS = {ChatRecord: "chat", CallRecord: "call", ToolRecord: "tool", SpanRecord: "span"}


def step_kind(record: Record) -> str:
    """Return "chat", "call", "tool" or "span"."""
    return _STEP_KINDS[type(record)]


def step_key(record: Record) -> str:
    """Return the name of a record in a page's URL, such as `call-7`."""
    return f"{step_kind(record)}-{record.id}"


def from_values(kind: type[R], values: Iterable[Sequence[Any]]) -> list[R]:
    """Make records, in order of start, from rows that have their fields in order."""
    records = []
    for row in map(tuple, values):
        try:
            records.append(msgspec.convert(row, kind))
        except msgspec.ValidationError:
            records.append(_convert_leniently(row, kind))
    return sorted(records, key=lambda record: record.start_us)


def from_rows(kind: type[R], by_name: Iterable[Row]) -> list[R]:
    """Make records, in order of start, from rows that name their columns."""
    names = kind.__struct_fields__
    return from_values(kind, ([row.get(name) for name in names] for row in by_name))


def _convert_leniently(row: Sequence[Any], kind: type[R]) -> R:
    """Make a record from a row that has values of the wrong type. SQLite takes any anywhere."""
    fields = msgspec.structs.fields(kind)
    values = [_as_field(value, field) for value, field in zip(row, fields, strict=False)]
    return kind(*values)


def _as_field(value: object, field: msgspec.structs.FieldInfo) -> Any:
    """Convert a value to a field's type. If that cannot be done, return the field's default."""
    types = typing.get_args(field.type) or (field.type,)
    if int in types:
        value = as_int(value)
    elif float in types:
        value = lenient_json.money(value)
    if type(value) in types:
        return value
    return field.default


def _decode_column(text: str | None) -> Any:
    """Decode a column of JSON. Where another writer has put plain text there, return that."""
    if not text:
        return text
    decoded = lenient_json.decode(text)
    if decoded is None and text != "null":
        return text
    return decoded
