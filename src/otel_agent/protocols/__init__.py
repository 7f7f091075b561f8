"""Reads the bytes of each wire format into typed requests and responses.

This package is pure: it uses no I/O, no clock and no settings.
"""

import itertools

from otel_agent.protocols.anthropic_messages import AnthropicMessages
from otel_agent.protocols.bedrock_converse import BedrockConverse
from otel_agent.protocols.gemini import Gemini
from otel_agent.protocols.genai import GENAI
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.ollama_chat import OllamaChat
from otel_agent.protocols.openai_chat import OpenAIChat
from otel_agent.protocols.openai_completions import OpenAICompletions
from otel_agent.protocols.openai_embeddings import OpenAIEmbeddings
from otel_agent.protocols.openai_responses import OpenAIResponses

# The first match wins, so "/chat/completions" comes before "/completions".
_PATH_ENDINGS: dict[Protocol, tuple[str, ...]] = {
    OpenAIChat(): ("/chat/completions",),
    OpenAICompletions(): ("/completions",),
    OpenAIResponses(): ("/responses", "/responses/compact"),
    AnthropicMessages(): (
        "/messages",
        "/invoke",
        "/invoke-with-response-stream",
        ":rawPredict",
        ":streamRawPredict",
    ),
    OpenAIEmbeddings(): ("/embeddings",),
    Gemini(): (":generateContent", ":streamGenerateContent"),
    BedrockConverse(): ("/converse", "/converse-stream"),
    OllamaChat(): ("/api/chat",),
}
_ALL_PATH_ENDINGS = tuple(itertools.chain.from_iterable(_PATH_ENDINGS.values()))

BY_NAME = {protocol.name: protocol for protocol in (*_PATH_ENDINGS, GENAI)}


def for_path(path: str) -> Protocol | None:
    """Return the protocol of a POST to this URL path, or None if it is not a model call."""
    if not path.endswith(_ALL_PATH_ENDINGS):  # one quick check for the program's other traffic
        return None
    for protocol, endings in _PATH_ENDINGS.items():
        if path.endswith(endings):
            return protocol
    return None
