"""Streams whose later events report a zero for what an earlier one counted."""

import json

import pytest

from otel_agent.protocols import BY_NAME
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Usage


def usage_of(protocol, *events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return read_response(BY_NAME[protocol], body.encode()).usage


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ({"input_tokens": 0, "cache_read_input_tokens": 0}, Usage(1500, 9, cache_read=500)),
        ({"input_tokens": 1000, "cache_read_input_tokens": 0}, Usage(1500, 9, cache_read=500)),
        # These tokens have turned out to be cached.
        ({"input_tokens": 0, "cache_read_input_tokens": 1500}, Usage(1500, 9, cache_read=1500)),
    ],
)
def test_anthropic(last, expected):
    first = {"input_tokens": 1000, "cache_read_input_tokens": 500}
    start = {"type": "message_start", "message": {"usage": first}}
    delta = {"type": "message_delta", "usage": last | {"output_tokens": 9}}

    assert usage_of("anthropic-messages", start, delta, {"type": "message_stop"}) == expected


def test_chat_completions():
    def chunk(input_tokens, cached, output_tokens):
        usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}

    assert usage_of("openai-chat", chunk(900, 300, 9), chunk(0, 0, 0)) == Usage(900, 9, 300)


def test_gemini():
    first = {"usageMetadata": {"promptTokenCount": 900}}
    last = {
        "candidates": [{"finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 0, "candidatesTokenCount": 9},
    }

    assert usage_of("gemini", first, last) == Usage(900, 9)
