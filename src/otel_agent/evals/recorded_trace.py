"""A trace as a test or a scenario's `check` sees it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.findings.finding import Finding
from otel_agent.analysis.pages import step_details
from otel_agent.analysis.reports import call_list
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import Session


class RecordedTrace:
    """Gives the user's code the chats, calls, tool calls, cost and findings of a trace.

    Each property calls `open_session`, so a trace that still grows is always read afresh.
    """

    def __init__(self, open_session: Callable[[], AbstractContextManager[Session]]) -> None:
        self._open_session = open_session

    @property
    def chats(self) -> list[step_details.ChatStep]:
        """The chats. Each has `helper` (its agent's name), `status`, `user_message`,
        `assistant_message`, `error`, `cost_usd` and `total_tokens`.
        """
        with self._open_session() as session:
            return [step_details.chat_step(session, chat) for chat in session.chats]

    @property
    def calls(self) -> list[call_list.CallSummary]:
        """The model calls. Each has `request_model`, `response_model`, the token counts,
        `cost_usd` and `outcome`.
        """
        with self._open_session() as session:
            return [call_list.describe(session, call) for call in session.calls]

    @property
    def tool_calls(self) -> list[step_details.ToolStep]:
        """The tool calls. Each has `name`, `arguments`, `result`, `success` and `error`."""
        with self._open_session() as session:
            return [step_details.tool_step(tool) for tool in session.tools]

    @property
    def cost_usd(self) -> float | None:
        """The total cost, or None if any call's cost is unknown. A replayed call counts for what
        it once cost.
        """
        with self._open_session() as session:
            bill = figures.bill_as_recorded(session.calls)
        if bill.unpriced_calls:
            return None
        return bill.cost_usd

    @property
    def findings(self) -> list[Finding]:
        """What `otel-agent diagnose` would report. Each has `kind` and `message`."""
        with self._open_session() as session:
            return diagnose(session, "test").findings
