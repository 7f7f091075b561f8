"""Sends each argument as a prompt, and prints the kinds of the messages and the cost as JSON."""

import asyncio
import contextlib
import json
import os
import sys

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, query

OPTIONS = ClaudeAgentOptions(
    model="claude-sonnet-4-5",
    system_prompt="Be brief.",
    allowed_tools=["Bash"],
    include_partial_messages=bool(os.environ.get("WITH_EVENTS")),
    resume=os.environ.get("RESUME"),
)


async def as_iterator(prompt):
    yield {"type": "user", "message": {"role": "user", "content": prompt}}


async def messages(prompts):
    if os.environ.get("AS_ITERATORS"):
        for prompt in prompts:
            async for message in query(prompt=as_iterator(prompt), options=OPTIONS):
                yield message
        return
    if len(prompts) == 1:
        async for message in query(prompt=prompts[0], options=OPTIONS):
            yield message
        return
    async with ClaudeSDKClient(OPTIONS) as client:
        for prompt in prompts:
            await client.query(prompt)
            async for message in client.receive_response():
                yield message


async def main():
    got = [message async for message in messages(sys.argv[1:])]
    kinds = [type(message).__name__ for message in got]
    result = {"kinds": kinds, "cost": got[-1].total_cost_usd, "session": got[-1].session_id}
    print(json.dumps(result))


async def give_up_at_the_first_reply():
    async with contextlib.aclosing(query(prompt=sys.argv[1], options=OPTIONS)) as stream:
        async for message in stream:
            if type(message).__name__ == "AssistantMessage":
                break
    await asyncio.sleep(3)  # in which Claude Code could go on


asyncio.run(give_up_at_the_first_reply() if os.environ.get("GIVES_UP") else main())
