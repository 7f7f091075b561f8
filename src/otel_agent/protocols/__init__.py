"""Reads the bytes of each wire format into typed requests and responses.

This package is pure: it uses no I/O, no clock and no settings.
"""

import itertools
from collections.abc import Iterator

from otel_agent.protocols.anthropic_messages import AnthropicMessages
from otel_agent.protocols.bedrock_converse import BedrockConverse
from otel_agent.protocols.cohere_chat import CohereChat
from otel_agent.protocols.endpoints.table import ENDPOINTS
from otel_agent.protocols.gemini import Gemini
from otel_agent.protocols.gemini_interactions import GeminiInteractions
from otel_agent.protocols.genai import GENAI
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.ollama_chat import OllamaChat
from otel_agent.protocols.openai_chat import OpenAIChat
from otel_agent.protocols.openai_completions import OpenAICompletions
from otel_agent.protocols.openai_responses import OpenAIResponses
from otel_agent.protocols.types import Request

# The first that reads a request wins, so "/chat/completions" comes before "/completions".
_PATH_ENDINGS: dict[Protocol, tuple[str, ...]] = {
    OpenAIChat(): ("/chat/completions", "/agents/completions"),
    OpenAICompletions(): ("/completions",),
    OpenAIResponses(): ("/responses", "/responses/compact"),
    AnthropicMessages(): (
        "/messages",
        "/invoke",
        "/invoke-with-response-stream",
        ":rawPredict",
        ":streamRawPredict",
    ),
    Gemini(): (":generateContent", ":streamGenerateContent"),
    BedrockConverse(): ("/converse", "/converse-stream"),
    OllamaChat(): ("/api/chat",),
    GeminiInteractions(): ("/interactions",),
    CohereChat(): ("/v2/chat",),
    **{endpoint: endpoint.endings for endpoint in ENDPOINTS},
}
_ALL_PATH_ENDINGS = tuple(set(itertools.chain.from_iterable(_PATH_ENDINGS.values())))
_MISTRAL_CONVERSATION = "/v1/conversations/conv_"  # the only path that ends in an id

BY_NAME = {protocol.name: protocol for protocol in (*_PATH_ENDINGS, GENAI)}


def may_be_billed(path: str) -> bool:
    """Whether a POST to this URL path may be a model call. This is quick for other traffic."""
    return path.endswith(_ALL_PATH_ENDINGS) or _MISTRAL_CONVERSATION in path


def for_path(path: str) -> Protocol | None:
    """Return the first protocol that has this URL path, if any has."""
    return next(_protocols_with(path), None)


def read_request(path: str, body: bytes) -> Request | None:
    """Read a POST to this URL path. Return None if it is not a model call."""
    for protocol in _protocols_with(path):
        request = protocol.read_request(path, body)
        if request is not None:
            return request
    return None


def _protocols_with(path: str) -> Iterator[Protocol]:
    for protocol, endings in _PATH_ENDINGS.items():
        if path.endswith(endings):
            yield protocol
    if _MISTRAL_CONVERSATION in path:
        yield BY_NAME["mistral-conversations"]
