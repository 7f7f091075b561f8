"""Reads OpenAI's Embeddings API."""

from typing import Any

import msgspec

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import Protocol, RequestFields, ResponseBuilder
from otel_agent.protocols.lenient_json import Object, name, obj
from otel_agent.protocols.openai_chat import azure_deployment
from otel_agent.protocols.openai_completions import read_prompts
from otel_agent.protocols.openai_usage import read_usage
from otel_agent.protocols.types import Message, Request


class _WithoutVectors(msgspec.Struct):
    """Holds the fields of a response that we need. Decoding into it skips the vectors."""

    id: Any = None
    model: Any = None
    usage: Any = None
    error: Any = None


_WITHOUT_VECTORS = msgspec.json.Decoder(_WithoutVectors)


class _ResponseBuilder(ResponseBuilder):
    """Builds a response that has usage, but no text."""

    def read_body(self, body: bytes) -> bool:
        fields = lenient_json.decode_as(_WITHOUT_VECTORS, body)
        if fields is not None:
            self.document(msgspec.structs.asdict(fields))
            self.finished = True
        return self.finished

    def document(self, document: Object) -> None:
        response = self.response
        response.id = name(document.get("id"))
        response.model = name(document.get("model"))
        response.error = lenient_json.error(document.get("error"))
        usage = obj(document.get("usage"))
        tokens = usage.get("prompt_tokens")
        if not tokens and usage.get("total_tokens"):  # some servers give only the total
            tokens = usage["total_tokens"]
        counts = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        read_usage(response, usage | counts)


class OpenAIEmbeddings(Protocol):
    """Reads calls to `/embeddings`."""

    name = "openai-embeddings"
    operation = "embeddings"
    response_builder = _ResponseBuilder

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = RequestFields.of(body)
        model = name(fields.model) or azure_deployment(path)
        if not model or not fields.input:
            return None
        # All inputs are one message, because they can be thousands of token ids.
        return Request(self, body, model, messages=[fields.input])

    def read_message(self, message: Any) -> Message:
        return read_prompts(message)
