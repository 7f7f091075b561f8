"""Anthropic Messages."""

import itertools
from typing import Any

from otel_agent.protocols import lenient_json
from otel_agent.protocols.bedrock_converse import bedrock_model
from otel_agent.protocols.interface import Fold, Protocol, RequestFields
from otel_agent.protocols.lenient_json import Object, count, name, obj, objects, text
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

# Delta type: (the field that holds the piece, the field of the block that it adds to)
_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("partial_json", "input"),
}


# A refusal before any output is free, unless it is in one of these categories.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


class _Fields(RequestFields):
    thread: Any = None
    anthropic_version: Any = None  # on Bedrock and Vertex, where the model is in the path


def _read_blocks(message: Message, blocks: list[Object], separator: str = "") -> Message:
    message.text = lenient_json.joined_text(blocks, separator)
    for block in blocks:
        kind = block.get("type")
        if kind == "thinking":
            message.reasoning += text(block.get("thinking"))
        elif kind == "tool_use":
            arguments = lenient_json.arguments(block.get("input"))
            message.tool_requests.append(
                ToolRequest(name(block.get("id")), text(block.get("name")), arguments)
            )
        elif kind == "tool_result":
            content, failed = (
                lenient_json.text_if_plain(block.get("content")),
                block.get("is_error") is True,
            )
            message.tool_results.append(
                ToolResult(name(block.get("tool_use_id")), None, content, failed)
            )
    return message


def _provider_tools(blocks: list[Object]) -> list[ProviderTool]:
    results = {name(block.get("tool_use_id")): block for block in blocks if "tool_use_id" in block}
    tools = []
    for block in blocks:
        if block.get("type") in ("server_tool_use", "mcp_tool_use"):
            call_id, server = name(block.get("id")), name(block.get("server_name"))
            result = results.get(call_id, {})
            content = lenient_json.text_if_plain(result.get("content"))
            if pages := objects(
                content
            ):  # a page's text is encrypted, long, and of no use to a reader
                content = [
                    {key: value for key, value in page.items() if key != "encrypted_content"}
                    for page in pages
                ]
            failed = result.get("is_error") is True or text(obj(content).get("type")).endswith(
                "_error"
            )
            arguments = lenient_json.structure(block.get("input"))
            tools.append(
                ProviderTool(call_id, text(block.get("name")), arguments, content, failed, server)
            )
    return tools


def _charge(usage: Object) -> Charge | None:
    uncached = count(usage.get("input_tokens"))
    if uncached is None:
        return None
    read = count(usage.get("cache_read_input_tokens")) or 0
    write = count(usage.get("cache_creation_input_tokens")) or 0
    reasoning = count(obj(usage.get("output_tokens_details")).get("thinking_tokens")) or 0
    tokens = Usage(
        uncached + read + write, count(usage.get("output_tokens")), read, write, reasoning
    )
    write_1h = count(obj(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0
    return Charge(tokens, name(usage.get("model")), write_1h)


def is_free_refusal(category: object, output_tokens: int | None) -> bool:
    return output_tokens == 0 and category not in _BILLED_REFUSALS


def _billed(runs: list[Object], refusals: list[object]) -> list[Charge]:
    """`refusals` has the category of each model that declined, in the order in which they were tried."""
    charges = [(run.get("type", "message"), charge) for run in runs if (charge := _charge(run))]
    tried = (charge for kind, charge in charges if kind in ("message", "fallback_message"))
    for category, (_, same_model) in zip(
        refusals, itertools.groupby(tried, lambda one: one.model), strict=False
    ):
        if is_free_refusal(category, (first := next(same_model)).usage.output):
            first.usage = Usage(0, 0)
    return [charge for _, charge in charges]


class _Fold(Fold):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int | None, Object] = {}
        self._pieces: dict[tuple[int | None, str], list[str]] = {}
        self._usage: Object = {}
        self._stop_details: Object = {}

    def document(self, document: Object) -> None:
        response = self.response
        response.id, response.model = name(document.get("id")), name(document.get("model"))
        response.finish_reason = name(document.get("stop_reason"))
        error = lenient_json.error(document.get("error"))
        response.error = error or name(document.get("message"))  # the latter on Bedrock
        self._blocks = dict(enumerate(objects(document.get("content"))))
        self._usage, self._stop_details = (
            dict(obj(document.get("usage"))),
            obj(document.get("stop_details")),
        )

    def event(self, event: Object) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            self.has_token = True
            delta = obj(event.get("delta"))
            if fields := _DELTAS.get(text(delta.get("type"))):
                self._pieces.setdefault((count(event.get("index")), fields[1]), []).append(
                    text(delta.get(fields[0]))
                )
        elif kind == "content_block_start":
            self._blocks[count(event.get("index"))] = dict(obj(event.get("content_block")))
        elif kind == "message_start":
            self.document(obj(event.get("message")))
            self._usage.pop("output_tokens", None)  # a placeholder until message_delta
        elif kind == "message_delta":
            self.response.finish_reason = name(obj(event.get("delta")).get("stop_reason"))
            self._stop_details = obj(obj(event.get("delta")).get("stop_details"))
            self._usage.update(
                (key, value) for key, value in obj(event.get("usage")).items() if value is not None
            )
        elif kind == "message_stop":
            self.finished = True
        elif kind == "error":
            self.response.error = lenient_json.error(event.get("error") or event)

    def result(self) -> Response:
        for (index, field), pieces in self._pieces.items():
            block = self._blocks.setdefault(index, {})
            block[field] = text(block.get(field)) + "".join(pieces) or block.get(field)
        blocks = list(self._blocks.values())
        response = self.response.saying(_read_blocks(Message("assistant"), blocks))
        response.provider_tools = _provider_tools(blocks)
        response.continues = response.finish_reason in ("pause_turn", "compaction")
        fallbacks = [block for block in blocks if block.get("type") == "fallback"]
        iterations = objects(self._usage.get("iterations"))
        # A stream names its model before it knows that another one will take over.
        served = [obj(block.get("to")) for block in fallbacks]
        served += [one for one in iterations if one.get("type") == "fallback_message"]
        response.model = name(served[-1].get("model") if served else None) or response.model
        if total := _charge(self._usage):
            refusals = [obj(block.get("trigger")).get("category") for block in fallbacks]
            refusals += [self._stop_details.get("category")] * (response.finish_reason == "refusal")
            response.usage = total.usage
            # The totals leave out advisors and compactions. Each iteration has its own model and context size.
            response.charges = _billed(iterations, refusals) or _billed(
                [self._usage], refusals[len(fallbacks) :]
            )
            if searches := count(
                obj(self._usage.get("server_tool_use")).get("web_search_requests")
            ):
                response.charges.append(Charge(Usage(0, 0), units={"web_searches": searches}))
            context = {
                key: name(self._usage.get(key))
                for key in ("service_tier", "speed", "inference_geo")
            }
            response.price_context = tuple((key, value) for key, value in context.items() if value)
        return response


class AnthropicMessages(Protocol):
    name = "anthropic-messages"
    fold = _Fold
    chains = keeps_instructions = True

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = _Fields.of(body)
        model, stream = name(fields.model), fields.stream is True
        # Mail and chat services have /messages too, and other models are reached by the clouds' paths.
        if fields.messages is None or not (
            fields.anthropic_version or (model and (not path or path.endswith("/messages")))
        ):
            return None
        if path.endswith("Predict"):
            model = path.rpartition("/models/")[2].rpartition(":")[0]
            if model == "count-tokens":
                return None
        elif "/model/" in path:
            model, stream = bedrock_model(path), path.endswith("-stream")
        earlier = self.earlier({"thread": fields.thread})
        return Request(
            self, body, model, stream, fields.messages, fields.system, fields.tools, *earlier
        )

    def earlier(self, request: Object) -> tuple[str | None, str | None]:
        return name(obj(request.get("thread")).get("previous_message_id")), None

    def write_answer(self, response: Response) -> list[Object]:
        blocks: list[Object] = [
            {
                "type": "tool_use",
                "id": one.id,
                "name": one.name,
                "input": lenient_json.structure(one.arguments),
            }
            for one in response.tool_requests
        ]
        said = [{"type": "text", "text": response.text}] * bool(response.text)
        return (
            [{"role": "assistant", "content": said + blocks}]
            if blocks
            else super().write_answer(response)
        )

    def read_message(self, message: Any) -> Message:
        role, content = obj(message).get("role"), obj(message).get("content")
        blocks = [{"text": content}] if type(content) is str else objects(content)
        if role == "assistant":
            return _read_blocks(Message("assistant"), blocks)
        return _read_blocks(
            Message("system" if role == "system" else "user"), blocks, "\n"
        ).with_tool_role()
