"""Reads Anthropic's Messages API, also on Bedrock and Vertex AI."""

import itertools
from typing import Any, NamedTuple

from otel_agent.protocols import lenient_json, running_counts
from otel_agent.protocols.bedrock_converse import bedrock_model
from otel_agent.protocols.interface import ChainLink, Protocol, RequestFields, ResponseBuilder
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


class _DeltaFields(NamedTuple):
    """Names the field of a delta that holds a piece, and the block's field that it adds to."""

    in_delta: str
    in_block: str


_DELTA_FIELDS = {
    "text_delta": _DeltaFields(in_delta="text", in_block="text"),
    "thinking_delta": _DeltaFields(in_delta="thinking", in_block="thinking"),
    "input_json_delta": _DeltaFields(in_delta="partial_json", in_block="input"),
}
_INPUT_KEYS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_BILLED_REFUSAL_CATEGORIES = ("bio", "frontier_llm", "reasoning_extraction")
_PRICE_CONTEXT_KEYS = ("service_tier", "speed", "inference_geo")


class _Fields(RequestFields):
    thread: Any = None
    anthropic_version: Any = None  # on Bedrock and Vertex, where the model is in the path


def _read_blocks(message: Message, blocks: list[Object], separator: str = "") -> Message:
    """Fill an empty message from its content blocks, and return it."""
    message.text = lenient_json.joined_text(blocks, separator)
    for block in blocks:
        block_type = block.get("type")
        if block_type == "thinking":
            message.reasoning += text(block.get("thinking"))
        elif block_type == "tool_use":
            arguments = lenient_json.arguments(block.get("input"))
            request = ToolRequest(name(block.get("id")), text(block.get("name")), arguments)
            message.tool_requests.append(request)
        elif block_type == "tool_result":
            result = ToolResult(
                id=name(block.get("tool_use_id")),
                name=None,
                content=lenient_json.text_if_plain(block.get("content")),
                failed=block.get("is_error") is True,
            )
            message.tool_results.append(result)
    return message


def _provider_tools(blocks: list[Object]) -> list[ProviderTool]:
    """Return the tools that Anthropic ran itself, each with its result from a later block."""
    results = {name(block["tool_use_id"]): block for block in blocks if "tool_use_id" in block}
    tools = []
    for block in blocks:
        if block.get("type") not in ("server_tool_use", "mcp_tool_use"):
            continue
        call_id = name(block.get("id"))
        result = results.get(call_id, {})
        content = _readable_content(result)
        is_error_object = text(obj(content).get("type")).endswith("_error")
        tool = ProviderTool(
            id=call_id,
            name=text(block.get("name")),
            arguments=lenient_json.structure(block.get("input")),
            result=content,
            failed=result.get("is_error") is True or is_error_object,
            server=name(block.get("server_name")),
        )
        tools.append(tool)
    return tools


def _readable_content(result: Object) -> Any:
    """Return a result's content without the encrypted text of pages, which is long and useless."""
    content = lenient_json.text_if_plain(result.get("content"))
    pages = [dict(page) for page in objects(content)]
    for page in pages:
        page.pop("encrypted_content", None)
    return pages or content


def _read_charge(usage: Object) -> Charge | None:
    """Read a `usage` object or one of its iterations. Return None if it has no input count."""
    uncached = count(usage.get("input_tokens"))
    if uncached is None:
        return None
    cache_read = count(usage.get("cache_read_input_tokens")) or 0
    cache_write = count(usage.get("cache_creation_input_tokens")) or 0
    tokens = Usage(
        input=uncached + cache_read + cache_write,
        output=count(usage.get("output_tokens")),
        cache_read=cache_read,
        cache_write=cache_write,
        reasoning=count(at(usage, "output_tokens_details", "thinking_tokens")) or 0,
    )
    long_cache_write = count(at(usage, "cache_creation", "ephemeral_1h_input_tokens")) or 0
    return Charge(tokens, model=name(usage.get("model")), long_cache_write=long_cache_write)


def _updated_usage(earlier: Object, later: Object) -> Object:
    """Return a stream's usage after one more event.

    The three counts of the input do not overlap. So if one of them rises, a zero in another is
    real: those tokens have turned out to be of the other kind.
    """
    usage = running_counts.updated(earlier, later)
    input_counts = {key: later[key] for key in _INPUT_KEYS if count(later.get(key)) is not None}
    if any(tokens > (count(earlier.get(key)) or 0) for key, tokens in input_counts.items()):
        return usage | input_counts
    return usage


def is_free_refusal(category: object, output_tokens: int | None) -> bool:
    """Return whether a refusal is free. One before any output is, except in a few categories."""
    return output_tokens == 0 and category not in _BILLED_REFUSAL_CATEGORIES


def _read_charges(iterations: list[Object], refusal_categories: list[object]) -> list[Charge]:
    """Return a charge for each iteration, with no tokens for a refusal that is free.

    `refusal_categories` has an entry for each model that declined, in the order they were tried.
    """
    charges = []
    attempts = []  # the charges for answering, as opposed to advising or compacting
    for iteration in iterations:
        charge = _read_charge(iteration)
        if charge is None:
            continue
        charges.append(charge)
        if iteration.get("type", "message") in ("message", "fallback_message"):
            attempts.append(charge)
    by_model = itertools.groupby(attempts, key=lambda charge: charge.model)
    first_attempts = [next(same_model) for _, same_model in by_model]
    for category, attempt in zip(refusal_categories, first_attempts, strict=False):
        if is_free_refusal(category, attempt.usage.output):
            attempt.usage = Usage(0, 0)
    return charges


def _fallback_model(fallbacks: list[Object], iterations: list[Object]) -> str | None:
    """Return the last model that took over from one that declined, if any did."""
    successors = [obj(block.get("to")) for block in fallbacks]
    successors += [one for one in iterations if one.get("type") == "fallback_message"]
    if not successors:
        return None
    return name(successors[-1].get("model"))


class _ResponseBuilder(ResponseBuilder):
    """Builds a response from its content blocks, which a stream starts and then adds to."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int | None, Object] = {}  # by index
        self._pieces: dict[tuple[int | None, str], list[str]] = {}  # by a block's index and field
        self._usage: Object = {}
        self._stop_details: Object = {}

    def document(self, document: Object) -> None:
        response = self.response
        response.id = name(document.get("id"))
        response.model = name(document.get("model"))
        response.finish_reason = name(document.get("stop_reason"))
        bedrock_error = name(document.get("message"))
        response.error = lenient_json.error(document.get("error")) or bedrock_error
        self._blocks = dict(enumerate(objects(document.get("content"))))
        self._usage = dict(obj(document.get("usage")))
        self._stop_details = obj(document.get("stop_details"))

    def read_event(self, event: Object) -> None:
        event_type = event.get("type")
        if event_type == "content_block_delta":
            self.has_token = True
            delta = obj(event.get("delta"))
            fields = _DELTA_FIELDS.get(text(delta.get("type")))
            if fields:
                pieces = self._pieces.setdefault((count(event.get("index")), fields.in_block), [])
                pieces.append(text(delta.get(fields.in_delta)))
        elif event_type == "content_block_start":
            self._blocks[count(event.get("index"))] = dict(obj(event.get("content_block")))
        elif event_type == "message_start":
            self.document(obj(event.get("message")))
            self._usage.pop("output_tokens", None)  # a placeholder until message_delta
        elif event_type == "message_delta":
            self._read_message_delta(event)
        elif event_type == "message_stop":
            self.finished = True
        elif event_type == "error":
            self.response.error = lenient_json.error(event.get("error") or event)

    def result(self) -> Response:
        response = self.response
        blocks = self._complete_blocks()
        response.set_message(_read_blocks(Message("assistant"), blocks))
        response.provider_tools = _provider_tools(blocks)
        response.continues = response.finish_reason in ("pause_turn", "compaction")
        fallbacks = [block for block in blocks if block.get("type") == "fallback"]
        iterations = objects(self._usage.get("iterations"))
        # A stream names its model before it knows that another one will take over.
        response.model = _fallback_model(fallbacks, iterations) or response.model
        total = _read_charge(self._usage)
        if total:
            response.usage = total.usage
            response.charges = self._charges(fallbacks, iterations)
            response.price_context = tuple(
                (key, self._usage[key]) for key in _PRICE_CONTEXT_KEYS if name(self._usage.get(key))
            )
        return response

    def _read_message_delta(self, event: Object) -> None:
        delta = obj(event.get("delta"))
        self.response.finish_reason = name(delta.get("stop_reason"))
        self._stop_details = obj(delta.get("stop_details"))
        self._usage = _updated_usage(self._usage, obj(event.get("usage")))

    def _complete_blocks(self) -> list[Object]:
        """Add the streamed pieces to their blocks, and return the blocks."""
        for (index, field), pieces in self._pieces.items():
            block = self._blocks.setdefault(index, {})
            streamed = text(block.get(field)) + "".join(pieces)
            block[field] = streamed or block.get(field)
        return list(self._blocks.values())

    def _charges(self, fallbacks: list[Object], iterations: list[Object]) -> list[Charge]:
        """Return all that the call is billed for."""
        earlier_refusals = [at(block, "trigger", "category") for block in fallbacks]
        final_refusal = []
        if self.response.finish_reason == "refusal":
            final_refusal.append(self._stop_details.get("category"))
        # The totals leave out advisors and compactions, and each iteration has its own model and
        # context size. So the totals count only where there are no iterations.
        charges = _read_charges(iterations, earlier_refusals + final_refusal)
        if not charges:
            charges = _read_charges([self._usage], final_refusal)
        searches = count(at(self._usage, "server_tool_use", "web_search_requests"))
        if searches:
            charges.append(Charge(Usage(0, 0), units={"web_searches": searches}))
        return charges


def _is_model_call(path: str, fields: _Fields) -> bool:
    """Return whether a request is for one of Anthropic's models.

    Mail and chat services have `/messages` too, and the clouds' paths also lead to other models.
    """
    if fields.messages is None:
        return False
    if fields.anthropic_version:
        return True
    if not name(fields.model):
        return False
    return not path or path.endswith("/messages")


def _vertex_model(path: str) -> str:
    """Return the id in `.../models/{id}:rawPredict`."""
    model_and_method = path.rpartition("/models/")[2]
    return model_and_method.rpartition(":")[0]


class AnthropicMessages(Protocol):
    """Reads calls to `/messages`, to Bedrock's `/invoke` and to Vertex's `:rawPredict`."""

    name = "anthropic-messages"
    response_builder = _ResponseBuilder
    chains = True
    keeps_instructions = True

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = _Fields.of(body)
        if not _is_model_call(path, fields):
            return None
        model = name(fields.model)
        stream = fields.stream is True
        if path.endswith("Predict"):
            model = _vertex_model(path)
            if model == "count-tokens":
                return None
        elif "/model/" in path:
            model = bedrock_model(path)
            stream = path.endswith("-stream")
        link = self.earlier({"thread": fields.thread})
        return Request(
            self,
            body,
            model=model,
            stream=stream,
            messages=fields.messages or [],
            system=fields.system,
            tools=fields.tools,
            previous_response_id=link.previous_response_id,
        )

    def earlier(self, request: Object) -> ChainLink:
        return ChainLink(previous_response_id=name(at(request, "thread", "previous_message_id")))

    def write_answer(self, response: Response) -> list[Object]:
        if not response.tool_requests:
            return super().write_answer(response)
        blocks: list[Object] = []
        if response.text:
            blocks.append({"type": "text", "text": response.text})
        for request in response.tool_requests:
            arguments = lenient_json.structure(request.arguments)
            blocks.append(
                {"type": "tool_use", "id": request.id, "name": request.name, "input": arguments}
            )
        return [{"role": "assistant", "content": blocks}]

    def read_message(self, message: Any) -> Message:
        role = obj(message).get("role")
        content = obj(message).get("content")
        blocks = objects(content)
        if type(content) is str:
            blocks = [{"text": content}]
        if role == "assistant":
            return _read_blocks(Message("assistant"), blocks)
        empty = Message("system" if role == "system" else "user")
        return _read_blocks(empty, blocks, separator="\n").with_tool_role()
