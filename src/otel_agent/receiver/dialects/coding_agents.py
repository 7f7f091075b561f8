"""The log events of Claude Code, Codex and Gemini CLI, as spans.

A prompt becomes a chat with a trace of its own. Where an event does not name its prompt, the span's trace id is 0.
"""

from collections.abc import Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import BY_NAME, genai, lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.reader import read_response
from otel_agent.receiver import billing
from otel_agent.spans import LogRecord, SpanData, derived_id
from otel_agent.store.db.rows import as_int

# By how their events' names begin
_AGENTS = {"claude_code": "claude-code", "codex": "codex", "gemini_cli": "gemini-cli"}
_CODEX = (
    "codex_cli_rs",
    "codex_exec",
    "codex_tui",
    "codex_vscode",
    "codex_sdk_ts",
    "codex_mcp_server",
    "codex_app_server",
)
_WITHHELD = ("<REDACTED>", "[REDACTED]")


def translate(span: SpanData) -> Mapping[str, Any] | None:
    """Their spans repeat what their events say."""
    is_theirs = (
        span.name.startswith("claude_code.") or (span.resource or {}).get("service.name") in _CODEX
    )
    return (
        {**span.attributes, attr.OPERATION: None}
        if is_theirs and not span.library.startswith(attr.LOG_SCOPE)
        else None
    )


def is_theirs(record: LogRecord) -> bool:
    is_gemini_cli = "gemini-cli" in (record.library, record.resource.get("service.name"))
    return is_gemini_cli or _event(record) is not None


def span_of(record: LogRecord) -> SpanData | None:
    """None for the many events that say nothing about a prompt, a model call or a tool call."""
    if (found := _event(record)) is None:
        return None
    (agent, event), given = found, record.attributes
    session = (
        given.get(attr.SESSION) or given.get("conversation.id") or record.resource.get(attr.SESSION)
    )
    prompt = given.get("prompt.id") or given.get("prompt_id")
    trace_id = derived_id(session, prompt, size=16) if prompt else 0
    own_id, took_ms = (
        derived_id(record.time, sorted(given.items())),
        as_int(given.get("duration_ms", given.get("duration"))),
    )
    request_id = given.get("request_id") and derived_id(session, given["request_id"])
    error = _error(given)
    ids: tuple[int, int, int | None]
    if event == "user_prompt":
        trace_id = trace_id or derived_id(session, own_id, size=16)
        said = {
            attr.AGENT_NAME: _AGENTS[agent],
            attr.INPUT_MESSAGES: _messages("user", given.get("prompt")),
        }
        attributes, ids, took_ms = (
            {attr.OPERATION: attr.INVOKE_AGENT, **said},
            (trace_id, chat_id(trace_id), None),
            0,
        )
    elif event in ("tool_result", "tool_call"):
        attributes, ids, took_ms = _tool(given), (trace_id, own_id, chat_id(trace_id)), took_ms or 0
    elif event == "assistant_response" and request_id and _is_for_the_user(given):
        choice = {"message": {"content": given.get("response")}, attr.SESSION: session}
        return record.as_span("gen_ai.choice", (trace_id, own_id, request_id), choice, 0)
    elif call := _call(agent, event, given, error):
        attributes, ids = call, (trace_id, (not error and request_id) or own_id, chat_id(trace_id))
    else:
        return None
    known = {
        key: value
        for key, value in (attributes | {attr.SESSION: session}).items()
        if value is not None
    }
    span = record.as_span(event, ids, known, took_ms)
    span.error = error
    return span


def chat_id(trace_id: int) -> int:
    return trace_id >> 64


def _event(record: LogRecord) -> tuple[str, str] | None:
    name = lenient_json.text(record.attributes.get("event.name"))
    sender = f"{record.library} {record.resource.get('service.name')}".replace("-", "_")
    for candidate in (
        name,
        record.name,
        record.body,
        f"claude_code.{name}" * ("claude_code" in sender),
    ):
        agent, _, event = lenient_json.text(candidate).partition(".")
        if agent in _AGENTS:
            return agent, event
    return None


def _error(given: Mapping[str, Any]) -> str | None:
    told = given.get("error") or given.get("error.message") or given.get("error_type")
    return str(told) if told else "" if str(given.get("success")).lower() == "false" else None


def _messages(role: str, said: Any) -> list[Object] | None:
    is_known = lenient_json.name(said) and said not in _WITHHELD
    return [{"role": role, "parts": genai.text_parts(said)}] if is_known else None


def _is_for_the_user(given: Mapping[str, Any]) -> bool:
    """Not the text of a sub-agent, a summary or a title."""
    source = str(given.get("query_source", "sdk"))
    return source.startswith(("repl_main_thread", "sdk")) and bool(
        _messages("assistant", given.get("response"))
    )


def _tool(given: Mapping[str, Any]) -> Object:
    arguments = ("tool_input", "arguments", "function_args", "tool_parameters")
    return {
        attr.OPERATION: attr.EXECUTE_TOOL,
        attr.TOOL_NAME: given.get("tool_name") or given.get("function_name") or given.get("name"),
        attr.TOOL_CALL_ID: given.get("tool_use_id") or given.get("call_id"),
        attr.TOOL_SERVER: given.get("mcp_server") or given.get("mcp_server_name") or None,
        attr.TOOL_ARGUMENTS: next(filter(None, map(given.get, arguments)), None),
        attr.TOOL_RESULT: given.get("output"),
    }


def _call(agent: str, event: str, given: Mapping[str, Any], error: str | None) -> Object | None:
    status = as_int(given.get("status_code", given.get(attr.HTTP_STATUS)))
    call = {
        attr.OPERATION: "chat",
        attr.REQUEST_MODEL: given.get("model") or given.get("model_name"),
    }
    call |= {
        attr.HTTP_STATUS: status,
        attr.ATTEMPT: given.get("attempt") if agent == "claude_code" else None,
    }

    def usage(*counts: int | None) -> Object:
        return {
            attr.USAGE + name: number for name, number in zip(billing.COUNTS, counts, strict=False)
        }

    def counted(*names: str) -> list[int]:
        return [as_int(given.get(name)) or 0 for name in names]

    if event == "api_error" or (event == "api_request" and (error or (status or 0) >= 400)):
        return call | {attr.OUTCOME: "error"}
    if (agent, event) == ("claude_code", "api_request"):
        new, out, read, written = counted(
            "input_tokens", "output_tokens", "cache_read_tokens", "cache_creation_tokens"
        )
        # Its own figure knows how long the cache was written for, which the event does not tell.
        stated = {
            billing.STATED_COST: lenient_json.structure(given.get("cost_usd", "")),
            "speed": given.get("speed"),
        }
        return call | usage(new + read + written, out, read, written) | stated
    if (agent, event) == ("codex", "sse_event") and "input_token_count" in given:
        kinds = ("input", "output", "cached", "cache_write", "reasoning")
        tier = {"openai.response.service_tier": given.get("service_tier")}
        return call | usage(*counted(*(f"{kind}_token_count" for kind in kinds))) | tier
    if (agent, event) == ("gemini_cli", "api_response"):
        kinds = ("input", "tool", "output", "thoughts", "cached_content")
        sent, of_tools, out, thoughts, read = counted(*(f"{kind}_token_count" for kind in kinds))
        said = {attr.OUTPUT_MESSAGES: _messages("assistant", _answer(given.get("response_text")))}
        return call | usage(sent + of_tools, out + thoughts, read, 0, thoughts) | said
    return None


def _answer(told: Any) -> Any:
    """Gemini CLI sends the answer, or the whole response as JSON."""
    if '"candidates"' not in lenient_json.text(told):
        return told
    return read_response(BY_NAME["gemini"], told.encode()).text
