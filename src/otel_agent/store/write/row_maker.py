"""Turning spans into rows. Secrets are redacted here, and content is left out if it is off."""

import os
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.base import pseudonyms
from otel_agent.base.redaction import Redactor
from otel_agent.rules import scores
from otel_agent.settings import RUN_VARIABLE, Settings
from otel_agent.spans import (
    CHAT_FIELDS,
    CallContent,
    ChatContent,
    Json,
    RetrievalContent,
    SpanData,
    ToolContent,
)
from otel_agent.store.db import liveness
from otel_agent.store.db.rows import Key, Row, Rows, as_int, as_text, latency_columns, timestamp
from otel_agent.store.write import call_rows

# Each column of a chat that comes from one attribute, with the function that reads it
_CHAT_COLUMNS = [
    (field.column, field.attribute, as_text if field.kind is str else as_int)
    for field in CHAT_FIELDS
]
TOOL_COLUMNS = {
    "helper_name": attr.CHAT_AGENT_NAME,
    "dataset_id": attr.DATASET_ID,
    "scenario_id": attr.SCENARIO_ID,
    "tool_call_id": attr.TOOL_CALL_ID,
    "server": attr.TOOL_SERVER,
    "parent_span_id": attr.CHAT,
}
# The kinds of plain span, each with the attribute that marks it and holds its name
_NAMING_ATTRIBUTES = {
    "event": attr.EVENT,
    "phase": attr.PHASE,
    "node": attr.NODE,
    "wait": attr.WAIT,
}
_NO_LATENCY = dict.fromkeys(latency_columns(0))
# The starts of the attributes that `attributes_json` leaves out, in any span and in a GenAI span
_INTERNAL = ("otel_agent.", attr.SESSION, attr.ERROR_TYPE)
_IN_COLUMNS = (*_INTERNAL, "gen_ai.", attr.COST)


def key_of(row: Row) -> Key:
    return row["trace_id"], row["span_id"]


class RowMaker:
    """Makes the rows of spans that this process recorded. The receiver extends it for others."""

    def __init__(self, redactor: Redactor, chosen: Settings, session: str | None) -> None:
        self.redactor = redactor
        self.keeps_content = chosen.content
        self.default_session = session
        self._budget_attributes = chosen.budget_attributes
        self._run_id = os.environ.get(RUN_VARIABLE)

    def rows(self, spans: Iterable[SpanData]) -> Rows:
        rows = Rows(unnamed_session=self.default_session, redact=self.redactor.text)
        for span in spans:
            self.add(rows, span)
        return rows

    def add(self, rows: Rows, span: SpanData) -> None:
        """Add a span's row to the batch."""
        self.add_row(rows, self.shared_columns(span), span)

    def add_row(self, rows: Rows, shared: Row, span: SpanData) -> None:
        """Complete the columns that all tables share, and put the row in its table."""
        key = key_of(shared)
        attributes = span.attributes
        operation = span.operation
        if attr.IN_PROXY in attributes:
            chat_span_id = as_text(attributes.get(attr.CHAT)) or shared["span_id"]
            rows.proxy_chats.add((shared["trace_id"], chat_span_id))

        score = self._score(shared, span)
        if score:
            rows.scores[key] = score
        elif attr.SCORE in attributes:
            pass  # it only carries its event
        elif attr.FETCHED in attributes and not span.is_received:
            content = span.content if isinstance(span.content, CallContent) else None
            rows.fetched.append((shared | self.call_columns(span), content))
        elif operation == attr.INVOKE_AGENT:
            rows.chats[key] = shared | self._chat(shared, span)
            if not span.library:
                rows.absorbed |= dict.fromkeys(_absorbed_chats(span), key)
        elif operation == attr.EXECUTE_TOOL:
            rows.tools[key] = shared | self._tool(shared, span)
        elif operation in attr.CALL_OPERATIONS:
            self._add_call(rows, shared, span)
        else:
            rows.others[key] = shared | self._other(span)

    def shared_columns(self, span: SpanData) -> Row:
        """Return the columns that every table of spans has."""
        start_us = span.start_time // 1000
        latency = _NO_LATENCY
        if span.end_time is not None:
            waited_us = as_int(span.attributes.get(attr.WAITED_MS), 1000) or 0
            latency = latency_columns(max(0, span.end_time // 1000 - start_us - waited_us))
        return {
            "ts": timestamp(span.start_time),
            "ts_extra_us": start_us % 1000,
            "trace_id": f"{span.trace_id:032x}",
            "span_id": f"{span.span_id:016x}",
            "parent_span_id": f"{span.parent_id:016x}" if span.parent_id else None,
            "session_id": as_text(self.session_of(span)),
            "user_id": self.stored_id(as_text(self.user_of(span)) or None),
            "scope": as_text(span.library),
            "error": self._error(span),
            **latency,
        }

    def session_of(self, span: SpanData) -> object:
        """Return a span's session. Recording has redacted its name already."""
        return named_session(span) or self.default_session

    def user_of(self, span: SpanData) -> object:
        return span.attributes.get(attr.USER, (span.given or {}).get(attr.USER))

    def call_columns(self, span: SpanData) -> Row:
        return call_rows.call_columns(span, call_rows.stated_bill(span))

    def _add_call(self, rows: Rows, shared: Row, span: SpanData) -> None:
        key = key_of(shared)
        row = rows.calls[key] = shared | self.call_columns(span)
        # What was recorded here wins over its own copy, which may also arrive over OTLP.
        row["revision"] = span.revision if span.is_received else span.revision + 1
        if self.keeps_content and isinstance(span.content, CallContent):
            rows.contents[key] = span.content
        elif span.lost_content:
            row["cut"] = 1

    def _chat(self, shared: Row, span: SpanData) -> Row:
        attributes = span.attributes
        content = ChatContent()
        if self.keeps_content and isinstance(span.content, ChatContent):
            content = span.content
        row: Row = {column: read(attributes.get(key)) for column, key, read in _CHAT_COLUMNS}
        row |= {
            "user_id": shared["user_id"],
            "run_id": self._run_id,
            "calls_made": span.calls_made,
            "borrows": None,
            "system_message": self.redacted(content.system),
            "user_message": self.redacted(content.user),
            "assistant_message": self.redacted(content.answer),
            "invocation_json": None,
            "attributes_json": self._attributes_json(span, _IN_COLUMNS),
            "revision": span.revision,
        }
        if content.invocation:
            row["invocation_json"] = self._json(replace(content.invocation, size=0))
        if span.end_time is None:
            return row | {"status": "running", "success": None, "process": liveness.this_process()}
        status = as_text(attributes.get(attr.STATUS) or ("error" if shared["error"] else "ok"))
        return row | {"status": status, "success": int(status == "ok"), "process": None}

    def _tool(self, shared: Row, span: SpanData) -> Row:
        attributes = span.attributes
        content = ToolContent()
        if self.keeps_content and isinstance(span.content, ToolContent):
            content = span.content
        name = attributes.get(attr.TOOL_NAME) or span.name.removeprefix(f"{attr.EXECUTE_TOOL} ")
        row: Row = {column: as_text(attributes.get(key)) for column, key in TOOL_COLUMNS.items()}
        row |= {
            "direct_parent_span_id": shared["parent_span_id"],
            "tool_name": as_text(name),
            "args_json": None,
            "result_json": None,
            "error": self.redacted(content.error) or shared["error"],
            "success": None,
            "inferred": int(bool(attributes.get(attr.INFERRED))),
            "attributes_json": self._attributes_json(span, _IN_COLUMNS),
            "revision": span.revision,
        }
        if content.arguments is not None:
            row["args_json"] = self._json(content.arguments)
        if content.has_result:
            row["result_json"] = self._json(content.result)
        is_open = span.end_time is None or attr.PAUSED in attributes
        if not is_open and attr.SUCCESS_UNKNOWN not in attributes:
            row["success"] = int(row["error"] is None)
        if attr.INFERRED in attributes and attributes.get(attr.TOOL_TYPE) == attr.PROVIDER_TOOL:
            row["latency_ms"] = None  # it ran at some time during its call
        return row

    def _other(self, span: SpanData) -> Row:
        attributes = span.attributes
        kind, name = _kind_and_name(span)
        is_ours = kind != "other" or attr.REPEATS_CALL in attributes
        if isinstance(span.content, RetrievalContent) and self.keeps_content:
            span = replace(span, given={**(span.given or {}), **span.content.attributes})
        return {
            "kind": kind,
            "name": self.redacted(as_text(name)),
            "chat_span_id": as_text(attributes.get(attr.CHAT)),
            "attributes_json": self._attributes_json(span, _IN_COLUMNS if is_ours else _INTERNAL),
        }

    def _score(self, shared: Row, span: SpanData) -> Row | None:
        """Return the row of a score. An evaluation that failed has none, and stays an event."""
        if span.attributes.get(attr.EVENT) != attr.EVALUATION_EVENT:
            return None
        given = span.given or {}
        label = given.get(attr.EVALUATION_LABEL)
        value = given.get(attr.EVALUATION_VALUE)
        if value is None:
            value = label
        try:
            rating = scores.rating(given.get(attr.EVALUATION_NAME), value)
        except ValueError:
            return None

        if type(label) is not str:
            label = None
        row = {
            name: shared[name] for name in ("ts", "ts_extra_us", "trace_id", "span_id", "user_id")
        }
        row |= {
            "name": self.redacted(rating.name),
            "value": rating.value,
            "label": self.redacted(rating.label or label or None),
            "source": "otlp" if span.library else "python",
        }
        comment = self.redacted(as_text(given.get(attr.EVALUATION_COMMENT)))
        if comment is not None and self.keeps_content:
            row["comment"] = comment[: scores.MAX_COMMENT_CHARACTERS]
        return row

    def _error(self, span: SpanData) -> str | None:
        """Describe a span's failure. Its message is content, so without that only the type is."""
        if span.error is None:
            return None
        raised = next((event.attributes for event in span.events if event.name == "exception"), {})
        description = span.attributes.get(attr.ERROR_TYPE) or raised.get("exception.type")
        if self.keeps_content:
            description = span.error or raised.get("exception.message") or description
        return self.redacted(as_text(description or "error"))

    def _attributes_json(self, span: SpanData, left_out: tuple[str, ...]) -> str | None:
        """Return the attributes that have no column, which are mostly the program's own."""
        own = {key: value for key, value in span.attributes.items() if not key.startswith(left_out)}
        if left_out is _IN_COLUMNS and not _may_have_the_programs_user(span):
            own.pop(attr.USER, None)
        own.update(span.given or ())
        if not self.keeps_content:
            own = {
                key: value
                for key, value in own.items()
                if isinstance(value, int | float) or key in self._budget_attributes
            }
        if not own:
            return None
        own |= {
            key: msgspec.Raw(value.encode()) for key, value in own.items() if type(value) is Json
        }
        return self._json(own)

    def redacted(self, text: str | None) -> str | None:
        if text is None:
            return None
        return as_text(self.redactor.text(text))

    def stored_id(self, name: str | None) -> str | None:
        """Return the id of a user or a session, or a pseudonym for it if it holds a secret."""
        if name is None:
            return None
        return pseudonyms.stored_id(name, self.redactor.text)

    def _json(self, value: object) -> str:
        return self.redactor.body(msgspec.json.encode(value, enc_hook=str)).decode()


def _absorbed_chats(chat: SpanData) -> list[Key]:
    keys = chat.attributes.get(attr.ABSORBED)
    if not isinstance(keys, list | tuple):
        return []
    return [(str(key)[:32], str(key)[33:]) for key in keys]


def _kind_and_name(span: SpanData) -> tuple[str, object]:
    """Return the kind and the name of a span that is no chat, call or tool call."""
    attributes = span.attributes
    for kind, key in _NAMING_ATTRIBUTES.items():
        if key in attributes:
            return kind, attributes[key] or span.name
    if span.operation == attr.RETRIEVAL:
        return "retrieval", attributes.get(attr.DATA_SOURCE) or span.name
    return "other", span.name


def named_session(span: SpanData) -> str | None:
    """Return the session or the conversation that a span names."""
    attributes = span.attributes
    return as_text(attributes.get(attr.SESSION) or attributes.get(attr.CONVERSATION) or None)


def _may_have_the_programs_user(span: SpanData) -> bool:
    """Whether `user.id` may be an attribute that the program set, and not just our copy of it."""
    return bool(span.library) or (span.is_received and span.operation == attr.INVOKE_AGENT)
