"""One entry of `[[budgets]]`: a cap on what is spent in a day or a month."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from typing import Literal, NamedTuple

PERIODS = ("day", "month")
GROUPS = ("user", "key", "agent")
ATTRIBUTE = "attr:"
_NAMES = {"day": "the daily budget", "month": "the monthly budget"}


class BudgetRule(NamedTuple):
    max_cost_usd: float
    period: Literal["day", "month"]
    per: str | None = None  # one of GROUPS, or an attribute; None is one budget for everything

    @property
    def attribute(self) -> str | None:
        """The name of the attribute whose values each have a budget."""
        if self.per and self.per.startswith(ATTRIBUTE):
            return self.per.removeprefix(ATTRIBUTE)
        return None

    def start_ns(self, now_ns: int) -> int:
        """Return when the period began, which was at a midnight in this machine's zone."""
        first_day = date.fromtimestamp(now_ns // 10**9)
        if self.period == "month":
            first_day = first_day.replace(day=1)
        return int(datetime.combine(first_day, time()).timestamp()) * 10**9

    def title(self, value: str | None) -> str:
        """Name the budget of one user, key, agent or value, as in `the daily budget of user "ann"`."""
        group = self.attribute or self.per
        if group is None:
            return _NAMES[self.period]
        if value is None:
            return f"{_NAMES[self.period]} of calls with no {group}"
        return f'{_NAMES[self.period]} of {group} "{value}"'

    def title_of_each(self) -> str:
        group = self.attribute or self.per
        return f"{_NAMES[self.period]} of each {group}" if group else _NAMES[self.period]

    def __str__(self) -> str:
        each = f" for each {self.attribute or self.per}" if self.per else ""
        return f"${self.max_cost_usd:,.15g} a {self.period}{each}"


class Used(NamedTuple):
    """How much of one budget is gone, in USD."""

    spent: float = 0  # it includes the estimates for calls that ended without a cost
    in_flight: float = 0  # the estimates for calls that are running
    unknown_calls: int = 0  # which `spent` leaves out: they are running, or have no estimate
    estimated_calls: int = 0

    def plus(self, other: "Used") -> "Used":
        return Used._make(one + another for one, another in zip(self, other, strict=True))


class UnpricedModel(NamedTuple):
    provider: str
    request_model: str | None
    response_model: str | None


BudgetKey = tuple[
    BudgetRule, int, str | None
]  # with the start of the period, and the user, key, agent or value


class Reading(NamedTuple):
    """What a store says about all budgets. It is a sum of parts, so that a new reading can share the older calls."""

    parts: Sequence[Mapping[BudgetKey, Used]]
    unpriced_models: frozenset[UnpricedModel] = frozenset()

    def of(self, key: BudgetKey) -> Used:
        total = Used()
        for part in self.parts:
            if key in part:
                total = total.plus(part[key])
        return total

    def budgets(self) -> set[BudgetKey]:
        return {key for part in self.parts for key in part}
