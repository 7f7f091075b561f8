"""`otel-agent mcp`, with the real client."""

import asyncio
import json
import os

import mcp

import otel_agent
from support.agent import Agent, runaway
from support.processes import BIN


def session_with_the_server(work):
    async def main():
        command = mcp.StdioServerParameters(
            command=str(BIN / "otel-agent"), args=["mcp"], env=dict(os.environ)
        )
        async with mcp.Client(command) as client:

            async def ask(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                text = result.content[0].text
                assert len(text) < 10_000
                return text if result.is_error else json.loads(text)

            await work(client, ask)

    asyncio.run(main())


def test_a_coding_agent_finds_the_loop_and_reads_its_call(provider, store):
    with otel_agent.session("night", user="ann"):
        runaway(Agent(provider, system="Long. " * 3000), greps=40)
    otel_agent.shutdown()
    before = store.dump()

    async def work(client, ask):
        tools = (await client.list_tools()).tools
        assert {tool.name: tool.annotations.read_only_hint for tool in tools} == dict.fromkeys(
            ["list_sessions", "diagnose", "profile", "read_call", "usage"], True
        )
        (session,) = (await ask("list_sessions", search="flaky"))["sessions"]
        (finding,) = (await ask("diagnose", session=session["session_id"]))["findings"]
        call = await ask("read_call", call=finding["first_call"])
        assert finding["kind"] == "loop"
        assert call["answer"] == 'grep({"pattern": "flaky0"})'
        assert (await ask("diagnose", since="1d"))["problems"][0]["title"] == "A loop of grep"
        assert (await ask("usage", by="user", where=["user=ann"]))["groups"][0][
            "cost_usd"
        ] == 0.013975
        pages = [await ask("read_call", page=page) for page in (1, 2, 3)]
        assert [(len(page["calls"]), page.get("next_page")) for page in pages] == [
            (20, 2),
            (20, 3),
            (3, None),
        ]
        body = [
            (await ask("read_call", call=1, part="request", page=page))["text"]
            for page in (1, 2, 3, 4)
        ]
        assert "".join(body).encode() == provider.requests[0].body
        profile = await ask("profile", what_if=["model=gpt-5-mini"])
        assert profile["cost_usd"] == 0.013975
        assert profile["what_if"]["cost_usd"] == 0.002795
        assert (await ask("profile", since="1d"))["sources"] == profile["sources"]
        assert "the changes are cache=on" in await ask("profile", what_if=["magic"])
        assert 'no session "nope"' in await ask("diagnose", session="nope")
        assert "is not an age" in await ask("usage", since="soon")

    session_with_the_server(work)

    assert store.dump() == before


def test_without_a_store_it_says_so_and_makes_none(default_store):
    async def work(client, ask):
        assert "There is no store" in await ask("list_sessions")

    session_with_the_server(work)

    assert not default_store.path.exists()


def test_an_answer_stays_small_whatever_was_recorded(provider, store):
    for number in range(21):
        with otel_agent.session(f"{number}-{'s' * 3000}", user="u" * 3000):
            runs = [(f"{'t' * 200}{index}", {}, "done") for index in range(60)]
            Agent(provider, model="m" * 3000).user("go").use_together(runs).answer()
    otel_agent.shutdown()

    async def work(client, ask):
        for tool, arguments in (
            ("list_sessions", {}),
            ("read_call", {}),
            ("read_call", {"call": 1}),
            ("usage", {"by": "session"}),
            ("profile", {}),
        ):
            text = (await client.call_tool(tool, arguments)).content[0].text
            assert len(text) <= 20_000
            assert json.loads(text)
        first = (await client.call_tool("list_sessions", {})).content[0].text
        assert len(json.loads(first)["sessions"]) == 20

    session_with_the_server(work)
