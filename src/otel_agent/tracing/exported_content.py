"""Content as span attributes, for users who ask for it."""

import msgspec

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.protocols import lenient_json
from otel_agent.protocols.genai import text_parts, tool_definitions, write_message
from otel_agent.protocols.types import Message, Request, Response
from otel_agent.spans import CallContent, Content, ToolContent

_MAX_REMEMBERED_BYTES = 16 << 20
_ENTRY_BYTES = 200


class ExportedContent:
    """It remembers each message as it was exported, since the next call sends most of them again."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._known: dict[
            str, dict[bytes, str]
        ] = {}  # by protocol, and by the message as it was sent
        self._known_bytes = 0

    def attributes(self, content: Content) -> dict[str, str]:
        if isinstance(content, ToolContent):
            result = {attr.TOOL_RESULT: self._json(content.result)} if content.has_result else {}
            return {attr.TOOL_ARGUMENTS: self._json(content.arguments)} | result
        if isinstance(content, CallContent):
            request, choices = content.request, [content.response, *content.response.other_choices]
            system = (
                request.protocol.read_system(lenient_json.decode(request.system))
                if request.system
                else None
            )
            sent, tools = (
                self._messages(request),
                self._tools(bytes(request.tools)) if request.tools else None,
            )
        else:
            system, tools, choices = (
                content.system,
                None,
                [Response(text=content.answer or "", finish_reason="stop")],
            )
            sent = (
                [self._json(write_message(Message("user", content.user)))] if content.user else []
            )
        outputs = [
            write_message(one.message) | {"finish_reason": one.finish_reason or "error"}
            for one in choices
        ]
        values = {
            attr.SYSTEM_INSTRUCTIONS: system and self._json(text_parts(system)),
            attr.TOOL_DEFINITIONS: tools,
            attr.INPUT_MESSAGES: sent and f"[{','.join(sent)}]",
            attr.OUTPUT_MESSAGES: any(output["parts"] for output in outputs)
            and self._json(outputs),
        }
        return {key: value for key, value in values.items() if value}

    def _tools(self, sent: bytes) -> str:
        known = self._known.setdefault("tools", {})
        if (text := known.get(sent)) is None:
            tools = tool_definitions(lenient_json.decode(sent))
            text = known[sent] = self._json(tools) if tools else ""
            self._known_bytes += len(sent) + len(text) + _ENTRY_BYTES
        return text

    def _messages(self, request: Request) -> list[str]:
        if self._known_bytes > _MAX_REMEMBERED_BYTES + 2 * len(request.body):
            self._known, self._known_bytes = {}, 0
        known, written = self._known.setdefault(request.protocol.name, {}), []
        for index, sent in enumerate(map(bytes, request.messages)):
            if (text := known.get(sent)) is None:
                text = known[sent] = self._json(write_message(request.message(index)))
                self._known_bytes += len(sent) + len(text) + _ENTRY_BYTES
            written.append(text)
        return written

    def _json(self, value: object) -> str:
        return self._redactor.body(msgspec.json.encode(value)).decode()
