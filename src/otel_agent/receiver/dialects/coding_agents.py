"""Turning the log events of Claude Code, Codex and Gemini CLI into spans.

A prompt becomes a chat with a trace of its own. If an event does not name its prompt, its span has
the trace id 0, and `log_records` finds the trace.
"""

from typing import Any, NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.protocols import BY_NAME, genai, lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Usage
from otel_agent.receiver import billing
from otel_agent.receiver.dialects.attribute_maps import Attributes, first_of, without_none
from otel_agent.receiver.dialects.older_genai import CHOICE_EVENT
from otel_agent.spans import LogRecord, SpanData, derived_id
from otel_agent.store.db.rows import as_int

# The name that we show for each agent, by how its events' names begin
_AGENT_NAMES = {"claude_code": "claude-code", "codex": "codex", "gemini_cli": "gemini-cli"}
_CODEX_SERVICES = (
    "codex_cli_rs",
    "codex_exec",
    "codex_tui",
    "codex_vscode",
    "codex_sdk_ts",
    "codex_mcp_server",
    "codex_app_server",
)
_WITHHELD_TEXTS = ("<REDACTED>", "[REDACTED]")


class _Event(NamedTuple):
    """The two parts of a name such as "codex.user_prompt"."""

    agent: str
    name: str


def translate(span: SpanData) -> Attributes | None:
    """Take the operation off a span that such an agent sent, since it repeats a log event."""
    if span.library.startswith(attr.LOG_SCOPE):  # `span_of` made it
        return None
    service = (span.resource or {}).get("service.name")
    if span.name.startswith("claude_code.") or service in _CODEX_SERVICES:
        return {**span.attributes, attr.OPERATION: None}
    return None


def is_theirs(record: LogRecord) -> bool:
    """Whether a record comes from one of the coding agents."""
    if "gemini-cli" in (record.library, record.resource.get("service.name")):
        return True
    return _event_of(record) is not None


def chat_id(trace_id: int) -> int:
    """Return the span id of a prompt's chat, which follows from its trace id."""
    return trace_id >> 64


def span_of(record: LogRecord) -> SpanData | None:
    """Return the span for an event about a prompt, a call, a tool call or an answer.

    Return None for the many other events.
    """
    event = _event_of(record)
    if event is None:
        return None
    maker = _SpanMaker(record, event)
    if event.name == "user_prompt":
        return maker.chat()
    if event.name in ("tool_result", "tool_call"):
        return maker.tool_call()
    if event.name == "assistant_response":
        return maker.answer()
    return maker.call()


def _event_of(record: LogRecord) -> _Event | None:
    """Find the name of a coding agent's event, in any of the places where they put it."""
    name_attribute = lenient_json.text(record.attributes.get("event.name"))
    candidates = [name_attribute, record.name, lenient_json.text(record.body)]
    sender = f"{record.library} {record.resource.get('service.name')}".replace("-", "_")
    if "claude_code" in sender:  # its attribute lacks the prefix
        candidates.append(f"claude_code.{name_attribute}")
    for candidate in candidates:
        agent, _, name = candidate.partition(".")
        if agent in _AGENT_NAMES:
            return _Event(agent, name)
    return None


class _SpanMaker:
    """Makes the span for one event, with ids that are the same however often it arrives."""

    def __init__(self, record: LogRecord, event: _Event) -> None:
        given = record.attributes
        self._record = record
        self._event = event
        self._given = given
        self._error = _error(given)
        self._took_ms = as_int(given.get("duration_ms", given.get("duration")))
        session = first_of(given, attr.SESSION, "conversation.id")
        self._session = session or record.resource.get(attr.SESSION)

        self._event_id = derived_id(record.time, sorted(given.items()))
        self._trace_id = 0
        prompt_id = first_of(given, "prompt.id", "prompt_id")
        if prompt_id:
            self._trace_id = derived_id(self._session, prompt_id, size=16)
        self._call_id = None  # which a call and its answer share
        if given.get("request_id"):
            self._call_id = derived_id(self._session, given["request_id"])

    def chat(self) -> SpanData:
        trace_id = self._trace_id or derived_id(self._session, self._event_id, size=16)
        attributes = {
            attr.OPERATION: attr.INVOKE_AGENT,
            attr.AGENT_NAME: _AGENT_NAMES[self._event.agent],
            attr.INPUT_MESSAGES: _messages("user", self._given.get("prompt")),
        }
        return self._span((trace_id, chat_id(trace_id), None), attributes, took_ms=0)

    def tool_call(self) -> SpanData:
        ids = (self._trace_id, self._event_id, chat_id(self._trace_id))
        return self._span(ids, _tool_attributes(self._given), took_ms=self._took_ms or 0)

    def answer(self) -> SpanData | None:
        """Return an answer to the user, as a message that waits for its call."""
        if self._call_id is None or not _is_for_the_user(self._given):
            return None
        choice = {"message": {"content": self._given.get("response")}, attr.SESSION: self._session}
        ids = (self._trace_id, self._event_id, self._call_id)
        return self._record.as_span(CHOICE_EVENT, ids, choice, took_ms=0)

    def call(self) -> SpanData | None:
        attributes = _call_attributes(self._event, self._given, self._error)
        if attributes is None:
            return None
        span_id = self._event_id
        if self._call_id and not self._error:
            span_id = self._call_id
        ids = (self._trace_id, span_id, chat_id(self._trace_id))
        return self._span(ids, attributes, took_ms=self._took_ms)

    def _span(
        self, ids: tuple[int, int, int | None], attributes: Object, took_ms: int | None
    ) -> SpanData:
        known = without_none(attributes | {attr.SESSION: self._session})
        span = self._record.as_span(self._event.name, ids, known, took_ms)
        span.error = self._error
        return span


def _error(given: Attributes) -> str | None:
    """Return an event's error. It is "" for a failure without a message, and None for a success."""
    message = first_of(given, "error", "error.message", "error_type")
    if message:
        return str(message)
    if str(given.get("success")).lower() == "false":
        return ""
    return None


def _is_real_text(value: Any) -> bool:
    return lenient_json.name(value) is not None and value not in _WITHHELD_TEXTS


def _messages(role: str, text: Any) -> list[Object] | None:
    if not _is_real_text(text):
        return None
    return [{"role": role, "parts": genai.text_parts(text)}]


def _is_for_the_user(given: Attributes) -> bool:
    """Whether an answer is for the user, and not a sub-agent's text, a summary or a title."""
    source = str(given.get("query_source", "sdk"))
    return source.startswith(("repl_main_thread", "sdk")) and _is_real_text(given.get("response"))


def _tool_attributes(given: Attributes) -> Object:
    arguments = first_of(given, "tool_input", "arguments", "function_args", "tool_parameters")
    return {
        attr.OPERATION: attr.EXECUTE_TOOL,
        attr.TOOL_NAME: given.get("tool_name") or given.get("function_name") or given.get("name"),
        attr.TOOL_CALL_ID: given.get("tool_use_id") or given.get("call_id"),
        attr.TOOL_SERVER: first_of(given, "mcp_server", "mcp_server_name"),
        attr.TOOL_ARGUMENTS: arguments,
        attr.TOOL_RESULT: given.get("output"),
    }


def _call_attributes(event: _Event, given: Attributes, error: str | None) -> Object | None:
    """Return the attributes of the call that an event reports, or None if it reports none."""
    status = as_int(given.get("status_code", given.get(attr.HTTP_STATUS)))
    call = {
        attr.OPERATION: "chat",
        attr.REQUEST_MODEL: given.get("model") or given.get("model_name"),
        attr.HTTP_STATUS: status,
    }
    if event.agent == "claude_code":
        call[attr.ATTEMPT] = given.get("attempt")

    has_failed = bool(error) or (status or 0) >= 400
    if event.name == "api_error" or (event.name == "api_request" and has_failed):
        return call | {attr.OUTCOME: "error"}
    if event == _Event("claude_code", "api_request"):
        return call | _claude_code_call(given)
    if event == _Event("codex", "sse_event") and "input_token_count" in given:
        return call | _codex_call(given)
    if event == _Event("gemini_cli", "api_response"):
        return call | _gemini_cli_call(given)
    return None


def _claude_code_call(given: Attributes) -> Object:
    cache_read = _tokens(given, "cache_read_tokens")
    cache_write = _tokens(given, "cache_creation_tokens")
    return {
        attr.USAGE + attr.INPUT_TOKENS: _tokens(given, "input_tokens") + cache_read + cache_write,
        attr.USAGE + attr.OUTPUT_TOKENS: _tokens(given, "output_tokens"),
        attr.USAGE + attr.CACHE_READ_TOKENS: cache_read,
        attr.USAGE + attr.CACHE_WRITE_TOKENS: cache_write,
        # Its own figure knows how long the cache was written for, which the event does not tell.
        billing.STATED_COST: lenient_json.structure(given.get("cost_usd", "")),
        "speed": given.get("speed"),
    }


def _codex_call(given: Attributes) -> Object:
    usage = Usage(
        input=_tokens(given, "input_token_count"),
        output=_tokens(given, "output_token_count"),
        cache_read=_tokens(given, "cached_token_count"),
        cache_write=_tokens(given, "cache_write_token_count"),
        reasoning=_tokens(given, "reasoning_token_count"),
    )
    tier = {"openai.response.service_tier": given.get("service_tier")}
    return billing.usage_attributes(usage) | tier


def _gemini_cli_call(given: Attributes) -> Object:
    thoughts = _tokens(given, "thoughts_token_count")
    usage = Usage(
        input=_tokens(given, "input_token_count") + _tokens(given, "tool_token_count"),
        output=_tokens(given, "output_token_count") + thoughts,
        cache_read=_tokens(given, "cached_content_token_count"),
        reasoning=thoughts,
    )
    answer = _gemini_cli_answer(given.get("response_text"))
    return billing.usage_attributes(usage) | {attr.OUTPUT_MESSAGES: _messages("assistant", answer)}


def _gemini_cli_answer(response_text: Any) -> Any:
    """Return the text of an answer. Gemini CLI sends that, or the whole response as JSON."""
    if '"candidates"' not in lenient_json.text(response_text):
        return response_text
    return read_response(BY_NAME["gemini"], response_text.encode()).text


def _tokens(given: Attributes, name: str) -> int:
    return as_int(given.get(name)) or 0
