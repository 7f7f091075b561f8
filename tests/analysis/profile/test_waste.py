"""The findings that the profile supplies."""

import pytest

import otel_agent
from otel_agent.analysis.words import dollars
from support import cli
from support.metered import ClaudeAgent, tool, words

MANY_TOOLS = [tool("read"), *(tool(f"spare_{number}") for number in range(15))]
FEW_TOOLS = [tool("read", 1100), tool("spare", 2000)]


def work(agent, steps, tool_name="read"):
    agent.user("go")
    for step in range(steps):
        agent.use(tool_name, words(50, f"w{step}x"))
    agent.answer()


def saving(change):
    return cli.data("profile", "--what-if", change)["what_if"]["saves_usd"]


@pytest.mark.both_stores
def test_a_cache_that_is_off_and_unused_tools_are_findings_with_their_money(provider, store):
    work(ClaudeAgent(provider, tools=MANY_TOOLS), steps=25)

    found = {finding["kind"]: finding for finding in cli.findings()}
    problems = {one["kind"]: one for one in cli.data("diagnose", "--since", "1d")["problems"]}

    assert found.keys() == problems.keys() == {"cache_off", "unused_tools"}
    for kind, change in (("cache_off", "cache=on"), ("unused_tools", "drop-tools=unused")):
        assert found[kind]["cost_usd"] == pytest.approx(saving(change))
        assert problems[kind]["cost_usd"] == pytest.approx(saving(change))
        failed = cli.command("check", "--fail-on", kind, status=1)
        assert dollars(saving(change)) in failed.stdout


def test_a_cache_that_is_on_is_no_finding(provider, store):
    work(ClaudeAgent(provider, system=words(2000), ttl="5m"), steps=5)

    assert cli.kinds("--all") == []


def test_a_gateway_that_hides_its_cache_is_no_finding(provider, store):
    messages = [{"role": "user", "content": words(2000)}]
    for _ in range(3):
        provider.reply(input=2000)
        provider.anthropic().messages.create(
            model="claude-sonnet-4-5",
            max_tokens=9,
            messages=messages,
            cache_control={"type": "ephemeral"},
        )

    assert "cache_off" not in cli.kinds("--all")


def test_a_few_calls_are_no_evidence_that_a_tool_is_unused(provider, store):
    work(ClaudeAgent(provider, tools=MANY_TOOLS, ttl="5m"), steps=4)

    assert cli.kinds("--all") == []


def test_one_task_that_leaves_a_tool_unused_is_a_minor_finding(provider, store):
    work(ClaudeAgent(provider, tools=FEW_TOOLS, ttl="5m"), steps=25)

    assert cli.kinds() == []
    assert cli.kinds("--all") == ["unused_tools"]


@pytest.mark.both_stores
@pytest.mark.parametrize("is_ever_used", [False, True])
def test_many_short_sessions_are_evidence(provider, store, is_ever_used):
    for number in range(30):
        name = "spare" if is_ever_used and number == 3 else "read"
        with otel_agent.session(f"visit-{number}"):
            work(ClaudeAgent(provider, tools=FEW_TOOLS, ttl="5m"), steps=1, tool_name=name)

    problems = cli.data("diagnose", "--since", "1d")["problems"]

    expected = [] if is_ever_used else [("unused_tools", 30)]
    assert [(problem["kind"], problem["requests"]) for problem in problems] == expected


def test_a_large_message_costs_what_the_profile_says(provider, store):
    agent = ClaudeAgent(provider, ttl="5m").user("go")
    agent.use("read", words(6000)).use("grep", "one").use("grep", "two").answer()

    (finding,) = cli.findings()

    assert finding["kind"] == "large_message"
    assert finding["cost_usd"] == pytest.approx(cli.data("profile")["messages"][0]["cost_usd"])


@pytest.mark.parametrize("opening", ["Summary of the conversation: ", "Notes from before: "])
def test_a_history_that_a_summary_replaced_is_a_minor_finding(provider, store, opening):
    summary = " ".join(f"Step {number} went well." for number in range(20))
    agent = ClaudeAgent(provider, tools=[tool("read")])
    with otel_agent.chat("coder"):
        agent.user("go").use("read", "one").use("read", "two").use("read", "three")
        agent.user("Write down what matters.").answer(summary)
        agent.messages = []
        agent.user(opening + summary).user("Go on.").use("read", "four").answer()

    (finding,) = cli.findings("--all")

    assert finding["minor"]
    assert "a summary replaced" in finding["message"]
