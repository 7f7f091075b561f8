"""The `agent_trace` fixture and the `agent_limits` marker.

A suite that uses neither loads only this file.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from otel_agent.testing import AgentTrace

_TRACE = pytest.StashKey["AgentTrace"]()


def pytest_configure(config: pytest.Config) -> None:
    """Register the `agent_limits` marker."""
    config.addinivalue_line(
        "markers", "agent_limits(**limits): stop and fail at otel_agent.Limits(**limits)"
    )


def pytest_itemcollected(item: pytest.Item) -> None:
    """Give the `agent_trace` fixture to each test that has limits, since it enforces them."""
    if isinstance(item, pytest.Function) and item.get_closest_marker("agent_limits"):
        # It comes first, so that it covers the other fixtures. The list must be a new one, since
        # the cases of a parametrized test share theirs.
        others = [name for name in item.fixturenames if name != "agent_trace"]
        item.fixturenames = ["agent_trace", *others]


@pytest.fixture
def agent_trace(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> "Iterator[AgentTrace]":
    """This test's chats, calls, tool calls, cost and findings, in a store of its own."""
    from otel_agent import testing

    limits: dict[str, Any] = {}
    closest_first = list(request.node.iter_markers("agent_limits"))
    for marker in reversed(closest_first):  # so that the closest wins
        limits.update(testing.limits_of(marker))
    db = tmp_path_factory.mktemp("agent_trace") / "evals.sqlite"
    with testing.recording(db, limits) as trace:
        request.node.stash[_TRACE] = trace
        yield trace


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, "pytest.TestReport", None]:
    """Fail a test that broke its limits, and add the receipt to the report of a failed test."""
    outcome = yield
    report = outcome.get_result()
    trace = item.stash.get(_TRACE, None)
    if report.when != "call" or trace is None:
        return
    if report.passed:
        violation = trace._limit_violation()
        if violation:
            report.outcome = "failed"
            report.longrepr = violation
    if report.failed:
        report.sections.append(("otel-agent receipt", trace.receipt))
