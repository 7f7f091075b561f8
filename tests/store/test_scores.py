"""Scores, from Python, HTTP and OTLP, and what is made of them."""

import pytest

import otel_agent
from support import cli, otlp
from support.otlp import record, span
from support.processes import run_python

pytestmark = pytest.mark.both_stores

RESULT = {"gen_ai.evaluation.name": "helpful", "gen_ai.evaluation.score.value": 0.25}
RESULT |= {"gen_ai.evaluation.explanation": "Too short."}


def answer(provider, question="hello", model="gpt-5", **scores):
    with otel_agent.chat("shop"):
        provider.ask(question, model=model)
        for name, value in scores.items():
            otel_agent.score(name, value)
        return otel_agent.trace_id()


def stored(store):
    return [
        (one.name, one.value, one.label, one.comment)
        for one in store.query("SELECT * FROM scores ORDER BY id")
    ]


def means(*arguments):
    groups = cli.data("usage", *arguments)["groups"]
    return {
        group["key"]: [(one["mean"], one["count"]) for one in group["scores"]] for group in groups
    }


def test_a_bool_a_number_and_a_label(provider, store):
    trace_id = answer(provider, thumbs=False, helpful="0.5", tone="rude")

    assert stored(store) == [
        ("thumbs", 0, None, None),
        ("helpful", 0.5, None, None),
        ("tone", None, "rude", None),
    ]
    assert store.only_chat().trace_id == trace_id
    assert otel_agent.trace_id() is None
    assert store.query("SELECT * FROM spans") == []


def test_another_process_rates_it_later(provider, store):
    trace_id = answer(provider)

    run_python(
        f"import otel_agent; otel_agent.init(); otel_agent.score('thumbs', 1, comment='Yes', trace_id='{trace_id}')"
    )

    assert stored(store) == [("thumbs", 1, None, "Yes")]
    assert means("--by", "agent") == {"shop": [(1, 1)]}


@pytest.mark.parametrize("value", [float("nan"), float("inf"), None, [1], "", 10**400, "x" * 201])
def test_a_bad_value_is_a_warning(provider, store, caplog, value):
    answer(provider, thumbs=value)

    assert stored(store) == []
    assert "its value must be" in caplog.text


def test_a_score_that_belongs_to_no_trace_is_a_warning(provider, store, caplog):
    answer(provider)

    otel_agent.score("thumbs", True)
    otel_agent.score("thumbs", True, trace_id="7")

    assert stored(store) == []
    assert "outside a chat" in caplog.text
    assert "32 hex digits" in caplog.text


def test_over_http(provider, store, site):
    good = {"trace_id": answer(provider), "name": "thumbs", "value": True, "comment": "<b>Fine</b>"}
    wrong = [
        {"value": None},
        {"value": {}},
        {"value": 1e300},
        {"name": ""},
        {"trace_id": "7"},
        {"comment": "x" * 20_001},
    ]

    statuses = [
        site.post("/evals/api/scores", json=good | change).status_code for change in [*wrong, {}]
    ]

    assert statuses == [400] * 6 + [200]
    assert stored(store) == [("thumbs", 1, None, "<b>Fine</b>")]
    assert "&lt;b&gt;Fine" in site.get("/evals/chats/1").text


def test_a_thumb_that_is_pressed_again_counts_once(provider, store, site):
    answer(provider)

    for up in ("true", "true", "false"):
        assert site.post("/evals/chats/1/thumb", data={"up": up}).status_code == 200

    assert means("--by", "agent") == {"shop": [(0, 1)]}


def test_is_the_cheaper_model_good_enough(provider, store, site):
    for question, model, value in (
        ("a", "gpt-5", 1),
        ("b", "gpt-5-mini", 0.25),
        ("c", "gpt-5-mini", 0.75),
    ):
        answer(provider, question, model, helpful=value)
    answer(provider, "unrated")
    with otel_agent.chat("lead"):
        answer(provider, "d", "gpt-5-mini")
        answer(provider, "e", "gpt-5-mini", helpful=0.5)

    assert means("--by", "model") == {"gpt-5": [(1, 1)], "gpt-5-mini": [(0.5, 3)], None: [(0.5, 1)]}
    assert "0.50 (3)" in cli.text("usage", "--by", "model")
    assert "0.50" in site.words("/analytics")
    assert site.requests(score="helpful<0.5") == ["b"]
    by_score = site.requests(sort="score", helper="shop")
    assert by_score[0] == "b"
    assert by_score[-3:] == ["c", "a", "unrated"]


def test_it_leaves_as_the_conventions_event(provider, application, default_store):
    otel_agent.init(tracer_provider=application)

    trace_id = answer(provider, helpful=0.25)

    ((carrier, event),) = ((one, event) for one in application.spans() for event in one.events)
    assert event.name == "gen_ai.evaluation.result"
    assert f"{carrier.context.trace_id:032x}" == trace_id
    assert dict(event.attributes) == {
        "gen_ai.evaluation.name": "helpful",
        "gen_ai.evaluation.score.value": 0.25,
    }


def test_it_reaches_a_server_over_otlp(server, default_store):
    program = "import otel_agent\notel_agent.init(db='none')\nwith otel_agent.chat(): otel_agent.score('tone', 'rude')"

    run_python(program, "assert otel_agent.flush(60)", OTEL_EXPORTER_OTLP_ENDPOINT=server)

    assert stored(default_store) == [("tone", None, "rude", None)]
    assert len(default_store.chats()) == 1


@pytest.mark.parametrize("form", ["event", "log of a span", "log of a response"])
def test_the_receiver_reads_the_event_once(site, default_store, form):
    call = {"gen_ai.operation.name": "chat", "gen_ai.response.id": "r1"}
    events = [{"name": "gen_ai.evaluation.result", "attributes": otlp.pairs(RESULT)}] * (
        form == "event"
    )
    ids = {"traceId": f"{1:032x}", "spanId": f"{1:016x}"} if form == "log of a span" else {}

    for _ in range(2):
        otlp.send(site, span(1, call, events=events))
        if not events:
            otlp.log(
                site,
                record(
                    2,
                    RESULT | {"gen_ai.response.id": "r1"},
                    eventName="gen_ai.evaluation.result",
                    **ids,
                ),
            )

    assert stored(default_store) == [("helpful", 0.25, None, "Too short.")]
    assert len(site.requests(score="helpful")) == 1


def test_scores_go_where_their_chats_go(provider, store):
    for name, value in (("old", 0), ("new", 1)):
        with otel_agent.session(name):
            answer(provider, thumbs=value)
    cli.command("export", "old", "--output", "old.jsonl")

    cli.command("prune", "--keep", 1)
    assert stored(store) == [("thumbs", 1, None, None)]
    cli.command("import", "old.jsonl")
    cli.command("import", "old.jsonl")

    assert len(stored(store)) == 2
    assert means("--by", "session") == {"old": [(0, 1)], "new": [(1, 1)]}
