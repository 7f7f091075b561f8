"""Reads OpenAI's Responses API."""

from typing import Any

from msgspec import Raw

from otel_agent.protocols import lenient_json, openai_response_items
from otel_agent.protocols.interface import (
    ChainLink,
    Protocol,
    RequestFields,
    ResponseBuilder,
    split_array,
)
from otel_agent.protocols.lenient_json import Object, at, count, name, obj, objects, text
from otel_agent.protocols.openai_usage import read_usage
from otel_agent.protocols.types import Charge, Message, Request, Response, Usage

UNFINISHED = ("queued", "in_progress")  # statuses of a response that the provider still works on

_DEFAULT_IMAGE_MODEL = "gpt-image-1"
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_ITEM_EVENTS = ("response.output_item.added", "response.output_item.done")
_ARGUMENT_EVENTS = (
    "response.function_call_arguments.delta",
    "response.custom_tool_call_input.delta",
)
# The part of the reply that each type of event adds to
_TEXT_EVENTS = {
    "response.output_text.delta": "text",
    "response.audio.transcript.delta": "transcript",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}


class _Fields(RequestFields):
    instructions: Raw = Raw()
    previous_response_id: Any = None
    conversation: Any = None


class _ResponseBuilder(ResponseBuilder):
    """Builds a response from the latest `response` object, and from deltas if that lacks output."""

    def __init__(self) -> None:
        super().__init__()
        self._document: Object = {}
        self._text_pieces: dict[str, list[str]] = {"text": [], "transcript": [], "reasoning": []}
        # Both are keyed by the item's index in the output.
        self._items: dict[int | None, Object] = {}
        self._argument_pieces: dict[int | None, list[str]] = {}

    def document(self, document: Object) -> None:
        self._document = document

    def read_event(self, event: Object) -> None:
        event_type = text(event.get("type"))
        if event_type in _TEXT_EVENTS:
            self.has_token = True
            self._text_pieces[_TEXT_EVENTS[event_type]].append(text(event.get("delta")))
        elif event_type in _ARGUMENT_EVENTS:
            self.has_token = True
            pieces = self._argument_pieces.setdefault(count(event.get("output_index")), [])
            pieces.append(text(event.get("delta")))
        elif event_type in _ITEM_EVENTS:
            self._items[count(event.get("output_index"))] = obj(event.get("item"))
        elif obj(event.get("response")):
            self._document = event["response"]
            if event_type in _LAST_EVENTS:
                self.finished = True
        elif event_type == "error" or event.get("error"):
            self.response.error = lenient_json.error(event.get("error") or event)

    def result(self) -> Response:
        response = self.response
        document = self._document
        response.id = name(document.get("id"))
        response.model = name(document.get("model"))
        response.set_service_tier(name(document.get("service_tier")))
        self._read_status()

        # The last event repeats the whole output, unless the stream was cut or the server omits it.
        final_items = objects(document.get("output"))
        items = final_items or self._streamed_items()
        response.set_message(openai_response_items.read_reply(items))
        if not final_items:
            response.text = self._streamed_text("text") or response.text
            response.reasoning = self._streamed_text("reasoning") or response.reasoning
        response.text = response.text or self._streamed_text("transcript")
        response.refusal = openai_response_items.refusal(items)
        response.provider_tools = openai_response_items.provider_tools(items)
        response.continues = bool(_of_type(items, "mcp_approval_request"))

        searches = {
            "web_searches": _count_web_searches(document, items),
            "storage_searches": len(_of_type(items, "file_search_call")),
        }
        read_usage(response, obj(document.get("usage")), units=searches)
        if response.charges and _of_type(items, "image_generation_call"):
            response.charges.append(_image_charge(document))
        return response

    def _read_status(self) -> None:
        """Read whether the response failed, goes on in the background, or has finished."""
        response = self.response
        document = self._document
        status = document.get("status")
        response.error = lenient_json.error(document.get("error")) or response.error
        if status == "failed" and not response.error:
            response.error = "the response failed"
        outlives_the_call = self.finished and status in UNFINISHED
        response.is_background = document.get("background") is True or outlives_the_call
        if self.finished:
            reason = at(document, "incomplete_details", "reason")
            response.finish_reason = name(reason) or name(status)

    def _streamed_text(self, part: str) -> str:
        return "".join(self._text_pieces[part])

    def _streamed_items(self) -> list[Object]:
        """Return the items that the events announced, with the arguments that have come since."""
        items = []
        for index, item in self._items.items():
            if index in self._argument_pieces:
                item = item | {"arguments": "".join(self._argument_pieces[index])}
            items.append(item)
        return items


def _of_type(items: list[Object], item_type: str) -> list[Object]:
    return [item for item in items if item.get("type") == item_type]


def _image_charge(document: Object) -> Charge:
    """Return the charge for the image model, which is billed on top of the call's own.

    Without the image model's counts, the output is None and so the call's cost is unknown.
    """
    counts = obj(at(document, "tool_usage", "image_gen"))
    usage = Usage(
        input=count(counts.get("input_tokens")) or 0,
        output=count(counts.get("output_tokens")) or None,
    )
    units = {
        "input_image_tokens": count(at(counts, "input_tokens_details", "image_tokens")) or 0,
        "output_image_tokens": count(at(counts, "output_tokens_details", "image_tokens")) or 0,
    }
    model = None
    image_tools = _of_type(objects(document.get("tools")), "image_generation")
    if image_tools:
        model = name(image_tools[0].get("model"))
    return Charge(usage, model or _DEFAULT_IMAGE_MODEL, units=units)


def _count_web_searches(document: Object, items: list[Object]) -> int:
    """Count the billed web searches. Opening a page and finding text in it are free."""
    stated = count(at(document, "tool_usage", "web_search", "num_requests"))
    if stated is not None:
        return stated
    actions = [obj(item.get("action")) for item in _of_type(items, "web_search_call")]
    return len([action for action in actions if action.get("type", "search") == "search"])


def _is_model_call(path: str, fields: _Fields) -> bool:
    """Return whether a request is for a model. Surveys and forms have `/responses` too."""
    if name(fields.model):
        return True
    if "id" in obj(lenient_json.decode(fields.prompt)):  # a stored prompt brings its own model
        return True
    return bool(fields.input) and "/v1/" in path


class OpenAIResponses(Protocol):
    """Reads calls to `/responses`."""

    name = "openai-responses"
    response_builder = _ResponseBuilder
    chains = True
    bills_output = True

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = _Fields.of(body)
        if not _is_model_call(path, fields):
            return None
        link = self.earlier(
            {
                "previous_response_id": fields.previous_response_id,
                "conversation": fields.conversation,
            }
        )
        return Request(
            self,
            body,
            model=name(fields.model),
            stream=fields.stream is True,
            messages=split_array(fields.input),
            system=fields.instructions,
            tools=fields.tools,
            previous_response_id=link.previous_response_id,
            conversation=link.conversation,
        )

    def earlier(self, request: Object) -> ChainLink:
        conversation = request.get("conversation")  # an id, or an object that has one
        return ChainLink(
            previous_response_id=name(request.get("previous_response_id")),
            conversation=name(conversation) or name(obj(conversation).get("id")),
        )

    def write_answer(self, response: Response) -> list[Object]:
        items = []
        if response.text:
            items += super().write_answer(response)
        for request in response.tool_requests:
            items.append(
                {
                    "type": "function_call",
                    "call_id": request.id,
                    "name": request.name,
                    "arguments": request.arguments,
                }
            )
        return items

    def read_message(self, message: Any) -> Message:
        if type(message) is str:
            return Message("user", message)
        return openai_response_items.read_input_item(obj(message))
