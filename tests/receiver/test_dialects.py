"""What real senders exported, in `sent/`.

Each fixture is one run of an agent named forecaster against a loopback model. It is asked "Rain in Oslo?", calls the
tool `weather`, and answers "Yes.". The senders were ai 5.0, 6.0 and 7.1, strands-agents 1.70, google-adk 2.17,
agent-framework-core 1.26, semantic-kernel 1.45, traceloop-sdk 0.62.4 and
opentelemetry-instrumentation-genai-openai 1.3b0.
"""

import copy
import json
import random

import pytest

from support import otlp
from support.otlp import span
from support.store import tokens

pytestmark = pytest.mark.both_stores

GPT, CLAUDE, GEMINI = (2200, 800, 0, 0.00435), (1700, 800, 500, 0.009465), (2200, 800, 0, 0.0022725)
GPT_WITHOUT_CACHE = (3000, 0, 0, 0.00525)  # these senders do not report cached tokens
# Fixture: its input, cache reads, cache writes and cost
SENT = {
    **dict.fromkeys(("strands", "strands-latest", "agent-framework", "openai-events"), GPT),
    **dict.fromkeys(("vercel-5-stream", "vercel-6", "vercel-7-legacy", "traceloop"), GPT),
    **dict.fromkeys(
        ("strands-anthropic", "vercel-5-anthropic", "vercel-5-anthropic-generate"), CLAUDE
    ),
    **dict.fromkeys(("vercel-6-anthropic", "vercel-7"), CLAUDE),
    **dict.fromkeys(("semantic-kernel", "vercel-5"), GPT_WITHOUT_CACHE),
    **dict.fromkeys(("adk", "adk-latest"), GEMINI),
}


def orders(name):
    sent = otlp.fixture(name)
    yield "as sent", sent
    yield "reversed and twice", sent[::-1] * 2
    logs = [export for export in sent if "resourceLogs" in export]
    singles = [
        single for export in sent if export not in logs for single in otlp.one_by_one(export)
    ]
    yield "one by one", [single for export in logs for single in otlp.one_by_one(export)] + singles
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
    for export in otlp.fixture("adk"):
        otlp.post(site, export)

    assert default_store.only_chat().workflow_key == "forecaster"
    assert default_store.only_chat().session_id == "s1"


def test_traceloops_properties_name_the_session_and_the_user(site, default_store):
    for export in otlp.fixture("traceloop"):
        otlp.post(site, export)

    chat = default_store.only_chat()
    assert (chat.session_id, chat.user_id) == ("s1", "ann")
    assert json.loads(chat.attributes_json)["plan"] == "pro"


FOUND = [
    {"id": "d1", "score": 0.9, "content": "A refund takes 5 days."},
    {"content": "Shipping is free."},
]
RETRIEVALS = {
    "the conventions": {
        "gen_ai.operation.name": "retrieval",
        "gen_ai.retrieval.query.text": "refund",
        "gen_ai.retrieval.documents": json.dumps(FOUND),
    },
    "OpenInference": {
        "openinference.span.kind": "RETRIEVER",
        "input.value": "refund",
        **{
            f"retrieval.documents.{number}.document.{key}": value
            for number, document in enumerate(FOUND)
            for key, value in document.items()
        },
    },
}


@pytest.mark.parametrize("form", RETRIEVALS)
def test_a_retrieval_has_its_documents(site, default_store, form):
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "shop"}

    otlp.send(site, span(1, agent, until=9), span(2, RETRIEVALS[form], parent=1))

    (step,) = default_store.query("SELECT * FROM spans")
    assert step.kind == "retrieval"
    page = site.words(f"/chats/{default_store.only_chat().id}", step=f"span-{step.id}")
    assert "Document 1, score 0.9" in page
    assert page.index("A refund takes 5 days.") < page.index("Shipping is free.")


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


def test_vercels_provider_metadata_shows_the_tier_and_the_long_cache(site, default_store):
    """This export has two calls: one at the priority tier, and one that fills a one-hour cache."""
    for export in otlp.fixture("vercel-7-provider-metadata"):
        otlp.post(site, export)

    costs = {call.response_model: call.estimated_cost_usd for call in default_store.calls()}
    assert costs == {"gpt-5.5": 0.1175, "claude-haiku-4-5": 0.0202}
