"""Reads Gemini's Interactions API, in which a conversation is a list of steps."""

from typing import Any

from msgspec import Raw

from otel_agent.protocols import lenient_json, running_counts
from otel_agent.protocols.gemini_usage import read_interaction_usage
from otel_agent.protocols.interface import (
    ChainLink,
    Protocol,
    RequestFields,
    ResponseBuilder,
    split_array,
)
from otel_agent.protocols.lenient_json import Object, count, joined_text, name, obj, objects, text
from otel_agent.protocols.types import (
    Message,
    ProviderTool,
    Request,
    Response,
    ToolRequest,
    ToolResult,
)

_UNFINISHED = ("queued", "in_progress")


class _Fields(RequestFields):
    agent: Any = None  # in place of a model
    system_instruction: Raw = Raw()
    previous_interaction_id: Any = None


def _is_from_the_model(step: Object) -> bool:
    step_type = text(step.get("type"))
    if step_type == "function_result":
        return False
    return step_type in ("model_output", "thought") or step_type.endswith(("_call", "_result"))


def _read_reply(steps: list[Object]) -> Message:
    """Read the model's steps as one message."""
    message = Message("assistant")
    for step in steps:
        step_type = step.get("type")
        if step_type == "model_output":
            message.text += joined_text(step.get("content"))
        elif step_type == "thought":
            message.reasoning += joined_text(step.get("summary"))
        elif step_type == "function_call":
            arguments = lenient_json.arguments(step.get("arguments"))
            request = ToolRequest(name(step.get("id")), text(step.get("name")), arguments)
            message.tool_requests.append(request)
    return message


def _provider_tools(steps: list[Object]) -> list[ProviderTool]:
    """Return the tools that Google ran itself, each with its result from a later step."""
    results = {name(step.get("call_id")): step for step in steps if "call_id" in step}
    tools = []
    for step in steps:
        step_type = text(step.get("type"))
        if step_type == "function_call" or not step_type.endswith("_call"):
            continue
        call_id = name(step.get("id"))
        result = results.get(call_id, {})
        tool = ProviderTool(
            id=call_id,
            name=name(step.get("name")) or step_type.removesuffix("_call"),
            arguments=step.get("arguments"),
            result=result.get("result"),
            failed=result.get("is_error") is True,
            server=name(step.get("server_name")),
        )
        tools.append(tool)
    return tools


class _ResponseBuilder(ResponseBuilder):
    """Builds a response from its steps, which a stream starts and then adds to."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: dict[int | None, Object] = {}  # by index
        self._deltas: dict[int | None, list[Object]] = {}
        self._usage: Object = {}
        self._service_tier: str | None = None

    def document(self, document: Object) -> None:
        response = self.response
        response.id = name(document.get("id")) or response.id
        response.model = name(document.get("model")) or response.model
        status = name(document.get("status"))
        if status not in _UNFINISHED:
            response.finish_reason = status
        errors = objects(document.get("errors"))
        response.error = lenient_json.error(errors[0] if errors else document.get("error"))
        if status == "failed":
            response.error = response.error or "the interaction failed"
        self._service_tier = name(document.get("service_tier")) or self._service_tier
        self._usage = running_counts.updated(self._usage, obj(document.get("usage")))
        steps = objects(document.get("steps"))
        if steps:
            self._steps = dict(enumerate(steps))
            self._deltas = {}

    def read_event(self, event: Object) -> None:
        event_type = event.get("event_type")
        index = count(event.get("index"))
        if event_type == "step.start":
            self._steps[index] = obj(event.get("step"))
        elif event_type == "step.delta":
            self.has_token = True
            self._deltas.setdefault(index, []).append(obj(event.get("delta")))
        elif event_type in ("interaction.created", "interaction.completed"):
            self.document(obj(event.get("interaction")))
            self.finished = event_type == "interaction.completed"
        elif event_type == "error":
            self.response.error = lenient_json.error(event.get("error"))

    def result(self) -> Response:
        response = self.response
        steps = [
            _with_deltas(step, self._deltas.get(index, [])) for index, step in self._steps.items()
        ]
        response.set_message(_read_reply(steps))
        response.provider_tools = _provider_tools(steps)
        is_complete = response.finish_reason is not None
        read_interaction_usage(response, self._usage, is_complete=is_complete)
        response.set_service_tier(self._service_tier)
        return response


def _with_deltas(step: Object, deltas: list[Object]) -> Object:
    """Return a step with the pieces that the stream has added to it."""
    if not deltas:
        return step
    step_type = step.get("type")
    if step_type == "model_output":
        return step | {"content": objects(step.get("content")) + deltas}
    if step_type == "thought":
        summaries = [obj(delta.get("content")) for delta in deltas]
        return step | {"summary": objects(step.get("summary")) + summaries}
    if step_type == "function_call":
        arguments = "".join(text(delta.get("arguments")) for delta in deltas)
        return step | {"arguments": arguments or step.get("arguments")}
    return step | deltas[-1] | {"type": step_type}


class GeminiInteractions(Protocol):
    """Reads calls to `/interactions`."""

    name = "gemini-interactions"
    response_builder = _ResponseBuilder
    chains = True
    user_hint = b'"'  # a user's message may be a bare string

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = _Fields.of(body)
        model = name(fields.model) or name(fields.agent)
        if not model or not (fields.input or fields.previous_interaction_id):
            return None
        return Request(
            self,
            body,
            model=model,
            stream=fields.stream is True,
            messages=split_array(fields.input),
            system=fields.system_instruction,
            tools=fields.tools,
            previous_response_id=name(fields.previous_interaction_id),
        )

    def earlier(self, request: Object) -> ChainLink:
        return ChainLink(previous_response_id=name(request.get("previous_interaction_id")))

    def write_answer(self, response: Response) -> list[Object]:
        steps: list[Object] = []
        if response.text:
            content = [{"type": "text", "text": response.text}]
            steps.append({"type": "model_output", "content": content})
        for request in response.tool_requests:
            call = {"type": "function_call", "id": request.id, "name": request.name}
            steps.append(call | {"arguments": lenient_json.structure(request.arguments)})
        return steps

    def read_message(self, message: Any) -> Message:
        if type(message) is str:
            return Message("user", message)
        step = obj(message)
        if _is_from_the_model(step):
            return _read_reply([step])
        if step.get("type") == "function_result":
            result = ToolResult(
                id=name(step.get("call_id")),
                name=name(step.get("name")),
                content=lenient_json.text_if_plain(step.get("result")),
                failed=step.get("is_error") is True,
            )
            return Message("tool", tool_results=[result])
        said = text(step.get("text")) or joined_text(step.get("content"), "\n")
        return Message("system" if step.get("type") == "system_input" else "user", said)
