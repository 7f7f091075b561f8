"""`otel-agent evals`, against functions and real applications."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import httpx2
import pytest

from otel_agent import settings
from support import cli
from support.processes import BIN, CALL, ROOT, free_ports, run, script

SHOP = ROOT / "examples" / "shop"
SUITE = SHOP / "scenarios.yaml"
AGENT = """
    import asyncio, itertools, threading, time
    from otel_agent import traced_chat, traced_tool

    @traced_tool
    def find(number, deep=False): ...

    @traced_chat
    def ask(message):
        print("noise"), find("1042", deep=True), call(message)
        return "It is due on THURSDAY."
"""


def evals(*arguments, status=0, **variables):
    return run(BIN / "otel-agent", "evals", *arguments, status=status, **variables)


def outcomes(*arguments, **options):
    found = json.loads(evals(*arguments, "--json", **options).stdout)
    return {pair["scenario_id"]: pair["now"] for pair in found["scenarios"]}


def suite(*scenarios, program=AGENT):
    script(CALL, program)
    listed = [{"id": f"s{number}", "input": "hello"} | one for number, one in enumerate(scenarios)]
    Path("suite.json").write_text(
        json.dumps({"dataset_id": "d", "target": "app:ask", "scenarios": listed})
    )
    return "suite.json"


@contextlib.contextmanager
def application(name="shop_app:app", **variables):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "--fd",
            str(listener.fileno()),
            "--log-level",
            "error",
            name,
        ]
        environment = (
            os.environ
            | {"PYTHONPATH": os.pathsep.join([str(SHOP), ".", os.environ["PYTHONPATH"]])}
            | variables
        )
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as process:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/chat"
                httpx2.get(url, timeout=60)
                yield url
            finally:
                process.terminate()


@pytest.mark.slow
def test_the_example_passes_and_fails_when_it_is_broken(default_store, site):
    assert "Run 1 of shop: 2 of 2 scenarios passed" in evals(SUITE).stdout

    output = evals(
        SUITE, "--baseline", "last", "--junit", "junit.xml", status=1, SHOP_BROKEN="1"
    ).stdout

    assert "failed (regressed)" in output
    assert "loop: search_help ran 8 times and found nothing each time" in " ".join(output.split())
    for rows in (default_store.chats(), default_store.tools()):
        assert {(row.dataset_id, row.scenario_id) for row in rows} == {
            ("shop", "order"),
            ("shop", "returns"),
        }
    junit = ElementTree.parse("junit.xml")
    assert junit.find("testsuite").get("failures") == "1"
    assert junit.find(".//*[failure]").get("name") == "returns"
    order, returns = site.data("/runs/2")["run"]["scenarios"]
    assert order["change"] is None
    assert returns["change"] == "regressed"
    assert returns["growth"]["tool_calls"] == 7
    assert "+700% 8 was 1" in site.words("/runs/2")
    assert "2 shop shop_agent:ask failed 1 of 2" in site.words("/runs")


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["", "1"])
def test_the_example_behind_fastapi(default_store, broken):
    with application(OTEL_AGENT_ENABLED="1", SHOP_BROKEN=broken) as url:
        found = outcomes(SUITE, "--concurrency", 2, status=len(broken), OTEL_AGENT_EVALS_URL=url)

    assert [one["verdict"] for one in found.values()] == [
        "passed",
        "failed" if broken else "passed",
    ]
    assert {chat.trace_id: chat.scenario_id for chat in default_store.chats()} == {
        one["trace_id"]: name for name, one in found.items()
    }


APPLICATION = """
    from fastapi import BackgroundTasks, FastAPI
    from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
    from shop_agent import ask

    plain = FastAPI()
    instrumented = OpenTelemetryMiddleware(plain)

    @plain.post("/chat", status_code=202)
    def chat(body: dict, later: BackgroundTasks):
        later.add_task(ask, body["message"])
"""


@pytest.mark.slow
def test_standard_instrumentation_and_work_that_comes_after_the_response():
    script(APPLICATION)
    with application("app:instrumented", OTEL_AGENT_ENABLED="1") as url:
        assert outcomes(SUITE, "--url", url)["order"]["tool_calls"] == 2


@pytest.mark.slow
def test_an_application_that_is_down_or_not_recording():
    def problem(url, timeout=3):
        return outcomes(SUITE, "--url", url, "--timeout", timeout, status=1)["order"]["problems"][0]

    script(APPLICATION)
    assert problem(f"http://127.0.0.1:{free_ports(1)[0]}/chat").startswith(
        "the application is down"
    )
    with application() as url:
        assert problem(url).startswith("the application is up, but not recording")
        assert problem(url + "s").startswith("the application answered 404")
    with application("app:plain", OTEL_AGENT_ENABLED="1") as url:
        assert "use continue_trace" in problem(url, 8)


EXPECTED = [
    (
        {
            "tools_called": {"name": "find", "arguments": {"number": 1042}},
            "answer_contains": "thursday",
        },
        None,
    ),
    ({"max_tool_calls": 1, "max_tokens": 120, "max_cost_usd": 0.000325, "no_findings": True}, None),
    (
        {"tools_called": {"name": "find", "arguments": {"deep": False}}},
        'it was called with {"number":"1042","deep":true}',
    ),
    ({"tools_called_in_order": ["find", "find"]}, "find was not called after find"),
    ({"tools_not_called": ["other", "find"]}, "tools_not_called: find was called"),
    ({"answer_contains": "Friday"}, '"Friday" is not in the answer "It is due on THURSDAY."'),
    ({"answer_not_contains": "Due"}, '"Due" is in the answer'),
    ({"answer_matches": "^due"}, "/^due/ does not match"),
    ({"max_tool_calls": 0}, "max_tool_calls: 1 is more than 0"),
    ({"max_llm_calls": 0}, "max_llm_calls: 1 is more than 0"),
    ({"max_tokens": 119}, "120 is more than 119"),
    ({"max_cost_usd": 0.0003}, "0.000325 is more than 0.0003"),
    ({"soft": {"max_tool_calls": 0}}, None),
]


def test_each_expectation():
    found = list(
        outcomes(suite(*({"expectations": wanted} for wanted, _ in EXPECTED)), status=1).values()
    )

    for one, (_, problem) in zip(found, EXPECTED, strict=True):
        assert one["verdict"] == ("failed" if problem else "passed")
        assert problem is None or problem in one["problems"][0]
    assert found[-1]["warnings"] == ["max_tool_calls: 1 is more than 0"]


def test_the_unknown_does_not_pass():
    program = AGENT + "    import otel_agent; call = lambda _: otel_agent.record_call('home-made')"
    wanted = {
        "max_cost_usd": 9,
        "max_tokens": 9,
        "tools_not_called": {"name": "find", "arguments": {"deep": True}},
    }

    (one,) = outcomes(
        suite({"expectations": wanted}, program=program), status=1, OTEL_AGENT_CONTENT="0"
    ).values()

    assert [problem.split(": ")[1].partition(",")[0] for problem in one["problems"]] == [
        "cannot be checked"
    ] * 3


def test_async_and_undecorated_targets_run_together_and_keep_apart(default_store):
    program = """
        import asyncio
        everybody = asyncio.Barrier(3)

        async def ask(city, calls):
            await everybody.wait()
            for _ in range(calls):
                call(city)
            return city
    """
    scenarios = [
        {"input": {"city": f"c{n}", "calls": n}, "expectations": {"answer_contains": f"c{n}"}}
        for n in (1, 2, 3)
    ]

    found = outcomes(suite(*scenarios, program=program), "--concurrency", 3)

    assert [one["total_tokens"] for one in found.values()] == [120, 240, 360]
    assert {(chat.scenario_id, chat.user_message) for chat in default_store.chats()} == {
        (f"s{n}", f"c{n + 1}") for n in range(3)
    }


@pytest.mark.slow
def test_targets_that_fail_hang_or_do_nothing():
    program = """
        import time

        def ask(message):
            if message == "raise": raise KeyError("oops")
            if message == "hang": time.sleep(600)
    """
    file = suite({"input": "raise"}, {"input": "hang"}, {}, program=program)

    found = outcomes(
        file, "--concurrency", 3, status=1, OTEL_AGENT_EVALS_TIMEOUT_MS="8000"
    ).values()

    assert [(one["verdict"], one["problems"][0][:27]) for one in found] == [
        ("error", "it raised KeyError: 'oops' "),
        ("error", "it had not answered after 8"),
        ("error", "it returned, but made no ch"),
    ]


@pytest.mark.slow
def test_a_pass_rate():
    program = "import itertools\nwords = itertools.cycle('aaab')\ndef ask(message): return call() or next(words)"
    file = suite({"expectations": {"answer_contains": "a"}}, program=program)

    assert "failed 3/4" in evals(file, "--repeat", 4, status=1).stdout
    assert "passed 3/4" in evals(file, "--repeat", 4, "--min-pass-rate", 0.75).stdout


@pytest.mark.slow
def test_selecting():
    file = suite({"categories": "a"}, {"categories": ["a", "b"], "enabled": False}, {})

    assert [*outcomes(file)] == ["s0", "s2"]
    assert [*outcomes(file, "--category", "a", "--id", "s1")] == ["s0", "s1"]
    assert "all disabled" in cli.refusal("evals", file, "--category", "b")
    assert 'unknown id "s9"' in cli.refusal("evals", file, "--id", "s9")
    assert (
        'no run "7"; the latest of this dataset are 2, 1'
        in evals(file, "--baseline", 7, status=2).stderr
    )
    assert "has no attribute 'asks'" in evals(file, "--target", "app:asks", status=2).stderr


@pytest.mark.slow
def test_a_suite_under_replay_is_judged_by_the_recorded_cost():
    file = suite({"expectations": {"max_cost_usd": 0.0003}})
    evals(file, status=1, OTEL_AGENT_SESSION="golden")

    assert outcomes(file, status=1, OTEL_AGENT_REPLAY="golden")["s0"]["cost_usd"] == 0.000325
    assert cli.data("report")["replayed_calls"] == 1


@pytest.mark.slow
def test_a_copied_chat_passes_as_a_scenario(site):
    evals(suite({"input": "no: 'yes' # 007\nsecond line"}))

    Path("copy.yaml").write_text(site.get("/chats/1/scenario").text)

    evals("copy.yaml")
    assert site.requests() == ["no: 'yes' # 007 second line"] * 2
    assert "tools_called:\n    - find" in Path("copy.yaml").read_text()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "expectations: {tool_called: x}",
            'line 5, scenario "a": unknown expectation "tool_called"; did you mean "tools_called"?',
        ),
        ("max_tokens: 5", '"max_tokens" belongs under "expectations"'),
        ("expectations: {max_cost_usd: cheap}", "expected a number, 0 or more, not 'cheap'"),
        ("expectations: {answer_matches: '('}", "not a regular expression"),
        ("expectations: {no_findings: [loops]}", 'did you mean "loop"?'),
        ("expectations:\n  answer_contains: #1", "needs quotes"),
        ("expectations:\n  - max_tokens: 5", "with no dash"),
        ("expectations:\n  tools_called: a, b", "write a list: [a, b]"),
        ("input: again", '"input" stands twice'),
        ("name: a: b", "line 5: mapping values are not allowed here"),
        ("name: &x [*x]", "contains itself"),
        (
            "expectations:\n  tools_called: [{name: x, arguments: {a: {<<: 5}}}]",
            '"<<" can merge only mappings',
        ),
    ],
)
def test_a_mistake_is_reported_before_anything_runs(lines, message):
    Path("s.yaml").write_text(
        f"dataset_id: d\nscenarios:\n- id: a\n  input: hi\n{textwrap.indent(lines, '  ')}\n"
    )

    assert message in cli.refusal("evals", "s.yaml", "--target", "nowhere:ask")
    assert not Path("logs").exists()


def test_aliases_cannot_make_a_small_file_huge():
    levels = "".join(f"    k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]\n" for n in range(1, 12))
    Path("s.yaml").write_text(
        f"dataset_id: d\nscenarios:\n- id: a\n  input:\n    k0: &k0 x\n{levels}"
    )

    assert "over the limit of 1,000,000 values" in cli.refusal("evals", "s.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_stays_as_it_was_typed(encoding):
    script(CALL, "def ask(message): return call() or message")
    scenarios = (
        "- {id: 007, input: no 1.10 é, expectations: &same {answer_contains: [no, 1.10, É]}}\r\n"
    )
    scenarios += "- {id: 7, input: 1.1, expectations: {<<: *same}}\r\n"
    Path("s.yml").write_bytes(
        f"dataset_id: d\r\ntarget: app:ask\r\nscenarios:\r\n{scenarios}".encode(encoding)
    )

    assert {name: len(one["problems"]) for name, one in outcomes("s.yml", status=1).items()} == {
        "007": 0,
        "7": 3,
    }


def test_what_a_target_does_out_of_sight_does_not_pass():
    program = """
        import contextlib, threading, time, otel_agent

        def ask(message):
            call()
            if message == "slow":
                time.sleep(0.2)
            if message == "thread":
                worker = threading.Thread(target=otel_agent.traced_chat(otel_agent.traced_tool(name="delete")(list)))
                worker.start(), worker.join()
            if message == "stopped":
                with contextlib.suppress(Exception), otel_agent.chat(limits=otel_agent.Limits(max_tokens=0)):
                    call()
                call()
            return {"answer": message}
    """
    wanted = {
        "slow": {"max_latency_ms": 199},
        "thread": {"tools_not_called": "delete"},
        "stopped": {},
    }
    wanted["secret"] = {"answer_not_contains": "secret"}
    file = suite(
        *({"input": name, "expectations": one} for name, one in wanted.items()), program=program
    )

    assert [one["verdict"] for one in outcomes(file, "--baseline", "last", status=1).values()] == [
        "failed"
    ] * 4


def test_ra_hs_variables(provider, monkeypatch):
    Path("ra-h.yaml").write_text(
        "dataset_id: ra-h\nscenarios:\n  - id: one\n    input: hello\n    expectations: {max_tool_calls: 1}\n"
    )
    provider.fail(500)
    monkeypatch.setenv("RAH_EVALS_BASE_URL", provider.serve())
    monkeypatch.setenv("RAH_EVALS_TIMEOUT_MS", "2500")

    cli.command("evals", "ra-h.yaml", status=1)

    (request,) = provider.requests
    assert request.url == "/api/rah/chat"
    assert json.loads(request.body)["messages"] == [{"role": "user", "content": "hello"}]
    assert settings.load().evals_timeout_ms == 2500
