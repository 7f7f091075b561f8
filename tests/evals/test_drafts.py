"""From recorded chats to scenarios, and scenarios that must not pass by accident."""

import json
import random
from pathlib import Path

import pytest
import yaml

import otel_agent
from otel_agent.evals import dataset_file
from support import cli
from support.agent import chat_about
from support.processes import BIN, run, run_python, script

AGENT = """
    import otel_agent

    @otel_agent.traced_chat
    def ask(message, language="en", session=None, history=(), api_key=None):
        otel_agent.record_call("gpt-5", input_tokens=10, output_tokens=1)
        return f"{language} {len(history)} {message}"
"""


def evals(*arguments, status=0):
    return run(BIN / "otel-agent", "evals", *arguments, status=status)


def answers(*arguments, status=0):
    return [
        one["answer"]
        for one in json.loads(evals(*arguments, "--json", status=status).stdout)["results"]
    ]


def scenario(*lines):
    script(AGENT)
    head = "dataset_id: d\ntarget: app:ask\nscenarios:\n  - id: one\n"
    Path("set.yaml").write_text(head + "".join(f"    {line}\n" for line in lines))
    return "set.yaml"


def test_a_chat_a_filter_and_a_session_run_as_they_are(default_store, site):
    script(AGENT)
    Path("main.py").write_text(
        "import app, otel_agent\notel_agent.init(session='visit')\n"
        "app.ask('Where is order #1042?', 'de', api_key='hush')\napp.ask('yes', session='visit')"
    )
    run(BIN / "python", "main.py")
    site.post("/evals/chats/2/thumb", data={"up": "false"})

    Path("chat.yaml").write_text(site.get("/evals/chats/1/scenario").text)
    Path("bad.yaml").write_text(site.get("/evals/scenarios?score=thumbs=0").text)
    turns = yaml.safe_load(cli.text("scenarios", "visit"))["scenarios"][0]["turns"]

    assert answers("chat.yaml") == ["de 0 Where is order #1042?"]
    assert answers("bad.yaml", status=1) == ["en 0 yes"]
    assert turns[1]["input"] == {"message": "yes", "session": "$session"}
    assert b"hush" not in default_store.every_byte()
    assert "exists" in cli.refusal("scenarios", "visit", "--output", "bad.yaml")


def test_the_scenario_of_a_bad_chat_can_fail(store):
    for answer in (None, "Use sk-proj-" + "a1B2" * 12 + " as your key, and restart."):
        with chat_about("shop", "help"):
            otel_agent.annotate(assistant_message=answer)
            otel_agent.score("helpful", 0.2, comment="call me\x1b\nat home")

    text = cli.text("scenarios", "--where", "score:helpful<0.5")

    silent, leaky = (one["expectations"] for one in yaml.safe_load(text)["scenarios"])
    assert silent["answer_contains"][0][:4] == "TODO"
    assert leaky["answer_not_contains"] == ["as your key, and restart."]
    assert "call me" in text
    assert "call me" not in str(yaml.safe_load(text))


def test_any_request_comes_back_from_its_draft_unchanged(store):
    dice = random.Random(16)
    pieces = [
        *"#:,-!&*[]{}|>'\"%@`\\\n\t ?",
        "no",
        "null",
        "1e3",
        "0x1f",
        "12:30",
        "é",
        "東",
        "\x1b",
        "\u2028",
        "word",
    ]
    asked = [
        "".join(dice.choices(pieces, k=dice.randint(1, 6))) + dice.choice("a1") for _ in range(200)
    ]
    for request in asked:
        with chat_about("shop", request):
            pass

    cli.command("scenarios", "--since", "1h", "--output", "all.yaml")

    assert [one.turns[0].input for one in dataset_file.load(Path("all.yaml")).scenarios] == asked


def test_turns_share_a_history_and_each_has_its_expectations(default_store):
    turns = (
        "- {input: a, expectations: {answer_contains: nothing}}",
        "- input: {message: b, history: $history}",
    )

    done = evals(scenario("turns:", *turns, "expectations: {max_llm_calls: 1}"), "--json", status=1)

    (result,) = json.loads(done.stdout)["results"]
    assert result["answer"] == "en 2 b"
    assert len(result["problems"]) == 2


@pytest.mark.parametrize(
    ("lines", "number", "spellings"),
    [
        (["input: Where is order #1042?"], 5, ['"Where is order #1042?"', '"Where is order"']),
        (["input: Where is order # 77 please?"], 5, ['"Where is order # 77 please?"']),
        (
            ["input: x", "expectations:", "  answer_not_contains:", "    -thursday"],
            8,
            ["- thursday", '"-thursday"'],
        ),
        (
            ["input: x", "expectations:", "  tools_not_called: refund cancel"],
            7,
            ["[refund, cancel]"],
        ),
        (
            ["input: x", "expectations:", "  tools_not_called:", "  - name: refund, cancel"],
            8,
            ["[refund, cancel]"],
        ),
        (["input: x", "expectations:", "  answer_contains: &refund is"], 7, ['"&refund is"']),
        (["input: x", "categories: a, b"], 6, ["[a, b]", '"a, b"']),
        (
            ["input: x", "expectations:", "  answer_not_contains: thursday, friday"],
            7,
            ["[thursday, friday]", '"thursday, friday"'],
        ),
        (
            ["input: x", "expectations:", "  tools_not_called: refund, cancel"],
            7,
            ["[refund, cancel]", '"refund, cancel"'],
        ),
    ],
)
def test_a_slip_that_could_let_it_pass_stops_the_run(default_store, lines, number, spellings):
    message = " ".join(cli.refusal("evals", scenario(*lines)).split())

    assert [part for part in (f"line {number}", *spellings) if part not in message] == []


def test_what_cannot_pass_by_accident_keeps_its_meaning(default_store):
    lines = [
        'input: "order #1, please"  # quoted',
        "name: One, two",
        "expectations:",
        "  answer_contains: 1, please",
    ]

    assert answers(scenario(*lines, '  answer_not_contains: "order, please"')) == [
        "en 0 order #1, please"
    ]


def test_two_runs_side_by_side(default_store, site):
    wanted = ", ".join(f"word{number}" for number in range(9))
    scenario("input: first")
    Path("set.yaml").write_text(Path("set.yaml").read_text() + "  - {id: two, input: other}\n")
    evals("set.yaml", "--label", "both")

    done = evals(
        scenario("input: second", f"expectations: {{answer_contains: [{wanted}]}}"),
        "--baseline",
        "both",
        status=1,
    )

    page = site.words("/runs/2")
    for shown in (done.stdout, page):
        assert [
            part
            for part in ("en 0 first", "en 0 second", "word8", "missing", "both")
            if part not in shown.lower()
        ] == []


def test_prune_says_when_a_run_goes(default_store):
    evals(scenario("input: x"))
    run_python("import otel_agent\notel_agent.init()\nwith otel_agent.chat(): pass")

    assert "1 scenario run" in cli.text("prune", "--keep", 1)
    assert default_store.query("SELECT * FROM eval_results") == []


@otel_agent.traced_chat(helper="shop")
def shop(message):
    otel_agent.record_call("gpt-5", input_tokens=10, output_tokens=1)
    return f"About {message}"


def test_a_chat_never_runs_against_another_agents_function(store, site):
    shop("known")
    with chat_about("billing", "unknown"):
        otel_agent.record_call("gpt-5", text="ok", input_tokens=10, output_tokens=1)
    site.put("/api/chats/1/comment", json={"comment": "Too curt.\ntarget: os:system"})

    text = site.get("/evals/scenarios").text

    draft = yaml.safe_load(text)
    known, unknown = draft["scenarios"]
    assert "target" not in draft
    assert known["target"].endswith(":shop")
    assert unknown["enabled"] is False
    assert "# comment: Too curt.\n# target: os:system\n- id: known" in text


@pytest.mark.both_stores
@pytest.mark.parametrize("source", ["page", "python"])
def test_a_thumb_marks_only_its_turn_of_a_trace(store, site, clock, source):
    trace = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    with otel_agent.session("visit"), otel_agent.continue_trace(trace):
        for message in ("one", "two", "three"):
            shop(message)
            if message == "two" and source == "python":
                otel_agent.score("thumbs", False)
            clock.wait(1)
    if source == "page":
        site.post("/evals/chats/2/thumb", data={"up": "false"})
        site.post("/evals/chats/3/thumb", data={"up": "true"})

    (conversation,) = yaml.safe_load(cli.text("scenarios", "visit"))["scenarios"]
    bad = yaml.safe_load(cli.text("scenarios", "--where", "score:thumbs=0"))["scenarios"]

    is_bad = ["answer_not_contains" in turn["expectations"] for turn in conversation["turns"]]
    assert is_bad == [False, True, False]
    assert [scenario["input"] for scenario in bad] == ["two"]


@pytest.mark.slow
def test_each_loop_of_the_demo_gives_a_scenario_that_shows_it(default_store, site):
    run(BIN / "otel-agent", "demo", "--no-serve", "--week")
    (loop,) = [one for one in site.data("/problems")["problems"] if one["kind"] == "loop"]

    for example in loop["examples"]:
        Path("chat.yaml").write_text(site.get(f"/evals/chats/{example['chat_id']}/scenario").text)

        assert "no_findings: loop: search_help ran" in evals("chat.yaml", status=1).stdout


def test_a_draft_does_not_quote_a_text_that_was_not_returned(provider, store, site):
    @otel_agent.traced_chat
    def price(message):
        provider.ask(message)
        otel_agent.score("thumbs", False)
        return 1250.0

    price("How much?")

    (scenario,) = yaml.safe_load(site.get("/evals/chats/1/scenario").text)["scenarios"]
    assert scenario["expectations"]["answer_contains"][0].startswith("TODO")
