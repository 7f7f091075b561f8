"""Reads Google's generateContent, on the Gemini API and on Vertex AI."""

from typing import Any, NamedTuple

from msgspec import Raw

from otel_agent.protocols import lenient_json, running_counts
from otel_agent.protocols.gemini_usage import read_usage
from otel_agent.protocols.interface import (
    MAX_CHOICES,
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

# Vertex's own clients ask for enums as numbers, so these three know the numbers too.
_FINISH_REASONS = {1: "STOP", 2: "MAX_TOKENS", 3: "SAFETY", 4: "RECITATION", 5: "OTHER"}
_OUTCOME_OK = ("OUTCOME_OK", 1)


class _Fields(RequestFields):
    contents: Raw = Raw()
    systemInstruction: Raw = Raw()
    system_instruction: Raw = Raw()  # the API takes both spellings


class _FunctionCall(NamedTuple):
    """Holds a function call, to whose arguments later parts of a stream may add."""

    id: str | None
    name: str
    arguments: Object


def _parts_of(content: Any) -> list[Object]:
    """Return the parts of a message. A single part need not be in a list."""
    parts = obj(content).get("parts")
    if type(parts) is dict:
        return [parts]
    return objects(parts)


def _read_parts(message: Message, parts: list[Object], separator: str = "") -> Message:
    """Fill an empty message from its parts, and return it."""
    message.text = joined_text([part for part in parts if not part.get("thought")], separator)
    message.reasoning = joined_text([part for part in parts if part.get("thought")])
    calls: list[_FunctionCall] = []
    for part in parts:
        call = obj(part.get("functionCall") or part.get("function_call"))
        if call:
            _add_function_call(calls, call)
            continue
        result = obj(part.get("functionResponse") or part.get("function_response"))
        if result:
            message.tool_results.append(_read_function_response(result))
    message.tool_requests = [
        ToolRequest(call.id, call.name, lenient_json.encode(call.arguments)) for call in calls
    ]
    return message


def _add_function_call(calls: list[_FunctionCall], call: Object) -> None:
    """Start a new call if this one has a name, and add its streamed arguments to the latest."""
    tool_name = name(call.get("name"))
    if tool_name:
        calls.append(_FunctionCall(name(call.get("id")), tool_name, dict(obj(call.get("args")))))
    if calls:
        for piece in objects(call.get("partialArgs")):
            _add_argument(calls[-1].arguments, piece)


def _add_argument(arguments: Object, piece: Object) -> None:
    """Add a streamed argument, which comes by JSON path. A nested one keeps its path as its key."""
    key = text(piece.get("jsonPath")).removeprefix("$.")
    if "stringValue" in piece:
        arguments[key] = text(arguments.get(key)) + text(piece["stringValue"])
    else:
        arguments[key] = piece.get("numberValue", piece.get("boolValue"))


def _read_function_response(result: Object) -> ToolResult:
    content = result.get("response")
    return ToolResult(
        id=name(result.get("id")),
        name=name(result.get("name")),
        content=content,
        failed=bool(obj(content).get("error")),
    )


def _provider_tools_in(parts: list[Object]) -> list[ProviderTool]:
    """Return the tools that Google ran itself. Searches are left to the grounding metadata."""
    tools: list[ProviderTool] = []
    for part in parts:
        code = obj(part.get("executableCode"))
        code_result = obj(part.get("codeExecutionResult"))
        call = obj(part.get("toolCall"))
        if code:
            arguments = {"code": code.get("code")}
            tools.append(ProviderTool(name(code.get("id")), "code_execution", arguments))
        elif code_result and tools:
            tools[-1].result = code_result.get("output")
            tools[-1].failed = code_result.get("outcome") not in _OUTCOME_OK
        elif call and call.get("toolType") != "GOOGLE_SEARCH_WEB":
            tool_name = text(call.get("toolType")).lower()
            tools.append(ProviderTool(name(call.get("id")), tool_name, call.get("args")))
    return tools


class _ResponseBuilder(ResponseBuilder):
    """Builds a response from chunks that all have the form of a whole response.

    It reads the first candidate itself, and keeps another builder for each further candidate.
    """

    def __init__(self) -> None:
        super().__init__()
        self._parts: list[Object] = []
        self._usage: Object = {}
        self._search_queries: dict[str, None] = {}  # an ordered set
        self._search_sources: list[Object] = []
        self._other_candidates: dict[int, _ResponseBuilder] = {}

    def document(self, document: Object) -> None:
        response = self.response
        response.id = name(document.get("responseId")) or response.id
        response.model = name(document.get("modelVersion")) or response.model
        response.error = lenient_json.error(document.get("error")) or response.error
        block_reason = name(obj(document.get("promptFeedback")).get("blockReason"))
        response.finish_reason = block_reason or response.finish_reason
        usage = obj(document.get("usageMetadata"))
        if any(key.endswith("TokenCount") for key in usage):
            self._usage = running_counts.updated(self._usage, usage)
        self._read_candidates(objects(document.get("candidates")))

    def result(self) -> Response:
        response = self.response
        response.set_message(_read_parts(Message("assistant"), self._parts))
        if not response.text:
            response.text = joined_text([part.get("audioTranscription") for part in self._parts])
        indexes = sorted(self._other_candidates)
        response.other_choices = [self._other_candidates[index].result() for index in indexes]
        response.provider_tools = _provider_tools_in(self._parts)
        if self._search_queries:
            arguments = {"queries": list(self._search_queries)}
            search = ProviderTool(None, "google_search", arguments, result=self._search_sources)
            response.provider_tools.append(search)
        response.continues = response.finish_reason == "CONTINUATION"
        if self._usage:
            is_complete = self.finished or response.finish_reason is not None
            searches = len(self._search_queries)
            read_usage(response, self._usage, is_complete=is_complete, searches=searches)
        return response

    def _read_candidates(self, candidates: list[Object]) -> None:
        """Add each candidate to the builder for its index."""
        has_read_the_first = False
        for candidate in candidates:
            index = candidate.get("index")
            if index:
                index = count(index)
                if index and index < MAX_CHOICES:
                    self._other_candidates.setdefault(index, _ResponseBuilder())._add_candidate(
                        candidate
                    )
            elif not has_read_the_first:
                self._add_candidate(candidate)
                has_read_the_first = True

    def _add_candidate(self, candidate: Object) -> None:
        self._parts += _parts_of(candidate.get("content"))
        self.has_token = bool(self._parts)
        reason = candidate.get("finishReason")
        if reason:
            by_number = _FINISH_REASONS.get(count(reason) or 0, "OTHER")
            self.response.finish_reason = name(reason) or by_number
        grounding = obj(candidate.get("groundingMetadata"))
        queries = grounding.get("webSearchQueries")
        if type(queries) is list:
            self._search_queries |= dict.fromkeys(query for query in queries if name(query))
        self._search_sources += objects(grounding.get("groundingChunks"))


def _model_of(resource: str) -> str | None:
    """Return the id in `.../models/{id}`, or else the last segment, as of a tuned endpoint."""
    if "/models/" in resource:
        return name(resource.rpartition("/models/")[2])
    return name(resource.rpartition("/")[2])


class Gemini(Protocol):
    """Reads calls to `:generateContent` and `:streamGenerateContent`."""

    name = "gemini"
    operation = "generate_content"
    bills_output = True
    response_builder = _ResponseBuilder
    user_hint = b'"text"'  # the role may be left out

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = _Fields.of(body)
        resource, _, method = path.rpartition(":")
        return Request(
            self,
            body,
            model=_model_of(resource),
            stream=method.startswith("stream"),
            messages=split_array(fields.contents),
            system=fields.systemInstruction or fields.system_instruction,
            tools=fields.tools,
        )

    def write_answer(self, response: Response) -> list[Object]:
        return [{"role": "model", "parts": [{"text": response.text}]}]

    def read_message(self, message: Any) -> Message:
        parts = _parts_of(message)
        if obj(message).get("role") == "model":
            return _read_parts(Message("assistant"), parts)
        return _read_parts(Message("user"), parts, separator="\n").with_tool_role()

    def read_system(self, system: Any) -> str:
        return text(system) or joined_text(_parts_of(system), "\n\n")
