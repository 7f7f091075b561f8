import asyncio

import agents

agents.set_trace_processors([])  # or it uploads its traces


async def main():
    for question in ("one", "two"):
        async for _ in agents.Runner.run_streamed(
            agents.Agent("forecaster", model="gpt-5"), question
        ).stream_events():
            pass


asyncio.run(main())
