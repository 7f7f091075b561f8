"""The workloads of `overhead.py`, for otel-agent and its lightest peers in turn: `make bench`."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import overhead

HERE = Path(__file__).parent
PEERS = {
    "official": "opentelemetry-instrumentation-genai-openai==1.3b0",
    "openllmetry": "opentelemetry-instrumentation-openai==0.62.4",
}
OURS = ("otel_agent", "otel_agent_exporting")
STARTS, WARM_UP, ROUNDS = 3, 2, 40

Round = dict[str, list[float]]  # by subject: microseconds a call on the caller's thread, and in all


def python_with(name: str) -> Path:
    folder = HERE.parent / ".venv" / "peers" / name
    if not folder.exists():
        venv.create(folder, with_pip=True)
    same = [
        f"{package}=={metadata.version(package)}"
        for package in ("openai", "httpx2", "opentelemetry-sdk")
    ]
    subprocess.run(
        [folder / "bin" / "python", "-m", "pip", "install", "--quiet", PEERS[name], *same],
        check=True,
    )
    return folder / "bin" / "python"


def measure(pythons: dict[str, Path | str]) -> dict[str, list[Round]]:
    """All subjects take turns in every round, since a machine's speed drifts."""
    samples: dict[str, list[Round]] = {workload: [] for workload in overhead.BATCH}
    for _ in range(STARTS):  # so that one lucky memory layout does not decide
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(overhead.Worker(python, name))
                for name, python in pythons.items()
            }
            for workload, rounds in samples.items():
                for number in range(WARM_UP + ROUNDS):
                    order = random.Random(number).sample(list(workers), len(workers))
                    rounds += [{name: workers[name](workload, number) for name in order}] * (
                        number >= WARM_UP
                    )
            calls = 1 + (WARM_UP + ROUNDS) * sum(size + 1 for size in overhead.BATCH.values())
            for name in (*PEERS, *OURS):
                if workers[name]("count")["with_tokens"] != calls:
                    sys.exit(f"{name} did not record every call")
    return samples


def main() -> None:
    pythons = {name: python_with(name) for name in PEERS} | dict.fromkeys(
        (*OURS, "none"), sys.executable
    )
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    subjects = (*PEERS, *OURS)
    samples = measure(pythons)
    print(
        f"{'us added':15}{'untraced':>9}",
        *(f"{name:>22}" for name in subjects),
        "of the best peer; exporting, of the official one",
    )
    for workload, rounds in samples.items():
        for at, figure in enumerate(("caller", "total")):
            added = [
                overhead.median_interval([one[name][at] - one["none"][at] for one in rounds])
                for name in subjects
            ]
            official, other, ours, exporting = (median for median, _, _ in added)
            cells = ("{} [{}, {}]".format(*interval).rjust(22) for interval in added)
            plain = statistics.median(one["none"][at] for one in rounds)
            shares = f"{ours / min(official, other):6.2f} {exporting / official:6.2f}"
            print(f"{workload:7}{figure:8}{plain:9.0f}", *cells, shares)


if __name__ == "__main__":
    main()
