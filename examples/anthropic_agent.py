"""A streamed, asynchronous tool loop with Anthropic.

It needs `pip install anthropic` and ANTHROPIC_API_KEY.
"""

import asyncio
from collections.abc import AsyncIterator

import anthropic

import otel_agent

otel_agent.init()

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
OPTIONS = {
    "model": "claude-sonnet-5",
    "max_tokens": 1000,
    "system": "Count with the tool.",
    "tools": [{"name": "count_letters", "input_schema": SCHEMA}],
}


@otel_agent.traced_tool
async def count_letters(word: str) -> int:
    return len(word)


@otel_agent.traced_chat(helper="speller")
async def ask(client: anthropic.AsyncAnthropic, question: str) -> AsyncIterator[str]:
    messages = [{"role": "user", "content": question}]
    while True:
        async with client.messages.stream(messages=messages, **OPTIONS) as stream:
            async for text in stream.text_stream:
                yield text
            reply = await stream.get_final_message()
        results = [
            {
                "type": "tool_result",
                "tool_use_id": block.id,
                "content": str(await count_letters(**block.input)),
            }
            for block in reply.content
            if block.type == "tool_use"
        ]
        if not results:
            return
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]


async def main() -> None:
    async with anthropic.AsyncAnthropic() as client:
        async for text in ask(client, "How many letters are in 'telemetry'?"):
            print(text, end="", flush=True)
    print()


asyncio.run(main())
