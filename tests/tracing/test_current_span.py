"""What a program does through `trace.get_current_span()` inside a chat, a tool or a phase."""

import contextlib
import copy
import json
import pickle

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import Status, StatusCode, get_current_span

import otel_agent
from otel_agent import traced_chat, traced_tool
from otel_agent.tracing.chat_runs import ChatRun
from otel_agent.tracing.wrappers import Block
from otel_agent_exporters.evals import EvalsExporter
from support import cli
from support.store import Store

KEY = "sk-proj-" + "a1" * 20


@traced_tool
def look_up(order):
    span = get_current_span()
    span.set_attributes({"shop.order": order, "shop.shelves": ("a", "b")})
    span.add_event("cache_miss", {"size": 3})
    span.set_status(StatusCode.ERROR, "no such order")
    return "sorry"


@traced_chat
def ask(message):
    get_current_span().set_attribute("user.id", "u-7")
    get_current_span().add_event("checkpoint", {"step": 1})
    return look_up(1042)


def assert_it_is_all_there(store, tool_error):
    chat, tool = store.only_chat(), store.only_tool()
    events = store.query("SELECT * FROM spans WHERE kind = 'event' ORDER BY ts, ts_extra_us")
    assert chat.status == "ok"
    assert json.loads(chat.attributes_json) == {"user.id": "u-7"}
    assert json.loads(tool.attributes_json) == {"shop.order": 1042, "shop.shelves": ["a", "b"]}
    assert tool.success == 0
    assert tool.error == tool_error
    assert [
        (e.name, e.attributes_json, e.parent_span_id, e.chat_span_id, e.session_id) for e in events
    ] == [
        ("checkpoint", '{"step":1}', chat.span_id, chat.span_id, chat.session_id),
        ("cache_miss", '{"size":3}', tool.span_id, chat.span_id, chat.session_id),
    ]


@pytest.mark.both_stores
def test_attributes_events_and_status_reach_the_store(store):
    ask("where is it")

    assert_it_is_all_there(store, "no such order")
    assert "checkpoint" in [event["type"] for event in cli.lines("events")]


def test_they_reach_the_applications_exporter_as_they_were_given_and_a_store_behind_it(
    default_store, application
):
    otel_agent.init(tracer_provider=application)

    ask("where is it")

    tool, chat = application.spans()
    assert tool.attributes["shop.shelves"] == ("a", "b")
    assert tool.status.description == "no such order"
    assert [[event.name for event in span.events] for span in (chat, tool)] == [
        ["checkpoint"],
        ["cache_miss"],
    ]
    assert_it_is_all_there(default_store, "no such order")
    for _ in range(2):
        EvalsExporter("elsewhere.sqlite").export(application.spans())
    assert_it_is_all_there(Store("elsewhere.sqlite"), "no such order")


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([Status(StatusCode.ERROR, "no stock")], ("error", "no stock")),
        ([StatusCode.ERROR], ("error", "error")),
        ([StatusCode.ERROR, StatusCode.UNSET], ("error", "error")),
        ([StatusCode.ERROR, StatusCode.OK], ("ok", None)),
        ([StatusCode.OK, StatusCode.ERROR], ("ok", None)),
    ],
)
def test_a_chats_status(store, statuses, expected):
    with otel_agent.chat():
        for status in statuses:
            get_current_span().set_status(status)

    assert (store.only_chat().status, store.only_chat().error) == expected


def test_an_exception_outweighs_a_status_of_ok(store):
    with pytest.raises(ValueError), otel_agent.chat():
        get_current_span().set_status(StatusCode.OK)
        raise ValueError("late")

    assert store.only_chat().status == "error"
    assert store.only_chat().error == "ValueError: late"


def test_a_recorded_exception_is_an_event_of_its_phase(store):
    with otel_agent.chat(), otel_agent.phase("retrieval"):
        get_current_span().record_exception(KeyError("doc-1"), {"retried": True})

    event, phase = store.query("SELECT * FROM spans ORDER BY kind")
    fields = json.loads(event.attributes_json)
    assert event.name == "exception"
    assert event.parent_span_id == phase.span_id
    assert store.only_chat().status == "ok"
    assert fields["exception.type"] == "KeyError"
    assert fields["exception.message"] == "'doc-1'"
    assert fields["retried"] is True


def test_the_program_cannot_change_a_figure_or_end_the_chat(provider, store):
    with otel_agent.chat("shop"):
        span = get_current_span()
        span.set_attributes(
            {"gen_ai.usage.input_tokens": 9999, "gen_ai.operation.name": "chat", "session.id": "x"}
        )
        span.update_name("other")
        span.end()
        provider.ask()
    span.set_attribute("late", 1)

    chat = store.only_chat()
    assert chat.helper_name == "shop"
    assert chat.total_tokens == 120
    assert chat.llm_calls_count == 1
    assert span.is_recording() is False
    assert list(json.loads(chat.attributes_json)) == [
        "gen_ai.usage.input_tokens",
        "gen_ai.operation.name",
        "session.id",
    ]
    assert chat.session_id != "x"


def test_a_running_chat_has_its_attributes_from_its_next_call_on(provider, store):
    with otel_agent.chat():
        provider.ask()
        get_current_span().set_attribute("user.id", "u-7")
        provider.ask()

        assert store.only_chat().status == "running"
        assert store.only_chat().attributes_json == '{"user.id":"u-7"}'


@pytest.mark.parametrize("content", [True, False])
def test_secrets_and_text_are_treated_as_everywhere(default_store, content):
    otel_agent.init(content=content)
    with otel_agent.chat():
        span = get_current_span()
        span.set_attributes({"note": f"canary {KEY}", "tries": 2})
        span.add_event(f"the user said canary {KEY}")
        span.add_event("said", {"text": f"canary {KEY}"})
        span.record_exception(ValueError(f"canary {KEY}"))
        span.set_status(StatusCode.ERROR, f"canary {KEY}")

    stored = default_store.every_byte()
    assert KEY.encode() not in stored
    assert (b"canary" in stored) == content
    assert json.loads(default_store.only_chat().attributes_json)["tries"] == 2


def test_odd_values_and_too_many_do_no_harm(store, caplog):
    with otel_agent.chat():
        span = get_current_span()
        span.set_attributes({7: object(), "half": "\ud83d", "nan": float("nan"), "none": None})
        span.add_event("odd", "no mapping", timestamp="no time")
        span.set_status("no status")
        span.set_attributes({f"key{number}": number for number in range(11_000)})

    assert len(json.loads(store.only_chat().attributes_json)) == 10_000
    assert "a span had too many attributes" in caplog.text


def test_a_span_processor_still_reads_its_parent_as_the_sdks_span(default_store, application):
    class HandsDown(SpanProcessor):
        def on_start(self, span, parent_context=None):
            if isinstance(parent := get_current_span(parent_context), ReadableSpan):
                span.set_attribute("user.id", parent.attributes["user.id"])

    application.add_span_processor(HandsDown())
    otel_agent.init(tracer_provider=application)

    with otel_agent.chat():
        get_current_span().set_attribute("user.id", "u-7")
        application.get_tracer("shop").start_span("query").end()

    assert application.spans()[0].attributes["user.id"] == "u-7"


def test_it_can_be_copied_and_pickled_with_its_ids(store):
    with otel_agent.chat():
        span = get_current_span()
        copies = [copy.deepcopy(span), pickle.loads(pickle.dumps(span))]

    assert isinstance(span, trace.Span)
    assert [f"{one.get_span_context().span_id:016x}" for one in copies] == [
        store.only_chat().span_id
    ] * 2


@pytest.mark.parametrize("sampled_out", [False, True])
def test_without_an_exported_span_it_is_still_ours_alone_and_can_be_read(
    default_store, sampled_out
):
    otel_agent.init(
        tracer_provider=TracerProvider(ALWAYS_OFF, shutdown_on_exit=False) if sampled_out else None
    )

    with otel_agent.chat():
        span = get_current_span()
        span.set_attribute("tenant", "acme")
        with (
            contextlib.suppress(KeyError),
            trace.NoOpTracer().start_as_current_span("a library's") as theirs,
        ):
            theirs.set_attribute("url", "theirs")
            raise KeyError
        assert span.is_recording() is True
        assert span.attributes["tenant"] == "acme"
        assert span.events == ()

    assert default_store.only_chat().status == "ok"
    assert default_store.only_chat().attributes_json == '{"tenant":"acme"}'


def test_floods_of_events_and_of_one_attribute_cost_no_call(provider, store):
    with otel_agent.chat():
        for number in range(3000):
            get_current_span().add_event("token")
            get_current_span().set_attribute("draft", "x" * 1000)
            otel_agent.annotate(draft=f"{number:1000}")
        provider.ask()

    chat = store.only_chat()
    assert chat.status == "ok"
    assert chat.llm_calls_count == 1
    assert json.loads(chat.attributes_json)["draft"].strip() == "2999"
    assert len(store.query("SELECT * FROM spans")) == 3000


@pytest.mark.parametrize(
    "mark", [lambda: get_current_span().add_event("routed"), lambda: otel_agent.score("ok", True)]
)
def test_an_event_or_a_score_gives_a_frameworks_run_its_row(store, mark):
    run = Block(lambda recorder, _: ChatRun.begin(recorder, {}, declared=False))

    with run:
        pass
    assert store.chats() == []

    with run:
        mark()
    assert store.only_chat().status == "ok"
