"""The `ai.*` attributes of Vercel's AI SDK.

From version 7 on, it can follow the GenAI conventions instead.
"""

from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai, lenient_json
from otel_agent.protocols.lenient_json import Object, at, count, obj, objects, text
from otel_agent.receiver import billing
from otel_agent.receiver.dialects import older_genai
from otel_agent.receiver.dialects.attribute_maps import (
    Attributes,
    renamed,
    without_none,
    without_prefix,
)
from otel_agent.receiver.dialects.message_forms import structured, tool_call_part, tool_result_part
from otel_agent.spans import SpanData

_METADATA = "ai.telemetry.metadata."
_PROVIDER_METADATA = "ai.response.providerMetadata"
# By the last word of `ai.operationId`
_OPERATIONS = {
    "doGenerate": "chat",
    "doStream": "chat",
    "doEmbed": "embeddings",
    "toolCall": attr.EXECUTE_TOOL,
    "generateText": attr.INVOKE_AGENT,
    "streamText": attr.INVOKE_AGENT,
    "generateObject": attr.INVOKE_AGENT,
    "streamObject": attr.INVOKE_AGENT,
}
# Of two for the same name, the later wins.
_NEW_NAMES = {
    _METADATA + "threadId": attr.SESSION,
    _METADATA + "session_id": attr.SESSION,
    _METADATA + "sessionId": attr.SESSION,
    _METADATA + attr.SESSION: attr.SESSION,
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
_TRANSLATED = ("ai.", "operation.name", "resource.name")


def translate(span: SpanData) -> Attributes | None:
    """Translate a span that has an `ai.operationId`, such as "ai.generateText.doGenerate"."""
    given = span.attributes
    if "ai.operationId" not in given:
        return _with_provider_metadata(span)
    operation = _OPERATIONS.get(str(given["ai.operationId"]).rpartition(".")[2])
    attributes = renamed(given, _NEW_NAMES)
    for key, value in given.items():
        if key.startswith(_METADATA):
            attributes[key.removeprefix(_METADATA)] = value
    if operation in ("chat", attr.INVOKE_AGENT):
        attributes |= _content(given)
    if operation in attr.CALL_OPERATIONS:
        provider_metadata = obj(structured(given.get(_PROVIDER_METADATA)))
        attributes |= _usage(given, provider_metadata)
        attributes[billing.STATED_COST] = _stated_cost(provider_metadata)
        attributes[attr.FIRST_CHUNK] = _seconds_to_first_chunk(given)
    others = without_prefix(given, _TRANSLATED)
    return others | without_none(attributes) | {attr.OPERATION: operation}


def _with_provider_metadata(span: SpanData) -> Attributes | None:
    """Translate a span in the conventions' form, whose prices only this one attribute shows."""
    if _PROVIDER_METADATA not in span.attributes:
        return None
    attributes = without_prefix(older_genai.translate(span) or span.attributes, _TRANSLATED)
    if attributes.get(attr.OPERATION) not in attr.CALL_OPERATIONS:
        return attributes
    metadata = obj(structured(span.attributes[_PROVIDER_METADATA]))
    found = {
        "gen_ai.response.service_tier": _of_openai(metadata).get("serviceTier"),
        billing.STATED_COST: _stated_cost(metadata),
    }
    return attributes | without_none(found) | _providers_own_usage(metadata)


def _seconds_to_first_chunk(given: Attributes) -> float | None:
    milliseconds = lenient_json.money(given.get("ai.response.msToFirstChunk"))
    if not milliseconds:
        return None
    return milliseconds / 1000


def _content(given: Attributes) -> Object:
    """Return the system prompt, the messages and the tools of a call or an agent."""
    prompt = obj(structured(given.get("ai.prompt")))
    system = text(prompt.get("system") or prompt.get("instructions"))
    return {
        attr.SYSTEM_INSTRUCTIONS: genai.text_parts(system) or None,
        attr.INPUT_MESSAGES: _input_messages(given, prompt) or None,
        attr.OUTPUT_MESSAGES: _output_messages(given) or None,
        attr.TOOL_DEFINITIONS: _tool_definitions(given),
    }


def _input_messages(given: Attributes, prompt: Object) -> list[Object]:
    messages = structured(given.get("ai.prompt.messages"))
    if not messages:
        messages = prompt.get("messages") or prompt.get("prompt")
    if type(messages) is str:
        return [_message({"content": messages})]
    return [_message(message) for message in objects(messages)]


def _output_messages(given: Attributes) -> list[Object]:
    content = [
        {"type": "reasoning", "text": given.get("ai.response.reasoning")},
        {"type": "text", "text": given.get("ai.response.text") or given.get("ai.response.object")},
    ]
    for call in objects(structured(given.get("ai.response.toolCalls"))):
        content.append(call | {"type": "tool-call"})
    answer = _message({"role": "assistant", "content": content})
    if not answer["parts"]:
        return []
    return [answer]


def _tool_definitions(given: Attributes) -> list[Any] | None:
    tools = structured(given.get("ai.prompt.tools"))
    if type(tools) is not list:
        return None
    return [structured(tool) for tool in tools]


def _message(message: Object) -> Object:
    """Rewrite one of the SDK's messages in the GenAI form."""
    content = message.get("content")
    parts = genai.text_parts(text(content))
    for part in objects(content):
        kind = part.get("type")
        if kind in ("text", "reasoning") and text(part.get("text")):
            parts.append({"type": kind, "content": part["text"]})
        elif kind == "tool-call":
            arguments = part.get("input", part.get("args"))
            parts.append(tool_call_part(part.get("toolCallId"), part.get("toolName"), arguments))
        elif kind == "tool-result":
            output = part.get("output", part.get("result"))
            result = obj(output).get("value", output)
            parts.append(tool_result_part(part.get("toolCallId"), result))
    return {"role": message.get("role") or "user", "parts": parts}


def _usage(given: Attributes, metadata: Object) -> Object:
    """Return a call's token counts.

    Version 5 passes on each provider's own way to count, so the provider's figures come first.
    """
    own_usage = _providers_own_usage(metadata)
    if own_usage:
        return own_usage
    openai = _of_openai(metadata)
    sdk_usage = _sdk_usage(given, metadata, openai)
    document = {"usage": sdk_usage, "service_tier": openai.get("serviceTier")}
    copy = billing.read_copy("openai-chat", document)
    if copy:
        return billing.attributes_of_copy(copy)
    return {attr.USAGE + attr.INPUT_TOKENS: sdk_usage["prompt_tokens"]}


def _providers_own_usage(metadata: Object) -> Object:
    """Return the attributes for Anthropic's or Google's `usage`, which the SDK passes on whole."""
    google = obj(metadata.get("google") or metadata.get("vertex"))
    documents = {
        "anthropic-messages": {"usage": at(metadata, "anthropic", "usage")},
        "gemini": {"usageMetadata": google.get("usageMetadata")},
    }
    for protocol, document in documents.items():
        copy = billing.read_copy(protocol, document)
        if copy:
            return billing.attributes_of_copy(copy)
    return {}


def _of_openai(metadata: Object) -> Object:
    return obj(metadata.get("openai") or metadata.get("azure"))


def _sdk_usage(given: Attributes, metadata: Object, openai: Object) -> Object:
    """Return the SDK's own counts, in the form of OpenAI's `usage`."""
    input_tokens = _count(given, "inputTokens", "promptTokens", "tokens")
    total = _count(given, "totalTokens")
    cache_read = _count(given, "inputTokenDetails.cacheReadTokens", "cachedInputTokens")
    if not cache_read:
        cache_read = count(openai.get("cachedPromptTokens"))
    cache_write = _count(given, "inputTokenDetails.cacheWriteTokens")
    if cache_write is None:
        cache_write = (
            count(at(openai, "usage", "cacheWriteTokens"))
            or count(at(metadata, "anthropic", "cacheCreationInputTokens"))
            or count(at(metadata, "bedrock", "usage", "cacheWriteInputTokens"))
        )
    if input_tokens is not None and _input_leaves_out_cache(given):
        input_tokens += (cache_read or 0) + (cache_write or 0)
        total = None
    return {
        "prompt_tokens": input_tokens,
        "completion_tokens": _count(given, "outputTokens", "completionTokens"),
        "total_tokens": total,
        "reasoning_tokens": _count(given, "outputTokenDetails.reasoningTokens", "reasoningTokens"),
        "prompt_tokens_details": {"cached_tokens": cache_read, "cache_write_tokens": cache_write},
    }


def _input_leaves_out_cache(given: Attributes) -> bool:
    """Whether the SDK passed on Anthropic's or Bedrock's count, which omits cached tokens."""
    if _count(given, "inputTokenDetails.noCacheTokens") is not None:
        return False
    provider = text(given.get("ai.model.provider"))
    return "anthropic" in provider or "bedrock" in provider


def _count(given: Attributes, *names: str) -> int | None:
    """Return the first of these counts under `ai.usage.` that the span has."""
    for name in names:
        number = count(given.get(f"ai.usage.{name}"))
        if number is not None:
            return number
    return None


def _stated_cost(metadata: Object) -> Any:
    """Return the cost that Vercel's gateway states, or else the one that OpenRouter does."""
    try:
        return float(at(metadata, "gateway", "cost"))
    except (TypeError, ValueError):
        return at(metadata, "openrouter", "usage", "cost")
