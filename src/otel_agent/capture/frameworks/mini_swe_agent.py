"""Record each run of mini-swe-agent as a chat."""

from otel_agent.capture.frameworks.hooks import begin_task, hook

LIBRARIES = {"mini-swe-agent": "minisweagent"}


def install() -> None:
    hook("minisweagent.agents.default", ["DefaultAgent.run"], begin_task)
