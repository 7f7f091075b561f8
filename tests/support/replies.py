"""What a scripted model says, written out in each wire protocol."""

import base64
import json
import struct
import zlib
from dataclasses import dataclass, field


@dataclass
class Reply:
    text: str = "ok"
    tools: list = field(default_factory=list)  # (id, name, arguments)
    reasoning: str = ""
    input: int = 100  # all input, cached or not
    output: int = 20
    cached: int = 0
    written: int = 0
    thoughts: int = 0
    model: str | None = None  # by default the requested one
    id: str = "reply-1"
    usage: dict = field(default_factory=dict)  # more fields for the usage object
    extra: dict = field(default_factory=dict)  # more fields for the response

    def pieces(self):
        return [self.text[i : i + 4] for i in range(0, len(self.text), 4)]


def event(data, named=False):
    head = f"event: {data['type']}\n" if named else ""
    return f"{head}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def halves(arguments):
    text = json.dumps(arguments)
    return text[: len(text) // 2], text[len(text) // 2 :]


def openai_chat(reply, request):
    head = {"id": reply.id, "created": 1, "model": reply.model or request["model"], **reply.extra}
    usage = {
        "prompt_tokens": reply.input,
        "completion_tokens": reply.output,
        "total_tokens": reply.input + reply.output,
        "prompt_tokens_details": {
            "cached_tokens": reply.cached,
            "cache_write_tokens": reply.written,
        },
        "completion_tokens_details": {"reasoning_tokens": reply.thoughts},
        **reply.usage,
    }
    finish = "tool_calls" if reply.tools else "stop"
    if not request.get("stream"):
        message = {"role": "assistant", "content": reply.text or None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tools:
            message["tool_calls"] = [
                {
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for id, name, arguments in reply.tools
            ]
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}

    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": reply.reasoning}] if reply.reasoning else []
    deltas += [{"content": piece} for piece in reply.pieces()]
    for index, (id, name, arguments) in enumerate(reply.tools):
        first, second = halves(arguments)
        function = {"name": name, "arguments": first}
        deltas.append(
            {"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]}
        )
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas
    ]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    if request.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    return [
        *(event({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks),
        b"data: [DONE]\n\n",
    ]


def openai_responses(reply, request):
    items, deltas = [], []
    if reply.reasoning:
        items.append(
            {
                "type": "reasoning",
                "id": "rs",
                "summary": [{"type": "summary_text", "text": reply.reasoning}],
            }
        )
        deltas.append([("reasoning_summary_text", reply.reasoning)])
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        items.append(
            {
                "type": "message",
                "id": "msg",
                "role": "assistant",
                "status": "completed",
                "content": content,
            }
        )
        deltas.append([("output_text", piece) for piece in reply.pieces()])
    for id, name, arguments in reply.tools:
        call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
        items.append({**call, "arguments": json.dumps(arguments)})
        deltas.append([("function_call_arguments", piece) for piece in halves(arguments)])
    usage = {
        "input_tokens": reply.input,
        "output_tokens": reply.output,
        "total_tokens": reply.input + reply.output,
        "input_tokens_details": {
            "cached_tokens": reply.cached,
            "cache_write_tokens": reply.written,
        },
        "output_tokens_details": {"reasoning_tokens": reply.thoughts},
        **reply.usage,
    }
    head = {
        "id": reply.id,
        "object": "response",
        "created_at": 1,
        "model": reply.model or request["model"],
    }
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    whole = {**head, "status": "completed", "output": items, "usage": usage, **reply.extra}
    if not request.get("stream"):
        return whole

    events = [
        {"type": "response.created", "response": {**head, "status": "in_progress", "output": []}}
    ]
    for index, (item, pieces) in enumerate(zip(items, deltas, strict=True)):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0, "summary_index": 0}
        empty = {
            key: type(value)() if key in ("content", "summary", "arguments") else value
            for key, value in item.items()
        }
        events.append({"type": "response.output_item.added", "output_index": index, "item": empty})
        if item["type"] == "message":
            events.append(
                {
                    "type": "response.content_part.added",
                    **at,
                    "part": {**item["content"][0], "text": ""},
                }
            )
        events += [
            {"type": f"response.{kind}.delta", **at, "delta": piece, "logprobs": []}
            for kind, piece in pieces
        ]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": whole})
    return [event({**data, "sequence_number": n}, named=True) for n, data in enumerate(events)]


def anthropic_messages(reply, request):
    blocks = []  # (whole, as it starts, deltas)
    if reply.reasoning:
        block = {"type": "thinking", "thinking": reply.reasoning, "signature": "s"}
        blocks.append(
            (block, {"thinking": ""}, [{"type": "thinking_delta", "thinking": reply.reasoning}])
        )
    if reply.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in reply.pieces()]
        blocks.append(({"type": "text", "text": reply.text}, {"text": ""}, deltas))
    for id, name, arguments in reply.tools:
        deltas = [
            {"type": "input_json_delta", "partial_json": piece} for piece in halves(arguments)
        ]
        blocks.append(
            (
                {"type": "tool_use", "id": id, "name": name, "input": arguments},
                {"input": {}},
                deltas,
            )
        )
    usage = {
        "input_tokens": reply.input - reply.cached - reply.written,
        "output_tokens": reply.output,
        "cache_read_input_tokens": reply.cached,
        "cache_creation_input_tokens": reply.written,
        "output_tokens_details": {"thinking_tokens": reply.thoughts},
        **reply.usage,
    }
    head = {
        "id": reply.id,
        "type": "message",
        "role": "assistant",
        "model": reply.model or request["model"],
    }
    stop = {"stop_reason": "tool_use" if reply.tools else "end_turn", **reply.extra}
    if not request.get("stream"):
        return {**head, "content": [block for block, _, _ in blocks], "usage": usage, **stop}

    last = {
        key: usage.pop(key)
        for key in ("output_tokens", "output_tokens_details", "iterations")
        if key in usage
    }
    events = [
        {
            "type": "message_start",
            "message": {**head, "content": [], "usage": {**usage, "output_tokens": 1}},
        }
    ]
    for index, (block, start, deltas) in enumerate(blocks):
        events.append(
            {"type": "content_block_start", "index": index, "content_block": block | start}
        )
        events += [
            {"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas
        ]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": last}, {"type": "message_stop"}]
    return [event(data, named=True) for data in events]


def gemini(reply, request):
    parts = [{"text": reply.reasoning, "thought": True}] if reply.reasoning else []
    parts += [{"text": piece} for piece in reply.pieces()]
    parts += [
        {"functionCall": {"name": n, "args": a, **({"id": id} if id else {})}}
        for id, n, a in reply.tools
    ]
    usage = {
        "promptTokenCount": reply.input,
        "cachedContentTokenCount": reply.cached,
        "candidatesTokenCount": reply.output - reply.thoughts,
        "thoughtsTokenCount": reply.thoughts,
        **reply.usage,
    }

    def chunk(parts, usage, **fields):
        candidate = {"content": {"role": "model", "parts": parts}, **fields}
        return {
            "candidates": [candidate],
            "usageMetadata": usage,
            "modelVersion": reply.model or request["model"],
        }

    if not request.get("stream"):
        return chunk(parts, usage, finishReason="STOP", **reply.extra)
    so_far = {"promptTokenCount": reply.input, "candidatesTokenCount": 1}
    chunks = [chunk([part], so_far) for part in parts[:-1]] + [
        chunk(parts[-1:], usage, finishReason="STOP")
    ]
    return list(map(event, chunks))


def aws_frame(kind, payload, header=":event-type"):
    fields = {
        header: kind,
        ":message-type": header[1:].removesuffix("-type"),
        ":content-type": "application/json",
    }
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode()
        for k, v in fields.items()
    )
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def bedrock_converse(reply, request):
    blocks = []  # (whole, as it starts, deltas)
    if reply.reasoning:
        thought = {"text": reply.reasoning}
        blocks.append(
            (
                {"reasoningContent": {"reasoningText": thought}},
                None,
                [{"reasoningContent": thought}],
            )
        )
    if reply.text:
        blocks.append(({"text": reply.text}, None, [{"text": piece} for piece in reply.pieces()]))
    for id, name, arguments in reply.tools:
        use, deltas = (
            {"toolUseId": id, "name": name},
            [{"toolUse": {"input": piece}} for piece in halves(arguments)],
        )
        blocks.append(({"toolUse": {**use, "input": arguments}}, {"toolUse": use}, deltas))
    usage = {
        "inputTokens": reply.input - reply.cached - reply.written,
        "outputTokens": reply.output,
        "cacheReadInputTokens": reply.cached,
        "cacheWriteInputTokens": reply.written,
        **reply.usage,
    }
    stop = {"stopReason": "tool_use" if reply.tools else "end_turn"}
    if not request.get("stream"):
        message = {"role": "assistant", "content": [block for block, _, _ in blocks]}
        return {"output": {"message": message}, "usage": usage, **stop, **reply.extra}
    events = [("messageStart", {"role": "assistant"})]
    for index, (_, start, deltas) in enumerate(blocks):
        events += (
            [("contentBlockStart", {"contentBlockIndex": index, "start": start})] if start else []
        )
        events += [
            ("contentBlockDelta", {"contentBlockIndex": index, "delta": delta}) for delta in deltas
        ]
    return [
        aws_frame(*pair)
        for pair in [*events, ("messageStop", stop), ("metadata", {"usage": usage})]
    ]


def anthropic_on_bedrock(reply, request):
    body = anthropic_messages(reply, request)
    if isinstance(body, dict):
        return body
    return [
        aws_frame("chunk", {"bytes": base64.b64encode(e.partition(b"data: ")[2].strip()).decode()})
        for e in body
    ]


def ollama_chat(reply, request):
    calls = [
        {"function": {"name": name, "arguments": arguments}} for _, name, arguments in reply.tools
    ]
    last = {
        "done": True,
        "done_reason": "stop",
        "prompt_eval_count": reply.input,
        "eval_count": reply.output,
    }

    def line(message, fields):
        return {
            "model": reply.model or request["model"],
            "message": {"role": "assistant", **message},
            **fields,
        }

    if not request.get("stream"):
        return line({"content": reply.text, "thinking": reply.reasoning, "tool_calls": calls}, last)
    pieces = [
        {"thinking": reply.reasoning},
        *({"content": piece} for piece in reply.pieces()),
        {"tool_calls": calls},
    ]
    lines = [*(line(piece, {"done": False}) for piece in pieces), line({"content": ""}, last)]
    return [json.dumps(fields).encode() + b"\n" for fields in lines]


def openai_embeddings(reply, request):
    usage = {"prompt_tokens": reply.input, "total_tokens": reply.input}
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    return {"object": "list", "model": request["model"], "data": data, "usage": usage}


WRITERS = {
    ("/chat/completions",): openai_chat,
    ("/responses",): openai_responses,
    ("/messages", ":rawPredict", ":streamRawPredict"): anthropic_messages,
    ("/invoke", "/invoke-with-response-stream"): anthropic_on_bedrock,
    (":generateContent", ":streamGenerateContent"): gemini,
    ("/converse", "/converse-stream"): bedrock_converse,
    ("/api/chat",): ollama_chat,
    ("/embeddings",): openai_embeddings,
}


def write(reply, path, request):
    """Return (content type, chunks)."""
    in_path = {
        "model": path.rpartition("/")[2].partition(":")[0],
        "stream": ":stream" in path or path.endswith("-stream"),
    }
    body = next(writer for endings, writer in WRITERS.items() if path.endswith(endings))(
        reply, in_path | request
    )
    if isinstance(body, dict):
        return "application/json", [json.dumps(body).encode()]
    forms = {b"\0": "application/vnd.amazon.eventstream", b"{": "application/x-ndjson"}
    return forms.get(body[0][:1], "text/event-stream"), body
