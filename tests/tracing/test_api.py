"""session, chat, annotate, phase, event, record_call, init, flush and shutdown."""

import json

import pytest

import otel_agent
from support.store import Store, tokens


def test_sessions(store):
    with otel_agent.chat():
        pass
    with otel_agent.session("named"):
        with otel_agent.chat():
            pass
        with otel_agent.chat(session_id="own"), otel_agent.chat():
            pass
    with otel_agent.chat():
        pass

    first, *middle, last = [chat.session_id for chat in store.chats()]
    assert middle == ["named", "own", "own"]
    assert first == last not in middle


def test_a_chats_fields(store):
    with otel_agent.chat(
        "planner", prompt_version="v2", mode="easy", workflow_key="w", workflow_node_id=7
    ):
        otel_agent.annotate(
            mode="hard", user_message="asked", assistant_message="said", customer="acme", seats=3
        )

    chat = store.only_chat()
    assert chat.helper_name == "planner"
    assert chat.prompt_version == "v2"
    assert chat.mode == "hard"
    assert chat.workflow_key == "w"
    assert chat.workflow_node_id == 7
    assert chat.scenario_id is None
    assert chat.user_message == "asked"
    assert chat.assistant_message == "said"
    assert json.loads(chat.attributes_json) == {"customer": "acme", "seats": 3}
    assert chat.estimated_cost_usd is None
    assert chat.total_tokens is None
    assert chat.llm_calls_count == 0


def test_mistakes_in_annotate_warn_and_lose_nothing_else(store, caplog):
    otel_agent.annotate(mode="lost")
    with otel_agent.chat():
        otel_agent.annotate(workflow_node_id="seven", mode="kept")

    assert store.only_chat().workflow_node_id is None
    assert store.only_chat().mode == "kept"
    assert "outside a chat" in caplog.text
    assert "workflow_node_id must be a whole number" in caplog.text


def test_phases_add_up_in_their_columns(store, monkeypatch):
    now = [10**18]
    monkeypatch.setattr("time.time_ns", lambda: now[0])

    with otel_agent.chat():
        for name, ms in [
            ("prompt_build", 5),
            ("tool_loop", 40),
            ("prompt_build", 7),
            ("my_own", 9),
        ]:
            with otel_agent.phase(name):
                now[0] += ms * 10**6

    chat = store.only_chat()
    assert chat.prompt_build_ms == 12
    assert chat.tool_loop_ms == 40
    assert chat.stream_setup_ms is None
    assert chat.latency_ms == 61
    assert (
        store.query("SELECT latency_ms FROM spans WHERE kind = 'phase' AND name = 'my_own'")[
            0
        ].latency_ms
        == 9
    )


def test_an_event_is_stored_while_its_chat_still_runs(store):
    with otel_agent.chat():
        otel_agent.event("compression", messages_removed=40, name="summary")
        (event,) = store.query("SELECT * FROM spans WHERE kind = 'event'")

    assert event.name == "compression"
    assert event.chat_span_id == store.only_chat().span_id
    assert json.loads(event.attributes_json) == {"messages_removed": 40, "name": "summary"}


def test_record_call(store):
    messages = [{"role": "system", "content": "rules"}, {"role": "user", "content": "asked"}]
    counts = {"input_tokens": 1000, "output_tokens": 100, "cache_read_tokens": 800}

    otel_agent.record_call("gpt-5", messages=messages, text="said", latency_ms=250, **counts)
    otel_agent.record_call("llama", provider="in-process", messages="hi", cost_usd=0)
    otel_agent.record_call("llama", error=MemoryError("no room"))

    priced, free, failed = store.chats()
    assert priced.system_message == "rules"
    assert priced.user_message == "asked"
    assert priced.assistant_message == "said"
    assert tokens(priced) == (200, 100, 800, 0, 0)
    assert priced.estimated_cost_usd == 0.00135
    assert priced.latency_ms == 250
    assert free.provider == "in-process"
    assert free.estimated_cost_usd == 0
    assert free.total_tokens is None
    assert failed.status == "error"
    assert failed.error == "MemoryError: no room"


def test_everything_works_with_recording_off(tmp_path, caplog):
    with otel_agent.session("s"), otel_agent.chat("h"), otel_agent.phase("p"):
        otel_agent.annotate(mode="m")
        otel_agent.event("plan")
        otel_agent.record_call("gpt-5")
    otel_agent.shutdown()

    assert otel_agent.flush(60)
    assert list(tmp_path.iterdir()) == []
    assert caplog.text == ""


def test_init_twice_records_once(provider, store, caplog):
    otel_agent.init()
    assert caplog.text == ""
    otel_agent.init(db="other.sqlite")

    provider.ask()

    assert len(store.calls()) == 1
    assert "call shutdown() first" in caplog.text


def test_shutdown_stops_recording_and_init_starts_again(provider, store):
    provider.ask("first")
    otel_agent.shutdown()
    provider.ask("unseen")
    otel_agent.init(db="second.sqlite")
    provider.ask("second")

    assert store.only_chat().user_message == "first"
    assert Store("second.sqlite").only_chat().user_message == "second"


def test_a_bad_argument_names_itself():
    with pytest.raises(ValueError, match="db: expected some text, not 5"):
        otel_agent.init(db=5)
