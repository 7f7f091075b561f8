"""A trace and its session, from one service to the next."""

import pytest
from opentelemetry import propagate

import otel_agent
from support.processes import CALL, run_python

TRACE, SPAN = "ab" * 16, "cd" * 8


def headers_here():
    propagate.inject(headers := {})
    return headers


@pytest.mark.parametrize(
    "block", [lambda: otel_agent.session("café 1"), lambda: otel_agent.chat(session_id="café 1")]
)
def test_the_session_crosses_in_baggage(provider, store, block):
    with block():
        headers = headers_here()
    with otel_agent.continue_trace(headers):
        provider.ask("carried")
        with otel_agent.session("its own"):
            provider.ask("named")
    provider.ask("afterwards")

    sessions = {chat.user_message: chat.session_id for chat in store.chats()}
    assert sessions["carried"] == "café 1"
    assert sessions["named"] == "its own"
    assert sessions["afterwards"] not in ("café 1", "its own")
    assert "baggage" not in provider.requests[0].headers


def test_so_does_a_session_that_nobody_named(default_store):
    otel_agent.init()
    with otel_agent.chat():
        headers = headers_here()
    otel_agent.shutdown()

    run_python(
        CALL,
        f"import otel_agent\nwith otel_agent.continue_trace({headers}): call()",
        OTEL_AGENT_ENABLED="1",
    )

    first, second = default_store.chats()
    assert second.session_id == first.session_id
    assert second.trace_id == first.trace_id


@pytest.mark.parametrize(
    ("propagators", "headers", "is_continued"),
    [
        ("b3multi", {"HTTP_X_B3_TRACEID": TRACE, "HTTP_X_B3_SPANID": SPAN}, True),
        ("b3", {"traceparent": f"00-{TRACE}-{SPAN}-01"}, False),
        (
            "b3",
            {"traceparent": f"00-{TRACE}-{SPAN}-01", "baggage": "otel_agent.scenario_id=one"},
            True,
        ),
        ("misspelled", {"traceparent": f"00-{TRACE}-{SPAN}-01"}, True),
    ],
)
def test_the_configured_propagator(default_store, propagators, headers, is_continued):
    program = f"import otel_agent\nwith otel_agent.continue_trace({headers}): call()"
    done = run_python(CALL, program, OTEL_AGENT_ENABLED="1", OTEL_PROPAGATORS=propagators)

    assert (default_store.only_chat().trace_id == TRACE) == is_continued
    assert ("OTEL_PROPAGATORS" in done.stderr) == (propagators == "misspelled")
