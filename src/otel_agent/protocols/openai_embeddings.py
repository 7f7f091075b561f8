"""OpenAI Embeddings."""

from typing import Any

import msgspec

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import Fold, Protocol, RequestFields
from otel_agent.protocols.lenient_json import Object, name, obj
from otel_agent.protocols.openai_chat import azure_deployment
from otel_agent.protocols.openai_usage import read_usage
from otel_agent.protocols.types import Message, Request


class _WithoutVectors(msgspec.Struct):
    id: Any = None
    model: Any = None
    usage: Any = None
    error: Any = None


_WITHOUT_VECTORS = msgspec.json.Decoder(_WithoutVectors)


class _Fold(Fold):
    def whole(self, body: bytes) -> bool:
        if fields := lenient_json.decode_as(_WITHOUT_VECTORS, body):
            self.document(msgspec.structs.asdict(fields))
            self.finished = True
        return self.finished

    def document(self, document: Object) -> None:
        response, usage = self.response, obj(document.get("usage"))
        response.id, response.model = name(document.get("id")), name(document.get("model"))
        response.error = lenient_json.error(document.get("error"))
        tokens = (
            usage.get("prompt_tokens") or usage.get("total_tokens") or usage.get("prompt_tokens")
        )
        read_usage(
            response,
            usage | {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        )


class OpenAIEmbeddings(Protocol):
    name = "openai-embeddings"
    operation = "embeddings"
    fold = _Fold

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = RequestFields.of(body)
        model = name(fields.model) or azure_deployment(path)
        # One message, however many inputs: they can be thousands of token ids.
        return (
            Request(self, body, model, messages=[fields.input]) if model and fields.input else None
        )

    def read_message(self, message: Any) -> Message:
        inputs = message if type(message) is list else [message]
        return Message("user", "\n".join(item for item in inputs if type(item) is str))
