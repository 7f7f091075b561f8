"""The `agent_trace` fixture and the `agent_limits` marker. A suite that uses neither loads only this file."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from otel_agent.testing import AgentTrace

_TRACE = pytest.StashKey["AgentTrace"]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "agent_limits(**limits): stop and fail at otel_agent.Limits(**limits)"
    )


def pytest_itemcollected(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and item.get_closest_marker("agent_limits"):
        # First, so that it covers the other fixtures; in a new list, since a test's parameters share theirs.
        item.fixturenames = [
            "agent_trace",
            *(name for name in item.fixturenames if name != "agent_trace"),
        ]


@pytest.fixture
def agent_trace(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> "Iterator[AgentTrace]":
    """This test's chats, calls, tool calls, cost and findings, in a store of its own."""
    from otel_agent import testing

    markers = reversed(list(request.node.iter_markers("agent_limits")))  # the closest wins
    limits = {
        name: value for marker in markers for name, value in testing.limits_of(marker).items()
    }
    with testing.recording(
        tmp_path_factory.mktemp("agent_trace") / "evals.sqlite", limits
    ) as trace:
        request.node.stash[_TRACE] = trace
        yield trace


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, "pytest.TestReport", None]:
    outcome = yield
    report = outcome.get_result()
    if report.when != "call" or (trace := item.stash.get(_TRACE, None)) is None:
        return
    if report.passed and (breach := trace._breach()):
        report.outcome, report.longrepr = "failed", breach
    if report.failed:
        report.sections.append(("otel-agent receipt", trace.receipt))
