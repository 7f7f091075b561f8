"""OpenAI's older Completions: Chat Completions, with text in place of messages."""

from typing import Any

from otel_agent.protocols.interface import RequestFields
from otel_agent.protocols.lenient_json import Object, name, objects
from otel_agent.protocols.openai_chat import ChatFold, OpenAIChat, azure_deployment
from otel_agent.protocols.types import Message, Request


class _Fold(ChatFold):
    def document(self, document: Object) -> None:
        super().document(_as_chat(document, "message"))

    def event(self, event: Object) -> None:
        super().event(_as_chat(event, "delta"))


def _as_chat(document: Object, field: str) -> Object:
    choices = [
        one | {field: {"content": one.get("text")}} for one in objects(document.get("choices"))
    ]
    return document | {"choices": choices}


class OpenAICompletions(OpenAIChat):
    name = "openai-completions"
    operation = "text_completion"
    fold = _Fold

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = RequestFields.of(body)
        model = name(fields.model) or azure_deployment(path)
        return (
            Request(self, body, model, fields.stream is True, [fields.prompt])
            if model and fields.prompt
            else None
        )

    def read_message(self, message: Any) -> Message:
        prompts = message if type(message) is list else [message]
        return Message("user", "\n".join(prompt for prompt in prompts if type(prompt) is str))
