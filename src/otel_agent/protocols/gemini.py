"""Google's generateContent, on the Gemini API and on Vertex AI."""

import re
from typing import Any

from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import MAX_CHOICES, Fold, Protocol, RequestFields, split
from otel_agent.protocols.lenient_json import Object, count, name, obj, objects, text
from otel_agent.protocols.types import (
    Charge,
    Message,
    ProviderTool,
    Request,
    Response,
    ToolRequest,
    ToolResult,
    Usage,
)

# Vertex's own clients ask for enums as numbers.
_FINISH_REASONS = {1: "STOP", 2: "MAX_TOKENS", 3: "SAFETY", 4: "RECITATION", 5: "OTHER"}
_MODALITIES = {"IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video", "AUDIO": "audio"}
_MODALITIES |= {"2": "image", "3": "video", "4": "audio", "5": "image"}
_UNITS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}


class _Fields(RequestFields):
    contents: Raw = Raw()
    systemInstruction: Raw = Raw()
    system_instruction: Raw = Raw()  # the API takes both spellings


def _parts(content: Any) -> list[Object]:
    parts = obj(content).get("parts")
    return [parts] if type(parts) is dict else objects(parts)


def _read_parts(message: Message, parts: list[Object], separator: str = "") -> Message:
    message.text = lenient_json.joined_text(
        [part for part in parts if not part.get("thought")], separator
    )
    message.reasoning = lenient_json.joined_text([part for part in parts if part.get("thought")])
    calls: list[tuple[Object, Object]] = []
    for part in parts:
        if call := obj(part.get("functionCall") or part.get("function_call")):
            if name(call.get("name")):
                calls.append((call, dict(obj(call.get("args")))))
            for piece in objects(call.get("partialArgs")) if calls else ():
                _add_argument(calls[-1][1], piece)
        elif answer := obj(part.get("functionResponse") or part.get("function_response")):
            result = answer.get("response")
            failed = bool(obj(result).get("error"))
            message.tool_results.append(
                ToolResult(name(answer.get("id")), name(answer.get("name")), result, failed)
            )
    message.tool_requests = [
        ToolRequest(name(c.get("id")), c["name"], lenient_json.encode(args)) for c, args in calls
    ]
    return message


def _add_argument(arguments: Object, piece: Object) -> None:
    """Streamed arguments come by JSON path. A nested one keeps its path as its name."""
    key = text(piece.get("jsonPath")).removeprefix("$.")
    if "stringValue" in piece:
        arguments[key] = text(arguments.get(key)) + text(piece["stringValue"])
    else:
        arguments[key] = piece.get("numberValue", piece.get("boolValue"))


class _Fold(Fold):
    def __init__(self) -> None:
        super().__init__()
        self._parts: list[Object] = []
        self._usage: Object = {}
        self._queries: dict[str, None] = {}
        self._sources: list[Object] = []
        self._others: dict[int, _Fold] = {}  # candidates, by index

    def document(self, event: Object) -> None:
        response = self.response
        response.id = name(event.get("responseId")) or response.id
        response.model = name(event.get("modelVersion")) or response.model
        response.error = lenient_json.error(event.get("error")) or response.error
        response.finish_reason = (
            name(obj(event.get("promptFeedback")).get("blockReason")) or response.finish_reason
        )
        usage = obj(event.get("usageMetadata"))
        if any(key.endswith("TokenCount") for key in usage):
            self._usage = usage
        for other in objects(event.get("candidates")):
            if 0 < (index := count(other.get("index")) or 0) < MAX_CHOICES:
                self._others.setdefault(index, _Fold()).document(
                    {"candidates": [other | {"index": 0}]}
                )
        for candidate in [c for c in objects(event.get("candidates")) if not c.get("index")][:1]:
            self._parts += _parts(candidate.get("content"))
            self.has_token = bool(self._parts)
            if reason := candidate.get("finishReason"):
                response.finish_reason = name(reason) or _FINISH_REASONS.get(
                    count(reason) or 0, "OTHER"
                )
            grounding = obj(candidate.get("groundingMetadata"))
            queries = grounding.get("webSearchQueries")
            self._queries |= dict.fromkeys(filter(name, queries if type(queries) is list else ()))
            self._sources += objects(grounding.get("groundingChunks"))

    def result(self) -> Response:
        response = self.response.saying(_read_parts(Message("assistant"), self._parts))
        response.text = response.text or lenient_json.joined_text(
            [part.get("audioTranscription") for part in self._parts]
        )
        response.other_choices = [self._others[index].result() for index in sorted(self._others)]
        response.provider_tools = self._provider_tools()
        response.continues = response.finish_reason == "CONTINUATION"
        if self._usage:
            self._read_usage(response, self._usage)
        return response

    def _read_usage(self, response: Response, usage: Object) -> None:
        def tokens(kind: str) -> int:
            return count(usage.get(f"{kind}TokenCount")) or 0

        # Chunks carry running counts, so those of a cut stream are too low.
        complete = self.finished or response.finish_reason is not None
        sent = tokens("prompt") + tokens("toolUsePrompt")
        written = tokens("candidates") + tokens("thoughts") if complete else None
        response.usage = Usage(
            sent, written, cache_read=tokens("cachedContent"), reasoning=tokens("thoughts")
        )
        units: dict[str, int] = {}
        for field, unit in _UNITS.items():
            for detail in objects(usage.get(field)):
                if modality := _MODALITIES.get(str(detail.get("modality"))):
                    key = unit.format(modality)
                    units[key] = units.get(key, 0) + (count(detail.get("tokenCount")) or 0)
        if self._queries:  # billed by the query since Gemini 3, and by the request before
            units["web_searches"] = (
                1 if re.search(r"gemini-[12]\b", response.model or "") else len(self._queries)
            )
        response.charges = [Charge(response.usage, units=units)]
        tier = name(usage.get("serviceTier")) or text(usage.get("trafficType")).removeprefix(
            "ON_DEMAND_"
        )
        response.price_context = (("service_tier", tier.lower()),) if tier else ()

    def _provider_tools(self) -> list[ProviderTool]:
        tools: list[ProviderTool] = []
        for part in self._parts:
            if code := obj(part.get("executableCode")):
                tools.append(
                    ProviderTool(name(code.get("id")), "code_execution", {"code": code.get("code")})
                )
            elif (result := obj(part.get("codeExecutionResult"))) and tools:
                tools[-1].result = result.get("output")
                tools[-1].failed = result.get("outcome") not in ("OUTCOME_OK", 1)
            elif (call := obj(part.get("toolCall"))) and call.get(
                "toolType"
            ) != "GOOGLE_SEARCH_WEB":
                tools.append(
                    ProviderTool(
                        name(call.get("id")), text(call.get("toolType")).lower(), call.get("args")
                    )
                )
        if self._queries:
            tools.append(
                ProviderTool(None, "google_search", {"queries": list(self._queries)}, self._sources)
            )
        return tools


class Gemini(Protocol):
    name = "gemini"
    operation = "generate_content"
    bills_output = True
    fold = _Fold
    user_hint = b'"text"'  # the role may be left out

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = _Fields.of(body)
        resource, _, method = path.rpartition(":")
        model = name(resource.rpartition("/models/" if "/models/" in resource else "/")[2])
        system = fields.systemInstruction or fields.system_instruction
        return Request(
            self,
            body,
            model,
            method.startswith("stream"),
            split(fields.contents),
            system,
            fields.tools,
        )

    def write_answer(self, response: Response) -> list[Object]:
        return [{"role": "model", "parts": [{"text": response.text}]}]

    def read_message(self, message: Any) -> Message:
        if obj(message).get("role") == "model":
            return _read_parts(Message("assistant"), _parts(message))
        return _read_parts(Message("user"), _parts(message), "\n").with_tool_role()

    def read_system(self, system: Any) -> str:
        return text(system) or lenient_json.joined_text(_parts(system), "\n\n")
