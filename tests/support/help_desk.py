"""A scripted model for `examples/langgraph_app.py`, and vectors for any text."""

import json
import zlib

from support.provider import Raw
from support.replies import Reply

_WORDS = ("refund", "shipping", "return", "free")


def vectors(body):
    """Answer a request for embeddings, so that texts with the same words are near each other."""
    texts = body["input"] if type(body["input"]) is list else [body["input"]]
    data = [
        {"index": index, "embedding": [0.1, *(float(word in text.lower()) for word in _WORDS)]}
        for index, text in enumerate(texts)
    ]
    answer = {"model": body["model"], "data": data, "usage": {"prompt_tokens": 10 * len(texts)}}
    return Raw([json.dumps(answer).encode()])


def model(body):
    if "messages" not in body:
        return vectors(body)
    messages = body["messages"]
    last = messages[-1]
    if "one word" in messages[0]["content"]:
        after = {"researcher": "writer", "writer": "FINISH"}
        return Reply(after.get(last.get("name"), "researcher"))
    if "one line" in messages[0]["content"]:
        return Reply(f"Good news: {last['content']}")
    if last["role"] == "tool":
        return Reply(last["content"].splitlines()[0])
    call_id = f"call_{zlib.crc32(last['content'].encode())}"
    return Reply("", [(call_id, "search_handbook", {"query": last["content"]})])
