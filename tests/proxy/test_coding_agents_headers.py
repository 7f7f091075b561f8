"""The headers and the added text of Claude Code and Codex, as the real programs send them."""

import json

import httpx2
import pytest

from support.web import proxy

pytestmark = pytest.mark.slow

REMINDER = {"type": "text", "text": "<system-reminder>\nToday is Monday.\n</system-reminder>"}


def test_claude_codes_reminders_are_not_the_users_words(provider, default_store):
    provider.call_tool("Agent", {"prompt": "Count", "subagent_type": "Explore"})
    question = {"role": "user", "content": [REMINDER, {"type": "text", "text": "Fix it"}]}
    asked = {"type": "tool_use", "id": "call_1", "name": "Agent", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "Two."}

    with proxy("--upstream", provider.serve()) as url:

        def call(*messages, tools=({"name": "Agent"},), **headers):
            body = {"model": "claude-sonnet-4-5", "messages": messages, "tools": tools}
            headers["x-claude-code-session-id"] = "s"
            httpx2.post(f"{url}/v1/messages", json=body, headers=headers).raise_for_status()

        call(question)
        call({"role": "user", "content": "Write a title"}, tools=[])
        call({"role": "user", "content": "Count"}, **{"x-claude-code-agent-id": "a1"})
        call(
            question,
            {"role": "assistant", "content": [asked]},
            {"role": "user", "content": [result, REMINDER]},
        )

    main, title, helper = default_store.chats()
    assert (main.session_id, main.user_message, main.llm_calls_count) == ("s", "Fix it", 2)
    assert title.parent_chat_id is None
    assert (helper.helper_name, helper.parent_chat_id) == ("Explore", main.id)


def test_a_sub_agent_of_codex(provider, default_store):
    provider.call_tool("spawn_agent", {"task_name": "counter"})
    body = {"model": "gpt-5", "input": "Hi", "tools": [{"type": "function", "name": "spawn_agent"}]}
    main = {"user-agent": "codex_exec/0.177.3", "session-id": "s", "thread-id": "s"}
    spawned = main | {
        "thread-id": "t",
        "x-codex-parent-thread-id": "s",
        "x-codex-turn-metadata": json.dumps({"agent_name": "/root/counter"}),
    }

    with proxy("--upstream", f"{provider.serve()}/v1") as url:
        for headers in (main, spawned, main | {"x-otel-agent-session": "mine"}):
            httpx2.post(f"{url}/v1/responses", json=body, headers=headers).raise_for_status()

    assert [
        (chat.session_id, chat.helper_name, chat.parent_chat_id) for chat in default_store.chats()
    ] == [("s", "codex", None), ("s", "counter", 1), ("mine", "codex", None)]
