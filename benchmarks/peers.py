"""`overhead.py` for otel-agent and for its lightest peers, each in an environment of its own: `make bench`."""

import json
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PEERS = {
    "official": "opentelemetry-instrumentation-genai-openai==1.3b0",
    "openllmetry": "opentelemetry-instrumentation-openai==0.62.4",
}
# The most that we may add, as a share of what the best peer adds: on the caller's thread, and in all
TARGETS = {"short": (0.5, 1.5), "agent": (0.2, 0.5), "stream": (0.3, 0.5)}


def python_with(name: str) -> Path:
    folder = HERE.parent / ".venv" / "peers" / name
    if not folder.exists():
        venv.create(folder, with_pip=True)
    same = [f"{package}=={metadata.version(package)}" for package in ("openai", "httpx2", "opentelemetry-sdk")]
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", PEERS[name], *same], check=True)
    return folder / "bin" / "python"


def measure(subject: str, python: Path | str) -> dict[str, Any]:
    print(f"measuring {subject}", file=sys.stderr)
    command = [sys.executable, HERE / "overhead.py", "--python", python, "--subject", subject, "--json", *sys.argv[1:]]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    pythons = {name: python_with(name) for name in PEERS} | {"otel_agent": sys.executable}
    results = {name: measure(name, python) for name, python in pythons.items()}
    print(f"{'us added':15}{'untraced':>9}", *(f"{name:>22}" for name in results), " share  target")
    for workload, targets in TARGETS.items():
        for figure, target in zip(("caller", "total"), targets, strict=True):
            # In units of the untraced call beside it, since a machine's speed drifts between subjects
            added = {
                name: one[workload][f"{figure}_us"][0] / one[workload]["plain_us"] for name, one in results.items()
            }
            share = added["otel_agent"] / min(added[name] for name in PEERS)
            cells = ("{} [{}, {}]".format(*one[workload][f"{figure}_us"]).rjust(22) for one in results.values())
            plain = results["otel_agent"][workload]["plain_us"]
            print(f"{workload:7}{figure:8}{plain:>9}", *cells, f"{share:6.2f} {target:7}", "missed" * (share > target))


if __name__ == "__main__":
    main()
