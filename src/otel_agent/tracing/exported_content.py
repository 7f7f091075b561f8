"""Content as span attributes, for users who ask for it."""

import msgspec

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.protocols import lenient_json
from otel_agent.protocols.genai import text_parts, write_message
from otel_agent.protocols.types import Message, Request
from otel_agent.spans import CallContent, Content, ToolContent

_MOST_REMEMBERED_BYTES = 16 << 20
_ENTRY_BYTES = 200


class ExportedContent:
    """It remembers each message as it was exported, since the next call sends most of them again."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._known: dict[str, dict[bytes, str]] = {}  # by protocol, and by the message as it was sent
        self._known_bytes = 0

    def attributes(self, content: Content) -> dict[str, str]:
        if isinstance(content, ToolContent):
            result = {attr.TOOL_RESULT: self._json(content.result)} if content.has_result else {}
            return {attr.TOOL_ARGUMENTS: self._json(content.arguments)} | result
        if isinstance(content, CallContent):
            request, finish_reason = content.request, content.response.finish_reason
            system = request.protocol.read_system(lenient_json.decode(request.system)) if request.system else None
            sent, answer = self._messages(request), content.response.message
        else:
            system, finish_reason = content.system, "stop"
            sent = [self._json(write_message(Message("user", content.user)))] if content.user else []
            answer = Message("assistant", content.answer or "")
        output = write_message(answer) | {"finish_reason": finish_reason or "error"}
        values = {
            attr.SYSTEM_INSTRUCTIONS: system and self._json(text_parts(system)),
            attr.INPUT_MESSAGES: sent and f"[{','.join(sent)}]",
            attr.OUTPUT_MESSAGES: output["parts"] and self._json([output]),
        }
        return {key: value for key, value in values.items() if value}

    def _messages(self, request: Request) -> list[str]:
        if self._known_bytes > _MOST_REMEMBERED_BYTES + 2 * len(request.body):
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
