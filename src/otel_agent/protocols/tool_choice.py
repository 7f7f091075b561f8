"""Reads whether a request forces the model to call a tool, in any protocol."""

from typing import Any

import msgspec

from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import at, obj, text
from otel_agent.protocols.types import Request, Response

_ANY_TOOL = ("required", "any")
_ONE_TOOL = ("function", "tool", "custom")


class _Fields(msgspec.Struct):
    tool_choice: Any = None
    function_call: Any = None  # OpenAI's form before `tool_choice`
    toolConfig: Any = None


_FIELDS = msgspec.json.Decoder(_Fields)


def forced_output(request: Request, response: Response) -> str | None:
    """Return the arguments of the tool that a reply asks for, if its request left it no choice.

    That is how structured output is often got.
    """
    if not response.tool_requests or not _forces_a_tool(request):
        return None
    if len(response.tool_requests) == 1:
        return response.tool_requests[0].arguments
    return lenient_json.encode(
        [lenient_json.structure(tool.arguments) for tool in response.tool_requests]
    )


def _forces_a_tool(request: Request) -> bool:
    fields = lenient_json.decode_as(_FIELDS, request.body) or _Fields()
    choice = obj(fields.tool_choice)
    modes = (
        fields.tool_choice,
        choice.get("type"),
        choice.get("mode"),
        at(fields.toolConfig, "functionCallingConfig", "mode"),
        *obj(at(fields.toolConfig, "toolChoice")),
    )
    is_forced = any(text(mode).lower() in (*_ANY_TOOL, *_ONE_TOOL) for mode in modes)
    return is_forced or "name" in obj(fields.function_call)
