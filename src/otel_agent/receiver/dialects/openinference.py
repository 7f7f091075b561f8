"""The spans that follow OpenInference's conventions."""

from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai, lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.types import Response
from otel_agent.receiver import billing
from otel_agent.receiver.dialects.attribute_maps import (
    Attributes,
    ItemsByIndex,
    flattened_items,
    in_order,
    renamed,
    without_none,
    without_prefix,
)
from otel_agent.receiver.dialects.message_forms import (
    CUT,
    as_genai_messages,
    has_lost_messages,
    structured,
)
from otel_agent.rules import documents
from otel_agent.spans import SpanData

_KIND = "openinference.span.kind"
_OPERATION_BY_KIND = {
    "LLM": "chat",
    "EMBEDDING": "embeddings",
    "TOOL": attr.EXECUTE_TOOL,
    "AGENT": attr.INVOKE_AGENT,
    "RETRIEVER": attr.RETRIEVAL,
    "RERANKER": attr.RETRIEVAL,
}
# Of two for the same name, the later wins.
_NEW_NAMES = {
    "llm.token_count.prompt": attr.USAGE + attr.INPUT_TOKENS,
    "llm.token_count.completion": attr.USAGE + attr.OUTPUT_TOKENS,
    "llm.token_count.prompt_details.cache_read": attr.USAGE + attr.CACHE_READ_TOKENS,
    "llm.token_count.prompt_details.cache_write": attr.USAGE + attr.CACHE_WRITE_TOKENS,
    "llm.token_count.completion_details.reasoning": attr.USAGE + attr.REASONING_TOKENS,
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
_TRANSLATED = (
    "llm.",
    "embedding.",
    "retrieval.",
    "reranker.",
    "input.",
    "output.",
    "tool.name",
    "agent.name",
    _KIND,
)
# The lists that a call flattens under "llm.", each with the prefix of its items' fields, as in
# "llm.input_messages.0.message.role"
_ITEM_PREFIXES = {
    "input_messages": "message.",
    "output_messages": "message.",
    "prompts": "prompt.",
    "choices": "completion.",
    "tools": "tool.",
}
# A response's protocol, by the field in which it has a list
_PROTOCOL_BY_FIELD = {
    "choices": "openai-chat",
    "output": "openai-responses",
    "content": "anthropic-messages",
}


def translate(span: SpanData) -> Attributes | None:
    """Translate a call, a tool call, an agent or a retrieval. Other spans stay as they are."""
    given = span.attributes
    if _KIND not in given:
        return None
    operation = _operation(span)
    if operation is None:
        return given
    attributes = renamed(given, _NEW_NAMES)
    if operation == attr.EXECUTE_TOOL:
        attributes |= _tool(given)
    elif operation == attr.INVOKE_AGENT:
        attributes |= _agent(given)
    elif operation == attr.RETRIEVAL:
        attributes |= _retrieval(given)
    else:
        attributes |= _call(span)
    others = without_prefix(given, _TRANSLATED)
    return without_none(attributes) | others | {attr.OPERATION: operation}


def _operation(span: SpanData) -> str | None:
    kind = str(span.attributes[_KIND]).upper()
    if kind == "CHAIN" and not span.parent_id:
        return attr.INVOKE_AGENT
    return _OPERATION_BY_KIND.get(kind)


def _tool(given: Attributes) -> Object:
    result = given.get("output.value")
    attributes = {attr.TOOL_ARGUMENTS: given.get("input.value"), attr.TOOL_RESULT: result}
    # LangChain wraps the result in a message.
    wrapper = _as_object(result)
    message = lenient_json.obj(wrapper.get("data"))
    if wrapper.get("type") == "tool" and "content" in message:
        attributes[attr.TOOL_RESULT] = message["content"]
        attributes[attr.TOOL_CALL_ID] = message.get("tool_call_id")
    return attributes


def _retrieval(given: Attributes) -> Object:
    """Return the query and the documents of a retriever or a reranker."""
    candidates = _documents(given, "reranker.input_documents.")
    found = _documents(given, "retrieval.documents.") + _documents(
        given, "reranker.output_documents."
    )
    query = given.get("reranker.query") or given.get("input.value")
    return {
        attr.DATA_SOURCE: given.get("reranker.model_name"),
        attr.RETRIEVAL_QUERY: query,
        attr.RETRIEVAL_DOCUMENTS: found,
        attr.DROPPED_DOCUMENTS: documents.dropped_from(candidates, found) if candidates else None,
    }


def _documents(given: Attributes, prefix: str) -> list[documents.Document]:
    items = in_order(flattened_items(given, prefix, item_prefix="document."))
    return [
        documents.read_document(item | {"metadata": _as_object(item.get("metadata"))})
        for item in items
    ]


def _agent(given: Attributes) -> Object:
    """Return an agent's input and output if they are plain text. If not, its calls read better."""
    return {
        attr.INPUT_MESSAGES: _plain_text_as_messages(given.get("input.value"), "user"),
        attr.OUTPUT_MESSAGES: _plain_text_as_messages(given.get("output.value"), "assistant"),
    }


def _plain_text_as_messages(value: Any, role: str) -> list[Object] | None:
    if type(structured(value)) is not str:
        return None
    return as_genai_messages(value, role) or None


def _call(span: SpanData) -> Object:
    """Return the attributes of a call, from its flattened lists and its copies of both bodies."""
    given = span.attributes
    lists = _flattened_lists(given)
    request = _as_object(given.get("input.value"))
    response = _as_object(given.get("output.value"))
    output = _messages(lists["output_messages"]) or _completion_texts(lists["choices"])

    attributes = _call_details(given, response)
    attributes[attr.INPUT_MESSAGES] = as_genai_messages(_input(given, lists, request)) or None
    attributes[attr.OUTPUT_MESSAGES] = as_genai_messages(output, "assistant") or None
    attributes[attr.TOOL_DEFINITIONS] = request.get("tools") or _tools(lists["tools"]) or None
    is_cut = span.dropped > 0 or has_lost_messages(span, lists["input_messages"])
    if is_cut:
        attributes[CUT] = True
    copy = _read_response(response)
    attributes[billing.RESPONSE_COPY] = copy
    if copy and is_cut:
        attributes |= _restored_from(copy)
    return attributes


def _flattened_lists(given: Attributes) -> dict[str, ItemsByIndex]:
    """Gather all of a call's flattened lists, in one pass since a call has many attributes."""
    lists: dict[str, ItemsByIndex] = {name: {} for name in _ITEM_PREFIXES}
    for key, value in given.items():
        words = key.split(".", maxsplit=3)
        if len(words) < 4:
            continue
        namespace, list_name, index, field = words
        if namespace == "llm" and list_name in lists:
            item = lists[list_name].setdefault(index, {})
            item[field.removeprefix(_ITEM_PREFIXES[list_name])] = value
    return lists


def _call_details(given: Attributes, response: Object) -> Object:
    """Return the model that was asked for, the service tiers and the response's id."""
    parameters = _as_object(
        given.get("llm.invocation_parameters", given.get("embedding.invocation_parameters"))
    )
    langchain_output = lenient_json.obj(response.get("llm_output"))
    response_id = lenient_json.name(response.get("id"))
    return {
        attr.REQUEST_MODEL: given.get("llm.request.model_name") or parameters.get("model"),
        "gen_ai.request.service_tier": lenient_json.name(parameters.get("service_tier")),
        "gen_ai.response.service_tier": lenient_json.name(langchain_output.get("service_tier")),
        attr.RESPONSE_ID: response_id or lenient_json.name(langchain_output.get("id")),
    }


def _input(given: Attributes, lists: dict[str, ItemsByIndex], request: Object) -> list[Any]:
    """Return a call's input messages.

    A span keeps 128 attributes, so a long history is whole only in the copy of the request body.
    """
    flattened = _messages(lists["input_messages"]) or _completion_texts(lists["prompts"])
    in_request = request.get("messages")
    if given.get("llm.system") != "openai" or type(in_request) is not list:
        return flattened
    if len(lenient_json.objects(in_request)) < len(flattened):
        return flattened
    return in_request


def _messages(items: ItemsByIndex) -> list[Object]:
    """Return flattened messages. Content that comes in parts is joined into one text."""
    messages = in_order(items)
    for message in messages:
        if "content" not in message:
            parts = in_order(flattened_items(message, "contents.", item_prefix="message_content."))
            texts = [lenient_json.text(part["text"]) for part in parts if "text" in part]
            message["content"] = "\n".join(texts)
    return messages


def _completion_texts(items: ItemsByIndex) -> list[Object]:
    """Return the prompts or the choices of the older Completions API, as messages."""
    return [{"content": item["text"]} for item in in_order(items) if "text" in item]


def _tools(items: ItemsByIndex) -> list[Any]:
    return [structured(tool.get("json_schema")) for tool in in_order(items)]


def _read_response(response: Object) -> Response | None:
    """Read the copy of a response body, in the protocol that its shape suggests."""
    for field, protocol in _PROTOCOL_BY_FIELD.items():
        if type(response.get(field)) is list:
            return billing.read_copy(protocol, response)
    return None


def _restored_from(copy: Response) -> Object:
    """Return what a full span may have lost, from its copy of the response.

    A span drops its oldest attributes, the token counts among them. The copy is set late.
    """
    return billing.attributes_of_copy(copy) | {
        attr.RESPONSE_MODEL: copy.model,
        attr.FINISH_REASONS: copy.finish_reason,
        attr.OUTPUT_MESSAGES: [genai.write_message(copy.message)],
    }


def _as_object(value: Any) -> Object:
    return lenient_json.obj(structured(value))
