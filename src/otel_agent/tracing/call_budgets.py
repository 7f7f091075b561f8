"""One model call's part in its budgets: it reserves an estimate when it starts, and settles it when it ends."""

import contextlib
import time

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request, Response
from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.rules.limits import CannotEnforce
from otel_agent.tracing import admission, state
from otel_agent.tracing.budgets import budget as budgets
from otel_agent.tracing.budgets import estimates
from otel_agent.tracing.budgets.budget import Budget, Reservation
from otel_agent.tracing.chat import Chat


class CallBudgets:
    def __init__(self, chat: Chat, request: Request, provider: str) -> None:
        self.reservation: Reservation | None = None
        self._recorder = chat.recorder
        self._chat = chat
        self._request = request
        self._provider = provider
        self._of_chat = admission.budgets_here(chat.recorder, chat)
        self._budgets: list[Budget] = []
        self._size: estimates.Size | None = None

    def try_to_reserve(self, *, blocks_thread: bool) -> bool:
        """Return False if the call must wait for others to end. Raises LimitExceeded or CannotEnforce."""
        try:
            self._find_budgets(must_hold=not self._recorder.ledger.warn_only)
            reservation = self._new_reservation(blocks_thread)
            is_admitted = admission.admit(
                self._recorder, self._chat, self._budgets, budgets.CALL, reservation
            )
        except CannotEnforce as error:
            admission.note_refusal(self._recorder, self._chat, f"stopped the program: {error}")
            raise
        if is_admitted:
            self.reservation = reservation
        return is_admitted

    def count_finished_call(self) -> None:
        """Count a call that is over already, and so cannot be refused."""
        self._find_budgets(must_hold=False)
        budgets.count(self._budgets, budgets.CALL)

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
        """Count what the call spent, and return that cost. `response` is None if the model never ran."""
        spending = None
        if response is not None and self._needs_usage():
            spending = self._recorder.estimator.after(
                self._provider, self._request, response, cost, time.time_ns()
            )
            spending = spending._replace(is_replayed=is_replayed)
        with contextlib.suppress(
            CannotEnforce
        ):  # the program has its answer, and its next call is refused
            budgets.settle(self._budgets, self.reservation, spending)
        return spending.amount.cost_usd if spending else None

    def _find_budgets(self, *, must_hold: bool) -> None:
        self._budgets = list(self._of_chat)
        periods = self._recorder.ledger.periods
        is_offline = state.replay is not None and not state.replay.goes_live
        if periods is None or is_offline:
            return
        self._budgets += periods.of_call(self._value_for, must_hold=must_hold)
        for model in periods.reading.unpriced_models if periods.reading else ():
            if (model.provider, model.request_model) == (self._provider, self._request.model):
                self._recorder.estimator.note_unpriced(*model, time.time_ns())

    def _needs_usage(self) -> bool:
        return any(budget.reserved for budget in self._budgets)

    def _new_reservation(self, blocks_thread: bool) -> Reservation | None:
        if not self._needs_usage():
            return None
        estimator = self._recorder.estimator
        self._size = self._size or estimates.size_of(self._request)
        estimate = estimator.before(self._provider, self._request.model, self._size, time.time_ns())
        return Reservation(estimate, blocks_thread=blocks_thread)

    def _value_for(self, rule: BudgetRule) -> str | None:
        """Return the call's user, key, agent or attribute, as the store will spell it."""
        if rule.per is None:
            return None
        if rule.per == "key":
            return self._chat.owner.key
        if rule.per == "user":
            user = self._chat.user_here()
            return str(user) if user else None
        value = self._chat.span.attribute(rule.attribute or attr.AGENT_NAME)
        if value is None or value == "":
            return None
        return str(value) if isinstance(value, str) else lenient_json.encode(value)
