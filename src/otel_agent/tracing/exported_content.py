"""Prompts, replies and tool results as span attributes, for users who ask to export them."""

import msgspec

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.protocols import lenient_json
from otel_agent.protocols.genai import text_parts, tool_definitions, write_message
from otel_agent.protocols.types import Message, Request, Response
from otel_agent.spans import CallContent, ChatContent, Content, RetrievalContent, ToolContent

_MAX_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 200  # what an entry of the cache takes, besides its texts
_TOOLS = "tools"


class ExportedContent:
    """Writes content as redacted JSON, in the form of the GenAI conventions.

    It caches each message as it was exported, since the next call sends most of them again.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        # By the protocol's name, or _TOOLS, and then by the bytes that were sent
        self._cache: dict[str, dict[bytes, str]] = {}
        self._cache_bytes = 0

    def attributes(self, content: Content) -> dict[str, str]:
        """Return the attributes that hold this content."""
        if isinstance(content, ToolContent):
            return self._of_tool(content)
        if isinstance(content, CallContent):
            return self._of_call(content)
        if isinstance(content, RetrievalContent):
            return self._of_retrieval(content)
        return self._of_chat(content)

    def _of_retrieval(self, content: RetrievalContent) -> dict[str, str]:
        attributes = {name: self._json(part) for name, part in content.attributes.items()}
        if content.query is not None:
            attributes[attr.RETRIEVAL_QUERY] = self._redactor.text(content.query)
        return attributes

    def _of_tool(self, content: ToolContent) -> dict[str, str]:
        attributes = {attr.TOOL_ARGUMENTS: self._json(content.arguments)}
        if content.has_result:
            attributes[attr.TOOL_RESULT] = self._json(content.result)
        return attributes

    def _of_call(self, content: CallContent) -> dict[str, str]:
        request = content.request
        system = None
        if request.system:
            system = request.protocol.read_system(lenient_json.decode(request.system))
        inputs = self._messages(request)
        return self._of_conversation(
            system=system,
            tools=self._tools(request),
            inputs=inputs,
            choices=[content.response, *content.response.other_choices],
        )

    def _of_chat(self, content: ChatContent) -> dict[str, str]:
        inputs = []
        if content.user:
            inputs.append(self._json(write_message(Message("user", content.user))))
        answer = Response(text=content.answer or "", finish_reason="stop")
        return self._of_conversation(
            system=content.system, tools="", inputs=inputs, choices=[answer]
        )

    def _of_conversation(
        self, *, system: str | None, tools: str, inputs: list[str], choices: list[Response]
    ) -> dict[str, str]:
        """Return an attribute for each part that is not empty. `tools` and `inputs` are JSON."""
        attributes = {}
        if system:
            attributes[attr.SYSTEM_INSTRUCTIONS] = self._json(text_parts(system))
        if tools:
            attributes[attr.TOOL_DEFINITIONS] = tools
        if inputs:
            attributes[attr.INPUT_MESSAGES] = f"[{','.join(inputs)}]"
        outputs = [
            write_message(choice.message) | {"finish_reason": choice.finish_reason or "error"}
            for choice in choices
        ]
        if any(output["parts"] for output in outputs):
            attributes[attr.OUTPUT_MESSAGES] = self._json(outputs)
        return attributes

    def _tools(self, request: Request) -> str:
        """Return the definitions of a request's tools as JSON, or "" if it has none."""
        if not request.tools:
            return ""
        sent = bytes(request.tools)
        cache = self._cache.setdefault(_TOOLS, {})
        exported = cache.get(sent)
        if exported is None:
            tools = tool_definitions(lenient_json.decode(sent))
            exported = self._json(tools) if tools else ""
            self._add_to_cache(cache, sent, exported)
        return exported

    def _messages(self, request: Request) -> list[str]:
        """Return each of a request's messages as JSON."""
        # There is always room for one conversation, however long it is.
        if self._cache_bytes > _MAX_CACHE_BYTES + 2 * len(request.body):
            self._cache = {}
            self._cache_bytes = 0
        cache = self._cache.setdefault(request.protocol.name, {})
        messages = []
        for index, sent in enumerate(map(bytes, request.messages)):
            exported = cache.get(sent)
            if exported is None:
                exported = self._json(write_message(request.message(index)))
                self._add_to_cache(cache, sent, exported)
            messages.append(exported)
        return messages

    def _add_to_cache(self, cache: dict[bytes, str], sent: bytes, exported: str) -> None:
        cache[sent] = exported
        self._cache_bytes += len(sent) + len(exported) + _ENTRY_BYTES

    def _json(self, value: object) -> str:
        return self._redactor.body(msgspec.json.encode(value)).decode()
