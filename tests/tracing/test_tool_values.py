"""Arguments and results are copied without harm, whatever they are."""

import dataclasses
import json
import weakref

import pytest

from otel_agent import traced_chat, traced_tool


def test_awkward_values_are_copied_and_never_consumed(store):
    @dataclasses.dataclass
    class Point:
        x: float
        password: str = dataclasses.field(repr=False, default="hidden")

    class Hostile:
        def __repr__(self):
            raise RuntimeError

    cycle, once = [], iter([1, 2])
    cycle.append(cycle)

    result = traced_tool(lambda *values: once)(
        cycle, b"\xff", Point(float("nan")), Hostile(), "é\0\ud83d", {1: {2}}
    )
    cycle.append("later")

    assert list(result) == [1, 2]
    values = json.loads(store.only_tool().args_json)["values"]
    assert values == [
        ["[cut: it contains itself]"],
        "<1 bytes>",
        {"x": "nan"},
        "<Hostile>",
        "é\0?",
        {"1": [2]},
    ]


@pytest.mark.slow
def test_results_that_cannot_be_looked_at_or_only_once(store):
    class Queue(list):
        def __iter__(self):
            while self:
                yield self.pop()

    dead, queue = weakref.proxy(Queue()), Queue([1, 2])

    assert traced_chat(traced_tool(lambda: dead))() is dead
    assert len(traced_tool(lambda: queue)()) == 2
    traced_tool(lambda: {"data": ["z" * 1000] * 2000, "success": False})()

    assert [(tool.success, tool.result_json[:5]) for tool in store.tools()[1:]] == [
        (1, "[1,2]"),
        (0, '{"dat'),
    ]
