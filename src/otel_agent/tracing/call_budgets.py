"""One model call's part in its budgets."""

import contextlib
import time

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request, Response
from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.rules.limits import CannotEnforce
from otel_agent.tracing import admission, state
from otel_agent.tracing.budgets import accounting, estimates
from otel_agent.tracing.budgets.amounts import MODEL_CALLS
from otel_agent.tracing.budgets.budget import Budget
from otel_agent.tracing.budgets.period_budgets import PeriodBudgets
from otel_agent.tracing.budgets.reservations import Reservation
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.state import Recorder


class CallBudgets:
    """Reserves an estimate in a call's budgets when it starts, and settles that when it ends."""

    def __init__(self, recorder: Recorder, chat: Chat, request: Request, provider: str) -> None:
        self.reservation: Reservation | None = None
        self._recorder = recorder
        self._chat = chat
        self._request = request
        self._provider = provider
        self._of_chat = admission.budgets_in(chat)
        self._budgets: list[Budget] = []  # those, and the ones of the current periods
        self._size: estimates.RequestSize | None = None

    @staticmethod
    def are_needed(recorder: Recorder, chat: Chat) -> bool:
        """Whether a call that starts now in this chat has any budget."""
        return bool(recorder.ledger.periods or admission.budgets_in(chat))

    def check(self) -> None:
        """Raise if the call would be refused, and count nothing. Another process is to make it."""
        if self.try_to_reserve(blocks_thread=False):
            accounting.withdraw(self._budgets, MODEL_CALLS, self.reservation)

    def try_to_reserve(self, *, blocks_thread: bool) -> bool:
        """Reserve room for the call, or return False if it must wait for others to end.

        It raises LimitExceeded or CannotEnforce.
        """
        try:
            self._find_budgets(must_enforce=not self._recorder.ledger.warn_only)
            reservation = self._new_reservation(blocks_thread=blocks_thread)
            is_admitted = admission.admit(
                self._recorder, self._chat, self._budgets, MODEL_CALLS, reservation
            )
        except CannotEnforce as error:
            admission.note_refusal(self._recorder, self._chat, f"stopped the program: {error}")
            raise
        if is_admitted:
            self.reservation = reservation
        return is_admitted

    def count_finished_call(self) -> None:
        """Count a call that is over already, and so cannot be refused."""
        self._find_budgets(must_enforce=False)
        accounting.count(self._budgets, MODEL_CALLS)

    @property
    def attributes(self) -> dict[str, object]:
        """What other processes need in order to count the running call against the [[budgets]]."""
        periods = self._recorder.ledger.periods
        if periods is None:
            return {}
        attributes: dict[str, object] = {attr.RECORDER: periods.recorder_id}
        if self.reservation and self.reservation.estimate.likely.cost_usd is not None:
            attributes[attr.BUDGET_ESTIMATE] = self.reservation.estimate.likely.cost_usd
        return attributes

    def settle(
        self, response: Response | None, cost: float | None, *, is_replayed: bool
    ) -> float | None:
        """Count what the call spent, and return that cost. `response` is None if no model ran.

        A limit cannot wait for usage that never comes, so that may be an estimate.
        """
        spending = None
        if response is not None and self._needs_usage():
            spending = self._recorder.estimator.after(
                self._provider, self._request, response, cost, time.time_ns()
            )
            spending = spending._replace(is_replayed=is_replayed)
        # The program has its answer, so it is the next call that is refused.
        with contextlib.suppress(CannotEnforce):
            accounting.settle(self._budgets, self.reservation, spending)
        if spending is None:
            return None
        return spending.amount.cost_usd

    def _find_budgets(self, *, must_enforce: bool) -> None:
        """Collect the call's budgets. Each try does this again, as a new day may have begun."""
        self._budgets = list(self._of_chat)
        periods = self._recorder.ledger.periods
        is_offline = state.replay is not None and not state.replay.mode.goes_live
        if periods is None or is_offline:
            return
        self._budgets += periods.of_call(self._value_for, must_enforce=must_enforce)
        self._note_if_unpriced_elsewhere(periods)

    def _note_if_unpriced_elsewhere(self, periods: PeriodBudgets) -> None:
        """Tell the estimator if the store has calls to this model whose cost is unknown."""
        if periods.reading is None:
            return
        for provider, request_model, served_model in periods.reading.unpriced_models:
            if provider == self._provider and request_model == self._request.model:
                self._recorder.estimator.note_unpriced(
                    provider, request_model, served_model, time.time_ns()
                )

    def _needs_usage(self) -> bool:
        return any(budget.needs_usage for budget in self._budgets)

    def _new_reservation(self, *, blocks_thread: bool) -> Reservation | None:
        """Estimate the call, if any of its budgets limits cost or tokens."""
        if not self._needs_usage():
            return None
        if self._size is None:
            self._size = estimates.size_of(self._request)
        estimate = self._recorder.estimator.before(
            self._provider, self._request.model, self._size, time.time_ns()
        )
        return Reservation(estimate, blocks_thread=blocks_thread)

    def _value_for(self, rule: BudgetRule) -> str | None:
        """Return the call's user, key, agent or attribute, as the store will spell it."""
        if rule.per is None:
            return None
        if rule.per == "key":
            return self._chat.owner.key
        if rule.per == "user":
            user = self._chat.current_user()
            return str(user) if user else None
        value = self._chat.span.attribute(rule.attribute or attr.AGENT_NAME)
        if value is None or value == "":
            return None
        if isinstance(value, str):
            return str(value)
        return lenient_json.encode(value)
