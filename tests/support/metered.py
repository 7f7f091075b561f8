"""A provider that counts the tokens of each request, and has Anthropic's documented prompt cache.

Here a token is a word, and each message or definition has four more. The product's estimates know
nothing of that, so it can get the figures right only from the usage.
"""

import json
import time

from support.replies import Reply

FRAMING = 4
_MINIMUM = 1024
_LOOKBACK = 20  # blocks before a mark, among which the cache looks for an entry
_LIFETIMES = {"5m": 300, "1h": 3600}


def words(how_many, word="data"):
    return " ".join([word] * how_many)


def tool(name, size=96):
    """Return a tool's definition, which has `size` tokens apart from its framing."""
    return {"name": name, "description": words(size), "input_schema": {"type": "object"}}


def _tokens(block):
    text = block.get("text") or block.get("content") or block.get("description")
    if block.get("type") == "tool_use":
        text = block["name"]
    return len(text.split()) + FRAMING


def _blocks(request):
    blocks = [*request.get("tools", []), *request.get("system", [])]
    for message in request["messages"]:
        blocks += message["content"]
    return blocks


class MeteredClaude:
    """Gives a reply the usage that Anthropic would report for a request."""

    def __init__(self):
        self._expiry = {}  # by prefix

    def meter(self, request, reply):
        blocks = _blocks(request)
        marks = {i: one["cache_control"] for i, one in enumerate(blocks) if "cache_control" in one}
        if "cache_control" in request:
            marks[len(blocks) - 1] = request["cache_control"]
        prefixes = []
        ends = []
        for block in blocks:
            plain = json.dumps({key: block[key] for key in block if key != "cache_control"})
            prefixes.append(hash((prefixes[-1] if prefixes else request["model"], plain)))
            ends.append((ends[-1] if ends else 0) + _tokens(block))

        now = time.time_ns() / 1e9
        near_a_mark = [i for mark in marks for i in range(max(0, mark - _LOOKBACK), mark + 1)]
        hits = [ends[i] for i in near_a_mark if self._expiry.get(prefixes[i], 0) > now]
        reply.input = ends[-1]
        reply.cached = max(hits, default=0)
        for index, mark in marks.items():
            if ends[index] >= _MINIMUM:
                self._expiry[prefixes[index]] = now + _LIFETIMES[mark.get("ttl", "5m")]
                reply.written = max(reply.written, ends[index] - reply.cached)
        if any(mark.get("ttl") == "1h" for mark in marks.values()):
            reply.usage = {"cache_creation": {"ephemeral_1h_input_tokens": reply.written}}
        return reply


class ClaudeAgent:
    """Holds a conversation with a metered Claude. Its methods can be chained."""

    def __init__(self, provider, system=None, tools=(), ttl=None, claude=None, **options):
        """With a `ttl`, it asks for the cache as `profile` advises."""
        self._provider = provider
        self._client = provider.anthropic()
        self._claude = claude or MeteredClaude()
        self.messages = []
        self.options = {"model": "claude-sonnet-4-5", "max_tokens": 100} | options
        if tools:
            self.options["tools"] = list(tools)
        if system:
            self.options["system"] = [{"type": "text", "text": system}]
        if ttl:
            self.options["cache_control"] = {"type": "ephemeral", "ttl": ttl}
        if ttl and system:
            self.options["system"][0]["cache_control"] = self.options["cache_control"]

    def user(self, text):
        self.messages.append({"role": "user", "content": [{"type": "text", "text": text}]})
        return self

    def use(self, name, result):
        """Make a call in which the model asks for a tool, and add the tool's result."""
        call_id = f"call_{len(self.messages)}"
        arguments = {"step": len(self.messages)}
        self._call(Reply("", tools=[(call_id, name, arguments)], output=1))
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        self.messages.append({"role": "user", "content": [block]})
        return self

    def answer(self, text="Done."):
        self._call(Reply(text, output=len(text.split())))
        return self

    def as_sent(self):
        """Return the messages to send. A test may replace this, to shorten them."""
        return self.messages

    def _call(self, reply):
        reply.id = f"reply-{len(self._provider.requests)}"
        self._provider.model = lambda request: self._claude.meter(request, reply)
        response = self._client.messages.create(messages=self.as_sent(), **self.options)
        content = [block.model_dump(exclude_none=True) for block in response.content]
        self.messages.append({"role": "assistant", "content": content})
