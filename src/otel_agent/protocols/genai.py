"""Reads and writes messages in OpenTelemetry's GenAI form, `{role, parts}`.

This form goes on exported spans. It also serves as the wire format of calls that had none: those
given to `record_call`, and those that other libraries traced.
"""

from typing import Any

import msgspec
from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import Protocol, RequestFields, ResponseBuilder, split_array
from otel_agent.protocols.lenient_json import Object, name, obj, objects, text
from otel_agent.protocols.types import Message, Request, ToolRequest, ToolResult

# Where the protocols put the JSON Schema of a tool's arguments
_SCHEMA_KEYS = (
    "parameters",
    "input_schema",
    "inputSchema",
    "parametersJsonSchema",
    "parameters_json_schema",
)


def write_message(message: Message) -> Object:
    """Return a message in the GenAI form."""
    parts: list[Object] = []
    if message.reasoning:
        parts.append({"type": "reasoning", "content": message.reasoning})
    for result in message.tool_results:
        parts.append({"type": "tool_call_response", "id": result.id, "response": result.content})
    parts += text_parts(message.text)
    for request in message.tool_requests:
        arguments = lenient_json.structure(request.arguments)
        parts.append(
            {"type": "tool_call", "id": request.id, "name": request.name, "arguments": arguments}
        )
    return {"role": message.role, "parts": parts}


def text_parts(content: str | None) -> list[Object]:
    """Return a list with one text part, or an empty list if there is no text."""
    if not content:
        return []
    return [{"type": "text", "content": content}]


def tool_definitions(tools: Any) -> list[Object]:
    """Return the GenAI definitions for the decoded `tools` of a request in any protocol."""
    definitions = []
    for tool in objects(obj(tools).get("tools", tools)):  # Bedrock has them one level down
        functions = _functions_in(tool)
        for function in functions:
            definitions.append(_definition(function, tool_type="function"))
        if functions:
            continue
        tool_type = _type_of_flat_tool(tool)
        if tool_type != "cachePoint":  # Bedrock lists this marker among the tools
            definitions.append(_definition(tool, tool_type))
    return definitions


def _functions_in(tool: Object) -> list[Object]:
    """Return the functions that an entry of `tools` wraps. Gemini puts several in one entry."""
    declared = objects(tool.get("functionDeclarations") or tool.get("function_declarations"))
    if declared:
        return declared
    function = obj(tool.get("function") or tool.get("toolSpec") or tool.get("custom"))
    if function:
        return [function]
    return []


def _type_of_flat_tool(tool: Object) -> str:
    """Return the type of an entry that wraps no function, such as `{"googleSearch": {}}`."""
    if lenient_json.first_present(tool, _SCHEMA_KEYS) is not None:
        return "function"
    first_key = next(iter(tool), "")
    return name(tool.get("type")) or first_key


def _definition(tool: Object, tool_type: str) -> Object:
    """Return the GenAI definition of one tool, without its empty fields."""
    definition = {"type": tool_type, "name": tool.get("name") or tool_type}
    if tool.get("description"):
        definition["description"] = tool["description"]
    schema = lenient_json.first_present(tool, _SCHEMA_KEYS)
    schema = obj(schema).get("json", schema)  # Bedrock wraps it once more
    if schema:
        definition["parameters"] = schema
    return definition


def request_body(messages: Any, system: Any = None, tools: Any = None) -> bytes:
    """Return the request body that is stored for a call that had no wire format."""
    fields = {"system": system, "messages": messages, "tools": tools}
    return msgspec.json.encode({key: value for key, value in fields.items() if value})


def response_body(messages: Any) -> bytes:
    """Return the response body that is stored for a call that had no wire format."""
    return msgspec.json.encode({"messages": messages})


def _joined_content(parts: Any, part_type: str, separator: str) -> str:
    """Join the content of all parts of one type."""
    return separator.join(
        text(part.get("content")) for part in objects(parts) if part.get("type") == part_type
    )


class _Fields(RequestFields):
    messages: Raw = Raw()  # type: ignore[assignment]  # a sender may have put anything there


class _ResponseBuilder(ResponseBuilder):
    """Builds a response from the first of the output messages."""

    def document(self, document: Object) -> None:
        outputs = objects(document.get("messages"))
        if outputs:
            self.response.set_message(GENAI.read_message(outputs[0]))
            self.response.finish_reason = name(outputs[0].get("finish_reason"))


class GenAI(Protocol):
    """Reads the bodies that `request_body` and `response_body` write."""

    name = "genai"
    response_builder = _ResponseBuilder

    def read_request(self, path: str, body: bytes) -> Request:
        fields = _Fields.of(body)
        messages = split_array(fields.messages)
        return Request(self, body, messages=messages, system=fields.system, tools=fields.tools)

    def read_message(self, message: Any) -> Message:
        role: Any = obj(message).get("role")
        if role not in ("system", "assistant", "tool"):
            role = "user"
        parts = obj(message).get("parts")
        separator = "" if role == "assistant" else "\n"
        parsed = Message(
            role,
            text=_joined_content(parts, "text", separator),
            reasoning=_joined_content(parts, "reasoning", separator=""),
        )
        for part in objects(parts):
            call_id = name(part.get("id"))
            if part.get("type") == "tool_call":
                arguments = lenient_json.arguments(part.get("arguments"))
                parsed.tool_requests.append(ToolRequest(call_id, text(part.get("name")), arguments))
            elif part.get("type") == "tool_call_response":
                content = part.get("response", part.get("result"))
                parsed.tool_results.append(ToolResult(call_id, name=None, content=content))
        return parsed.with_tool_role()

    def read_system(self, system: Any) -> str:
        return text(system) or _joined_content(system, "text", separator="\n\n")


GENAI = GenAI()
