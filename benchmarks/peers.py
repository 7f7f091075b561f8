"""Run the workloads of `overhead.py` under otel-agent and its lightest peers: `make bench`.

`overhead.py` says where each subject sends its spans.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import overhead

ENVIRONMENTS = Path(__file__).parents[1] / ".venv" / "peers"
PEERS = {
    "official": "opentelemetry-instrumentation-genai-openai==1.3b0",
    "openllmetry": "opentelemetry-instrumentation-openai==0.62.4",
}
PEERS_OVER_OTLP = [f"{name}_otlp" for name in PEERS]
OURS = ["otel_agent", "otel_agent_exporting", "otel_agent_otlp"]
SUBJECTS = [*PEERS, *PEERS_OVER_OTLP, *OURS]
# The peers get the same versions of these as we have.
SHARED_PACKAGES = (
    "openai",
    "httpx2",
    "opentelemetry-sdk",
    "opentelemetry-exporter-otlp-proto-http",
)
STARTS = 3  # of fresh processes, so that one lucky memory layout does not decide
WARM_UP_ROUNDS = 2
ROUNDS = 40


class Comparison(NamedTuple):
    title: str
    ours: str
    peers: list[str]  # the one that adds the least counts


COMPARISONS = [
    Comparison("our store / best peer without export", "otel_agent", list(PEERS)),
    Comparison("our store / best peer over OTLP", "otel_agent", PEERS_OVER_OTLP),
    Comparison("our OTLP / best peer over OTLP", "otel_agent_otlp", PEERS_OVER_OTLP),
    Comparison("our store and provider / official", "otel_agent_exporting", ["official"]),
]

# For each subject, the microseconds of a call on the "caller" thread and in "total"
Round = dict[str, dict[str, float]]


def python_with(peer: str) -> Path:
    """Install the peer into an environment of its own, and return that environment's Python."""
    folder = ENVIRONMENTS / peer
    if not folder.exists():
        venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    pins = [f"{package}=={metadata.version(package)}" for package in SHARED_PACKAGES]
    subprocess.run([python, "-m", "pip", "install", "--quiet", PEERS[peer], *pins], check=True)
    return python


def measure(pythons: dict[str, Path | str]) -> dict[str, list[Round]]:
    """Return the measured rounds of each workload."""
    samples: dict[str, list[Round]] = {workload: [] for workload in overhead.BATCH}
    for _ in range(STARTS):
        with contextlib.ExitStack() as stack:
            workers = {}
            for subject, python in pythons.items():
                workers[subject] = stack.enter_context(overhead.Worker(python, subject))
            for workload, rounds in samples.items():
                for number in range(WARM_UP_ROUNDS + ROUNDS):
                    measured = run_round(workers, workload, number)
                    if number >= WARM_UP_ROUNDS:
                        rounds.append(measured)
            check_that_every_call_arrived(workers)
    return samples


def run_round(workers: dict[str, overhead.Worker], workload: str, number: int) -> Round:
    """Let all subjects take a turn, in a shuffled order, since a machine's speed drifts."""
    measured = {}
    for subject in random.Random(number).sample(list(workers), len(workers)):
        caller, total = workers[subject](workload, number)
        measured[subject] = {"caller": caller, "total": total}
    return measured


def check_that_every_call_arrived(workers: dict[str, overhead.Worker]) -> None:
    # A worker makes one call when it starts, and one untimed call before each batch.
    calls_per_round = sum(size + 1 for size in overhead.BATCH.values())
    calls = 1 + (WARM_UP_ROUNDS + ROUNDS) * calls_per_round
    for subject in SUBJECTS:
        if workers[subject]("count")["with_tokens"] != calls:
            sys.exit(f"{subject} did not record every call")


def show(workload: str, figure: str, rounds: list[Round]) -> None:
    """Print what each subject adds, with its 95% interval, and then our shares of the peers'."""
    untraced = statistics.median(one["none"][figure] for one in rounds)
    print(f"{workload}, {figure}: us added to an untraced call of {untraced:.0f}")
    added = {}
    for subject in SUBJECTS:
        differences = [one[subject][figure] - one["none"][figure] for one in rounds]
        median, low, high = overhead.median_interval(differences)
        added[subject] = median
        print(f"  {subject:40}{median:7} [{low}, {high}]")
    for comparison in COMPARISONS:
        best_peer = min(added[peer] for peer in comparison.peers)
        print(f"  {comparison.title:40}{added[comparison.ours] / best_peer:7.2f}")


def main() -> None:
    pythons: dict[str, Path | str] = dict.fromkeys(["none", *OURS], sys.executable)
    for peer in PEERS:
        pythons[peer] = pythons[f"{peer}_otlp"] = python_with(peer)
    if hasattr(os, "sched_setaffinity"):  # the workers inherit it
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for workload, rounds in measure(pythons).items():
        show(workload, "caller", rounds)
        show(workload, "total", rounds)


if __name__ == "__main__":
    main()
