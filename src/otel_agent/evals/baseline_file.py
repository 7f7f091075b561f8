"""A baseline as a file to commit. It has no ids, times or answers, so it seldom changes."""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from otel_agent.evals.comparison import Baseline, Comparison
from otel_agent.evals.errors import SetupError
from otel_agent.evals.gate import LATENCY_STEP_MS
from otel_agent.evals.outcomes import FIGURES, ScenarioOutcome

_MAX_BYTES = 8 << 20
_MAX_LATENCY_DRIFT = 0.1  # within which a file keeps the latency that it has

_Amount = Annotated[float, Meta(ge=0, le=1e15)]


class _Scenario(Struct, omit_defaults=True):
    verdict: str
    attempts: Annotated[int, Meta(ge=1, le=10**9)]
    passes: int
    cost_usd: _Amount | None = None
    total_tokens: _Amount | None = None
    llm_calls: _Amount | None = None
    tool_calls: _Amount | None = None
    latency_ms: _Amount | None = None
    deviations: dict[str, _Amount] = {}


class _File(Struct):
    otel_agent_baseline: Literal[1]  # the version of this format
    dataset_id: str
    scenarios: dict[str, _Scenario]


def is_file(name: str) -> bool:
    """Whether the value of `--baseline` names a file, and not a run."""
    if name.isdecimal() or name.lower() == "last":
        return False
    return os.path.isfile(name) or name.lower().endswith(".json")


def read(path: Path, dataset_id: str) -> Baseline:
    """Read the baseline of a dataset. Raises SetupError."""
    outcomes = {
        scenario_id: ScenarioOutcome(scenario_id, None, **msgspec.structs.asdict(saved))
        for scenario_id, saved in _load(path, dataset_id).scenarios.items()
    }
    return Baseline(outcomes, file=str(path))


def _load(path: Path, dataset_id: str) -> _File:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise SetupError(f"{path} is over the limit of {_MAX_BYTES >> 20} MiB for a baseline.")
        saved = msgspec.json.decode(path.read_text("utf-8-sig"), type=_File)
    except OSError as error:
        advice = "--save-baseline writes one"
        raise SetupError(f"Cannot read the baseline {path}: {error.strerror}; {advice}.") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        advice = "If it was one, delete it and save a new one"
        raise SetupError(f"{path} is not a baseline that can be read: {error}. {advice}.") from None
    if saved.dataset_id != dataset_id:
        raise SetupError(f'{path} is the baseline of "{saved.dataset_id}", not of "{dataset_id}".')
    return saved


class BaselineWriter:
    """Saves a run as a baseline. Make it before the run, so that a bad path wastes none."""

    def __init__(self, path: Path, dataset_id: str) -> None:
        """Raise SetupError if the file cannot be written, or is something else."""
        self.path = path
        self._saved = _File(1, dataset_id, {})
        if path.is_dir() or (path.exists() and path.stat().st_size):
            self._saved = _load(path, dataset_id)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SetupError(f"Cannot write {path}: its folder is missing, or it is read-only.")

    def save(self, run: Comparison, ids_in_dataset: set[str]) -> None:
        """Write the run's figures. Scenarios that did not run keep theirs. Raises OSError."""
        scenarios = self._saved.scenarios
        for pair in run.scenarios:
            if pair.now:
                scenarios[pair.scenario_id] = _rounded(pair.now, scenarios.get(pair.scenario_id))
        self._saved.scenarios = {
            name: scenarios[name] for name in sorted(scenarios.keys() & ids_in_dataset)
        }
        self.path.write_bytes(msgspec.json.format(msgspec.json.encode(self._saved)) + b"\n")


def _rounded(outcome: ScenarioOutcome, earlier: _Scenario | None) -> _Scenario:
    saved = _Scenario(outcome.verdict, outcome.attempts, outcome.passes)
    for figure in FIGURES:
        sample = outcome.sample(figure)
        if sample is None:
            continue
        mean, deviation = float(f"{sample.mean:.7g}"), float(f"{sample.deviation:.2g}")
        if figure == "latency_ms":
            mean = _steady_latency(mean, earlier.latency_ms if earlier else None)
            earlier_deviation = earlier.deviations.get(figure, 0) if earlier else None
            deviation = _steady_latency(deviation, earlier_deviation)
        setattr(saved, figure, mean)
        if deviation:
            saved.deviations[figure] = deviation
    return saved


def _steady_latency(ms: float, earlier_ms: float | None) -> float:
    """Round a latency, and keep the earlier one if it is near. No two runs take the same time."""
    if earlier_ms is not None:
        is_near = abs(ms - earlier_ms) < _MAX_LATENCY_DRIFT * earlier_ms
        # A figure that stayed too low would fail the gate for a rise that is none.
        is_jitter = abs(ms - earlier_ms) < LATENCY_STEP_MS and ms < max(earlier_ms, LATENCY_STEP_MS)
        if is_near or is_jitter:
            return earlier_ms
    return float(f"{ms:.2g}") if ms >= LATENCY_STEP_MS / 2 else 0.0
