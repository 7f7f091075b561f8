"""What real senders exported, in `sent/`, and what coding agents document.

Each fixture is one run of an agent named forecaster against a loopback model. It is asked "Rain in Oslo?", calls the
tool `weather`, and answers "Yes.". The senders were ai 5.0, 6.0 and 7.1, strands-agents 1.70, google-adk 2.17,
agent-framework-core 1.26, semantic-kernel 1.45 and opentelemetry-instrumentation-genai-openai 1.3b0.
"""

import copy
import json
import random
from pathlib import Path

import pytest

from support import otlp
from support.otlp import record, span
from support.store import tokens

pytestmark = pytest.mark.both_stores

GPT, CLAUDE, GEMINI = (2200, 800, 0, 0.00435), (1700, 800, 500, 0.009465), (2200, 800, 0, 0.0022725)
GPT_WITHOUT_CACHE = (3000, 0, 0, 0.00525)  # these senders do not report cached tokens
# Fixture: its input, cache reads, cache writes and cost
SENT = {
    **dict.fromkeys(("strands", "strands-latest", "agent-framework", "openai-events"), GPT),
    **dict.fromkeys(("vercel-5-stream", "vercel-6", "vercel-7-legacy"), GPT),
    **dict.fromkeys(
        ("strands-anthropic", "vercel-5-anthropic", "vercel-5-anthropic-generate"), CLAUDE
    ),
    **dict.fromkeys(("vercel-6-anthropic", "vercel-7"), CLAUDE),
    **dict.fromkeys(("semantic-kernel", "vercel-5"), GPT_WITHOUT_CACHE),
    **dict.fromkeys(("adk", "adk-latest"), GEMINI),
}


def exports(name):
    return [
        json.loads(line)
        for line in (Path(__file__).parent / "sent" / f"{name}.jsonl").read_text().splitlines()
    ]


def one_by_one(export):
    ((senders, resources),) = export.items()
    groups, items = (
        ("scopeSpans", "spans") if senders == "resourceSpans" else ("scopeLogs", "logRecords")
    )
    for resource in resources:
        for group in resource[groups]:
            yield from (
                {senders: [resource | {groups: [group | {items: [item]}]}]} for item in group[items]
            )


def orders(name):
    sent = exports(name)
    yield "as sent", sent
    yield "reversed and twice", sent[::-1] * 2
    logs = [export for export in sent if "resourceLogs" in export]
    singles = [single for export in sent if export not in logs for single in one_by_one(export)]
    yield "one by one", [single for export in logs for single in one_by_one(export)] + singles
    yield "shuffled", random.Random(name).sample(logs + singles, len(logs + singles))


@pytest.mark.parametrize("order", ["as sent", "reversed and twice", "one by one", "shuffled"])
@pytest.mark.parametrize("name", SENT)
def test_a_real_senders_run(site, default_store, name, order):
    for export in dict(orders(name))[order]:
        otlp.post(site, copy.deepcopy(export))

    chat, tool = default_store.only_chat(), default_store.only_tool()
    figures = (
        chat.input_tokens,
        chat.cache_read_tokens,
        chat.cache_write_tokens,
        chat.estimated_cost_usd,
    )
    assert figures == SENT[name]
    assert chat.output_tokens == 150
    assert chat.llm_calls_count == 2
    assert chat.tool_calls_count == 1
    assert chat.status == "ok"
    assert chat.helper_name == (None if name == "openai-events" else "forecaster")
    assert tool.tool_name.removeprefix("P-") == "weather"
    assert tool.success == 1
    assert tool.inferred == (name == "openai-events")
    if name != "adk":  # which sends no text unless it is asked to
        assert chat.user_message == "Rain in Oslo?"
        assert chat.assistant_message.strip() == "Yes."
        assert json.loads(tool.args_json) == {"city": "Oslo"}
        assert "rain in Oslo" in tool.result_json
        assert site.chat("Rain in Oslo?")["findings"] == []
    assert "gen_ai.user.message" not in site.words(f"/chats/{chat.id}")


def test_a_workflow_keeps_its_name_and_its_session(site, default_store):
    for export in exports("adk"):
        otlp.post(site, export)

    assert default_store.only_chat().workflow_key == "forecaster"
    assert default_store.only_chat().session_id == "s1"


def test_an_older_adk_has_its_content_and_its_thoughts_in_its_own_attributes(site, default_store):
    usage = {"prompt_token_count": 1000, "candidates_token_count": 40, "thoughts_token_count": 60}
    request = {
        "config": {"system_instruction": "Be brief."},
        "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
    }
    response = {
        "content": {"role": "model", "parts": [{"text": "Hello."}]},
        "usage_metadata": usage,
    }
    call = {"gen_ai.system": "gcp.vertex.agent", "gen_ai.request.model": "gemini-2.5-pro"}
    call |= {
        "gcp.vertex.agent.llm_request": json.dumps(request),
        "gcp.vertex.agent.llm_response": json.dumps(response),
    }
    merged = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "(merged tools)"}

    otlp.send(site, span(1, call), span(2, merged), scope="gcp.vertex.agent")

    chat = default_store.only_chat()
    assert chat.system_message == "Be brief."
    assert chat.user_message == "Hi"
    assert chat.assistant_message == "Hello."
    assert tokens(chat) == (1000, 100, 0, 0, 60)
    assert chat.estimated_cost_usd == 0.00225
    assert chat.tool_calls_count == 0


def claude(second, event, prompt="p1", **fields):
    told = {
        "event.name": event,
        "session.id": "s",
        **({"prompt.id": prompt} if prompt else {}),
        **fields,
    }
    return record(second, told, f"claude_code.{event}")


@pytest.mark.parametrize("prompt", ["p1", None], ids=["with prompt ids", "without"])
def test_claude_code(site, default_store, prompt):
    usage = {
        "input_tokens": "5",
        "output_tokens": 20,
        "cache_read_tokens": 1000,
        "cache_creation_tokens": 200,
    }
    call = {"model": "claude-sonnet-4-5", "duration_ms": 900, "cost_usd": 0.001815, **usage}
    tool = {
        "tool_name": "Bash",
        "success": "false",
        "error": "exit 1",
        "duration_ms": "40",
        "tool_input": '{"c":"ls"}',
    }
    records = [
        claude(0, "user_prompt", prompt, prompt_length=6) | {},
        claude(
            1,
            "api_error",
            prompt,
            model="claude-sonnet-4-5",
            error="Overloaded",
            status_code=529,
            duration_ms=5,
        ),
        claude(2, "api_request", prompt, request_id="r1", **call),
        claude(3, "tool_decision", prompt, tool_name="Bash", decision="accept"),
        claude(3, "tool_result", prompt, **tool),
        claude(4, "api_request", prompt, request_id="r2", **call),
        claude(4, "assistant_response", prompt, request_id="r2", response="Done."),
        claude(9, "user_prompt", prompt and "p2"),
    ]
    records[0]["attributes"] += otlp.pairs({"prompt": "Fix it"})
    records[-1]["attributes"] += otlp.pairs({"prompt": "<REDACTED>"})

    for one in records * 2:
        otlp.log(site, one, scope="com.anthropic.claude_code.events")

    chat, later = default_store.chats()
    assert chat.helper_name == "claude-code"
    assert chat.session_id == "s"
    assert chat.user_message == "Fix it"
    assert chat.assistant_message == "Done."
    assert tokens(chat) == (10, 40, 2000, 400, 0)
    assert chat.estimated_cost_usd == 0.00363
    assert chat.unpriced_calls == 0
    assert chat.llm_calls_count == 3
    assert chat.latency_ms == 4000
    assert later.user_message is None
    assert later.llm_calls_count == 0
    tool = default_store.only_tool()
    assert tool.tool_name == "Bash"
    assert tool.success == 0
    assert tool.error == "exit 1"
    assert tool.args_json == '{"c":"ls"}'


def test_codex(site, default_store):
    def codex(second, event, **fields):
        told = {"event.name": f"codex.{event}", "conversation.id": "c", "model": "gpt-5", **fields}
        return record(second, told, eventName="event otel/src/events.rs:1")

    usage = {"input_token_count": "1000", "output_token_count": "100", "cached_token_count": 800}
    done = {"event.kind": "response.completed"}
    turn = [
        codex(1, "api_request", duration_ms="80", **{"http.response.status_code": 200}),
        codex(2, "sse_event", duration_ms="3", **done),
        codex(2, "sse_event", reasoning_token_count=60, tool_token_count="1100", **usage, **done),
        codex(
            3,
            "tool_result",
            tool_name="shell",
            call_id="1",
            arguments="{}",
            success="true",
            output="a.py",
        ),
    ]

    otlp.log(
        site,
        codex(0, "conversation_starts"),
        codex(0, "user_prompt", prompt="List files"),
        *turn[:2],
    )
    otlp.log(
        site,
        *turn[2:],
        codex(5, "user_prompt", prompt="Again"),
        codex(6, "sse_event", **usage, **done),
    )

    first, second = default_store.chats()
    assert first.user_message == "List files"
    assert first.provider == "openai"
    assert tokens(first) == (200, 100, 800, 0, 60)
    assert first.estimated_cost_usd == 0.00135
    assert first.tools_used_json == '["shell"]'
    assert second.llm_calls_count == 1
    assert default_store.calls()[0].latency_ms is None
    assert default_store.only_tool().result_json == '"a.py"'
    assert "shell" in site.words(f"/chats/{first.id}")


def test_an_event_of_codex_that_is_sent_again_after_its_prompt_counts_once(site, default_store):
    told = {"conversation.id": "c", "model": "gpt-5"}
    call = record(
        2,
        told
        | {
            "event.name": "codex.sse_event",
            "input_token_count": "1000",
            "output_token_count": "100",
        },
    )

    otlp.log(site, call)
    otlp.log(site, record(1, told | {"event.name": "codex.user_prompt", "prompt": "Hi"}), call)

    assert default_store.only_call().estimated_cost_usd == 0.00225


def test_gemini_cli_counts_its_call_once_though_it_tells_it_twice(site, default_store):
    def gemini(second, event, **fields):
        return record(
            second,
            {"event.name": event, "session.id": "g", "prompt_id": "g########0", **fields},
            "words",
        )

    usage = {
        "input_token_count": 1000,
        "output_token_count": 40,
        "thoughts_token_count": 60,
        "tool_token_count": 0,
    }
    twice = {"gen_ai.request.model": "gemini-2.5-pro", "gen_ai.usage.input_tokens": 1000}

    otlp.log(
        site,
        gemini(0, "gemini_cli.user_prompt", prompt="Hi"),
        gemini(1, "gemini_cli.api_request", model="gemini-2.5-pro"),
        gemini(
            2,
            "gemini_cli.api_response",
            model="gemini-2.5-pro",
            duration_ms=900,
            response_text="Hello.",
            **usage,
        ),
        gemini(2, "gen_ai.client.inference.operation.details", **twice),
        gemini(
            3,
            "gemini_cli.tool_call",
            function_name="ls",
            function_args="{}",
            duration_ms=4,
            success=True,
        ),
        scope="gemini-cli",
    )

    chat = default_store.only_chat()
    assert chat.helper_name == "gemini-cli"
    assert chat.user_message == "Hi"
    assert chat.assistant_message == "Hello."
    assert tokens(chat) == (1000, 100, 0, 0, 60)
    assert chat.estimated_cost_usd == 0.00225
    assert chat.tools_used_json == '["ls"]'
