"""A problem's state, rises, and tests that are no production."""

import contextlib
import itertools
import random

import pytest

import otel_agent
from otel_agent.analysis import differences
from otel_agent.analysis.reports.alerts import Watch
from otel_agent.analysis.reports.violations import Rules
from otel_agent.analysis.selection import Period
from otel_agent.rules.limits import Limits
from otel_agent.rules.volatile import without_dates_and_ids
from support import cli
from support.agent import Agent

pytestmark = pytest.mark.both_stores

DAY = 86_400
_numbers = itertools.count(1)


def tools(*names):
    return [{"type": "function", "function": {"name": name}} for name in names]


@pytest.fixture
def serve(provider, store):
    """Play requests, each in a session of its own. Without a name, the agent has no decorator."""

    def play(times, *, loops=False, name="shop", system="Help.", tokens=100, offered=(), **fields):
        options = {"tools": tools(*offered)} if offered else {}
        options["model"] = fields.pop("model", "gpt-5")
        for number in itertools.islice(_numbers, times):
            chat = otel_agent.chat(name) if name else contextlib.nullcontext()
            with otel_agent.session(f"visit-{number}"), chat:
                if fields:
                    otel_agent.annotate(**fields)
                prompt = system.format(number=number, day=number % 28 + 1)
                agent = Agent(provider, system=prompt, **options).user(f"question {number}")
                for _ in range(4 if loops else 0):
                    agent.use("grep", {"pattern": "x"}, [])
                agent.answer(input=tokens, output=0)

    return play


def problems(*flags):
    return cli.data("diagnose", "--since", "7d", *flags)["problems"]


def states():
    return [(problem["state"], problem["state_detail"]) for problem in problems()]


def test_new_ongoing_fixed_and_back(serve, site, clock):
    clock.wait(-2 * DAY)
    serve(3, loops=True, prompt_version="v1")
    clock.wait(2 * DAY)
    assert states() == [("ongoing", "seen in the agent's latest request")]

    serve(20, name="another agent")
    serve(2, prompt_version="v2", system="Help. Give up early.")
    too_early = "not seen in the 2 requests since prompt v2, but it is too early to tell"
    assert states() == [("ongoing", too_early)]

    serve(18, prompt_version="v2", system="Help. Give up early.")
    (fixed,) = problems()
    assert (fixed["state"], fixed["requests"], fixed["agent_requests"]) == ("fixed", 3, 23)
    assert fixed["version_change"]["added_lines"] == ["Help. Give up early."]
    assert "fixed Not seen in the 20 requests since prompt v2." in site.words("/problems")

    serve(1, loops=True, prompt_version="v3")
    assert states() == [("back", "back since prompt v3")]


def test_a_fixed_problem_sinks_and_crashes_fix_nothing(serve):
    serve(5, loops=True, prompt_version="v1")
    for _ in range(6):
        with contextlib.suppress(KeyError), otel_agent.chat("shop", prompt_version="v2"):
            raise KeyError
    assert [(one["kind"], one["state"]) for one in problems()] == [
        ("loop", "new"),
        ("error", "new"),
    ]

    serve(1, loops=True, name="idle")
    serve(6, prompt_version="v3")

    assert [(one["kind"], one["state"]) for one in problems()] == [
        ("loop", "new"),  # the idle agent still has it
        ("error", "fixed"),
    ]
    assert problems("--where", "agent=shop")[0]["state"] == "fixed"


def test_versions_without_a_name_differ_by_more_than_dates_and_ids(serve):
    old = "Today is 2026-03-{day:02}. You help customer-{number}.\nKeep searching."
    serve(4, loops=True, name=None, system=old, offered=["grep"])
    serve(10, name=None, system="Write a title for this.")
    assert states()[0][0] == "new"

    serve(8, name=None, system=old.replace("Keep", "Stop"), offered=["grep", "give_up"])

    (problem,) = problems()
    change = problem["version_change"]
    assert problem["state_detail"] == f"not seen in the 8 requests since prompt {change['after']}"
    assert (change["removed_lines"], change["added_lines"]) == (
        ["Keep searching."],
        ["Stop searching."],
    )
    assert change["added_tools"] == ["give_up"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Monday, March 2nd, 2026 at 9:05 am", "Friday, December 31, 2027 at 11:40 pm"),
        ("2 March 2026", "31 December 2027"),
        ("3/2/2026", "12/31/2027"),
        ("2026-03-02T09:05:00Z", "2027-12-31T23:40:10Z"),
        ("user_id: 17", "user_id: u-4711"),
        ("123e4567-e89b-12d3-a456-426614174000", "223e4567-e89b-12d3-a456-42661417400f"),
    ],
)
def test_what_a_program_fills_in(one, other):
    assert without_dates_and_ids(f"It is {one}. Try 3 times.") == without_dates_and_ids(
        f"It is {other}. Try 3 times."
    )
    assert "Try 3 times." in without_dates_and_ids(f"It is {one}. Try 3 times.")


def test_a_dear_version_is_a_problem_until_a_cheap_one_follows(serve):
    serve(5, prompt_version="v1")
    serve(5, prompt_version="v2", tokens=3300)

    (rise,) = problems()
    assert rise["title"].startswith("shop costs 33 times as much for each request since prompt v2")
    assert rise["cost_usd"] == pytest.approx(5 * 3200 * 1.25e-6)

    serve(6, prompt_version="v3", tokens=3000)
    assert states()[0][0] == "new"
    serve(6, prompt_version="v4")
    assert states() == [("fixed", "not seen in the 6 requests since prompt v4")]


def test_one_dear_request_is_no_rise(serve):
    serve(5, prompt_version="v1")
    serve(4, prompt_version="v2")
    serve(1, prompt_version="v2", tokens=50_000)

    assert problems() == []


@pytest.mark.parametrize(("failing", "expected"), [(6, ["stock keeps failing"]), (2, [])])
def test_a_tool_that_fails_once_in_each_session(provider, store, failing, expected):
    for number in range(6):
        result = "Error: no connection" if number < failing else "4 left"
        with otel_agent.session(f"visit-{number}"):
            Agent(provider).user(f"item {number}?").use("stock", {"item": number}, result).answer()

    assert [problem["title"] for problem in problems()] == expected


def test_it_says_how_many_chats_it_checked(serve, site):
    serve(2)

    assert "No problems (2 chats checked)" in cli.text("diagnose", "--since", "1d")
    assert "No chat matches (0 chats checked)" in cli.text("diagnose", "--where", "agent=shpo")
    assert "No chat matches" in site.words("/problems", where="agent=shpo")


def test_tests_are_only_in_the_bill(provider, store, site, serve, monkeypatch):
    def loop():
        monkeypatch.setattr(Agent, "_ids", itertools.count(1))  # a replay gives the recorded ids
        with otel_agent.chat("shop", prompt_version="v1"):
            agent = Agent(provider).user("again")
            for _ in range(4):
                agent.use("grep", {}, [])
            agent.answer()

    with otel_agent.session("live"):
        loop()
    with otel_agent.replay("live", by_order=True):
        loop()
    provider.script.clear()
    serve(2, loops=True, prompt_version="v1", scenario_id="s")
    live_usd = 5 * 0.000325

    assert [problem["requests"] for problem in problems()] == [1]
    assert [problem["requests"] for problem in problems("--with-tests")] == [4]
    assert site.data("/problems", tests=1)["checked_chats"] == 4
    assert cli.data("trends")["total"]["now"]["cost_usd"] == pytest.approx(live_usd)
    usage = cli.data("usage", "--by", "prompt_version")
    version, tests = usage["groups"]
    assert (version["key"], version["mean_cost_usd"]) == ("v1", pytest.approx(live_usd))
    assert (tests["key"], tests["chats"]) == ("(tests)", 3)
    assert usage["total"]["cost_usd"] == pytest.approx(live_usd + tests["cost_usd"])
    assert site.data("/analytics")["trends"]["total"]["now"]["chats"] == 1
    assert "tests cost $0.00285" in site.words("/analytics")
    assert len(site.requests(source="test")) == 3
    period = Period(since="2000").without_tests()
    assert len(Watch(store.address, period, Rules(Limits(), None, {"loop"}), [], "").look()) == 1


def test_two_chats_with_the_same_steps_and_other_answers(provider, store, site):
    @otel_agent.traced_chat
    def total(message, cents):
        provider.ask(message)
        return f"{'Thank you. ' * 100}It is ${cents / 100:.2f} in all."

    total("How much?", 1250)
    total("How much?", 125_000)

    for text in (" ".join(cli.text("compare", 1, 2).split()), site.words("/compare", a=1, b=2)):
        assert "$12.50" in text
        assert "$1250.00" in text
        assert "characters are the same" in text
        assert "Nothing that could be compared differs" not in text


def test_marking_differences_loses_no_text():
    rng = random.Random(3)
    words = ["a ", "bb\n", "ccc", " ", "é" * 90, "long " * 100]
    for _ in range(300):
        a, b = ("".join(rng.choices(words, k=rng.randint(0, 8))) for _ in range(2))

        marked = differences.mark(a, b)

        assert ["".join(piece.text for piece in pieces) for pieces in marked] == [a, b]
        same = [[one.text for one in pieces if one.kind != "different"] for pieces in marked]
        assert same[0] == same[1]


def titles():
    return [problem["title"] for problem in problems()]


def test_a_rollback_to_a_dear_version_is_a_rise(serve):
    serve(4, tokens=6000, prompt_version="v1")
    serve(12, prompt_version="v2")
    serve(4, tokens=6000, prompt_version="v1")

    (title,) = titles()
    assert "60 times as much for each request since prompt v1" in title


@pytest.mark.parametrize("name", ["shop", None])
def test_prompts_that_take_turns_are_no_rise(serve, name):
    for _ in range(5):
        serve(1, name=name, system="You help shoppers with orders. Plan: free.")
        serve(1, name=name, system="You help shoppers with orders. Plan: best.", tokens=3000)

    assert titles() == []


def test_a_rise_is_seen_although_each_prompt_names_its_customer(serve):
    for index, customer in enumerate(["Ann", "Bob", "Cy", "Di", "Ed", "Flo", "Gus", "Hal"]):
        serve(1, system=f"Help {customer}.", model="gpt-5-nano" if index < 4 else "gpt-5")

    (title,) = titles()
    assert "since it uses gpt-5" in title


def test_another_unnamed_agent_fixes_nothing(serve):
    serve(5, loops=True, name=None, offered=("grep", "refund"))
    serve(8, name=None, offered=("grep", "mail", "draw"))

    assert [state for state, _ in states()] == ["new"]


def test_a_failing_tool_is_not_fixed_by_going_unused(provider, store, serve):
    def refund(result):
        with otel_agent.session(f"visit-{next(_numbers)}"), otel_agent.chat("shop"):
            Agent(provider, system="Help.").user("Refund me").use("refund", {}, result).answer()

    for _ in range(6):
        refund({"error": "503"})
    serve(8)
    assert [state for state, _ in states()] == ["new"]

    for _ in range(8):
        refund("done")
    assert [state for state, _ in states()] == ["fixed"]
