"""Bytes to typed requests and responses. Pure: no I/O, no clock and no settings."""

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
_ENDINGS = tuple(ending for endings in _PATH_ENDINGS.values() for ending in endings)

BY_NAME = {protocol.name: protocol for protocol in (*_PATH_ENDINGS, GENAI)}


def for_path(path: str) -> Protocol | None:
    """The protocol of a POST to this URL path."""
    if not path.endswith(_ENDINGS):
        return None
    return next(protocol for protocol, endings in _PATH_ENDINGS.items() if path.endswith(endings))
