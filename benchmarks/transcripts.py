"""Importing transcripts, beside ccusage: `python benchmarks/transcripts.py claude|codex FOLDER`.

FOLDER is the agent's own, such as ~/.claude or ~/.codex. `ccusage`, from npm, must be on PATH.
It only adds up, so it shows the least that reading the files takes, and it checks our totals.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OTEL_AGENT = str(Path(sys.executable).with_name("otel-agent"))
# For each agent: where its transcripts are in its folder, and the variable that names that folder
AGENTS = {"claude": ("projects", "CLAUDE_CONFIG_DIR"), "codex": ("sessions", "CODEX_HOME")}
CCUSAGE_NAMES = {
    "input_tokens": "inputTokens",
    "cache_read_tokens": "cacheReadTokens",
    "cache_write_tokens": "cacheCreationTokens",
    "output_tokens": "outputTokens",
}


def measure(label: str, command: list[str], variables: dict[str, str]) -> str:
    """Run a command, print its time and its peak memory, and return its output."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, env=os.environ | variables)
        _, status, used = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            raise RuntimeError(f"{label} failed")
        print(f"{label}: {seconds:.2f} s, {used.ru_maxrss / 1000:.0f} MB")
        output.seek(0)
        return output.read()


def main(agent: str, folder: Path, scratch: Path) -> None:
    subfolder, variable = AGENTS[agent]
    transcripts = folder / subfolder
    size = sum(path.stat().st_size for path in transcripts.rglob("*.jsonl"))
    print(f"{size / 1e6:.1f} MB of transcripts")

    store = {"OTEL_AGENT_DB": str(scratch / "evals.sqlite")}
    measure("import", [OTEL_AGENT, "import", str(transcripts)], store)
    measure("import, unchanged", [OTEL_AGENT, "import", str(transcripts)], store)
    usage = [OTEL_AGENT, "usage", "--since", "2020-01-01", "--json"]
    ours = json.loads(measure("usage", usage, store))["total"]
    ccusage = ["ccusage", agent, "session", "--json", "--offline"]
    theirs = json.loads(measure("ccusage", ccusage, {variable: str(folder)}))["totals"]

    for our_name, their_name in CCUSAGE_NAMES.items():
        print(f"{our_name}: {ours[our_name]:,} here, {theirs[their_name]:,} in ccusage")
    their_cost = theirs.get("totalCost", theirs.get("costUSD"))
    print(f"cost: ${ours['cost_usd']:.2f} here, ${their_cost:.2f} in ccusage")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(sys.argv[2]), Path(temporary))
