"""Messages in OpenTelemetry's GenAI form, `{role, parts}`.

It is what goes on exported spans, and it serves as the wire format of calls that had none:
those given to `record_call`, and those that other libraries traced.
"""

from typing import Any

import msgspec
from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import Fold, Protocol, RequestFields, split
from otel_agent.protocols.lenient_json import Object, name, obj, objects, text
from otel_agent.protocols.types import Message, Request, ToolRequest, ToolResult

_SCHEMA_FIELDS = (
    "parameters",
    "input_schema",
    "inputSchema",
    "parametersJsonSchema",
    "parameters_json_schema",
)


class _Fields(RequestFields):
    messages: Raw = Raw()  # type: ignore[assignment]  # a sender may have put anything there


def write_message(message: Message) -> Object:
    parts: list[Object] = (
        [{"type": "reasoning", "content": message.reasoning}] if message.reasoning else []
    )
    parts += [
        {"type": "tool_call_response", "id": r.id, "response": r.content}
        for r in message.tool_results
    ]
    parts += text_parts(message.text)
    for request in message.tool_requests:
        arguments = lenient_json.structure(request.arguments)
        parts.append(
            {"type": "tool_call", "id": request.id, "name": request.name, "arguments": arguments}
        )
    return {"role": message.role, "parts": parts}


def text_parts(content: str | None) -> list[Object]:
    return [{"type": "text", "content": content}] if content else []


def tool_definitions(tools: Any) -> list[Object]:
    """From the tools of a request in any protocol."""
    found = []
    for tool in objects(obj(tools).get("tools", tools)):  # Bedrock has them one level down
        declared = objects(tool.get("functionDeclarations") or tool.get("function_declarations"))
        for one in declared or [
            obj(tool.get("function") or tool.get("toolSpec") or tool.get("custom")) or tool
        ]:
            schema = next((one[key] for key in _SCHEMA_FIELDS if key in one), None)
            kind = (
                "function"
                if one is not tool or schema is not None
                else name(tool.get("type")) or next(iter(tool), "")
            )
            fields = {
                "description": one.get("description"),
                "parameters": obj(schema).get("json", schema),
            }
            if kind != "cachePoint":
                found.append(
                    {"type": kind, "name": one.get("name") or kind}
                    | {k: v for k, v in fields.items() if v}
                )
    return found


def request_body(messages: Any, system: Any = None, tools: Any = None) -> bytes:
    fields = {"system": system, "messages": messages, "tools": tools}
    return msgspec.json.encode({name: value for name, value in fields.items() if value})


def response_body(messages: Any) -> bytes:
    return msgspec.json.encode({"messages": messages})


def _content(parts: Any, kind: str, separator: str) -> str:
    return separator.join(
        text(part.get("content")) for part in objects(parts) if part.get("type") == kind
    )


class _Fold(Fold):
    def document(self, document: Object) -> None:
        for output in objects(document.get("messages"))[:1]:
            self.response.saying(GENAI.read_message(output)).finish_reason = name(
                output.get("finish_reason")
            )


class GenAI(Protocol):
    name = "genai"
    fold = _Fold

    def read_request(self, path: str, body: bytes) -> Request:
        fields = _Fields.of(body)
        return Request(
            self, body, messages=split(fields.messages), system=fields.system, tools=fields.tools
        )

    def read_message(self, message: Any) -> Message:
        role, parts = obj(message).get("role"), obj(message).get("parts")
        read = Message(
            role if role in ("system", "assistant", "tool") else "user",
            _content(parts, "text", "" if role == "assistant" else "\n"),
            _content(parts, "reasoning", ""),
        )
        for part in objects(parts):
            call_id = name(part.get("id"))
            if part.get("type") == "tool_call":
                arguments = lenient_json.arguments(part.get("arguments"))
                read.tool_requests.append(ToolRequest(call_id, text(part.get("name")), arguments))
            elif part.get("type") == "tool_call_response":
                read.role = "tool"
                read.tool_results.append(
                    ToolResult(call_id, None, part.get("response", part.get("result")))
                )
        return read

    def read_system(self, system: Any) -> str:
        return text(system) or _content(system, "text", "\n\n")


GENAI = GenAI()
