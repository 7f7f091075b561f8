"""What a scripted model says, written out in each wire protocol.

Each writer takes a `Reply` and the decoded request body. It returns the response as a dict, or as a
list of chunks if a stream was asked for.
"""

import base64
import json
import struct
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class Reply:
    """What the model is to say, and the tokens that it is to report."""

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
        """Split the text into the pieces that a stream sends."""
        return [self.text[i : i + 4] for i in range(0, len(self.text), 4)]


class _Block(NamedTuple):
    """A block of content, in the forms that a whole response and a stream have of it."""

    whole: dict
    start: dict | None
    deltas: list


def event(data, named=False):
    """Write one server-sent event. With `named`, its type is also its name."""
    head = f"event: {data['type']}\n" if named else ""
    return f"{head}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def halves(arguments):
    """Split the JSON of a tool's arguments into the two pieces that a stream sends."""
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
        choice = {"index": 0, "message": _openai_message(reply), "finish_reason": finish}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}

    chunks = []
    for delta in _openai_deltas(reply):
        chunks.append({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    if request.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [event({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    return [*events, b"data: [DONE]\n\n"]


def _openai_message(reply):
    message = {"role": "assistant", "content": reply.text or None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    for id, name, arguments in reply.tools:
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    return message


def _openai_deltas(reply):
    deltas = [{"role": "assistant", "content": ""}]
    if reply.reasoning:
        deltas.append({"reasoning_content": reply.reasoning})
    deltas += [{"content": piece} for piece in reply.pieces()]
    for index, (id, name, arguments) in enumerate(reply.tools):
        first, second = halves(arguments)
        function = {"name": name, "arguments": first}
        deltas.append(
            {"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]}
        )
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    return deltas


def _responses_blocks(reply):
    """Return the items of a reply in OpenAI's Responses API. A delta is (kind, text)."""
    blocks = []
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        item = {"type": "reasoning", "id": "rs", "summary": summary}
        deltas = [("reasoning_summary_text", reply.reasoning)]
        blocks.append(_Block(item, start={"summary": []}, deltas=deltas))
    if reply.text:
        item = {
            "type": "message",
            "id": "msg",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": reply.text, "annotations": []}],
        }
        deltas = [("output_text", piece) for piece in reply.pieces()]
        blocks.append(_Block(item, start={"content": []}, deltas=deltas))
    for id, name, arguments in reply.tools:
        item = {
            "type": "function_call",
            "id": f"fc_{id}",
            "call_id": id,
            "name": name,
            "arguments": json.dumps(arguments),
        }
        deltas = [("function_call_arguments", piece) for piece in halves(arguments)]
        blocks.append(_Block(item, start={"arguments": ""}, deltas=deltas))
    return blocks


def _responses_events(index, block):
    """Return the events that stream one item."""
    item = block.whole
    empty = item | block.start
    at = {"output_index": index, "item_id": item["id"], "content_index": 0, "summary_index": 0}
    events = [{"type": "response.output_item.added", "output_index": index, "item": empty}]
    if item["type"] == "message":
        part = {**item["content"][0], "text": ""}
        events.append({"type": "response.content_part.added", **at, "part": part})
    for kind, piece in block.deltas:
        events.append({"type": f"response.{kind}.delta", **at, "delta": piece, "logprobs": []})
    events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    return events


def openai_responses(reply, request):
    blocks = _responses_blocks(reply)
    items = [block.whole for block in blocks]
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
    for index, block in enumerate(blocks):
        events += _responses_events(index, block)
    events.append({"type": "response.completed", "response": whole})
    return [event({**data, "sequence_number": n}, named=True) for n, data in enumerate(events)]


def _anthropic_blocks(reply):
    blocks = []
    if reply.reasoning:
        whole = {"type": "thinking", "thinking": reply.reasoning, "signature": "s"}
        deltas = [{"type": "thinking_delta", "thinking": reply.reasoning}]
        blocks.append(_Block(whole, start={"thinking": ""}, deltas=deltas))
    if reply.text:
        whole = {"type": "text", "text": reply.text}
        deltas = [{"type": "text_delta", "text": piece} for piece in reply.pieces()]
        blocks.append(_Block(whole, start={"text": ""}, deltas=deltas))
    for id, name, arguments in reply.tools:
        whole = {"type": "tool_use", "id": id, "name": name, "input": arguments}
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
        blocks.append(_Block(whole, start={"input": {}}, deltas=deltas))
    return blocks


def anthropic_messages(reply, request):
    blocks = _anthropic_blocks(reply)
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
        return {**head, "content": [block.whole for block in blocks], "usage": usage, **stop}

    # A stream reports these at its end, and the rest of the usage at its start.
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
    parts = []
    if reply.reasoning:
        parts.append({"text": reply.reasoning, "thought": True})
    parts += [{"text": piece} for piece in reply.pieces()]
    for id, name, arguments in reply.tools:
        call = {"name": name, "args": arguments}
        if id:
            call["id"] = id
        parts.append({"functionCall": call})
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
    chunks = [chunk([part], so_far) for part in parts[:-1]]
    chunks.append(chunk(parts[-1:], usage, finishReason="STOP"))
    return list(map(event, chunks))


def _aws_header(name, value):
    string_type = 7
    named = struct.pack(">B", len(name)) + name.encode()
    return named + struct.pack(">BH", string_type, len(value)) + value.encode()


def aws_frame(kind, payload, header=":event-type"):
    """Write one frame of AWS's binary event stream."""
    fields = {
        header: kind,
        ":message-type": header[1:].removesuffix("-type"),
        ":content-type": "application/json",
    }
    headers = b"".join(_aws_header(name, value) for name, value in fields.items())
    body = json.dumps(payload).encode()
    overhead = 16  # two lengths and two checksums
    prelude = struct.pack(">II", overhead + len(headers) + len(body), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def _bedrock_blocks(reply):
    blocks = []
    if reply.reasoning:
        thought = {"text": reply.reasoning}
        whole = {"reasoningContent": {"reasoningText": thought}}
        blocks.append(_Block(whole, start=None, deltas=[{"reasoningContent": thought}]))
    if reply.text:
        deltas = [{"text": piece} for piece in reply.pieces()]
        blocks.append(_Block({"text": reply.text}, start=None, deltas=deltas))
    for id, name, arguments in reply.tools:
        use = {"toolUseId": id, "name": name}
        whole = {"toolUse": {**use, "input": arguments}}
        deltas = [{"toolUse": {"input": piece}} for piece in halves(arguments)]
        blocks.append(_Block(whole, start={"toolUse": use}, deltas=deltas))
    return blocks


def bedrock_converse(reply, request):
    blocks = _bedrock_blocks(reply)
    usage = {
        "inputTokens": reply.input - reply.cached - reply.written,
        "outputTokens": reply.output,
        "cacheReadInputTokens": reply.cached,
        "cacheWriteInputTokens": reply.written,
        **reply.usage,
    }
    stop = {"stopReason": "tool_use" if reply.tools else "end_turn"}
    if not request.get("stream"):
        message = {"role": "assistant", "content": [block.whole for block in blocks]}
        return {"output": {"message": message}, "usage": usage, **stop, **reply.extra}
    events = [("messageStart", {"role": "assistant"})]
    for index, block in enumerate(blocks):
        if block.start:
            events.append(("contentBlockStart", {"contentBlockIndex": index, "start": block.start}))
        for delta in block.deltas:
            events.append(("contentBlockDelta", {"contentBlockIndex": index, "delta": delta}))
    events += [("messageStop", stop), ("metadata", {"usage": usage})]
    return [aws_frame(kind, payload) for kind, payload in events]


def anthropic_on_bedrock(reply, request):
    body = anthropic_messages(reply, request)
    if isinstance(body, dict):
        return body
    frames = []
    for sent_event in body:
        data = sent_event.partition(b"data: ")[2].strip()
        frames.append(aws_frame("chunk", {"bytes": base64.b64encode(data).decode()}))
    return frames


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
    lines = [line(piece, {"done": False}) for piece in pieces]
    lines.append(line({"content": ""}, last))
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
    """Write a reply in the protocol of a URL's path. Return its content type and its chunks."""
    # Gemini and Bedrock have these in the path, and not in the request body.
    in_path = {
        "model": path.rpartition("/")[2].partition(":")[0],
        "stream": ":stream" in path or path.endswith("-stream"),
    }
    writer = next(writer for endings, writer in WRITERS.items() if path.endswith(endings))
    body = writer(reply, in_path | request)
    if isinstance(body, dict):
        return "application/json", [json.dumps(body).encode()]
    if body[0].startswith(b"\0"):
        return "application/vnd.amazon.eventstream", body
    if body[0].startswith(b"{"):
        return "application/x-ndjson", body
    return "text/event-stream", body
