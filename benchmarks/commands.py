"""How long each command takes on the large store, from start to exit: `python benchmarks/commands.py FILE`."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from large_store import build

RUNS = 5
COMMANDS = [
    *("sessions", "report", "info", "diagnose", "context", "calls", "events", "export -o -"),
    *(
        f"usage --by {by}"
        for by in ("helper", "session", "model", "tool", "hour", "day", "user", "attr:customer")
    ),
    *("usage --where customer=customer-7", "trends --since 7d", "diagnose --since 7d"),
    *("profile", "profile --since 7d", "profile --since 7d --what-if model=gpt-5-nano"),
    "prune --older-than 80d --dry-run",
]


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("otel-agent"), *arguments],
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start


if __name__ == "__main__":
    build(Path(sys.argv[1]))
    for command in COMMANDS:
        times = [seconds(*command.split(), "--db", sys.argv[1]) for _ in range(RUNS)]
        print(f"{command:<34}{statistics.median(times):6.2f} s, at first {times[0]:.2f}")
