"""Reads Amazon Bedrock's Converse and ConverseStream APIs."""

from typing import Any

from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import Protocol, RequestFields, ResponseBuilder
from otel_agent.protocols.lenient_json import Object, at, count, name, obj, objects, text
from otel_agent.protocols.types import (
    Charge,
    Message,
    ProviderTool,
    Request,
    Response,
    ToolRequest,
    ToolResult,
    Usage,
)


class _Fields(RequestFields):
    toolConfig: Raw = Raw()


def bedrock_model(path: str) -> str | None:
    """Return the id in `/model/{id}/{action}`. An id that is an ARN has slashes of its own."""
    id_and_action = path.partition("/model/")[2]
    return name(id_and_action.rpartition("/")[0])


def _block_text(block: Object) -> str:
    """Return the text of a block, also if it is marked for a guardrail or has citations."""
    plain = text(block.get("text") or at(block, "guardContent", "text", "text"))
    return plain or lenient_json.joined_text(at(block, "citationsContent", "content"))


def _read_tool_result(result: Object) -> ToolResult:
    parts = objects(result.get("content"))
    content = lenient_json.text_if_plain(parts)
    if len(parts) == 1 and "json" in parts[0]:
        content = parts[0]["json"]
    return ToolResult(
        id=name(result.get("toolUseId")),
        name=None,
        content=content,
        failed=result.get("status") == "error",
    )


def _read_blocks(message: Message, blocks: list[Object], separator: str = "") -> Message:
    """Fill an empty message from its content blocks, and return it."""
    texts = [_block_text(block) for block in blocks]
    message.text = separator.join(one for one in texts if one)
    for block in blocks:
        message.reasoning += text(at(block, "reasoningContent", "reasoningText", "text"))
        use = obj(block.get("toolUse"))
        result = obj(block.get("toolResult"))
        if use and use.get("type") != "server_tool_use":
            arguments = lenient_json.arguments(use.get("input"))
            request = ToolRequest(name(use.get("toolUseId")), text(use.get("name")), arguments)
            message.tool_requests.append(request)
        elif result and message.role != "assistant":  # in a reply, it is from a provider's tool
            message.tool_results.append(_read_tool_result(result))
    return message


def _provider_tools(blocks: list[Object]) -> list[ProviderTool]:
    """Return the tools that Bedrock ran itself, each with its result from a later block."""
    results = {}
    for block in blocks:
        if "toolResult" in block:
            result = _read_tool_result(obj(block["toolResult"]))
            results[result.id] = result
    tools = []
    for block in blocks:
        use = obj(block.get("toolUse"))
        if use.get("type") != "server_tool_use":
            continue
        arguments = lenient_json.structure(use.get("input"))
        tool = ProviderTool(name(use.get("toolUseId")), text(use.get("name")), arguments)
        if tool.id in results:
            tool.result = results[tool.id].content
            tool.failed = results[tool.id].failed
        tools.append(tool)
    return tools


def _join_deltas(start: Object, deltas: list[Object]) -> Object:
    """Return a streamed block in the form that it has in a whole response."""
    reasoning = lenient_json.joined_text([delta.get("reasoningContent") for delta in deltas])
    block: Object = {
        "text": lenient_json.joined_text(deltas),
        "reasoningContent": {"reasoningText": {"text": reasoning}},
    }
    use = obj(start.get("toolUse"))
    if use:
        arguments = "".join(text(at(delta, "toolUse", "input")) for delta in deltas)
        block["toolUse"] = use | {"input": arguments}
    result = obj(start.get("toolResult"))
    if result:
        content = []
        for delta in deltas:
            content += objects(delta.get("toolResult"))
        block["toolResult"] = result | {"content": content}
    return block


def _read_usage(response: Response, metadata: Object) -> None:
    """Set the response's usage, charges and service tier."""
    usage = obj(metadata.get("usage"))
    uncached = count(usage.get("inputTokens"))
    if uncached is None:
        return
    cache_read = count(usage.get("cacheReadInputTokens")) or 0
    cache_write = count(usage.get("cacheWriteInputTokens")) or 0
    response.usage = Usage(
        input=uncached + cache_read + cache_write,
        output=count(usage.get("outputTokens")),
        cache_read=cache_read,
        cache_write=cache_write,
    )
    charge = Charge(response.usage)
    for detail in objects(usage.get("cacheDetails")):
        if detail.get("ttl") == "1h":
            charge.long_cache_write += count(detail.get("inputTokens")) or 0
    routed_model_arn = name(at(metadata, "trace", "promptRouter", "invokedModelId"))
    if routed_model_arn:
        charge.model = routed_model_arn.rpartition("/")[2]
    response.charges = [charge]
    response.set_service_tier(name(at(metadata, "serviceTier", "type")))


class _ResponseBuilder(ResponseBuilder):
    """Builds a response from its content blocks, which a stream starts and then adds to."""

    def __init__(self) -> None:
        super().__init__()
        self._whole_blocks: list[Object] = []
        # Both are keyed by the index of a streamed block.
        self._starts: dict[int | None, Object] = {}
        self._deltas: dict[int | None, list[Object]] = {}
        self._metadata: Object = {}

    def document(self, document: Object) -> None:
        self._whole_blocks = objects(at(document, "output", "message", "content"))
        self._metadata = document
        self.response.finish_reason = name(document.get("stopReason"))
        self.response.error = name(document.get("message") or document.get("Message"))

    def read_event(self, event: Object) -> None:
        for event_type, value in event.items():
            fields = obj(value)
            index = count(fields.get("contentBlockIndex"))
            if event_type == "contentBlockStart":
                self._starts[index] = obj(fields.get("start"))
                self._deltas.setdefault(index, [])
            elif event_type == "contentBlockDelta":
                self.has_token = True
                self._deltas.setdefault(index, []).append(obj(fields.get("delta")))
            elif event_type == "messageStop":
                self.response.finish_reason = name(fields.get("stopReason"))
            elif event_type == "metadata":
                self._metadata = fields
                self.finished = True
            elif event_type == "error":
                self.response.error = lenient_json.error(value)

    def result(self) -> Response:
        response = self.response
        blocks = self._whole_blocks or self._streamed_blocks()
        response.set_message(_read_blocks(Message("assistant"), blocks))
        response.provider_tools = _provider_tools(blocks)
        _read_usage(response, self._metadata)
        return response

    def _streamed_blocks(self) -> list[Object]:
        return [
            _join_deltas(self._starts.get(index, {}), deltas)
            for index, deltas in self._deltas.items()
        ]


class BedrockConverse(Protocol):
    """Reads calls to `/model/{id}/converse` and `/model/{id}/converse-stream`."""

    name = "bedrock-converse"
    response_builder = _ResponseBuilder

    def read_request(self, path: str, body: bytes) -> Request | None:
        if path and "/model/" not in path:
            return None
        fields = _Fields.of(body)
        return Request(
            self,
            body,
            model=bedrock_model(path),
            stream=path.endswith("-stream"),
            messages=fields.messages or [],
            system=fields.system,
            tools=fields.toolConfig,
        )

    def write_answer(self, response: Response) -> list[Object]:
        return [{"role": "assistant", "content": [{"text": response.text}]}]

    def read_message(self, message: Any) -> Message:
        role = obj(message).get("role")
        blocks = objects(obj(message).get("content"))
        if role == "assistant":
            return _read_blocks(Message("assistant"), blocks)
        empty = Message("system" if role == "system" else "user")
        return _read_blocks(empty, blocks, separator="\n").with_tool_role()
