"""Exchanges in each protocol, written out by hand from the providers' references, in the form of the recordings."""

import base64
import json

from support.replies import aws_frame

QUESTION, ANSWER, CITY = "Weather in Tromsø?", "Snow in Tromsø ☃", '{"city":"Tromsø"}'
MESSAGES = [{"role": "user", "content": QUESTION}]
SSE = "text/event-stream"


def events(*payloads, named=False):
    heads = [f"event: {one['type']}\n" if named else "" for one in payloads]
    texts = [
        one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in payloads
    ]
    return "".join(f"{head}data: {text}\n\n" for head, text in zip(heads, texts, strict=True))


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
    """`tokens` are input with cached ones, output with reasoning, cache read, cache write and reasoning."""
    response = {
        "status": status,
        "content_type": kind or "application/json",
        "base64": isinstance(body, bytes),
    }
    response["body"] = json.dumps(body, ensure_ascii=False) if isinstance(body, dict) else body
    response["body"] = base64.b64encode(body).decode() if response["base64"] else response["body"]
    names = [
        f"{name}_tokens" for name in ("input", "output", "cache_read", "cache_write", "reasoning")
    ]
    expect = dict(
        zip(
            ("request_model", "response_model", *names),
            (*models, *(tokens or [None] * 5)),
            strict=True,
        )
    )
    expect |= {"text": text, "tool_calls": [{"id": tool, "name": "weather"}] if tool else []}
    expect |= {"error": status >= 400, "reported_cost_usd": cost}
    request = {"url": f"https://model.invalid{path}", "body": request}
    return {
        "id": f"{path} {status} {kind}",
        "stream": bool(kind),
        "request": request,
        "response": response,
        "expect": expect,
    }


def openai_chat():
    path, request = "/v1/chat/completions", {"model": "gpt-5", "messages": MESSAGES}
    head, models = {"id": "chatcmpl-1", "model": "gpt-5-2025-08-07"}, ("gpt-5", "gpt-5-2025-08-07")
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
    path, request, models = (
        "/v1/responses",
        {"model": "gpt-5", "input": QUESTION},
        ("gpt-5", "gpt-5-2025-08-07"),
    )
    usage = {"input_tokens": 2100, "output_tokens": 300, "total_tokens": 2400}
    usage |= {
        "input_tokens_details": {"cached_tokens": 2048},
        "output_tokens_details": {"reasoning_tokens": 256},
    }
    head, tokens = (
        {"id": "resp_1", "object": "response", "model": models[1]},
        (2100, 300, 2048, 0, 256),
    )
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
    path, models = "/v1/messages", ("claude-haiku-4-5", "claude-haiku-4-5-20251001")
    request, head = (
        {"model": models[0], "max_tokens": 99, "messages": MESSAGES},
        {"id": "msg_1", "model": models[1]},
    )
    usage = {
        "input_tokens": 12,
        "cache_read_input_tokens": 4000,
        "cache_creation_input_tokens": 500,
    }
    use, tokens = (
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}},
        (4512, 41, 4000, 500, 0),
    )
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
    path, model = "/v1/embeddings", "text-embedding-3-small"
    request = {"model": model, "input": [QUESTION, ANSWER]}
    whole = {
        "model": model,
        "data": [{"embedding": [0.5, -0.25]}] * 2,
        "usage": {"prompt_tokens": 14, "total_tokens": 14},
    }
    yield sample(path, request, whole, (model, model), (14, 0, 0, 0, 0))
    yield sample(path, request, {"error": {"message": "Too long"}}, (model, None), status=400)


def openai_completions():
    model, usage = (
        "gpt-3.5-turbo-instruct",
        {"prompt_tokens": 7, "completion_tokens": 6, "total_tokens": 13},
    )
    request, whole = {"model": model, "prompt": QUESTION}, {"model": model, "usage": usage}
    whole["choices"] = [{"index": 0, "text": ANSWER, "finish_reason": "stop"}]
    read = {"models": (model, model), "tokens": (7, 6, 0, 0, 0), "text": ANSWER}
    yield sample("/v1/completions", request, whole, **read)
    yield sample(
        "/v1/completions", request | {"stream": True}, events(whole, "[DONE]"), **read, kind=SSE
    )


def gemini():
    path, model = "/v1beta/models/gemini-2.5-flash", "gemini-2.5-flash"
    request, tokens = (
        {"contents": [{"role": "user", "parts": [{"text": QUESTION}]}]},
        (1500, 130, 1024, 0, 100),
    )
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
    path, models = "/model/us.amazon.nova-lite-v1%3A0", ("us.amazon.nova-lite-v1:0", None)
    request, tokens = (
        {"messages": [{"role": "user", "content": [{"text": QUESTION}]}]},
        (1220, 25, 1000, 200, 0),
    )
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
    stream, kind = (
        b"".join(aws_frame(*frame) for frame in frames.items()),
        "application/vnd.amazon.eventstream",
    )
    yield sample(
        f"{path}/converse-stream", request, stream, models, tokens, tool="use_1", kind=kind
    )
    yield sample(f"{path}/converse", request, {"message": "Too many requests"}, models, status=429)


def ollama_chat():
    request, models = {"model": "llama3.2", "messages": MESSAGES}, ("llama3.2", "llama3.2")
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
    return list(globals()[protocol.replace("-", "_")]())
