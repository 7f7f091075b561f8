"""Turning the log events of Claude Code, Codex and Gemini CLI into spans.

A prompt becomes a chat with a trace of its own. If an event does not name its prompt, its span has
the trace id 0, and `log_records` finds the trace.

A sub-agent gets a chat inside its prompt's. So does work on the side, such as writing a title.
"""

import re
from typing import Any, NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.protocols import BY_NAME, genai, lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Usage
from otel_agent.receiver import billing
from otel_agent.receiver.dialects.attribute_maps import Attributes, first_of, without_none
from otel_agent.receiver.dialects.older_genai import CHOICE_EVENT
from otel_agent.rules import tool_results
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
_GEMINI_CLI_SERVICE = "gemini-cli"
# The prompt id of a turn of Gemini CLI's sub-agent: "AGENT#2". A user's is "SESSION########2".
_SUB_AGENTS_TURN = re.compile(r"(.*[^#])#\d+")
_CLAUDE_CODES_MAIN_SOURCES = ("repl_main_thread", "sdk")
_WITHHELD_TEXTS = ("<REDACTED>", "[REDACTED]")


class _Event(NamedTuple):
    """The two parts of a name such as "codex.user_prompt"."""

    agent: str
    name: str


class _SubAgent(NamedTuple):
    """Describes who does an event's work, if that is not the main agent."""

    key: object
    name: str | None  # None if this event does not tell it


def translate(span: SpanData) -> Attributes | None:
    """Take the operation off a span that such an agent sent, since it repeats a log event."""
    if span.library.startswith(attr.LOG_SCOPE):  # `spans_of` made it
        return None
    service = (span.resource or {}).get("service.name")
    if span.name.startswith("claude_code.") or service in (*_CODEX_SERVICES, _GEMINI_CLI_SERVICE):
        return {**span.attributes, attr.OPERATION: None}
    return None


def is_theirs(record: LogRecord) -> bool:
    """Whether a record comes from one of the coding agents."""
    if _GEMINI_CLI_SERVICE in (record.library, record.resource.get("service.name")):
        return True
    return _event_of(record) is not None


def chat_id(trace_id: int) -> int:
    """Return the span id of a prompt's chat, which follows from its trace id."""
    return trace_id >> 64


def sub_agents_chat_id(key: object) -> int:
    """Return the span id of a sub-agent's chat. The key of Codex's is its own session's id."""
    return derived_id("sub-agent", key)


def spans_of(record: LogRecord) -> list[SpanData]:
    """Return the spans for an event about a prompt, a call, a tool call or an answer.

    The many other events have none.
    """
    event = _event_of(record)
    if event is None:
        return []
    maker = _SpanMaker(record, event)
    spans: list[SpanData | None]
    if event.name == "user_prompt":
        spans = [maker.chat()]
    elif event.name in ("agent.start", "agent_communication"):
        spans = [maker.sub_agents_chat()]
    elif event.name in ("tool_result", "tool_call", "tool_decision"):
        spans = [maker.tool_call()]
    elif event.name in ("assistant_response", "agent_response"):
        spans = [maker.answer()]
    else:
        call = maker.call()
        # Claude Code does not announce a sub-agent, so each of its calls brings the chat along.
        spans = [call, maker.sub_agents_chat()] if call else []
    return [span for span in spans if span]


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
        session = first_of(given, attr.SESSION, "conversation.id", "sender_thread_id")
        self._session = session or record.resource.get(attr.SESSION)

        self._event_id = derived_id(record.time, sorted(given.items()))
        self._sub_agent = _sub_agent_of(event, given)

        self._trace_id = 0
        prompt_id = given.get("prompt.id")
        if self._sub_agent is None:  # Gemini CLI gives other work a prompt id of its own
            prompt_id = prompt_id or given.get("prompt_id")
        if prompt_id:
            self._trace_id = derived_id(self._session, prompt_id, size=16)
        self._chat_id = chat_id(self._trace_id)
        if self._sub_agent:
            self._chat_id = sub_agents_chat_id(self._sub_agent.key)

    def chat(self) -> SpanData:
        trace_id = self._trace_id or derived_id(self._session, self._event_id, size=16)
        attributes = {
            attr.OPERATION: attr.INVOKE_AGENT,
            attr.AGENT_NAME: _AGENT_NAMES[self._event.agent],
            attr.INPUT_MESSAGES: _messages("user", self._given.get("prompt")),
        }
        return self._span((trace_id, chat_id(trace_id), None), attributes, took_ms=0)

    def sub_agents_chat(self) -> SpanData | None:
        """Return the chat of the sub-agent that the event names. Reconciling gives it its times."""
        if self._sub_agent is None or self._sub_agent.name is None:
            return None
        attributes = {attr.OPERATION: attr.INVOKE_AGENT, attr.AGENT_NAME: self._sub_agent.name}
        ids = (self._trace_id, self._chat_id, chat_id(self._trace_id))
        return self._span(ids, attributes, took_ms=0)

    def tool_call(self) -> SpanData | None:
        """Return a tool call that has run, or that Claude Code was denied."""
        given = self._given
        is_denied = self._event.agent == "claude_code" and given.get("decision") == "reject"
        # A denied call has its decision. Only old versions send a result for it too.
        if is_denied != (self._event.name == "tool_decision"):
            return None
        attributes = _tool_attributes(given)
        span = self._step(attributes, took_ms=self._took_ms or 0)
        if is_denied:
            span.error = f"permission was denied ({given.get('source')})"
        elif span.error is None:
            span.error = _error_of_a_command(attributes, given)
        return span

    def answer(self) -> SpanData | None:
        """Return an answer, as a message that waits for the latest call of its chat."""
        text = self._given.get("response")
        if not _is_real_text(text):
            return None
        choice = {"message": {"content": text}, attr.SESSION: self._session}
        ids = (self._trace_id, self._event_id, self._chat_id)
        return self._record.as_span(CHOICE_EVENT, ids, choice, took_ms=0)

    def call(self) -> SpanData | None:
        attributes = _call_attributes(self._event, self._given, self._error)
        if attributes is None:
            return None
        return self._step(attributes, self._took_ms)

    def _step(self, attributes: Object, took_ms: int | None) -> SpanData:
        span = self._span((self._trace_id, self._event_id, self._chat_id), attributes, took_ms)
        span.error = self._error
        return span

    def _span(
        self, ids: tuple[int, int, int | None], attributes: Object, took_ms: int | None
    ) -> SpanData:
        known = without_none(attributes | {attr.SESSION: self._session})
        return self._record.as_span(self._event.name, ids, known, took_ms)


def _sub_agent_of(event: _Event, given: Attributes) -> _SubAgent | None:
    if event.agent == "claude_code":
        return _claude_codes_sub_agent(given)
    if event.agent == "gemini_cli":
        return _gemini_clis_sub_agent(given)
    if given.get("kind") == "spawn":
        return _SubAgent(given.get("receiver_thread_id"), "sub-agent")
    return None


def _claude_codes_sub_agent(given: Attributes) -> _SubAgent | None:
    source = lenient_json.text(given.get("query_source"))  # such as "agent:builtin:Explore"
    key = given.get("agent_id")
    if not key and (not source or source.startswith(_CLAUDE_CODES_MAIN_SOURCES)):
        return None
    return _SubAgent(key or source, given.get("agent.name") or source or None)


def _gemini_clis_sub_agent(given: Attributes) -> _SubAgent | None:
    if "agent_id" in given:
        return _SubAgent(given["agent_id"], given.get("agent_name"))
    prompt_id = lenient_json.text(given.get("prompt_id"))
    turn = _SUB_AGENTS_TURN.fullmatch(prompt_id)
    if turn:
        return _SubAgent(turn[1], name=None)
    role = lenient_json.text(given.get("role"))
    if role.startswith("utility"):  # such as "utility_router"
        return _SubAgent((role, prompt_id), role)
    return None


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


def _error_of_a_command(tool: Object, given: Attributes) -> str | None:
    """Return the failure of a command, which Codex and Gemini CLI count as a success."""
    metadata = lenient_json.obj(lenient_json.structure(given.get("metadata", "")))
    if metadata.get("exitCode"):
        return f"exit code {metadata['exitCode']}"
    if tool[attr.TOOL_RESULT] is None:
        return None
    arguments = lenient_json.structure(tool[attr.TOOL_ARGUMENTS] or "")
    if tool_results.has_failed(str(tool[attr.TOOL_NAME]), arguments, tool[attr.TOOL_RESULT]):
        return "the tool failed"  # its result says how
    return None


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
    if event == _Event("codex", "sse_event"):
        if "input_token_count" in given:
            return call | _codex_call(given)
        # It tells of a failed stream twice: with the event that failed, and as the response's end.
        if error and given.get("event.kind") == "response.completed":
            return call | {attr.OUTCOME: "error"}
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
