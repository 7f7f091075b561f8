"""The `traceloop.*` attributes, which Traceloop's decorators and OpenLLMetry's libraries set."""

from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols.lenient_json import Object, obj
from otel_agent.receiver.dialects import older_genai
from otel_agent.receiver.dialects.attribute_maps import Attributes, without_none, without_prefix
from otel_agent.receiver.dialects.message_forms import as_genai_messages, structured
from otel_agent.spans import SpanData

_PREFIX = "traceloop."
_PROPERTIES = "traceloop.association.properties."
_SESSION_PROPERTIES = ("session_id", "thread_id", "conversation_id", "chat_id")
# LangChain's own metadata, which its instrumentation passes on as properties
_INTERNAL_PROPERTIES = ("ls_", "lc_", "langgraph_", "checkpoint_")
_OPERATION_BY_KIND = {
    "workflow": attr.INVOKE_AGENT,
    "agent": attr.INVOKE_AGENT,
    "tool": attr.EXECUTE_TOOL,
}


def translate(span: SpanData) -> Attributes | None:
    """Translate a span that has any such attribute. Its `gen_ai.` attributes say more, and win."""
    given = span.attributes
    if not any(key.startswith(_PREFIX) for key in given):
        return None
    conventional = without_none(older_genai.translate(span) or given)
    operation = conventional.get(attr.OPERATION)
    operation = operation or _OPERATION_BY_KIND.get(str(given.get("traceloop.span.kind")))

    attributes = _properties(given)
    if operation == attr.EXECUTE_TOOL:
        attributes |= _tool(given)
    elif operation == attr.INVOKE_AGENT:
        attributes |= _agent(given)
    elif operation not in attr.CALL_OPERATIONS:  # a task, whose input and output stay as they are
        return attributes | without_prefix(conventional, _PROPERTIES)
    attributes[attr.OPERATION] = operation
    return without_none(attributes) | without_prefix(conventional, _PREFIX)


def _properties(given: Attributes) -> Object:
    """Return the session, the user and the other properties that the program has associated."""
    properties = {
        key.removeprefix(_PROPERTIES): value
        for key, value in given.items()
        if key.startswith(_PROPERTIES)
    }
    attributes = without_prefix(properties, (*_INTERNAL_PROPERTIES, "gen_ai.", "otel_agent."))
    for name in _SESSION_PROPERTIES:
        if name in attributes and attr.SESSION not in attributes:
            attributes[attr.SESSION] = attributes.pop(name)
    if "user_id" in attributes:
        attributes[attr.USER] = attributes.pop("user_id")
    return attributes


def _tool(given: Attributes) -> Object:
    return {
        attr.TOOL_NAME: given.get("traceloop.entity.name"),
        attr.TOOL_ARGUMENTS: _arguments(given),
        attr.TOOL_RESULT: given.get("traceloop.entity.output"),
    }


def _agent(given: Attributes) -> Object:
    """Return the agent's name, and its input and output if they are plain text."""
    arguments = _arguments(given)
    values = list(arguments.values()) if type(arguments) is dict else arguments
    question = values[0] if type(values) is list and len(values) == 1 else None
    answer = structured(given.get("traceloop.entity.output"))
    return {
        attr.AGENT_NAME: given.get("traceloop.entity.name"),
        attr.WORKFLOW_KEY: given.get("traceloop.workflow.name"),
        attr.INPUT_MESSAGES: _as_messages(question, "user"),
        attr.OUTPUT_MESSAGES: _as_messages(answer, "assistant"),
    }


def _as_messages(value: Any, role: str) -> list[Object] | None:
    if type(value) is not str:
        return None
    return as_genai_messages([{"role": role, "content": value}], role)


def _arguments(given: Attributes) -> Any:
    """Return a function's arguments. The decorators record them as `args` and `kwargs`."""
    recorded = structured(given.get("traceloop.entity.input"))
    if obj(recorded).keys() != {"args", "kwargs"}:
        return recorded
    if not recorded["args"]:
        return recorded["kwargs"]
    if not recorded["kwargs"]:
        return recorded["args"]
    return {"args": recorded["args"], **obj(recorded["kwargs"])}
