"""What a scripted model says, written out in each wire protocol."""

import json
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
        "prompt_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": reply.written},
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
                {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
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
        deltas.append({"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    if request.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    return [*(event({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks), b"data: [DONE]\n\n"]


def openai_responses(reply, request):
    items, deltas = [], []
    if reply.reasoning:
        items.append({"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": reply.reasoning}]})
        deltas.append([("reasoning_summary_text", reply.reasoning)])
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        items.append({"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": content})
        deltas.append([("output_text", piece) for piece in reply.pieces()])
    for id, name, arguments in reply.tools:
        call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
        items.append({**call, "arguments": json.dumps(arguments)})
        deltas.append([("function_call_arguments", piece) for piece in halves(arguments)])
    usage = {
        "input_tokens": reply.input,
        "output_tokens": reply.output,
        "total_tokens": reply.input + reply.output,
        "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": reply.written},
        "output_tokens_details": {"reasoning_tokens": reply.thoughts},
        **reply.usage,
    }
    head = {"id": reply.id, "object": "response", "created_at": 1, "model": reply.model or request["model"]}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    whole = {**head, "status": "completed", "output": items, "usage": usage, **reply.extra}
    if not request.get("stream"):
        return whole

    events = [{"type": "response.created", "response": {**head, "status": "in_progress", "output": []}}]
    for index, (item, pieces) in enumerate(zip(items, deltas, strict=True)):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0, "summary_index": 0}
        empty = {
            key: type(value)() if key in ("content", "summary", "arguments") else value for key, value in item.items()
        }
        events.append({"type": "response.output_item.added", "output_index": index, "item": empty})
        if item["type"] == "message":
            events.append({"type": "response.content_part.added", **at, "part": {**item["content"][0], "text": ""}})
        events += [{"type": f"response.{kind}.delta", **at, "delta": piece, "logprobs": []} for kind, piece in pieces]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": whole})
    return [event({**data, "sequence_number": n}, named=True) for n, data in enumerate(events)]


def anthropic_messages(reply, request):
    blocks = []  # (whole, as it starts, deltas)
    if reply.reasoning:
        block = {"type": "thinking", "thinking": reply.reasoning, "signature": "s"}
        blocks.append((block, {"thinking": ""}, [{"type": "thinking_delta", "thinking": reply.reasoning}]))
    if reply.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in reply.pieces()]
        blocks.append(({"type": "text", "text": reply.text}, {"text": ""}, deltas))
    for id, name, arguments in reply.tools:
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in halves(arguments)]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": arguments}, {"input": {}}, deltas))
    usage = {
        "input_tokens": reply.input - reply.cached - reply.written,
        "output_tokens": reply.output,
        "cache_read_input_tokens": reply.cached,
        "cache_creation_input_tokens": reply.written,
        "output_tokens_details": {"thinking_tokens": reply.thoughts},
        **reply.usage,
    }
    head = {"id": reply.id, "type": "message", "role": "assistant", "model": reply.model or request["model"]}
    stop = {"stop_reason": "tool_use" if reply.tools else "end_turn", **reply.extra}
    if not request.get("stream"):
        return {**head, "content": [block for block, _, _ in blocks], "usage": usage, **stop}

    last = {key: usage.pop(key) for key in ("output_tokens", "output_tokens_details", "iterations") if key in usage}
    events = [{"type": "message_start", "message": {**head, "content": [], "usage": {**usage, "output_tokens": 1}}}]
    for index, (block, start, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block | start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": last}, {"type": "message_stop"}]
    return [event(data, named=True) for data in events]


WRITERS = {"/chat/completions": openai_chat, "/responses": openai_responses, "/messages": anthropic_messages}


def write(reply, path, request):
    """Return (content type, chunks)."""
    body = next(writer for ending, writer in WRITERS.items() if path.endswith(ending))(reply, request)
    if isinstance(body, dict):
        return "application/json", [json.dumps(body).encode()]
    return "text/event-stream", body
