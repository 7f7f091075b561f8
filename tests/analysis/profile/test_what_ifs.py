"""A what-if predicts the bill that the changed agent then really gets."""

import copy

import pytest

import otel_agent
from support import cli
from support.metered import ClaudeAgent, MeteredClaude, tool, words

TOOLS = [tool("read"), tool("test")]
UNUSED = [tool(f"spare_{number}") for number in range(20)]


def work(agent, clock=None, pause=0, steps=12):
    """Play two requests, in which results of very different sizes come back."""
    for request in ("fix the tests", "and now the docs"):
        agent.user(request)
        for step in range(steps):
            name, size = ("test", 3000) if step % 4 == 0 else ("read", 300 + 20 * step)
            agent.use(name, words(size, f"w{len(agent.messages)}x"))
        agent.answer()
        if pause:
            clock.wait(pause)


def claude(provider, **options):
    return ClaudeAgent(provider, **{"system": words(1500), "tools": TOOLS} | options)


def what_if(*changes, session="before"):
    options = [word for change in changes for word in ("--what-if", change)]
    return cli.data("profile", session, *options)["what_if"]


def cost_of(session):
    return cli.data("info", session)["cost_usd"]


def with_changed_results(agent, change):
    """Make an agent send each result as `change` returns it, given how many come after it."""

    def as_sent():
        messages = copy.deepcopy(agent.messages)
        results = [one["content"][0] for one in messages if "tool_use_id" in one["content"][0]]
        for later, block in enumerate(reversed(results)):
            block["content"] = change(block["content"], later)
        return messages

    agent.as_sent = as_sent
    return agent


@pytest.mark.parametrize(
    ("before", "change", "after", "pause"),
    [
        (None, "cache=on", "5m", 0),
        (None, "cache=on", "5m", 600),
        (None, "cache=1h", "1h", 600),
        ("5m", "cache=1h", "1h", 600),
        ("5m", "cache=1h", "1h", 0),
        ("5m", "cache=on", "5m", 600),
    ],
)
def test_the_cache(provider, store, clock, before, change, after, pause):
    for session, ttl in (("before", before), ("after", after)):
        with otel_agent.session(session):
            work(claude(provider, ttl=ttl), clock, pause)

    assert what_if(change)["cost_usd"] == pytest.approx(cost_of("after"), rel=0.005)


def test_calls_that_share_only_their_system_prompt(provider, store):
    for session, ttl in (("before", None), ("after", "5m")):
        server = MeteredClaude()
        with otel_agent.session(session):
            for number in range(10):
                agent = claude(provider, ttl=ttl, claude=server)
                agent.options.pop("cache_control", None)
                agent.user(f"{number} {words(200)}").answer()

    assert what_if("cache=on")["cost_usd"] == pytest.approx(cost_of("after"), rel=0.03)


MARK = {"type": "ephemeral"}


def with_a_changing_system_prompt(provider, server, number, *, marked):
    tools = [tool("read", 1200), tool("test") | ({"cache_control": MARK} if marked else {})]
    agent = ClaudeAgent(provider, f"It is {number} o'clock. {words(300)}", tools, claude=server)
    agent.user(f"{number} {words(50)}").answer()


def with_a_new_document(provider, server, number, *, marked):
    agent = ClaudeAgent(provider, system=words(1500), claude=server)
    if marked:
        agent.options["system"][0]["cache_control"] = MARK
    agent.user(f"{number} {words(4000)}").answer()


def with_the_same_document(provider, server, number, *, marked):
    agent = ClaudeAgent(provider, claude=server)
    document = {"type": "text", "text": words(8000)} | ({"cache_control": MARK} if marked else {})
    question = {"type": "text", "text": f"{number} is the number of this question"}
    agent.messages.append({"role": "user", "content": [document, question]})
    agent.answer()


@pytest.mark.parametrize(
    ("ask", "place"),
    [
        (with_a_changing_system_prompt, "on the last tool, and nowhere later"),
        (with_a_new_document, "on the last block of the system prompt, and nowhere later"),
        (with_the_same_document, "on the last block that all the requests have in common"),
    ],
)
def test_the_advice_names_the_mark_that_was_priced(provider, store, ask, place):
    for session in ("before", "after"):
        server = MeteredClaude()
        with otel_agent.session(session):
            for number in range(10):
                ask(provider, server, number, marked=session == "after")

    (saving,) = (one for one in cli.data("profile", "before")["savings"] if not one["needs_test"])
    (finding,) = (one for one in cli.findings("before") if one["kind"] == "cache_off")

    assert place in saving["advice"]
    assert finding["evidence"] == [saving["advice"]]
    really_saved = cost_of("before") - cost_of("after")
    assert saving["saves_usd"] == pytest.approx(really_saved, abs=0.03 * cost_of("before"))


def test_a_tool_that_other_sessions_use_is_not_to_be_dropped(provider, store):
    with otel_agent.session("other"):
        claude(provider, tools=TOOLS + UNUSED).user("go").use("spare_0", "ok").answer()
    with otel_agent.session("before"):
        work(claude(provider, tools=TOOLS + UNUSED))

    advice = cli.data("profile")["savings"][-1]["advice"]

    assert "spare_1," in advice
    assert "spare_0" not in advice


def test_a_tools_own_cap_wins_over_the_general_one(provider, store):
    with otel_agent.session("before"):
        work(claude(provider))

    both = what_if("cap-results=100", "cap-results=test:9000")

    assert both["cost_usd"] == what_if("cap-results=read:100")["cost_usd"]


def test_the_profile_points_to_a_prompt_that_breaks_the_cache(provider, store):
    agent = claude(provider, ttl="5m").user("go")
    for step in range(4):
        agent.options["system"][0]["text"] = f"It is {step} o'clock. {words(1500)}"
        agent.use("read", "ok")

    assert "since the system prompt changed" in " ".join(cli.data("profile")["notes"])


def test_a_prompt_under_the_minimum_is_not_cached(provider, store):
    with otel_agent.session("before"):
        work(ClaudeAgent(provider, model="claude-haiku-4-5", system=words(100)), steps=0)

    assert what_if("cache=on")["saves_usd"] == 0
    assert cli.kinds("--all") == []


@pytest.mark.parametrize("ttl", [None, "5m", "1h"])
def test_changes_to_the_prompt(provider, store, ttl):
    def cap(text, _):
        return " ".join(text.split()[:500])

    def mask(text, later):
        return text if later < 5 else words(6, "old")

    agents = {
        "before": claude(provider, ttl=ttl, tools=TOOLS + UNUSED),
        "dropped": claude(provider, ttl=ttl),
        "capped": with_changed_results(claude(provider, ttl=ttl, tools=TOOLS + UNUSED), cap),
        "masked": with_changed_results(claude(provider, ttl=ttl, tools=TOOLS + UNUSED), mask),
        "both": with_changed_results(claude(provider, ttl=ttl), cap),
    }
    for session, agent in agents.items():
        with otel_agent.session(session):
            work(agent)

    def error(session, *changes):
        return abs(what_if(*changes)["cost_usd"] - cost_of(session)) / cost_of("before")

    assert error("dropped", "drop-tools=unused") < 0.02
    assert error("capped", "cap-results=500") < 0.01
    assert error("masked", "keep-results=5") < 0.03
    assert error("both", "cap-results=500", "drop-tools=unused") < 0.02
    assert what_if("cap-results=test:500")["cost_usd"] > what_if("cap-results=500")["cost_usd"]


def test_a_change_that_breaks_the_cache_costs_more(provider, store):
    work(claude(provider, ttl="5m"))

    said = cli.text("profile", "--what-if", "keep-results=5")

    assert "more." in said
    assert "same steps" in said


def test_a_summary_is_paid_for(provider, store):
    agent = ClaudeAgent(provider).user(words(996))
    with otel_agent.session("before"):
        agent.use("read", words(9991)).use("read", words(91)).answer()

    # The second call is preceded by one that reads its 11,000 tokens and writes 2,000.
    input_tokens = 1000 + 11_000 + 2000 + 2100
    output_tokens = 3 + 2000
    expected = input_tokens * 3e-6 + output_tokens * 15e-6
    assert what_if("compact-at=10k")["cost_usd"] == pytest.approx(expected, rel=0.001)


def test_another_model_with_its_long_context_tier(provider, store):
    with otel_agent.session("before"):
        for prompt_tokens in (100_000, 300_000):
            provider.reply(input=prompt_tokens, output=1000)
            provider.ask(f"question {prompt_tokens}")

    short = 100_000 * 2.5e-6 + 1000 * 15e-6
    long = 300_000 * 5e-6 + 1000 * 22.5e-6
    assert what_if("model=gpt-5.4")["cost_usd"] == pytest.approx(short + long)


def test_a_model_without_a_price_has_no_answer(provider, store):
    with otel_agent.session("before"):
        provider.ask()

    found = what_if("model=unheard-of")

    assert found["cost_usd"] is None
    assert "no price for unheard-of" in found["reason"]


def test_calls_without_a_price_get_that_of_the_new_model(provider, store):
    with otel_agent.session("before"):
        provider.ask(model="unheard-of")

    assert what_if("cache=on")["cost_usd"] is None
    assert what_if("model=gpt-5")["cost_usd"] == 0.000325
    assert what_if("model=gpt-5")["saves_usd"] is None


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("magic=1", "the changes are cache=on, cache=1h, drop-tools=unused"),
        ("cache=yes", 'did you mean "cache='),
        ("cap-results=lots", 'needs a whole number of at least 1, and not "lots"'),
        ("keep-results=-1", "needs a whole number"),
        ("compact-at=" + "9" * 5000, "needs a whole number"),
        ("model=", "there is no change"),
        ("cache=on,cache=1h", "contradict each other"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_change_is_named(given, problem):
    assert problem in cli.refusal("profile", "--what-if", given)


def test_changes_as_people_type_them(provider, store):
    provider.ask()

    found = cli.data("profile", "--what-if", " Cache=ON, cap_results=mcp:db:1,000,compact-at=50K")

    assert found["what_if"]["changes"] == [
        "cache=on",
        "cap-results=mcp:db:1000",
        "compact-at=50000",
    ]


def test_the_fixes_are_priced_alone_and_together(provider, store):
    with otel_agent.session("before"):
        work(claude(provider, tools=TOOLS + UNUSED))

    found = cli.data("profile")
    savings = {saving["change"]: saving for saving in found["savings"]}

    # Masking old results would save a lot alone, but would undo the cache.
    assert list(savings) == ["cache=on", "cap-results=1000", "drop-tools=unused"]
    for change, saving in savings.items():
        assert saving["saves_usd"] == pytest.approx(what_if(change)["saves_usd"])
        assert saving["needs_test"] == (change != "cache=on")
    assert "cache_control" in savings["cache=on"]["advice"]
    assert "of test to 1,000 tokens" in savings["cap-results=1000"]["advice"]
    assert all(one["name"] in savings["drop-tools=unused"]["advice"] for one in UNUSED)
    together = found["savings_together"]["saves_usd"]
    assert together == pytest.approx(what_if(*savings)["saves_usd"])
    assert together < sum(saving["saves_usd"] for saving in savings.values())


def test_an_agent_that_is_lean_gets_no_fix(provider, store):
    agent = claude(provider, ttl="5m").user("go")
    agent.use("read", words(100)).use("test", words(100)).answer()

    assert cli.data("profile")["savings"] == []
    assert "None of the usual changes" in cli.text("profile")
