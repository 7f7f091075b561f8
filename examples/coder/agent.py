"""An agent that reads a build's log and some files. With --cache, it asks for the prompt cache."""

import sys

import anthropic
import httpx2
import scripted_claude

TOOLS = [{"name": "read", "description": "Read a file.", "input_schema": {"type": "object"}}]
OPTIONS = {"model": "claude-sonnet-4-5", "max_tokens": 1024, "tools": TOOLS}
if "--cache" in sys.argv:
    OPTIONS["cache_control"] = {"type": "ephemeral"}


def read(path: str) -> str:
    lines = 600 if path.endswith(".log") else 40
    return "".join(f"{path}, line {number}: all is well so far\n" for number in range(lines))


def ask(client: anthropic.Anthropic, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    while True:
        (block,) = client.messages.create(messages=messages, **OPTIONS).content
        if block.type == "text":
            return block.text
        result = {"type": "tool_result", "tool_use_id": block.id, "content": read(**block.input)}
        messages.append({"role": "assistant", "content": [block.model_dump(exclude_none=True)]})
        messages.append({"role": "user", "content": [result]})


if __name__ == "__main__":
    http = httpx2.Client(transport=httpx2.MockTransport(scripted_claude.answer))
    print(ask(anthropic.Anthropic(api_key="none", http_client=http), "Why does the build fail?"))
