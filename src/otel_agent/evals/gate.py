"""The limits of `--max-increase`, which fail a run whose scenarios take more than they did."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from otel_agent.analysis import words
from otel_agent.analysis.noise import Sample, is_within_noise
from otel_agent.evals.outcomes import Pair
from otel_agent.settings import values

# Latency that moves by less than this for each scenario says more about the machine.
LATENCY_STEP_MS = 100

_LIMIT = re.compile(r"\s*(?P<name>\w+)\s*[=:]\s*\+?(?P<percent>\d{1,9}(\.\d+)?)\s*%\s*")
_ROUNDING = 1e-5  # of the figures in a baseline's file


class _Measure(NamedTuple):
    figure: str
    write: Callable[[float], str]


_MEASURES = {
    "cost": _Measure("cost_usd", words.dollars),
    "tokens": _Measure("total_tokens", words.mean),
    "calls": _Measure("llm_calls", words.mean),
    "latency": _Measure("latency_ms", words.duration),
}


class Limit(NamedTuple):
    name: str
    max_increase: float  # 0.2 for 20%


class GateCheck(Struct):
    """The verdict on one limit. A figure is the sum of the scenarios' means for an attempt."""

    name: str
    max_increase: float
    passed: bool
    message: str
    before: float | None = None
    now: float | None = None
    within_noise: bool = False


def parse(options: Sequence[str]) -> list[Limit]:
    """Read limits such as `cost=20%`. An option may list several. Raises ValueError."""
    limits = []
    for option in options:
        for text in option.split(","):
            match = _LIMIT.fullmatch(text)
            if match is None:
                raise ValueError(f'"{text[:40]}" is not a name and a percentage, as cost=20% is')
            name = match["name"].lower()
            if name not in _MEASURES:
                raise ValueError(values.unknown_name_message("figure", name, _MEASURES))
            limits.append(Limit(name, float(match["percent"]) / 100))
    return limits


def check(pairs: list[Pair], limits: list[Limit]) -> list[GateCheck]:
    """Check each limit on the scenarios that both runs have. One that cannot be checked fails."""
    return [_check(pairs, limit) for limit in limits]


def _check(pairs: list[Pair], limit: Limit) -> GateCheck:
    figure = _MEASURES[limit.name].figure
    old: dict[str, Sample] = {}
    new: dict[str, Sample] = {}
    for pair in pairs:
        if pair.before is None or pair.now is None:
            continue
        before, now = pair.before.sample(figure), pair.now.sample(figure)
        if before is None or now is None:
            side = "this run" if now is None else "the baseline"
            return _unchecked(limit, f"it is unknown for {pair.scenario_id} in {side}")
        old[pair.scenario_id] = before
        new[pair.scenario_id] = now
    if not old:
        return _unchecked(limit, "the baseline has none of these scenarios")
    return _verdict(limit, old, new)


def _unchecked(limit: Limit, reason: str) -> GateCheck:
    message = f"{limit.name} cannot be checked, since {reason}."
    return GateCheck(limit.name, limit.max_increase, passed=False, message=message)


def _verdict(limit: Limit, old: dict[str, Sample], new: dict[str, Sample]) -> GateCheck:
    before = round(sum(sample.mean for sample in old.values()), 12)
    now = round(sum(sample.mean for sample in new.values()), 12)
    is_jitter = limit.name == "latency" and abs(now - before) < LATENCY_STEP_MS * len(old)
    is_noise = is_jitter or is_within_noise(list(old.values()), list(new.values()))
    passed = is_jitter or now <= before * (1 + limit.max_increase + _ROUNDING)

    message = _describe_change(limit.name, before, now)
    message += f", {'within' if passed else 'over'} the limit of +{100 * limit.max_increase:g}%."
    if is_jitter:
        message = f"latency moved by under {LATENCY_STEP_MS} ms a scenario, which is noise."
    elif is_noise:
        message += " The difference is within the noise"
        message += "." if passed else ", so a higher --repeat may settle it."
    if not passed and len(old) > 1:
        worst = max(old, key=lambda name: new[name].mean - old[name].mean)
        message += f" It rose most in {worst}."
    return GateCheck(limit.name, limit.max_increase, passed, message, before, now, is_noise)


def _describe_change(name: str, before: float, now: float) -> str:
    write = _MEASURES[name].write
    if write(before) == write(now):
        return f"{name} stayed at {write(now)}"
    growth = words.growth(now / before - 1) if before else ""
    change = f"{name} {'rose' if now > before else 'fell'} from {write(before)} to {write(now)}"
    return f"{change} ({growth})" if growth else change
