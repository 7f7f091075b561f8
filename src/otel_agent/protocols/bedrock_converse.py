"""Amazon Bedrock's Converse and ConverseStream."""

from typing import Any

from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import Fold, Protocol, RequestFields
from otel_agent.protocols.lenient_json import (
    Object,
    count,
    joined_text,
    name,
    obj,
    objects,
    structure,
    text,
)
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
    """From /model/{id}/{action}. An id that is an ARN has slashes of its own."""
    return name(path.partition("/model/")[2].rpartition("/")[0])


def _block_text(block: Object) -> str:
    guarded = obj(obj(block.get("guardContent")).get("text")).get("text")
    return text(block.get("text") or guarded) or joined_text(
        obj(block.get("citationsContent")).get("content")
    )


def _result(result: Object) -> ToolResult:
    parts = objects(result.get("content"))
    content = (
        parts[0]["json"]
        if len(parts) == 1 and "json" in parts[0]
        else lenient_json.text_if_plain(parts)
    )
    return ToolResult(name(result.get("toolUseId")), None, content, result.get("status") == "error")


def _read_blocks(message: Message, blocks: list[Object], separator: str = "") -> Message:
    message.text = separator.join(filter(None, map(_block_text, blocks)))
    for block in blocks:
        message.reasoning += text(
            obj(obj(block.get("reasoningContent")).get("reasoningText")).get("text")
        )
        if (use := obj(block.get("toolUse"))) and use.get("type") != "server_tool_use":
            arguments = lenient_json.arguments(use.get("input"))
            message.tool_requests.append(
                ToolRequest(name(use.get("toolUseId")), text(use.get("name")), arguments)
            )
        elif (result := obj(block.get("toolResult"))) and message.role != "assistant":
            message.tool_results.append(_result(result))
    return message


class _Fold(Fold):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Object] = []
        self._started: dict[int | None, Object] = {}
        self._deltas: dict[int | None, list[Object]] = {}
        self._metadata: Object = {}

    def document(self, document: Object) -> None:
        self._blocks = objects(obj(obj(document.get("output")).get("message")).get("content"))
        self._metadata = document
        self.response.finish_reason = name(document.get("stopReason"))
        self.response.error = name(document.get("message") or document.get("Message"))

    def event(self, event: Object) -> None:
        for kind, value in event.items():
            fields = obj(value)
            index = count(fields.get("contentBlockIndex"))
            if kind == "contentBlockStart":
                self._started[index] = obj(fields.get("start"))
                self._deltas.setdefault(index, [])
            elif kind == "contentBlockDelta":
                self.has_token = True
                self._deltas.setdefault(index, []).append(obj(fields.get("delta")))
            elif kind == "messageStop":
                self.response.finish_reason = name(fields.get("stopReason"))
            elif kind == "metadata":
                self._metadata, self.finished = fields, True
            elif kind == "error":
                self.response.error = lenient_json.error(value)

    def result(self) -> Response:
        blocks = self._blocks or [self._streamed_block(index) for index in self._deltas]
        response = self.response.saying(_read_blocks(Message("assistant"), blocks))
        results = {
            r.id: r
            for r in (
                _result(obj(block["toolResult"])) for block in blocks if "toolResult" in block
            )
        }
        for use in (obj(block.get("toolUse")) for block in blocks):
            if use.get("type") == "server_tool_use":
                tool = ProviderTool(
                    name(use.get("toolUseId")), text(use.get("name")), structure(use.get("input"))
                )
                if result := results.get(tool.id):
                    tool.result, tool.failed = result.content, result.failed
                response.provider_tools.append(tool)
        self._read_usage(response, obj(self._metadata.get("usage")))
        return response

    def _streamed_block(self, index: int | None) -> Object:
        start, deltas = self._started.get(index, {}), self._deltas[index]
        reasoning = joined_text([delta.get("reasoningContent") for delta in deltas])
        block: Object = {
            "text": joined_text(deltas),
            "reasoningContent": {"reasoningText": {"text": reasoning}},
        }
        if use := obj(start.get("toolUse")):
            block["toolUse"] = use | {
                "input": "".join(text(obj(d.get("toolUse")).get("input")) for d in deltas)
            }
        if result := obj(start.get("toolResult")):
            block["toolResult"] = result | {
                "content": [part for d in deltas for part in objects(d.get("toolResult"))]
            }
        return block

    def _read_usage(self, response: Response, usage: Object) -> None:
        if (uncached := count(usage.get("inputTokens"))) is None:
            return
        read, write = (
            count(usage.get("cacheReadInputTokens")) or 0,
            count(usage.get("cacheWriteInputTokens")) or 0,
        )
        response.usage = Usage(
            uncached + read + write, count(usage.get("outputTokens")), read, write
        )
        details = objects(usage.get("cacheDetails"))
        write_1h = sum(
            count(detail.get("inputTokens")) or 0 for detail in details if detail.get("ttl") == "1h"
        )
        routed = name(
            obj(obj(self._metadata.get("trace")).get("promptRouter")).get("invokedModelId")
        )
        response.charges = [Charge(response.usage, routed and routed.rpartition("/")[2], write_1h)]
        if tier := name(obj(self._metadata.get("serviceTier")).get("type")):
            response.price_context = (("service_tier", tier),)


class BedrockConverse(Protocol):
    name = "bedrock-converse"
    fold = _Fold

    def read_request(self, path: str, body: bytes) -> Request | None:
        if path and "/model/" not in path:
            return None
        fields, stream = _Fields.of(body), path.endswith("-stream")
        return Request(
            self,
            body,
            bedrock_model(path),
            stream,
            fields.messages or [],
            fields.system,
            fields.toolConfig,
        )

    def write_answer(self, response: Response) -> list[Object]:
        return [{"role": "assistant", "content": [{"text": response.text}]}]

    def read_message(self, message: Any) -> Message:
        role, blocks = obj(message).get("role"), objects(obj(message).get("content"))
        if role == "assistant":
            return _read_blocks(Message("assistant"), blocks)
        return _read_blocks(
            Message("system" if role == "system" else "user"), blocks, "\n"
        ).with_tool_role()
