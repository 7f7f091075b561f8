"""Reads OpenAI's older Completions API: Chat Completions, with text in place of messages."""

from typing import Any

from otel_agent.protocols.interface import RequestFields
from otel_agent.protocols.lenient_json import Object, name, objects
from otel_agent.protocols.openai_chat import ChatResponseBuilder, OpenAIChat, azure_deployment
from otel_agent.protocols.types import Message, Request


def read_prompts(prompts: Any) -> Message:
    """Read a string or a list of strings as one user message. Token ids are left out."""
    if type(prompts) is not list:
        prompts = [prompts]
    return Message("user", "\n".join(prompt for prompt in prompts if type(prompt) is str))


def _as_chat(document: Object, field: str) -> Object:
    """Return the document with each choice's text under `field`, where a chat would have it."""
    choices = [
        choice | {field: {"content": choice.get("text")}}
        for choice in objects(document.get("choices"))
    ]
    return document | {"choices": choices}


class _ResponseBuilder(ChatResponseBuilder):
    """Builds a response by reading each document as that of a chat."""

    def document(self, document: Object) -> None:
        super().document(_as_chat(document, "message"))

    def read_event(self, event: Object) -> None:
        super().read_event(_as_chat(event, "delta"))


class OpenAICompletions(OpenAIChat):
    """Reads calls to `/completions`. The prompt counts as one user message."""

    name = "openai-completions"
    operation = "text_completion"
    response_builder = _ResponseBuilder

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = RequestFields.of(body)
        model = name(fields.model) or azure_deployment(path)
        if not model or not fields.prompt:
            return None
        return Request(self, body, model, stream=fields.stream is True, messages=[fields.prompt])

    def read_message(self, message: Any) -> Message:
        return read_prompts(message)
