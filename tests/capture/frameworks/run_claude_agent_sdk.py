"""Sends each argument as a prompt, and prints the kinds of the messages and the cost as JSON."""

import asyncio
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


async def messages(prompts):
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


asyncio.run(main())
