"""Exchanges in each protocol, written from the providers' references, in the form of recordings."""

import base64
import json

from support.replies import aws_frame

QUESTION = "Weather in Tromsø?"
ANSWER = "Snow in Tromsø ☃"
CITY = '{"city":"Tromsø"}'
MESSAGES = [{"role": "user", "content": QUESTION}]
SSE = "text/event-stream"
_TOKEN_FIELDS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)


def events(*payloads, named=False):
    """Write server-sent events. With `named`, each has its payload's type as its name."""
    lines = []
    for payload in payloads:
        if named:
            lines.append(f"event: {payload['type']}\n")
        text = payload if isinstance(payload, str) else json.dumps(payload, ensure_ascii=False)
        lines.append(f"data: {text}\n\n")
    return "".join(lines)


def _as_recorded(body):
    """Return a response body as the text that a recording holds."""
    if isinstance(body, dict):
        return json.dumps(body, ensure_ascii=False)
    if isinstance(body, bytes):
        return base64.b64encode(body).decode()
    return body


def sample(
    path,
    request,
    body,
    models,
    tokens=None,
    *,
    text="",
    tool=None,
    status=200,
    kind=None,
    cost=None,
):
    """Return one exchange, with what we are expected to read from it.

    `models` are the requested one and the answering one. `tokens` are in the order of
    `_TOKEN_FIELDS`, where input includes cached tokens and output includes reasoning. `tool` is the
    id of a tool call, and `kind` is the content type of a stream.
    """
    request_model, response_model = models
    counts = tokens or [None] * len(_TOKEN_FIELDS)
    tool_calls = []
    if tool:
        tool_calls.append({"id": tool, "name": "weather"})
    return {
        "id": f"{path} {status} {kind}",
        "stream": bool(kind),
        "request": {"url": f"https://model.invalid{path}", "body": request},
        "response": {
            "status": status,
            "content_type": kind or "application/json",
            "base64": isinstance(body, bytes),
            "body": _as_recorded(body),
        },
        "expect": {
            "request_model": request_model,
            "response_model": response_model,
            **dict(zip(_TOKEN_FIELDS, counts, strict=True)),
            "text": text,
            "tool_calls": tool_calls,
            "error": status >= 400,
            "reported_cost_usd": cost,
        },
    }


def openai_chat():
    path = "/v1/chat/completions"
    request = {"model": "gpt-5", "messages": MESSAGES}
    head = {"id": "chatcmpl-1", "model": "gpt-5-2025-08-07"}
    models = ("gpt-5", "gpt-5-2025-08-07")
    usage = {"prompt_tokens": 1300, "completion_tokens": 80, "total_tokens": 1380}
    usage |= {
        "prompt_tokens_details": {"cached_tokens": 1152},
        "completion_tokens_details": {"reasoning_tokens": 64},
    }
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": ANSWER},
        "finish_reason": "stop",
    }
    yield sample(
        path,
        request,
        head | {"choices": [choice], "usage": usage},
        models,
        (1300, 80, 1152, 0, 64),
        text=ANSWER,
    )
    pieces = [
        {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ""}}
    ]
    pieces += [{"function": {"arguments": piece}} for piece in (CITY[:9], CITY[9:])]
    chunks = [
        {"choices": [{"index": 0, "delta": {"tool_calls": [{"index": 0, **piece}]}}]}
        for piece in pieces
    ]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}]
    chunks += [{"choices": [], "usage": usage | {"cost": 0.0042}}]
    stream = ": keep-alive\n\n" + events(*(head | chunk for chunk in chunks), "[DONE]")
    streamed = request | {"stream": True, "stream_options": {"include_usage": True}}
    yield sample(
        path,
        streamed,
        stream,
        models,
        (1300, 80, 1152, 0, 64),
        tool="call_1",
        kind=SSE,
        cost=0.0042,
    )
    yield sample(
        path,
        request,
        {"error": {"message": "Slow down", "type": "tokens"}},
        ("gpt-5", None),
        status=429,
    )


def openai_responses():
    path = "/v1/responses"
    request = {"model": "gpt-5", "input": QUESTION}
    models = ("gpt-5", "gpt-5-2025-08-07")
    usage = {"input_tokens": 2100, "output_tokens": 300, "total_tokens": 2400}
    usage |= {
        "input_tokens_details": {"cached_tokens": 2048},
        "output_tokens_details": {"reasoning_tokens": 256},
    }
    head = {"id": "resp_1", "object": "response", "model": models[1]}
    tokens = (2100, 300, 2048, 0, 256)
    call = {
        "type": "function_call",
        "id": "fc_1",
        "call_id": "call_1",
        "name": "weather",
        "arguments": CITY,
    }
    whole = head | {
        "status": "completed",
        "usage": usage,
        "output": [{"type": "reasoning", "summary": []}, call],
    }
    yield sample(path, request, whole, models, tokens, tool="call_1")
    said = {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "content": [{"type": "output_text", "text": ANSWER}],
    }
    stream = events(
        {"type": "response.created", "response": head | {"status": "in_progress", "output": []}},
        {"type": "response.output_text.delta", "output_index": 0, "delta": ANSWER},
        {"type": "response.completed", "response": whole | {"output": [said]}},
        named=True,
    )
    yield sample(path, request | {"stream": True}, stream, models, tokens, text=ANSWER, kind=SSE)
    yield sample(
        path,
        request,
        {"error": {"message": "No such model", "param": "model"}},
        ("gpt-5", None),
        status=404,
    )


def anthropic_messages():
    path = "/v1/messages"
    models = ("claude-haiku-4-5", "claude-haiku-4-5-20251001")
    request = {"model": models[0], "max_tokens": 99, "messages": MESSAGES}
    head = {"id": "msg_1", "model": models[1]}
    usage = {
        "input_tokens": 12,
        "cache_read_input_tokens": 4000,
        "cache_creation_input_tokens": 500,
    }
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    tokens = (4512, 41, 4000, 500, 0)
    whole = head | {
        "content": [{"type": "text", "text": ANSWER}],
        "usage": usage | {"output_tokens": 41},
    }
    yield sample(path, request, whole | {"stop_reason": "end_turn"}, models, tokens, text=ANSWER)
    stream = events(
        {
            "type": "message_start",
            "message": head | {"content": [], "usage": usage | {"output_tokens": 1}},
        },
        {"type": "ping"},
        {"type": "content_block_start", "index": 0, "content_block": use},
        {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "input_json_delta", "partial_json": CITY},
        },
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": {"output_tokens": 41},
        },
        {"type": "message_stop"},
        named=True,
    )
    yield sample(path, request | {"stream": True}, stream, models, tokens, tool="toolu_1", kind=SSE)
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    yield sample(path, request, error, (models[0], None), status=529)


def openai_embeddings():
    path = "/v1/embeddings"
    model = "text-embedding-3-small"
    request = {"model": model, "input": [QUESTION, ANSWER]}
    whole = {
        "model": model,
        "data": [{"embedding": [0.5, -0.25]}] * 2,
        "usage": {"prompt_tokens": 14, "total_tokens": 14},
    }
    yield sample(path, request, whole, (model, model), (14, 0, 0, 0, 0))
    yield sample(path, request, {"error": {"message": "Too long"}}, (model, None), status=400)


def openai_completions():
    model = "gpt-3.5-turbo-instruct"
    usage = {"prompt_tokens": 7, "completion_tokens": 6, "total_tokens": 13}
    request = {"model": model, "prompt": QUESTION}
    whole = {"model": model, "usage": usage}
    whole["choices"] = [{"index": 0, "text": ANSWER, "finish_reason": "stop"}]
    read = {"models": (model, model), "tokens": (7, 6, 0, 0, 0), "text": ANSWER}
    yield sample("/v1/completions", request, whole, **read)
    yield sample(
        "/v1/completions", request | {"stream": True}, events(whole, "[DONE]"), **read, kind=SSE
    )


def gemini():
    path = "/v1beta/models/gemini-2.5-flash"
    model = "gemini-2.5-flash"
    request = {"contents": [{"role": "user", "parts": [{"text": QUESTION}]}]}
    tokens = (1500, 130, 1024, 0, 100)
    usage = {"promptTokenCount": 1500, "cachedContentTokenCount": 1024, "candidatesTokenCount": 30}

    def chunk(part, usage, **more):
        return {
            "candidates": [{"content": {"parts": [part]}, **more}],
            "usageMetadata": usage,
            "modelVersion": model,
        }

    call = {"functionCall": {"id": "call_1", "name": "weather", "args": json.loads(CITY)}}
    whole = chunk(call, usage | {"thoughtsTokenCount": 100}, finishReason="STOP")
    yield sample(f"{path}:generateContent", request, whole, (model, model), tokens, tool="call_1")
    stream = events(
        chunk({"text": "Hm.", "thought": True}, {}),
        chunk({"text": ANSWER}, {"promptTokenCount": 1500}),
        whole,
    )
    read = {"text": ANSWER, "tool": "call_1", "kind": SSE}
    yield sample(f"{path}:streamGenerateContent", request, stream, (model, model), tokens, **read)
    error = {"error": {"code": 429, "message": "Quota exceeded", "status": "RESOURCE_EXHAUSTED"}}
    yield sample(f"{path}:generateContent", request, error, (model, None), status=429)


def bedrock_converse():
    path = "/model/us.amazon.nova-lite-v1%3A0"
    models = ("us.amazon.nova-lite-v1:0", None)
    request = {"messages": [{"role": "user", "content": [{"text": QUESTION}]}]}
    tokens = (1220, 25, 1000, 200, 0)
    usage = {
        "inputTokens": 20,
        "outputTokens": 25,
        "cacheReadInputTokens": 1000,
        "cacheWriteInputTokens": 200,
    }
    whole = {
        "output": {"message": {"content": [{"text": ANSWER}]}},
        "stopReason": "end_turn",
        "usage": usage,
    }
    yield sample(f"{path}/converse", request, whole, models, tokens, text=ANSWER)
    frames = {
        "contentBlockStart": {
            "contentBlockIndex": 0,
            "start": {"toolUse": {"toolUseId": "use_1", "name": "weather"}},
        },
        "contentBlockDelta": {"contentBlockIndex": 0, "delta": {"toolUse": {"input": CITY}}},
        "messageStop": {"stopReason": "tool_use"},
        "metadata": {"usage": usage},
    }
    stream = b"".join(aws_frame(*frame) for frame in frames.items())
    kind = "application/vnd.amazon.eventstream"
    yield sample(
        f"{path}/converse-stream", request, stream, models, tokens, tool="use_1", kind=kind
    )
    yield sample(f"{path}/converse", request, {"message": "Too many requests"}, models, status=429)


def ollama_chat():
    request = {"model": "llama3.2", "messages": MESSAGES}
    models = ("llama3.2", "llama3.2")
    said = {"model": "llama3.2", "message": {"role": "assistant", "content": ANSWER}, "done": False}
    last = {
        "model": "llama3.2",
        "done": True,
        "done_reason": "stop",
        "prompt_eval_count": 31,
        "eval_count": 9,
    }
    yield sample(
        "/api/chat", request | {"stream": False}, said | last, models, (31, 9, 0, 0, 0), text=ANSWER
    )
    lines = f"{json.dumps(said)}\n{json.dumps(last)}\n"
    yield sample(
        "/api/chat",
        request,
        lines,
        models,
        (31, 9, 0, 0, 0),
        text=ANSWER,
        kind="application/x-ndjson",
    )


def of(protocol):
    """Return the samples of a protocol, which the function of the same name yields."""
    return list(globals()[protocol.replace("-", "_")]())
