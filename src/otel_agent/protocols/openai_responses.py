"""OpenAI Responses."""

from typing import Any

from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import Fold, Protocol, RequestFields, split
from otel_agent.protocols.lenient_json import Object, count, joined_text, name, obj, objects, text
from otel_agent.protocols.openai_usage import read_usage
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

UNFINISHED = ("queued", "in_progress")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_RUN_BY_THE_PROGRAM = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")
# Event type: the part that it adds to
_DELTAS = {
    "response.output_text.delta": "text",
    "response.audio.transcript.delta": "transcript",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "arguments",
}


class _Fields(RequestFields):
    instructions: Raw = Raw()
    previous_response_id: Any = None
    conversation: Any = None


def _read_output(items: list[Object]) -> Message:
    message, answered = Message("assistant"), _outputs(items)
    for item in items:
        kind = item.get("type", "message")
        if kind == "message":
            spoken = (text(part.get("transcript")) for part in objects(item.get("content")))
            message.text += joined_text(item.get("content")) or "".join(spoken)
        elif kind == "output_audio":
            message.text += text(item.get("transcript"))
        elif kind == "reasoning":
            message.reasoning += joined_text(item.get("content")) or joined_text(
                item.get("summary")
            )
        elif kind in ("function_call", "custom_tool_call"):
            arguments = lenient_json.arguments(item.get("arguments", item.get("input")))
            message.tool_requests.append(
                ToolRequest(name(item.get("call_id")), text(item.get("name")), arguments)
            )
        elif _run_by_the_program(item) and name(item.get("call_id")) not in answered:
            tool, arguments = (
                text(kind).removesuffix("_call"),
                lenient_json.arguments(_arguments(item)),
            )
            message.tool_requests.append(
                ToolRequest(name(item.get("call_id")), tool, arguments, built_in=True)
            )
    return message


def _run_by_the_program(item: Object) -> bool:
    return item.get("type") in _RUN_BY_THE_PROGRAM or (
        item.get("execution") == "client" and "arguments" in item
    )


def _arguments(item: Object) -> Any:
    given = next(
        (item[key] for key in ("action", "actions", "operation", "arguments") if item.get(key)),
        None,
    )
    rest = {key: item[key] for key in ("queries", "code", "revised_prompt") if key in item}
    return lenient_json.structure(given) or rest


def _outputs(items: list[Object]) -> dict[str | None, Object]:
    """By call id. The provider runs a shell too, if it is hosted, and then the output is in the same response."""
    found = {
        name(item.get("call_id")): item
        for item in items
        if text(item.get("type")).endswith("_output")
    }
    return {call_id: item for call_id, item in found.items() if call_id}


def _provider_tools(items: list[Object]) -> list[ProviderTool]:
    tools, outputs = [], _outputs(items)
    for item in items:
        kind, output = text(item.get("type")), outputs.get(name(item.get("call_id")))
        asked = kind in ("function_call", "custom_tool_call") or (
            _run_by_the_program(item) and not output
        )
        if kind.endswith("_call") and not asked:
            result = next(
                filter(None, map((output or item).get, ("error", "output", "outputs", "results"))),
                None,
            )
            failed = item.get("status") == "failed" or bool(item.get("error"))
            tool, server = (
                name(item.get("name")) or kind.removesuffix("_call"),
                name(item.get("server_label")),
            )
            tools.append(
                ProviderTool(name(item.get("id")), tool, _arguments(item), result, failed, server)
            )
    return tools


class _Fold(Fold):
    def __init__(self) -> None:
        super().__init__()
        self._document: Object = {}
        self._items: dict[int | None, Object] = {}
        self._pieces: dict[str, list[str]] = {"text": [], "transcript": [], "reasoning": []}
        self._arguments: dict[int | None, list[str]] = {}

    def document(self, document: Object) -> None:
        self._document = document

    def event(self, event: Object) -> None:
        kind = text(event.get("type"))
        if part := _DELTAS.get(kind):
            self.has_token = True
            if part == "arguments":
                pieces = self._arguments.setdefault(count(event.get("output_index")), [])
            else:
                pieces = self._pieces[part]
            pieces.append(text(event.get("delta")))
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._items[count(event.get("output_index"))] = obj(event.get("item"))
        elif document := obj(event.get("response")):
            self._document = document
            self.finished |= kind in _LAST_EVENTS
        elif kind == "error" or event.get("error"):
            self.response.error = lenient_json.error(event.get("error") or event)

    def result(self) -> Response:
        response, document = self.response, self._document
        response.id, response.model = name(document.get("id")), name(document.get("model"))
        response.error = lenient_json.error(document.get("error")) or response.error
        if document.get("status") == "failed":
            response.error = response.error or "the response failed"
        response.is_background = document.get("background") is True or (
            self.finished and document.get("status") in UNFINISHED
        )
        if self.finished:
            reason = obj(document.get("incomplete_details")).get("reason")
            response.finish_reason = name(reason) or name(document.get("status"))
        if tier := name(document.get("service_tier")):
            response.price_context = (("service_tier", tier),)
        # The last event repeats the whole output, unless the stream was cut or the server spares it.
        items = objects(document.get("output"))
        streamed, items = not items, items or self._streamed_items()
        response.saying(_read_output(items))
        if streamed:
            response.text = "".join(self._pieces["text"]) or response.text
            response.reasoning = "".join(self._pieces["reasoning"]) or response.reasoning
        response.text = response.text or "".join(self._pieces["transcript"])
        response.refusal = "".join(
            text(part.get("refusal")) for item in items for part in objects(item.get("content"))
        )
        response.provider_tools = _provider_tools(items)
        response.continues = any(item.get("type") == "mcp_approval_request" for item in items)
        read_usage(response, obj(document.get("usage")), _searches(document, items))
        if response.charges and any(item.get("type") == "image_generation_call" for item in items):
            response.charges.append(_image_charge(document))
        return response

    def _streamed_items(self) -> list[Object]:
        return [
            {**item, "arguments": "".join(self._arguments[index])}
            if index in self._arguments
            else item
            for index, item in self._items.items()
        ]


def _image_charge(document: Object) -> Charge:
    """The image model is billed on top. Without its counts, the call's cost is unknown."""
    used = obj(obj(document.get("tool_usage")).get("image_gen"))
    models = (
        tool.get("model")
        for tool in objects(document.get("tools"))
        if tool.get("type") == "image_generation"
    )
    usage = Usage(count(used.get("input_tokens")) or 0, count(used.get("output_tokens")) or None)
    images = {
        way: count(obj(used.get(f"{way}_tokens_details")).get("image_tokens"))
        for way in ("input", "output")
    }
    units = {f"{way}_image_tokens": tokens or 0 for way, tokens in images.items()}
    return Charge(usage, name(next(models, None)) or "gpt-image-1", units=units)


def _searches(document: Object, items: list[Object]) -> dict[str, int]:
    web = count(obj(obj(document.get("tool_usage")).get("web_search")).get("num_requests"))
    if web is None:  # opening a page and finding in it are free
        actions = [
            obj(item.get("action")) for item in items if item.get("type") == "web_search_call"
        ]
        web = sum(action.get("type", "search") == "search" for action in actions)
    return {
        "web_searches": web,
        "storage_searches": sum(item.get("type") == "file_search_call" for item in items),
    }


class OpenAIResponses(Protocol):
    name = "openai-responses"
    fold = _Fold
    chains = bills_output = True

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = _Fields.of(body)
        model = name(fields.model)
        # Surveys and forms have /responses too. A stored prompt brings its own model.
        if (
            not model
            and "id" not in obj(lenient_json.decode(fields.prompt))
            and not (fields.input and "/v1/" in path)
        ):
            return None
        parts = (split(fields.input), fields.instructions, fields.tools)
        earlier = self.earlier(
            {
                "previous_response_id": fields.previous_response_id,
                "conversation": fields.conversation,
            }
        )
        return Request(self, body, model, fields.stream is True, *parts, *earlier)

    def earlier(self, request: Object) -> tuple[str | None, str | None]:
        conversation = request.get("conversation")
        return name(request.get("previous_response_id")), name(conversation) or name(
            obj(conversation).get("id")
        )

    def write_answer(self, response: Response) -> list[Object]:
        requests: list[Object] = [
            {
                "type": "function_call",
                "call_id": request.id,
                "name": request.name,
                "arguments": request.arguments,
            }
            for request in response.tool_requests
        ]
        return super().write_answer(response) * bool(response.text) + requests

    def read_message(self, message: Any) -> Message:
        if type(message) is str:
            return Message("user", message)
        item = obj(message)
        role = item.get("role")
        if role in ("user", "system", "developer"):
            return Message(
                "user" if role == "user" else "system", joined_text(item.get("content"), "\n")
            )
        if text(item.get("type")).endswith(("_output", "_response")):
            result = ToolResult(
                name(item.get("call_id")), None, lenient_json.text_if_plain(item.get("output"))
            )
            result.failed = item.get("status") == "failed"
            return Message("tool", tool_results=[result])
        return _read_output([item])
