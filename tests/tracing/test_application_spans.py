"""The application's own spans, inside a chat."""

import json

from opentelemetry import trace

import otel_agent
from support.agent import Agent
from support.web import outline

KEY = "sk-proj-" + "a1B2" * 12


def stored(store):
    return store.query("SELECT * FROM spans ORDER BY id")


def test_they_are_in_the_waterfall_and_those_outside_are_not_stored(
    provider, application, default_store, site
):
    otel_agent.init(tracer_provider=application)
    tracer = application.get_tracer("the.database")

    @otel_agent.traced_tool
    def find_order():
        with tracer.start_as_current_span(
            "GET", attributes={"url.full": f"https://shop.invalid/?api_key={KEY}"}
        ):
            tracer.start_span("SELECT orders").end()

    with tracer.start_as_current_span("POST /chat"):
        with otel_agent.chat("shop"):
            find_order()
            with tracer.start_as_current_span("INSERT") as failing:
                failing.set_status(trace.StatusCode.ERROR, "locked")
            provider.ask()
            outliving = tracer.start_span("outliving")
        outliving.end()
        tracer.start_span("after").end()
    tracer.start_span("elsewhere").end()

    page = site.data("/chats/1")
    assert outline(page["steps"]) == [
        {"shop": [{"find_order": [{"GET": ["SELECT orders"]}]}, "INSERT", "gpt-5"]}
    ]
    assert {span.name: span.error for span in stored(default_store)} == {
        "SELECT orders": None,
        "GET": None,
        "INSERT": "locked",
    }
    assert KEY.encode() not in default_store.every_byte()
    assert "shop.invalid" in stored(default_store)[1].attributes_json
    assert page["chat"]["status"] == "ok"
    assert page["chat"]["llm_calls"] == 1
    assert len(application.spans()) == 10


def test_an_undecorated_agent_has_those_of_its_tools(provider, application, default_store):
    otel_agent.init(tracer_provider=application)
    tracer, agent = application.get_tracer("the.database"), Agent(provider).user("go")

    with tracer.start_as_current_span("POST /chat"):
        agent.use("find", {}, "found")
        tracer.start_span("SELECT orders").end()
        agent.answer()
        tracer.start_span("after").end()

    assert [(span.name, span.chat_span_id) for span in stored(default_store)] == [
        ("SELECT orders", default_store.only_chat().span_id)
    ]


def test_without_content_a_query_leaves_no_text(application, default_store):
    otel_agent.init(tracer_provider=application, content=False)

    with otel_agent.chat():
        application.get_tracer("db").start_span(
            "SELECT 'canary'", attributes={"db.query.text": "canary", "rows": 2}
        ).end()

    (span,) = stored(default_store)
    assert span.name == "SELECT"
    assert json.loads(span.attributes_json) == {"rows": 2}
    assert b"canary" not in default_store.every_byte()
