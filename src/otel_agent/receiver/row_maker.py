"""Turning received spans into rows: those of other libraries, and ours from other processes."""

import re
import zlib

from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.receiver import billing, call_keys, translation
from otel_agent.receiver.dialects.older_genai import DETAILS_EVENT, MESSAGE_EVENTS
from otel_agent.settings import Settings
from otel_agent.spans import CallContent, SpanData, plain_name
from otel_agent.store.db.rows import BORROWS_ALL, Row, Rows, as_int, as_text
from otel_agent.store.write import call_rows
from otel_agent.store.write.row_maker import TOOL_COLUMNS, RowMaker, key_of, named_session

# The start of an agent span's name, before the agent's own, as in "invoke_agent planner"
_AGENT_SPAN_PREFIX = re.compile(r"^(invoke_(agent|workflow)|ai\.\w+$)")
# Translation has read these events into a span's content or its columns.
_TRANSLATED_EVENTS = (*MESSAGE_EVENTS, DETAILS_EVENT, "gen_ai.content.", "ai.stream.")
_OTHER_NAMES_FOR_USER = (
    "enduser.id",
    "langfuse.user.id",
    "ai.telemetry.metadata.userId",
)
_SPAN_ID = re.compile(r"[0-9a-f]{16}")
_USAGE_ID_MASK = 0xA5A5A5A5A5A5A5A5  # makes a second span id out of an agent's
_DAY_NS = 86_400 * 10**9


class ReceivedRowMaker(RowMaker):
    """Translates each span to the GenAI conventions first, and prices other libraries' calls."""

    def __init__(self, redactor: Redactor, chosen: Settings, session: str | None) -> None:
        """Without a `session`, each process that sends spans gets its own."""
        super().__init__(redactor, chosen, session)
        self._billing = billing.Billing(chosen)

    def add(self, rows: Rows, span: SpanData) -> None:
        span = translation.translated(span)
        if not span.library and attr.RESUMES in span.attributes:
            self.add(rows, _as_plain_span(span))
            span = _as_revision_of_its_chat(span)
        shared = self.shared_columns(span)
        self.add_row(rows, shared, span)
        rows.received_traces.add(shared["trace_id"])
        if not span.library:
            _await_its_chat(rows, shared, span)
        self._add_events(rows, span)
        if span.operation == attr.INVOKE_AGENT:
            self._complete_chat(rows, shared, span)

    def session_of(self, span: SpanData) -> object:
        named = self.stored_id(named_session(span))
        return named or self.default_session or _session_of_the_sender(span)

    def user_of(self, span: SpanData) -> object:
        user = super().user_of(span)
        if user is None and span.library:
            for name in _OTHER_NAMES_FOR_USER:
                if name in span.attributes:
                    return span.attributes[name]
        return user

    def call_columns(self, span: SpanData) -> Row:
        if not span.library:
            return super().call_columns(span)
        columns = call_rows.call_columns(span, self._billing.bill(span))
        if isinstance(span.content, CallContent):
            columns |= call_keys.columns(span.content)
        return columns

    def _add_events(self, rows: Rows, span: SpanData) -> None:
        for number, event in enumerate(span.events):
            if span.library and event.name.startswith(_TRANSLATED_EVENTS):
                continue
            if not self.keeps_content:
                event = event._replace(name=plain_name(event.name))
            self.add(rows, span.event_as_span(number, event))

    def _complete_chat(self, rows: Rows, shared: Row, span: SpanData) -> None:
        chat = rows.chats[key_of(shared)]
        lacking = [role for role in BORROWS_ALL.split() if not chat[f"{role}_message"]]
        chat["borrows"] = " ".join(lacking)
        if not span.library:
            return
        if attr.AGENT_NAME not in span.attributes:
            name = _AGENT_SPAN_PREFIX.sub("", span.name).strip()
            chat["helper_name"] = self.redacted(name or None)
        if call_rows.stated_usage(span):
            # A hosted agent reports no calls. If some do come, reconciling drops this one.
            ids = {
                "span_id": f"{span.span_id ^ _USAGE_ID_MASK:016x}",
                "parent_span_id": shared["span_id"],
            }
            call = shared | ids | self.call_columns(span)
            rows.calls[key_of(call)] = call


def _as_plain_span(part: SpanData) -> SpanData:
    """Return the further span of a resumed chat as one that only holds the tree together."""
    attributes = {
        attr.SESSION: part.attributes.get(attr.SESSION),
        attr.CHAT: part.attributes[attr.RESUMES],
        attr.REPEATS_CALL: True,
    }
    plain = replace(part, name=attr.INVOKE_AGENT, attributes=attributes, error=None)
    return replace(plain, content=None, events=(), given={attr.REPEATS_CALL: True})


def _as_revision_of_its_chat(part: SpanData) -> SpanData:
    """Return the further span of a resumed chat as a later state of the chat's own span."""
    attributes = part.attributes
    chat_span_id = str(attributes[attr.RESUMES])
    if not _SPAN_ID.fullmatch(chat_span_id):
        return part
    span_id = int(chat_span_id, 16)
    return replace(
        part,
        span_id=span_id,
        parent_id=None if part.parent_id == span_id else part.parent_id,
        start_time=max(0, as_int(attributes.get(attr.RESUMES_START)) or part.start_time),
        revision=as_int(attributes.get(attr.RESUMES_COUNT)) or 1,
    )


def _session_of_the_sender(span: SpanData) -> object:
    """Name a session for each process, or for each day if the sender does not tell them apart."""
    resource = span.resource or {}
    if resource.get(attr.SESSION):
        return resource[attr.SESSION]
    process = resource.get("service.instance.id") or resource.get("process.pid")
    identity = (resource.get("host.name"), process or span.start_time // _DAY_NS)
    return f"{resource.get('service.name') or 'otlp'}@{zlib.crc32(ascii(identity).encode()):08x}"


def _await_its_chat(rows: Rows, step: Row, span: SpanData) -> None:
    """Add a row for the chat that a span of ours names.

    Another process sends a chat's own span when it ends, which a killed one never does.
    """
    chat_span_id = as_text(span.attributes.get(attr.CHAT))
    key = (step["trace_id"], chat_span_id or "")
    if not chat_span_id or key in rows.awaited_chats:
        return
    chat = {
        "span_id": chat_span_id,
        "status": "running",
        "process": "elsewhere",
        "borrows": BORROWS_ALL,
        "revision": -1,
    }
    for name in ("ts", "ts_extra_us", "trace_id", "session_id", "user_id", "scope"):
        chat[name] = step[name]
    for name in ("helper_name", "dataset_id", "scenario_id"):
        chat[name] = as_text(span.attributes.get(TOOL_COLUMNS[name]))
    rows.awaited_chats[key] = chat
