"""Reads the calls to one billed API, as a row of the table describes it."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.bedrock_converse import bedrock_model
from otel_agent.protocols.endpoints import forms, usage
from otel_agent.protocols.framing import Framing, JsonLines
from otel_agent.protocols.interface import Protocol, ResponseBuilder
from otel_agent.protocols.lenient_json import Object, name, text
from otel_agent.protocols.openai_chat import azure_deployment
from otel_agent.protocols.types import Message, Request, Response, Usage

# Decoding into it leaves each value as bytes, so vectors and images cost little.
_TOP_LEVEL = msgspec.json.Decoder(dict[str, Raw])
_RESPONSE_FIELDS = usage.FIELDS | {"id", "model", "outputs", "error"}
_SSE_STARTS = (b"data:", b"event:")
_JSON_LINE = re.compile(rb'\{"')  # an indented document has a line break there
# The model in Google's paths, such as /models/gemini-embedding-001:embedContent
_GOOGLE_MODEL = re.compile(r"/models/([^/:]+):\w+$")
# The fields of an input that hold something to read
_TEXT_KEYS = ("text", "content", "parts", "prompt", "filename")
_MAX_DEPTH = 8
# The fields of an event that hold the next piece of the answer
_PIECE_KEYS = ("delta", "content", "response", "text")
# How the last event of a stream is marked
_LAST_TYPES = (".done", ".completed", "stream-end")
_TAKES_UPLOADS = ("transcribe", "generate_image")
_PLAIN_ANSWERS = ("generate_speech", "transcribe")  # audio, and a transcript as text or subtitles


@dataclass(eq=False, kw_only=True)
class Endpoint(Protocol):
    """Reads an API whose request is one input, and whose response is billed by what it counts."""

    name: str = ""
    operation: str = ""
    endings: tuple[str, ...]  # of its paths
    pattern: str = ""  # a regular expression that a path must match as well
    # A request has one of these fields, and that is its message. With none, the whole body is.
    inputs: tuple[str, ...]
    answers: tuple[str, ...] = ()  # dotted paths to the answer in a response
    # Many services have a path such as /embed or /ocr. A request that names no model is for those.
    needs_model: bool = True
    default_model: str | None = None  # a name under which to show the call, and to give it a price
    streams_lines: bool = False  # a stream is lines of JSON

    def __post_init__(self) -> None:
        self.response_builder = lambda: _ResponseBuilder(self)

    def read_request(self, path: str, body: bytes) -> Request | None:
        if path and not re.search(self.pattern, path):
            return None
        if not body and self.operation in _TAKES_UPLOADS:  # which only its client could read
            return Request(self, body)
        if forms.is_form(body):
            body = forms.as_json(body)
        fields = lenient_json.decode_as(_TOP_LEVEL, body) or {}
        model = name(_decoded(fields, "model")) or _model_in(path) or self.default_model
        message = lenient_json.first_filled(fields, self.inputs)
        if fields and not self.inputs:
            message = Raw(body)
        if not message or (path and self.needs_model and not model):
            return None
        # All inputs are one message, because they can be thousands of token ids.
        return Request(self, body, model, stream=_streams(path, fields), messages=[message])

    def read_message(self, message: Any) -> Message:
        return Message("user", "\n".join(_texts_in(message)))

    def framing_for(self, start: bytes) -> Framing | None:
        # One byte does not tell here, since audio or a transcript may start with any.
        if self.operation in _PLAIN_ANSWERS and not start.startswith(_SSE_STARTS):
            return None
        if self.streams_lines and _JSON_LINE.match(start):
            return JsonLines()
        return super().framing_for(start)

    def add_request_charges(self, request: Request, response: Response) -> None:
        if not response.charges or self.operation not in ("generate_speech", "ocr"):
            return
        units = response.charges[0].units
        if self.operation == "generate_speech":
            units["input_characters"] = len(text(lenient_json.decode(request.messages[0])))
            response.usage = response.usage or Usage(0, 0)
        elif "input_document_pages" in units and _asks_for_annotations(request):
            units["input_annotated_document_pages"] = units["input_document_pages"]


def _decoded(fields: dict[str, Raw], key: str) -> Any:
    if key not in fields:
        return None
    return lenient_json.decode(fields[key])


def _model_in(path: str) -> str | None:
    """Return the model that a path of Google's, Bedrock's or Azure's names."""
    at_google = _GOOGLE_MODEL.search(path)
    if at_google:
        return at_google[1]
    if "/model/" in path:
        return bedrock_model(path)
    return azure_deployment(path)


def _streams(path: str, fields: dict[str, Raw]) -> bool:
    if path.endswith(("-stream", ":streamRawPredict")):
        return True
    if _decoded(fields, "stream_format") == "sse":
        return True
    if path.endswith("/api/generate") and "stream" not in fields:  # Ollama's default
        return True
    return _decoded(fields, "stream") in (True, "true")  # a form has only text


def _asks_for_annotations(request: Request) -> bool:
    fields = lenient_json.decode_as(_TOP_LEVEL, request.body) or {}
    return any(_decoded(fields, key) for key in fields if key.endswith("_annotation_format"))


def _texts_in(value: Any, depth: int = 0) -> list[str]:
    """Return the texts in an input, which may be a string, a list or nested parts."""
    if type(value) is str:
        return [value]
    children = []
    if type(value) is list:
        children = value
    elif type(value) is dict:
        children = [value[key] for key in _TEXT_KEYS if key in value]
    texts = []
    for child in children:
        if depth < _MAX_DEPTH and type(child) in (str, list, dict):
            texts += _texts_in(child, depth + 1)
    return texts


class _ResponseBuilder(ResponseBuilder):
    """Builds a response from a document, or from a stream whose last event has the usage."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._wanted = _RESPONSE_FIELDS | {path.partition(".")[0] for path in endpoint.answers}
        self._fields: Object = {}
        self._pieces: list[str] = []

    def read_body(self, body: bytes) -> bool:
        fields = lenient_json.decode_as(_TOP_LEVEL, body)
        operation = self._endpoint.operation
        if fields is not None:
            self.document({key: _decoded(fields, key) for key in self._wanted & fields.keys()})
        elif operation not in _PLAIN_ANSWERS:
            return False
        elif operation == "transcribe":
            self.document({"text": body.decode(errors="replace")})
        self.finished = True
        return True

    def document(self, document: Object) -> None:
        self._fields |= {key: document[key] for key in self._wanted if document.get(key)}

    def read_event(self, event: Object) -> None:
        self.has_token = True
        event_type = text(event.get("type") or event.get("event_type"))
        is_last = event_type.endswith(_LAST_TYPES) or event.get("done") is True
        if not event_type.endswith(_LAST_TYPES):
            self._pieces.append(text(lenient_json.first_filled(event, _PIECE_KEYS)))
        self.document(event)
        self.finished = self.finished or is_last

    def end_of_body(self) -> None:
        # Nothing marks the last of an unknown model's events. A lone line is a whole response.
        self.finished = True

    def result(self) -> Response:
        response = self.response
        fields = self._fields
        response.id = name(fields.get("id"))
        models = [fields.get("model"), *usage.values_at(fields, "outputs.model")]
        response.model = next(filter(name, models), None)
        response.error = lenient_json.error(fields.get("error"))
        response.text = "".join(self._pieces) or self._answer()
        if self.finished and not response.error:
            usage.read_usage(response, fields, self._endpoint.operation)
        return response

    def _answer(self) -> str:
        for path in self._endpoint.answers:
            values = usage.values_at(self._fields, path)
            if values:
                return "\n".join(_as_text(value) for value in values)
        return ""


def _as_text(answer: Any) -> str:
    return lenient_json.joined_text(answer) or lenient_json.arguments(answer)
