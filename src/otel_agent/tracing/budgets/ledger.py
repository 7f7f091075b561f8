"""Which budgets apply to a session, to a chat and to a call."""

from collections import OrderedDict
from collections.abc import Sequence

from otel_agent.base import native
from otel_agent.rules.limits import Limits
from otel_agent.settings import Settings
from otel_agent.tracing.budgets import run_budgets
from otel_agent.tracing.budgets.budget import Budget
from otel_agent.tracing.budgets.period_budgets import PeriodBudgets
from otel_agent.tracing.budgets.run_budgets import SharedBudget

_MAX_SESSIONS = 100_000


class Ledger:
    """Holds a recorder's budgets that outlast a chat: those of the run, of sessions, and of days and months."""

    def __init__(self, chosen: Settings, periods: PeriodBudgets | None) -> None:
        self.warn_only = chosen.warn_only
        self.periods = periods
        self.for_each_chat = chosen.limits
        cost = chosen.max_session_cost_usd
        self.for_each_session = None if cost is None else Limits(max_cost_usd=cost)
        self._run_files = run_budgets.inherited()
        self._of_runs = tuple(
            SharedBudget(file.path, Limits(max_cost_usd=file.max_cost_usd), run_budgets.WHOLE_RUN)
            for file in self._run_files
            if file.max_cost_usd is not None
        )
        self.has_defaults = bool(self.for_each_chat or self.for_each_session or self._of_runs)
        self.warned_of: set[str] = set()  # limits
        self.waiting_calls: set[object] = set()
        self._sessions: OrderedDict[tuple[str, bool], Budget] = (
            OrderedDict()
        )  # the last used comes last
        self._lock = native.RLock()

    def after_fork(self) -> None:
        self._lock = native.RLock()
        self.waiting_calls = set()
        if self.periods:
            self.periods.after_fork()

    def add_for_each_chat(self, limits: Limits) -> None:
        if limits not in self.for_each_chat:
            self.for_each_chat = [*self.for_each_chat, limits]
            self.has_defaults = True

    def of_session(self, session: str, limits: Limits) -> Budget:
        """Return a session's budget, which lasts from one `session` block to the next."""
        key = (session, limits is self.for_each_session)
        with self._lock:
            budget = self._sessions.pop(key, None)
            if budget is None or budget.limits != limits:
                budget = self._new_session_budget(session, limits, budget)
            self._sessions[key] = budget
            if len(self._sessions) > _MAX_SESSIONS:
                self._sessions.popitem(last=False)
            return budget

    def _new_session_budget(self, session: str, limits: Limits, earlier: Budget | None) -> Budget:
        owner = f'its session "{session}"'
        if limits is self.for_each_session and self._run_files:
            return SharedBudget(self._run_files[-1].path, limits, owner)
        budget = Budget(limits, owner)
        budget.maxima.pop("max_repeats", None)  # a loop stops only the chat that it is in
        if earlier:
            budget.spent = earlier.spent  # the same dictionary, as chats that still run add to it
            budget.estimated, budget.started = earlier.estimated, earlier.started
        return budget

    def around(self, session: str, of_blocks: tuple[Budget, ...]) -> tuple[Budget, ...]:
        """Return the budgets that the chats of a session share."""
        if self.for_each_session:
            return (*of_blocks, *self._of_runs, self.of_session(session, self.for_each_session))
        return (*of_blocks, *self._of_runs)

    def of_chat(
        self, given: Limits | None, around: Sequence[Budget], is_request: bool
    ) -> tuple[Budget, ...]:
        """Return new budgets for a chat. `around` are the budgets of its sessions."""
        limits = [given] if given else []
        if is_request:
            limits += self.for_each_chat
        for shared in around:
            if shared.limits.max_repeats:
                limits.append(
                    Limits(max_repeats=shared.limits.max_repeats, warn_only=shared.limits.warn_only)
                )
        return tuple(Budget(one) for one in limits)

    def has_stopped(self, budget: Budget) -> bool:
        return bool(budget.breach) and not (self.warn_only or budget.limits.warn_only)
