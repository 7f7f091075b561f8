"""OpenInference's conventions."""

from collections.abc import Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai, lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.receiver import billing
from otel_agent.receiver.dialects.message_forms import (
    CUT,
    has_lost_messages,
    numbered,
    structured,
    with_parts,
)
from otel_agent.spans import SpanData

KIND = "openinference.span.kind"

_OPERATIONS = {
    "LLM": "chat",
    "EMBEDDING": "embeddings",
    "TOOL": attr.EXECUTE_TOOL,
    "AGENT": attr.INVOKE_AGENT,
}
_COUNTS = {
    "prompt": attr.INPUT_TOKENS,
    "completion": attr.OUTPUT_TOKENS,
    "prompt_details.cache_read": attr.CACHE_READ_TOKENS,
    "prompt_details.cache_write": attr.CACHE_WRITE_TOKENS,
    "completion_details.reasoning": attr.REASONING_TOKENS,
}
# Of two for the same name, the later wins.
_RENAMED = {f"llm.token_count.{old}": attr.USAGE + new for old, new in _COUNTS.items()} | {
    "llm.system": attr.PROVIDER,
    "llm.provider": attr.PROVIDER,
    "llm.model_name": attr.RESPONSE_MODEL,
    "embedding.model_name": attr.RESPONSE_MODEL,
    "llm.finish_reason": attr.FINISH_REASONS,
    "llm.token_count.prompt_details.audio": attr.USAGE + "audio.input_tokens",
    "llm.token_count.completion_details.audio": attr.USAGE + "audio.output_tokens",
    "llm.cost.total": billing.STATED_COST,
    "agent.name": attr.AGENT_NAME,
    "tool.name": attr.TOOL_NAME,
    "tool.id": attr.TOOL_CALL_ID,
    "tool_call.id": attr.TOOL_CALL_ID,
}
_SHAPES = {"choices": "openai-chat", "output": "openai-responses", "content": "anthropic-messages"}
_TRANSLATED = ("llm.", "embedding.", "input.", "output.", "tool.name", "agent.name", KIND)


def translate(span: SpanData) -> Mapping[str, Any] | None:
    if KIND not in (given := span.attributes):
        return None
    kind = str(given[KIND]).upper()
    operation = _OPERATIONS.get("AGENT" if kind == "CHAIN" and not span.parent_id else kind)
    if operation is None:
        return given
    found = {new: given[old] for old, new in _RENAMED.items() if old in given}
    if operation == attr.EXECUTE_TOOL:
        found |= _tool(given)
    else:
        found |= _agent(given) if operation == attr.INVOKE_AGENT else _call(span)
    rest = {key: value for key, value in given.items() if not key.startswith(_TRANSLATED)}
    return (
        {key: value for key, value in found.items() if value is not None}
        | rest
        | {attr.OPERATION: operation}
    )


def _tool(given: Mapping[str, Any]) -> Object:
    found = {
        attr.TOOL_ARGUMENTS: given.get("input.value"),
        attr.TOOL_RESULT: given.get("output.value"),
    }
    wrapper = lenient_json.obj(structured(found[attr.TOOL_RESULT]))
    if wrapper.get("type") == "tool" and "content" in (
        message := lenient_json.obj(wrapper.get("data"))
    ):  # LangChain's
        found |= {
            attr.TOOL_RESULT: message["content"],
            attr.TOOL_CALL_ID: message.get("tool_call_id"),
        }
    return found


def _agent(given: Mapping[str, Any]) -> Object:
    """Its input and output are taken only as plain text. Otherwise those of its calls read better."""
    texts = {side: given.get(f"{side}.value") for side in ("input", "output")}
    plain = {side: text for side, text in texts.items() if type(structured(text)) is str}
    sent, answered = with_parts(plain.get("input")), with_parts(plain.get("output"), "assistant")
    return {attr.INPUT_MESSAGES: sent or None, attr.OUTPUT_MESSAGES: answered or None}


def _call(span: SpanData) -> Object:
    given, is_cut = (
        span.attributes,
        bool(span.dropped) or has_lost_messages(span, "llm.input_messages."),
    )
    parameters = given.get(
        "llm.invocation_parameters", given.get("embedding.invocation_parameters")
    )
    request, response = (
        lenient_json.obj(structured(given.get(f"{side}.value"))) for side in ("input", "output")
    )
    sent, said = (_messages(given, side) for side in ("input", "output"))
    sent = sent or _completion_texts(given, "llm.prompts.", "prompt.")
    said = said or _completion_texts(given, "llm.choices.", "completion.")
    # A span keeps 128 attributes, so a long history is whole only in the copy of the request.
    whole = request.get("messages") if given.get("llm.system") == "openai" else None
    if type(whole) is list and len(lenient_json.objects(whole)) >= len(sent):
        sent = whole
    tools = [structured(tool.get("json_schema")) for tool in numbered(given, "llm.tools.", "tool.")]
    options, of_langchain = (
        lenient_json.obj(structured(parameters)),
        lenient_json.obj(response.get("llm_output")),
    )
    found = {
        attr.REQUEST_MODEL: given.get("llm.request.model_name") or options.get("model"),
        "gen_ai.request.service_tier": lenient_json.name(options.get("service_tier")),
        "gen_ai.response.service_tier": lenient_json.name(of_langchain.get("service_tier")),
        attr.RESPONSE_ID: lenient_json.name(response.get("id"))
        or lenient_json.name(of_langchain.get("id")),
        attr.INPUT_MESSAGES: with_parts(sent) or None,
        attr.OUTPUT_MESSAGES: with_parts(said, "assistant") or None,
        attr.TOOL_DEFINITIONS: request.get("tools") or tools or None,
        CUT: is_cut or None,
    }
    name = next((name for key, name in _SHAPES.items() if type(response.get(key)) is list), None)
    copy = billing.read_copy(name, response) if name else None
    if copy is None or not is_cut:
        return found | {billing.COPY: copy}
    # A full span drops its oldest attributes, the counts among them, but the copy of the response comes late.
    said = [genai.write_message(copy.message)]
    lost = {
        attr.RESPONSE_MODEL: copy.model,
        attr.FINISH_REASONS: copy.finish_reason,
        attr.OUTPUT_MESSAGES: said,
    }
    return found | billing.usage_of(copy) | lost


def _completion_texts(given: Mapping[str, Any], prefix: str, inner: str) -> list[Object]:
    """Return the prompts or the choices of the older Completions API, as messages."""
    return [{"content": item["text"]} for item in numbered(given, prefix, inner) if "text" in item]


def _messages(given: Mapping[str, Any], side: str) -> list[Object]:
    messages = numbered(given, f"llm.{side}_messages.", "message.")
    for message in messages:
        if "content" not in message:
            parts = numbered(message, "contents.", "message_content.")
            message["content"] = "\n".join(
                lenient_json.text(part["text"]) for part in parts if "text" in part
            )
    return messages
