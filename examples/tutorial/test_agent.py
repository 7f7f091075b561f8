import pytest
from agent import ask


@pytest.mark.agent_limits(max_cost_usd=0.10)
def test_it_finds_the_warranty(agent_trace):
    answer = ask("Is my battery under warranty?")

    assert [finding.kind for finding in agent_trace.findings] == []
    assert "two years" in answer
