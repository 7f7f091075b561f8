"""How much of each daily and monthly budget is used."""

import time
from collections.abc import Sequence

from msgspec import Struct

from otel_agent.analysis.session.figures import grouped
from otel_agent.base.errors import StoreError
from otel_agent.rules.budget_rules import BudgetKey, BudgetRule, BudgetSnapshot, Used
from otel_agent.store.db.database import open_database
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read.budget_spending import Spending
from otel_agent.store.write import pending

_MAX_SHOWN = 15  # of one rule


class BudgetUse(Struct):
    """Holds what has been spent of one budget in its current period."""

    title: str
    period: str
    per: str | None
    key: str | None  # the user, key, agent or value
    since: str
    max_cost_usd: float
    cost_usd: float
    share: float  # 1 and more is used up
    unpriced_calls: int  # which `cost_usd` leaves out
    estimated_calls: int  # for which `cost_usd` has an estimate, as their cost is unknown


def budget_use(store: Snapshot, spending: Spending) -> list[BudgetUse]:
    """Return the budgets in the order of their rules. Within a rule, the most used come first."""
    if not spending.rules:
        return []
    found = []
    reading = spending.read(store)
    in_use = reading.budgets()
    for rule in spending.rules:
        keys = [key for key in in_use if key[0] == rule]
        uses = [_use(key, reading.of(key)) for key in keys]
        found += sorted(uses, key=lambda use: (-use.cost_usd, use.key or ""))
        if not uses:
            untouched = _use((rule, rule.start_ns(time.time_ns()), None), Used())
            untouched.title = rule.title_of_each()
            found.append(untouched)
    return found


def most_used(budgets: list[BudgetUse]) -> tuple[list[BudgetUse], int]:
    """Return the first few budgets of each rule, and how many others there are."""
    by_rule = grouped(budgets, lambda use: (use.period, use.per, use.max_cost_usd))
    shown = [use for uses in by_rule.values() for use in uses[:_MAX_SHOWN]]
    return shown, len(budgets) - len(shown)


def _use(key: BudgetKey, used: Used) -> BudgetUse:
    rule, start_ns, value = key
    spent = round(used.spent, 12)
    share = 1.0  # a budget of zero is used up from the start
    if rule.max_cost_usd:
        share = round(spent / rule.max_cost_usd, 9)
    return BudgetUse(
        title=rule.title(value),
        period=rule.period,
        per=rule.per,
        key=value,
        since=timestamp(start_ns),
        max_cost_usd=rule.max_cost_usd,
        cost_usd=spent,
        share=share,
        unpriced_calls=used.unknown_calls,
        estimated_calls=used.estimated_calls,
    )


class LiveSpending:
    """Reads, for a program that is recording, what the others have spent."""

    def __init__(self, address: str | None, rules: Sequence[BudgetRule], patience: float) -> None:
        # A writer's connection, since that kind is safe across a fork, and marks the calls of
        # killed processes.
        self._database = open_database(address, patience) if address else None
        self._spending = Spending(rules)
        self._has_read = False

    def read(self, recorder_id: str) -> BudgetSnapshot:
        """Read what all recorders but this one have spent. Raises StoreError."""
        if self._database is None:
            raise StoreError("db is none, or OTEL_SDK_DISABLED is true")
        if not self._has_read:  # an earlier run may have left its last calls beside the store
            pending.move_in(pending.folder_of(self._database.address), self._database)
        reading = self._database.read(
            lambda connection: self._spending.read(connection, recorder_id)
        )
        self._has_read = True
        return reading

    def close(self) -> None:
        if self._database:
            self._database.close()
