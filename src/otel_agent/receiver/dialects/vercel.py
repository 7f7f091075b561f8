"""The `ai.*` attributes of Vercel's AI SDK. From version 7 on it can follow the GenAI conventions instead."""

import contextlib
from collections.abc import Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai, lenient_json
from otel_agent.protocols.lenient_json import Object, count, obj, objects, text
from otel_agent.receiver import billing
from otel_agent.receiver.dialects.message_forms import structured
from otel_agent.spans import SpanData

_METADATA = "ai.telemetry.metadata."
# By the last word of `ai.operationId`
_OPERATIONS = {
    "doGenerate": "chat",
    "doStream": "chat",
    "doEmbed": "embeddings",
    "toolCall": attr.EXECUTE_TOOL,
}
_OPERATIONS |= dict.fromkeys(
    ("generateText", "streamText", "generateObject", "streamObject"), attr.INVOKE_AGENT
)
# Of two for the same name, the later wins.
_RENAMED = {
    **{
        f"{_METADATA}{name}": attr.SESSION
        for name in ("threadId", "session_id", "sessionId", attr.SESSION)
    },
    "ai.telemetry.functionId": attr.AGENT_NAME,
    "ai.model.provider": attr.PROVIDER,
    "ai.model.id": attr.REQUEST_MODEL,
    "ai.response.model": attr.RESPONSE_MODEL,
    "ai.response.id": attr.RESPONSE_ID,
    "ai.response.finishReason": attr.FINISH_REASONS,
    "ai.toolCall.name": attr.TOOL_NAME,
    "ai.toolCall.id": attr.TOOL_CALL_ID,
    "ai.toolCall.args": attr.TOOL_ARGUMENTS,
    "ai.toolCall.input": attr.TOOL_ARGUMENTS,
    "ai.toolCall.result": attr.TOOL_RESULT,
    "ai.toolCall.output": attr.TOOL_RESULT,
}


def translate(span: SpanData) -> Mapping[str, Any] | None:
    if "ai.operationId" not in (given := span.attributes):
        return None
    operation = _OPERATIONS.get(str(given["ai.operationId"]).rpartition(".")[2])
    found = {new: given[old] for old, new in _RENAMED.items() if old in given}
    found |= {
        key.removeprefix(_METADATA): value
        for key, value in given.items()
        if key.startswith(_METADATA)
    }
    if operation in ("chat", attr.INVOKE_AGENT):
        found |= _content(given)
    if operation in attr.CALL_OPERATIONS:
        found |= _usage(given)
        found[attr.FIRST_CHUNK] = (
            lenient_json.money(given.get("ai.response.msToFirstChunk")) or 0
        ) / 1000 or None
    rest = {
        key: value
        for key, value in given.items()
        if not key.startswith(("ai.", "operation.name", "resource.name"))
    }
    return (
        rest
        | {key: value for key, value in found.items() if value is not None}
        | {attr.OPERATION: operation}
    )


def _content(given: Mapping[str, Any]) -> Object:
    prompt = obj(structured(given.get("ai.prompt")))
    sent = (
        structured(given.get("ai.prompt.messages"))
        or prompt.get("messages")
        or prompt.get("prompt")
    )
    said = [{"type": "reasoning", "text": given.get("ai.response.reasoning")}]
    said.append(
        {"type": "text", "text": given.get("ai.response.text") or given.get("ai.response.object")}
    )
    said += [
        call | {"type": "tool-call"}
        for call in objects(structured(given.get("ai.response.toolCalls")))
    ]
    answer, tools = (
        _message({"role": "assistant", "content": said}),
        structured(given.get("ai.prompt.tools")),
    )
    return {
        attr.SYSTEM_INSTRUCTIONS: genai.text_parts(
            text(prompt.get("system") or prompt.get("instructions"))
        )
        or None,
        attr.INPUT_MESSAGES: list(
            map(_message, [{"content": sent}] if type(sent) is str else objects(sent))
        )
        or None,
        attr.OUTPUT_MESSAGES: [answer] if answer["parts"] else None,
        attr.TOOL_DEFINITIONS: list(map(structured, tools)) if type(tools) is list else None,
    }


def _message(message: Object) -> Object:
    content = message.get("content")
    parts = genai.text_parts(text(content))
    for part in objects(content):
        kind, call_id = part.get("type"), part.get("toolCallId")
        if kind in ("text", "reasoning") and text(part.get("text")):
            parts.append({"type": kind, "content": part["text"]})
        elif kind == "tool-call":
            arguments = lenient_json.structure(part.get("input", part.get("args")))
            parts.append(
                {
                    "type": "tool_call",
                    "id": call_id,
                    "name": part.get("toolName"),
                    "arguments": arguments,
                }
            )
        elif kind == "tool-result":
            output = part.get("output", part.get("result"))
            parts.append(
                {
                    "type": "tool_call_response",
                    "id": call_id,
                    "response": obj(output).get("value", output),
                }
            )
    return {"role": message.get("role") or "user", "parts": parts}


def _usage(given: Mapping[str, Any]) -> Object:
    """Version 5 passes on each provider's own way to count, so the provider's own figures come first."""

    def counted(*names: str) -> int | None:
        return next(
            (n for name in names if (n := count(given.get(f"ai.usage.{name}"))) is not None), None
        )

    about = obj(structured(given.get("ai.response.providerMetadata")))
    openais, googles = (
        obj(about.get("openai") or about.get("azure")),
        obj(about.get("google") or about.get("vertex")),
    )
    sent = counted("inputTokens", "promptTokens", "tokens")
    read = counted("inputTokenDetails.cacheReadTokens", "cachedInputTokens") or count(
        openais.get("cachedPromptTokens")
    )
    written = counted("inputTokenDetails.cacheWriteTokens")
    if written is None:
        written = count(obj(openais.get("usage")).get("cacheWriteTokens"))
        written = written or count(obj(about.get("anthropic")).get("cacheCreationInputTokens"))
        written = written or count(
            obj(obj(about.get("bedrock")).get("usage")).get("cacheWriteInputTokens")
        )
    total, provider = counted("totalTokens"), text(given.get("ai.model.provider"))
    is_without_cache = "anthropic" in provider or "bedrock" in provider
    if sent is not None and is_without_cache and counted("inputTokenDetails.noCacheTokens") is None:
        sent, total = sent + (read or 0) + (written or 0), None
    usage = {
        "prompt_tokens": sent,
        "completion_tokens": counted("outputTokens", "completionTokens"),
        "total_tokens": total,
        "reasoning_tokens": counted("outputTokenDetails.reasoningTokens", "reasoningTokens"),
        "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
    }
    copy = (
        billing.read_copy("anthropic-messages", {"usage": obj(about.get("anthropic")).get("usage")})
        or billing.read_copy("gemini", {"usageMetadata": googles.get("usageMetadata")})
        or billing.read_copy(
            "openai-chat", {"usage": usage, "service_tier": openais.get("serviceTier")}
        )
    )
    found: Object = billing.usage_of(copy) if copy else {attr.USAGE + attr.INPUT_TOKENS: sent}
    found[billing.STATED_COST] = obj(obj(about.get("openrouter")).get("usage")).get("cost")
    with contextlib.suppress(TypeError, ValueError):
        found[billing.STATED_COST] = float(obj(about.get("gateway")).get("cost"))  # type: ignore[arg-type]
    return found
