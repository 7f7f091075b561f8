"""Two chats side by side."""

import pytest

import otel_agent
from support import cli
from support.agent import Agent


def play(provider, *tools, system="You fix code.", answer="Done."):
    with otel_agent.chat():
        agent = Agent(provider, system=system).user("fix it")
        for name, arguments, result in tools:
            agent.use(name, arguments, result)
        agent.answer(answer)


READ, EDIT = ("read", {"path": "a", "lines": 5}, "x = 1"), ("edit", {"path": "a"}, "saved")


def first_difference():
    found = cli.data("compare", 1, 2)
    row = None if found["first_difference"] is None else found["rows"][found["first_difference"]]
    return row and (row["kind"], *(side and side["differing"] for side in (row["a"], row["b"])))


@pytest.mark.parametrize(
    ("tools", "options", "expected"),
    [
        ([("read", {"lines": 5, "path": "a"}, "x = 1"), EDIT], {}, None),
        ([READ, EDIT], {"system": "You rush code."}, ("system", "fix", "rush")),
        ([("read", {"path": "b", "lines": 5}, "x = 1"), EDIT], {}, ("tool", "a", "b")),
        ([(*READ[:2], "x = 2"), EDIT], {}, ("result", "1", "2")),
        ([READ, EDIT], {"answer": "Gone."}, ("call", "D", "G")),
    ],
)
def test_the_first_difference(provider, store, tools, options, expected):
    play(provider, READ, EDIT)
    play(provider, *tools, **options)

    assert first_difference() == expected


@pytest.mark.both_stores
def test_steps_line_up_again_after_a_detour(provider, store, site):
    play(provider, READ, EDIT)
    play(provider, READ, *[("grep", {}, [])] * 3, EDIT)
    second = store.chats()[1].trace_id[:12]

    rows = site.data("/compare", a=1, b=second)["comparison"]["rows"]

    assert [
        (row["a"], row["b"]["label"]) for row in rows if not row["same"] and row["kind"] == "tool"
    ] == [(None, "grep")] * 3
    assert [row["same"] for row in rows] == [True] * 5 + [False] * 9 + [True] * 4
    assert "first differ at step 6" in cli.text("compare", 1, second)
    assert [chat["id"] for chat in site.data("/compare", a=1)["alike"]] == [1, 2]
    assert "is no chat" in cli.refusal("compare", 1, 99)


def test_a_tool_that_never_ran_differs_by_its_arguments(provider, store):
    for path in "ab":
        provider.call_tool("delete", {"path": path})
        with otel_agent.chat():
            provider.ask()

    assert first_difference() == ("call", "a", "b")
