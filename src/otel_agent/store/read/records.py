"""Rows as typed values, whoever wrote them."""

import functools
import typing
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.spans import CHAT_FIELDS
from otel_agent.store.db.rows import INTERRUPTED, RUNNING, Row, epoch_ms, whole

NO_SESSION = "no-session"  # stands for the rows that have none, as RA-H's


class Record(Struct, array_like=True, dict=True, eq=False):
    id: int | None = None  # of the row, so it differs from store to store
    ts: str = ""
    ts_extra_us: int | None = None
    latency_ms: int | None = None
    latency_extra_us: int | None = None
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    session_id: str | None = None
    error: str | None = None

    @functools.cached_property
    def start_us(self) -> int:
        return epoch_ms(self.ts) * 1000 + (self.ts_extra_us or 0)

    @property
    def end_us(self) -> int:
        """Its start, if it has not ended."""
        return self.start_us + max(0, (self.latency_ms or 0) * 1000 + (self.latency_extra_us or 0))


class Billed(Record):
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
        if self.input_tokens is None:
            return None
        return self.input_tokens + (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)


if typing.TYPE_CHECKING:
    _WithChatFields = Billed
else:
    _WithChatFields = msgspec.defstruct(
        "_", [(f.column, f.kind | None, None) for f in CHAT_FIELDS], bases=(Billed,)
    )


class ChatRecord(_WithChatFields):
    """It has all of `CHAT_FIELDS`. Those that code reads by name stand here again, for the type checker."""

    helper_name: str | None = None
    user_id: str | None = None
    prompt_version: str | None = None
    scenario_id: str | None = None
    model: str | None = None
    status: str | None = None
    success: int | None = None
    parent_chat_id: int | None = None
    parent_chat_span_id: str | None = None
    total_tokens: int | None = None
    llm_calls_count: int | None = (
        None  # None: another program wrote the row, and there are no calls
    )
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


class CallRecord(Billed):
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
    def is_running(self) -> bool:
        return self.outcome == RUNNING

    @property
    def has_ending(self) -> bool:
        """False while it runs, and for ever if its process was killed meanwhile."""
        return self.outcome not in (RUNNING, INTERRUPTED)

    @functools.cached_property
    def tool_requests(self) -> list[lenient_json.Object]:
        return lenient_json.objects(lenient_json.decode(self.tool_requests_json or "[]"))


class ToolRecord(Record):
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
    def arguments(self) -> Any:
        return _value(self.args_json)

    @property
    def result(self) -> Any:
        return _value(self.result_json)

    @property
    def failed(self) -> bool:
        return self.success == 0 or (self.success is None and bool(self.error))

    @property
    def ended(self) -> bool:
        return self.revision != 0 or self.success is not None


class SpanRecord(Record):
    name: str = ""
    kind: str = ""
    chat_span_id: str | None = None
    attributes_json: str | None = None

    @property
    def fields(self) -> lenient_json.Object:
        return lenient_json.obj(lenient_json.decode(self.attributes_json or "{}"))


class Records(Struct):
    """Each list is in order of start."""

    chats: list[ChatRecord] = []
    calls: list[CallRecord] = []
    tools: list[ToolRecord] = []
    spans: list[SpanRecord] = []


R = TypeVar("R", bound=Record)
_STEP_KINDS = {ChatRecord: "chat", CallRecord: "call", ToolRecord: "tool", SpanRecord: "span"}


def step_kind(record: Record) -> str:
    return _STEP_KINDS[type(record)]


def step_key(record: Record) -> str:
    """What names it in a page's URL."""
    return f"{step_kind(record)}-{record.id}"


def from_values(kind: type[R], rows: Iterable[Sequence[Any]]) -> list[R]:
    """Each row has the record's fields, in their order."""
    records = []
    for row in map(tuple, rows):
        try:
            records.append(msgspec.convert(row, kind))
        except msgspec.ValidationError:
            records.append(kind(*map(_fitted, row, msgspec.structs.fields(kind))))
    return sorted(records, key=lambda record: record.start_us)


def from_rows(kind: type[R], rows: Iterable[Row]) -> list[R]:
    return from_values(kind, ([row.get(name) for name in kind.__struct_fields__] for row in rows))


def _fitted(value: object, field: msgspec.structs.FieldInfo) -> Any:
    """SQLite lets a column hold anything. What is of another type is unknown."""
    types = typing.get_args(field.type) or (field.type,)
    fitted = (
        whole(value) if int in types else lenient_json.money(value) if float in types else value
    )
    return fitted if type(fitted) in types else field.default


def _value(text: str | None) -> Any:
    """Other writers do not always put JSON where they should."""
    decoded = lenient_json.decode(text) if text else None
    return text if decoded is None and text != "null" else decoded
