"""The budgets that one chat's steps count against."""

from collections.abc import Sequence

from otel_agent.base import native
from otel_agent.rules import loops
from otel_agent.tracing.budgets import accounting
from otel_agent.tracing.budgets.amounts import REPEATS
from otel_agent.tracing.budgets.budget import Breach, Budget


class ChatLimits:
    """Holds a chat's budgets, and watches its steps for loops if one of them limits repeats."""

    def __init__(
        self,
        own: Sequence[Budget] = (),
        shared: Sequence[Budget] = (),
        *,
        warn_only: bool = False,
        ignored_in_loops: Sequence[str] = (),
    ) -> None:
        """`own` began with the chat. `shared` are those of its callers, sessions and runs."""
        self.budgets = (*own, *shared)
        self._own = own
        self._warn_only = warn_only
        self._loop_watch: loops.LoopDetector | None = None
        if any(REPEATS in budget.maxima for budget in self.budgets):
            self._loop_watch = loops.LoopDetector(ignored_in_loops)
        self._lock = native.RLock()

    @property
    def own_breach(self) -> Breach | None:
        """The limit of the chat's own that has stopped it, if one has."""
        for budget in self._own:
            if self._has_stopped(budget):
                return budget.breach
        return None

    @property
    def is_stopped(self) -> bool:
        """Whether any limit has stopped the chat, be it its own or a shared one."""
        return any(self._has_stopped(budget) for budget in self.budgets)

    def _has_stopped(self, budget: Budget) -> bool:
        only_warns = self._warn_only or budget.limits.warn_only
        return budget.breach is not None and not only_warns

    def take_over(self, earlier: "ChatLimits") -> None:
        """Go on counting from where an earlier part of the same task stands."""
        accounting.take_over(self._own, earlier._own)

    def share_loop_watch(self, outer: "ChatLimits") -> None:
        """Count repeats together with the chat whose own task this one works on."""
        if self._loop_watch and outer._loop_watch:
            self._loop_watch = outer._loop_watch
            self._lock = outer._lock

    def leave_out_pause(self, seconds: float) -> None:
        """Keep a pause from counting against the chat's own limit on time."""
        for budget in self._own:
            budget.started += seconds

    @property
    def watches_loops(self) -> bool:
        return self._loop_watch is not None

    def note_sent_along(self, digest: int | None) -> None:
        """Tell the watch for loops what came with the latest results."""
        if self._loop_watch:
            with self._lock:
                self._loop_watch.note_sent_along(digest)

    def note_step(self, step: loops.Step) -> None:
        """Count how often the chat has repeated this step."""
        if self._loop_watch is None:
            return
        with self._lock:
            repeats = max((series.repeats for series in self._loop_watch.add(step)), default=0)
        accounting.note_repeats(self.budgets, repeats)


# Most chats have no limits, and they share this one.
UNLIMITED = ChatLimits()
