"""Each kind of finding: what fires it, and what comes near and must not."""

import json
import sys
from pathlib import Path

import pytest

import otel_agent
from otel_agent.analysis.findings.about_calls import is_same_model
from support import cli
from support.agent import Agent, runaway
from support.processes import BIN, run, shared
from support.provider import HELLO, Raw

pytestmark = pytest.mark.both_stores

LONG_PROMPT = "You are careful. " * 600


def only(kind):
    (finding,) = cli.findings()
    assert finding["kind"] == kind
    cli.command(*finding["command"].split()[1:])  # the next command works
    return finding


def tools(*names):
    return [{"type": "function", "function": {"name": name, "parameters": {}}} for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--decorated"]])
def test_the_runaway_story(flags):
    done = run(BIN / "otel-agent", "run", "--", sys.executable, shared("tools/story.py"), *flags)

    loop, large, *_ = cli.findings()
    said = "request 3: grep ran 84 times and found nothing each time ($0.2272, 91% of the session"
    assert (
        loop["message"].removesuffix(")").partition("; ")[0] == said
    )  # a slow machine adds the time
    assert len(loop["span_ids"]) == 84
    assert loop["trace_id"] == cli.data("report")["chats"][2]["trace_id"]
    assert large["kind"] == "large_message"
    assert "a read_file result of 40,000 characters" in large["message"]
    assert "grep ran 84 times" in done.stderr


def test_rephrased_searches_that_find_nothing(agent):
    runaway(agent)

    finding = only("loop")
    # 13 of the 15 calls, at $0.000325 each
    assert (
        finding["message"]
        == "request 2: grep ran 12 times and found nothing each time ($0.00422, 87% of the session)"
    )
    assert finding["cost_usd"] == 0.004225
    assert finding["evidence"][0] == 'grep({"pattern":"flaky0"}) -> []'


def same(times):
    return [("status", {"job": 1}, "queued")] * times


def cycle(rounds):
    return [("read", {"path": "a"}, "x = 1"), ("test", {}, "1 failed")] * rounds


def attempt(n):
    return [
        ("edit", {"old": "x = y", "new": f"x = {n}"}, "ok"),
        ("test", {}, f"expected 7, not {n}"),
    ]


def each(name, result, times):
    return [(name, {"q": n}, result) for n in range(times)]


@pytest.mark.parametrize(
    ("runs", "said"),
    [
        (same(3), "status ran 3 times with the same arguments and the same result"),
        (cycle(3), "read and test ran 6 times in a cycle of 2 calls with the same results"),
        (
            [one for n in range(3) for one in [*same(1), ("read", {"path": n}, f"file {n}")]],
            "status ran 3 times with the same arguments and the same result",
        ),
        (
            [
                one
                for n in range(3)
                for one in [*attempt(n), ("bash", {"command": "git checkout -- a.py"}, "")]
            ],
            "bash ran 3 times with the same arguments and the same result",
        ),
        (
            [
                one
                for n in range(3)
                for one in [*attempt(n), ("edit", {"old": f"x = {n}", "new": "x = y"}, "ok")]
            ],
            "edit ran 3 times and each time took back the edit before",
        ),
        (each("search", "No results found.", 5), "search ran 5 times and found nothing each time"),
        (
            each("lookup", {"results": [], "total": 0}, 5),
            "lookup ran 5 times and found nothing each time",
        ),
        (each("search", {"result": []}, 5), "search ran 5 times and found nothing each time"),
        (
            each("search_log", {"lines": [], "count": 0}, 5),
            "search_log ran 5 times and found nothing each time",
        ),
        (
            [("ls", {"path": n}, []) for n in range(10)],
            "ls ran 10 times and found nothing each time",
        ),
        (
            [
                one
                for n in range(5)
                for one in [("grep", {"q": n}, []), ("think", {"thought": n}, "ok")]
            ],
            "grep ran 5 times and found nothing each time",
        ),
        (
            [
                ("bash", {"command": f"cd src && grep x{n} ."}, {"stdout": "", "exit_code": 1})
                for n in range(5)
            ],
            "bash ran 5 times and found nothing each time",
        ),
        (
            [("pytest", {}, f"1 failed in 0.1{n}s") for n in range(4)],
            "pytest ran 4 times with the same arguments and the same result",
        ),
        (each("fetch", {"status": 503}, 5), "fetch ran 5 times and failed each time"),
        (each("fetch", "Error: 403", 5), "fetch ran 5 times and failed each time"),
        (
            [("bash", {"command": f"grep x{n} ."}, "") for n in range(5)],
            "bash ran 5 times and found nothing each time",
        ),
    ],
)
def test_loops(agent, runs, said):
    agent.user("go")
    for one in runs:
        agent.use(*one)
    agent.answer()

    assert only("loop")["message"].startswith(f"request 1: {said} (")


HEALTHY = {
    "forty edits": each("edit_file", "ok", 40),
    "silent writes": each("write_file", "", 12),
    "silent commands": [("bash", {"command": f"mkdir d{n}"}, "") for n in range(12)],
    "thirty files": [("read_file", {"path": n}, f"contents of {n}") for n in range(30)],
    "two of the same": same(2),
    "two rounds": cycle(2),
    "four empty searches": each("grep", [], 4),
    "polling that advances": [("status", {"job": 1}, f"{n}%") for n in range(12)],
    "the same test after each edit": [
        one for n in range(12) for one in [("edit", {"n": n}, "ok"), ("test", {}, "ok")]
    ],
    "a failing test after each edit in a shell": [
        ("bash", {"command": command}, result)
        for n in range(12)
        for command, result in [
            (f"sed -i 's/a/b{n}/' a.py", ""),
            ("pytest", {"exit_code": 1, "stdout": "1 failed"}),
        ]
    ],
    "paging": [
        one for n in range(9) for one in [("next_page", {}, "ok"), ("look", {}, f"page {n}")]
    ],
    "the same call now and then": [
        one
        for n in range(5)
        for one in [*same(1), *[("read", {"path": (n, m)}, "text") for m in range(3)]]
    ],
    "debugging": [("bash", {"command": f"python {n}.py"}, f"NameError: x{n}") for n in range(6)],
    "searches that often hit": [
        ("grep", {"q": n}, [] if n % 3 else [f"a.py:{n}"]) for n in range(15)
    ],
    "a clean linter": each("lint", {"errors": []}, 12),
    "a clean scan": each("scan_file", "No vulnerabilities found", 30),
    "no diagnostics": each("get_diagnostics", [], 30),
    "tickets without comments": [("list_comments", {"ticket": n}, []) for n in range(9)],
    "tickets about a missing page": [
        ("get_ticket", {"id": n}, f"'page not found' on /{n}") for n in range(6)
    ],
    "logs of errors": [("read_log", {"id": n}, f"ERROR: disk {n}\n" * 200) for n in range(6)],
    "jobs that failed": [
        ("get_job", {"id": n}, {"id": n, "error": "out of memory"}) for n in range(6)
    ],
    "inserts": [("run_query", {"sql": f"INSERT INTO t VALUES ({n})"}, []) for n in range(12)],
    "one failure": [("fetch", {"q": n}, f"page {n}" if n else "Error: 500") for n in range(3)],
    "rare failures": [
        ("fetch", {"q": n}, f"page {n}" if n % 10 else "Error: 500") for n in range(20)
    ],
    "a result just under the size": [("read_file", {}, "x " * 9_999)],
    "many long files": [("read_file", {"path": n}, f"{n} " * 13_000) for n in range(3)],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_work_has_no_findings(agent, name):
    agent.user("go")
    for one in HEALTHY[name]:
        agent.use(*one)
    agent.answer()

    assert cli.findings() == []
    assert cli.data("report")["total"]["tool_calls"] == len(HEALTHY[name])


def test_searches_asked_for_at_once_are_no_loop(agent):
    agent.user("go").use_together(each("grep", [], 6)).answer()
    assert cli.findings() == []


def test_the_same_call_in_each_request_is_no_loop(agent):
    for n in range(6):
        agent.user(f"question {n}").use("clock", {}, "noon").answer()
    assert cli.findings() == []


def test_the_same_failure_in_each_request_is_a_loop(agent):
    for _ in range(3):
        agent.user("yes, book it").use("book", {"flight": 1}, "Error: sold out").answer()
    assert "3 requests from 1 on: book ran 3 times and failed each time" in only("loop")["message"]


def test_a_loop_costs_the_calls_for_its_own_steps_and_is_told_once(agent):
    agent.user("go")
    for n in range(3):
        agent.use("status", {}, "queued").use("read", {"path": n}, "text")
    for n in range(9):
        agent.use("edit", {"path": n}, "ok")
    for _ in range(3):
        agent.use("status", {}, "queued")
    agent.answer()

    # Six calls asked for it and one read its last result, at $0.000325 each.
    assert only("loop")["cost_usd"] == 0.002275
    assert only("loop")["evidence"] == ["status({}) -> queued"]


def test_a_tool_that_is_meant_to_poll(provider, default_store):
    Path("otel-agent.toml").write_text('[loops]\nignore = ["wait_for_*"]')
    otel_agent.init(limits=otel_agent.Limits(max_repeats=2))
    agent = Agent(provider).user("deploy")
    for _ in range(6):
        agent.use("wait_for_build", {}, "running")
    agent.answer()

    assert cli.findings() == []
    Path("otel-agent.toml").write_text('[loops]\nignored = ["wait_for_build"]')
    assert 'did you mean "ignore"?' in cli.refusal("diagnose")
    Path("otel-agent.toml").unlink()
    assert cli.kinds() == ["loop"]


def test_a_result_that_the_model_answered_with_nothing(agent):
    agent.user("go").use("read", {}, "text").answer("")
    assert only("unanswered_result")["evidence"] == ["read({}) -> text"]


@pytest.mark.parametrize(("tool", "kinds"), [("grep", ["unanswered_result"]), ("final_answer", [])])
def test_a_program_that_gives_up_after_running_a_tool(agent, tool, kinds):
    with otel_agent.chat():
        agent.user("go").use("read", {}, "text").use(tool, {}, "found")
        otel_agent.traced_tool(name=tool)(lambda: "found")()
    assert cli.kinds() == kinds


def test_arguments_that_are_not_recorded_whole_are_not_the_same(store):
    ocr = otel_agent.traced_tool(lambda page: "ok")
    with otel_agent.chat():
        for page in range(6):
            ocr(bytes([page]))
    assert cli.findings() == []


def test_a_large_result(agent):
    agent.user("go").use("read_file", {"path": "big.log"}, "x " * 15_000)
    agent.use("edit", {}, "ok", input=8000).answer(input=8000)

    finding = only("large_message")
    assert (
        "a read_file result of 30,000 characters was resent once (about $0.01" in finding["message"]
    )
    assert 0.019 < finding["cost_usd"] < 0.02  # nearly all of two inputs at $0.01


def test_an_image_is_not_a_large_message(agent):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 20_000}}
    agent.user([{"type": "text", "text": "what is this"}, image]).answer().user("and why").answer()
    assert cli.findings() == []


def talk(agent, turns):
    for n in range(turns):
        agent.user(f"fact number {n}").answer(f"noted {n}", input=1000)


def test_a_history_that_loses_its_start(agent):
    talk(agent, 4)
    del agent.messages[1:5]
    agent.user("what was the first fact").answer(input=400)

    finding = only("context_truncated")
    assert "request 5: the history lost 4 messages (2 user, 2 assistant)" in finding["message"]
    assert finding["evidence"][:2] == [
        "first between calls 4 and 5",
        "dropped, user: fact number 0",
    ]
    assert cli.data("info")["compression"] == {
        "count": 1,
        "messages_removed": 4,
        "tokens_saved": 600,
        "mean_ratio": 2.5,
        "incomplete": False,
    }


def test_a_compression_that_was_told_counts_once_and_is_no_finding(agent):
    talk(agent, 4)
    del agent.messages[1:5]
    otel_agent.event("compression", messages_removed=4, tokens_before=900, tokens_after=300)
    agent.user("go on").answer()

    compression = cli.data("info")["compression"]
    assert cli.findings() == []
    assert compression["count"] == 1
    assert compression["tokens_saved"] == 600
    assert compression["mean_ratio"] == 3
    assert "The context was compressed once" in cli.text("info")


def test_a_new_conversation_or_a_side_call_loses_nothing(agent, provider):
    talk(agent, 3)
    Agent(provider, system="Write a title.").user("a talk about facts").answer()
    agent.user("more").answer()
    Agent(provider).user("Write a summary of this conversation: facts").answer()
    Agent(provider).user("Executive summary of Q3 sales, please").answer()

    assert cli.findings() == []
    assert cli.data("info")["compression"] is None


def test_a_clock_in_the_system_prompt_misses_the_cache(agent):
    agent.user("go")
    for minute in range(3):
        agent.messages[0] = {"role": "system", "content": f"It is 09:0{minute}. {LONG_PROMPT}"}
        agent.use("edit", {"n": minute}, "ok", input=3000)

    finding = only("cache_miss")
    assert (
        "2 calls missed the cache for about 6,000 tokens, since the system prompt changed"
        in finding["message"]
    )
    assert finding["evidence"][0] == "the first difference is in the system prompt, at character 11"
    assert finding["cost_usd"] == pytest.approx(6000 * (1.25 - 0.125) / 1e6)


def test_a_miss_also_costs_writing_the_cache_again(provider, store):
    for minute in range(2):
        provider.reply(input=3000, written=3000)
        provider.anthropic().messages.create(
            model="claude-sonnet-4-5",
            max_tokens=9,
            system=f"It is 09:0{minute}. {LONG_PROMPT}",
            messages=[HELLO],
        )
    assert only("cache_miss")["cost_usd"] == pytest.approx(3000 * (3.75 - 0.30) / 1e6, rel=0.01)


def test_tools_in_another_order_miss_the_cache(agent):
    agent.user("go")
    for names in (("a", "b"), ("b", "a")):
        agent.options["tools"] = tools(*names)
        agent.use("a", {"first": names[0]}, "ok", input=3000)
    assert "since the list of tools changed" in only("cache_miss")["message"]


def test_a_cache_that_expired(agent):
    agent.user("go").use("edit", {}, "ok", input=3000).answer(input=3100, cached=3000)
    agent.clock.wait(400)
    agent.user("again").answer(input=3200)
    assert "it expired during a pause" in only("cache_miss")["message"]


def test_a_miss_that_the_program_cannot_help_is_minor(agent):
    agent.user("go").use("edit", {}, "ok", input=3000).use(
        "test", {}, "ok", input=3100, cached=3000
    ).answer(input=3200)

    assert cli.findings() == []
    assert cli.kinds("--all") == ["cache_miss"]
    assert "To see 1 minor finding, run: otel-agent diagnose" in cli.text("diagnose")
    cli.command("check")
    cli.command("check", "--fail-on", "cache_miss", status=1)


@pytest.mark.parametrize(("tokens", "cached"), [(3000, 2900), (900, 0)])
def test_a_change_that_costs_no_cache(agent, tokens, cached):
    agent.user("go")
    for minute in range(3):
        agent.messages[0] = {"role": "system", "content": f"{LONG_PROMPT} It is 09:0{minute}."}
        agent.use("edit", {"n": minute}, "ok", input=tokens, cached=cached)
    assert cli.findings() == []


def test_another_model_answered(agent):
    agent.user("one").answer(model="gpt-5-2025-08-07")
    assert cli.findings() == []
    agent.user("two").answer(model="gpt-5-mini")
    assert (
        "request 2: gpt-5 was asked for, but gpt-5-mini answered once"
        in only("model_mismatch")["message"]
    )


@pytest.mark.parametrize(
    ("asked", "served", "is_same"),
    [
        ("claude-sonnet-4-5", "claude-sonnet-4-5-20250929", True),
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514", True),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5-20251001", True),
        ("anthropic/claude-sonnet-4.5", "anthropic/claude-4.5-sonnet-20250929", True),
        ("mistral-large-latest", "mistral-large-2411", True),
        ("gpt-4", "gpt-4-0613", True),
        ("openrouter/auto", "openai/gpt-5", True),
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("gpt-5", "gpt-5.4", False),
        ("claude-sonnet-4", "claude-sonnet-4-5-20250929", False),
        ("claude-opus-4-5", "claude-sonnet-4-5", False),
        ("llama3:70b", "llama3:8b", False),
    ],
)
def test_which_names_are_one_model(asked, served, is_same):
    assert is_same_model(asked, served) == is_same


def test_a_tool_that_was_not_offered(agent):
    agent.options["tools"] = tools("read_file")
    agent.user("one").use("read_file", {}, "text").answer()
    assert cli.findings() == []
    agent.user("two").use("readfile", {}, "no such tool").answer()
    assert only("unknown_tool")["evidence"] == ["offered: read_file", "the nearest is read_file"]


def test_a_tool_that_often_fails(store):
    @otel_agent.traced_tool
    def deploy(target):
        return {"success": target % 2 == 0, "target": target}

    with otel_agent.chat():
        for target in range(4):
            deploy(target)

    assert "request 1: deploy failed 2 of 4 times" in only("tool_errors")["message"]


def test_a_slow_tool(agent):
    agent.user("one").use("build", {"n": 1}, "ok", seconds=4).answer()
    assert cli.findings() == []
    agent.user("two").use("build", {"n": 2}, "ok", seconds=36).answer()
    assert only("slow_tools")["message"] == (
        "request 2: build took about 36.0s in 1 slow run (36.0s, 90% of the session's time)"
    )


def test_a_tool_that_waits_for_a_sub_agent_is_not_slow(store, clock):
    @otel_agent.traced_tool
    def research():
        with otel_agent.chat("researcher"):
            clock.wait(30)
            otel_agent.record_call("gpt-5", input_tokens=1, output_tokens=1, latency_ms=30_000)

    with otel_agent.chat():
        research()
    assert cli.findings() == []


def test_retries(agent, provider):
    agent.client = provider.openai(max_retries=2)
    provider.fail(429, "slow down")
    agent.user("one").answer()
    assert cli.findings() == []
    provider.fail(429, "slow down")
    agent.user("two").answer()

    finding = only("retries")
    assert "requests 1 and 2: 2 attempts failed and had to be repeated" in finding["message"]
    assert "slow down" in finding["evidence"][0]


@pytest.mark.parametrize(
    ("reason", "tokens", "fires"), [("length", 50, True), ("length", 1, False), ("stop", 50, False)]
)
def test_output_that_was_cut(provider, store, reason, tokens, fires):
    choice = {"message": {"content": "The"}, "finish_reason": reason}
    body = {
        "model": "gpt-5",
        "choices": [choice],
        "usage": {"prompt_tokens": 9, "completion_tokens": tokens},
    }
    provider.script.append(Raw([json.dumps(body).encode()]))
    provider.ask()
    assert cli.kinds() == ["output_cut"] * fires


def test_unknown_costs_name_their_cause(provider, store):
    provider.fail(400)
    with pytest.raises(Exception, match="400"):
        provider.ask("a refused request costs nothing")
    assert cli.findings() == []
    provider.ask(model="house-blend")
    list(provider.ask(stream=True))

    no_price, no_usage = (finding["message"] for finding in cli.findings())
    assert cli.kinds() == ["unknown_cost"] * 2
    assert "no price for house-blend" in no_price
    assert "no usage came back" in no_usage


def test_the_most_at_stake_comes_first(agent):
    runaway(agent, greps=5)
    agent.user("think hard").answer(model="gpt-5.4", output=50_000)
    assert cli.kinds() == ["model_mismatch", "loop"]


def test_without_text_it_says_what_it_could_not_check(provider):
    otel_agent.init(content=False)
    runaway(Agent(provider))

    diagnosis = cli.data("diagnose")
    assert diagnosis["findings"] == []
    assert "no stored text" in diagnosis["notes"][0]
