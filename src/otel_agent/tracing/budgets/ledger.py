"""Which budgets apply to a session, to a chat and to a call."""

from collections import OrderedDict
from typing import NamedTuple

from otel_agent.base import native
from otel_agent.rules.limits import Limits
from otel_agent.settings import Settings
from otel_agent.tracing.budgets import run_budgets
from otel_agent.tracing.budgets.amounts import REPEATS
from otel_agent.tracing.budgets.budget import Budget
from otel_agent.tracing.budgets.chat_limits import UNLIMITED, ChatLimits
from otel_agent.tracing.budgets.period_budgets import PeriodBudgets
from otel_agent.tracing.budgets.run_budgets import SharedBudget

_MAX_SESSIONS = 100_000


class _SessionKey(NamedTuple):
    """A session may have two budgets: one from the settings, and one from `session()`."""

    session: str
    is_from_settings: bool


class Ledger:
    """Holds the budgets that outlast a chat: those of the run, of sessions, and of periods."""

    def __init__(self, settings: Settings, periods: PeriodBudgets | None) -> None:
        self.warn_only = settings.warn_only
        self.periods = periods
        self.for_each_chat = settings.limits
        self.for_each_session: Limits | None = None
        if settings.max_session_cost_usd is not None:
            self.for_each_session = Limits(max_cost_usd=settings.max_session_cost_usd)
        self.warned_limits: set[str] = set()
        self.waiting_calls: set[object] = set()
        self._ignored_in_loops = settings.ignored_in_loops
        self._run_files = run_budgets.inherited()
        self._of_runs = tuple(
            run_budgets.budget_of(file) for file in self._run_files if file.max_cost_usd is not None
        )
        # The one that was used last comes last.
        self._sessions: OrderedDict[_SessionKey, Budget] = OrderedDict()
        self._lock = native.RLock()

    def after_fork(self) -> None:
        self._lock = native.RLock()
        self.waiting_calls = set()
        if self.periods:
            self.periods.after_fork()

    def add_for_each_chat(self, limits: Limits) -> None:
        """Put these limits on each top-level chat that starts from now on."""
        if limits not in self.for_each_chat:
            self.for_each_chat = [*self.for_each_chat, limits]

    def of_session(self, session: str, limits: Limits) -> Budget:
        """Return a session's budget, which lasts from one `session` block to the next."""
        key = _SessionKey(session, is_from_settings=limits is self.for_each_session)
        with self._lock:
            budget = self._sessions.pop(key, None)
            if budget is None or budget.limits != limits:
                budget = self._new_session_budget(key, limits, earlier=budget)
            self._sessions[key] = budget
            if len(self._sessions) > _MAX_SESSIONS:
                self._sessions.popitem(last=False)
            return budget

    def _new_session_budget(
        self, key: _SessionKey, limits: Limits, earlier: Budget | None
    ) -> Budget:
        """Make a session's budget. It goes on from an `earlier` one that had other limits."""
        owner = f'its session "{key.session}"'
        if key.is_from_settings and self._run_files:
            return SharedBudget(self._run_files[-1].path, limits, owner)
        budget = Budget(limits, owner)
        budget.maxima.pop(REPEATS, None)  # a loop stops only the chat that it is in
        if earlier:
            budget.spent = earlier.spent  # the same dictionary, as chats that still run add to it
            budget.estimated = earlier.estimated
            budget.started = earlier.started
        return budget

    def shared_in(self, session: str, of_blocks: tuple[Budget, ...]) -> tuple[Budget, ...]:
        """Return the budgets that the chats of a session share.

        `of_blocks` are the budgets of the `session` blocks around the running code.
        """
        if self.for_each_session:
            return (*of_blocks, *self._of_runs, self.of_session(session, self.for_each_session))
        return (*of_blocks, *self._of_runs)

    def limits_of_chat(
        self,
        session: str,
        *,
        given: Limits | None,
        of_blocks: tuple[Budget, ...],
        of_caller: tuple[Budget, ...],
        is_top_level: bool,
    ) -> ChatLimits:
        """Return the limits of a chat that starts now, with new budgets for those of its own.

        `of_caller` are the budgets of the chat that it works for.
        """
        shared = self.shared_in(session, of_blocks)
        if not (given or shared or of_caller or self.for_each_chat):
            return UNLIMITED

        newly_shared = [budget for budget in shared if budget not in of_caller]
        own = []
        if given:
            own.append(given)
        if is_top_level:
            own += self.for_each_chat
        for budget in newly_shared:
            limits = budget.limits
            if limits.max_repeats:  # each chat counts its repeats for itself
                own.append(Limits(max_repeats=limits.max_repeats, warn_only=limits.warn_only))
        return ChatLimits(
            own=[Budget(limits) for limits in own],
            shared=[*of_caller, *newly_shared],
            warn_only=self.warn_only,
            ignored_in_loops=self._ignored_in_loops,
        )
