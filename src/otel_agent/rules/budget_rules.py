"""Defines budgets, which cap what is spent in a day or a month, and how much of each is used."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from typing import Literal, NamedTuple

PERIODS = ("day", "month")
GROUPS = ("user", "key", "agent")
ATTRIBUTE_PREFIX = "attr:"  # the prefix in `per = "attr:customer"`
_NS_PER_SECOND = 10**9
_TITLES = {"day": "the daily budget", "month": "the monthly budget"}


class BudgetRule(NamedTuple):
    """Holds one entry of `[[budgets]]`."""

    max_cost_usd: float
    period: Literal["day", "month"]
    per: str | None = None  # one of GROUPS, or an attribute; None is one budget for everything

    @property
    def attribute(self) -> str | None:
        """Return the name of the attribute whose values each have a budget, if there is one."""
        if self.per and self.per.startswith(ATTRIBUTE_PREFIX):
            return self.per.removeprefix(ATTRIBUTE_PREFIX)
        return None

    def start_ns(self, now_ns: int) -> int:
        """Return when the period began, which was at a midnight in this machine's zone."""
        first_day = date.fromtimestamp(now_ns // _NS_PER_SECOND)
        if self.period == "month":
            first_day = first_day.replace(day=1)
        midnight = datetime.combine(first_day, time())
        return int(midnight.timestamp()) * _NS_PER_SECOND

    def title(self, value: str | None) -> str:
        """Name the budget of one member of the group, as in `the daily budget of user "ann"`."""
        title = _TITLES[self.period]
        if self._group is None:
            return title
        if value is None:
            return f"{title} of calls with no {self._group}"
        return f'{title} of {self._group} "{value}"'

    def title_of_each(self) -> str:
        """Name all the budgets of this rule, as in `the daily budget of each user`."""
        title = _TITLES[self.period]
        if not self._group:
            return title
        return f"{title} of each {self._group}"

    def __str__(self) -> str:
        cap = f"${self.max_cost_usd:,.15g} a {self.period}"
        if not self._group:
            return cap
        return f"{cap} for each {self._group}"

    @property
    def _group(self) -> str | None:
        """Return what has a budget each, as messages name it."""
        return self.attribute or self.per


class Used(NamedTuple):
    """Holds how much of one budget is gone, in USD."""

    spent: float = 0  # it includes the estimates for calls that ended without a cost
    in_flight: float = 0  # the estimates for calls that are running
    unknown_calls: int = 0  # `spent` leaves these out, as they are running or have no estimate
    estimated_calls: int = 0

    def plus(self, other: "Used") -> "Used":
        """Return the sum of the two, field by field."""
        return Used._make(one + another for one, another in zip(self, other, strict=True))


class UnpricedModel(NamedTuple):
    """Names a model whose calls have no price."""

    provider: str
    request_model: str | None
    response_model: str | None


# One budget: its rule, the start of its period, and its user, key, agent or attribute value
BudgetKey = tuple[BudgetRule, int, str | None]


class BudgetSnapshot(NamedTuple):
    """Holds what a store says about the use of all budgets.

    It is a sum of parts, so that a new reading can share the part for the older calls.
    """

    parts: Sequence[Mapping[BudgetKey, Used]]
    unpriced_models: frozenset[UnpricedModel] = frozenset()

    def of(self, key: BudgetKey) -> Used:
        """Return how much of one budget is used."""
        total = Used()
        for part in self.parts:
            if key in part:
                total = total.plus(part[key])
        return total

    def budgets(self) -> set[BudgetKey]:
        """Return the key of each budget that has been used."""
        keys: set[BudgetKey] = set()
        for part in self.parts:
            keys.update(part)
        return keys
