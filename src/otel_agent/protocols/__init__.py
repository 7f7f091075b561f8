"""Bytes to typed requests and responses. Pure: no I/O, no clock and no settings."""

from otel_agent.protocols.anthropic_messages import AnthropicMessages
from otel_agent.protocols.genai import GENAI
from otel_agent.protocols.openai_chat import OpenAIChat
from otel_agent.protocols.openai_responses import OpenAIResponses
from otel_agent.protocols.types import Protocol

_BY_ENDING: dict[str, Protocol] = {
    "/chat/completions": OpenAIChat(),
    "/responses": OpenAIResponses(),
    "/responses/compact": OpenAIResponses(),
    "/messages": AnthropicMessages(),
}
_ENDINGS = tuple(_BY_ENDING)

BY_NAME = {protocol.name: protocol for protocol in (*_BY_ENDING.values(), GENAI)}


def for_path(path: str) -> Protocol | None:
    """The protocol of a POST to this URL path."""
    if not path.endswith(_ENDINGS):
        return None
    return next(protocol for ending, protocol in _BY_ENDING.items() if path.endswith(ending))
