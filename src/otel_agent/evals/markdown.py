"""Writing a run of scenarios as Markdown, for the page of a CI job."""

import re

from otel_agent.analysis.words import excerpt
from otel_agent.base.controls import escape_controls
from otel_agent.evals import run_report
from otel_agent.evals.comparison import Comparison
from otel_agent.evals.outcomes import Pair

# GitHub shows at most 1 MiB.
_MAX_ROWS = 200
_MAX_PROBLEMS = 5  # of one scenario
_MAX_LINE_CHARACTERS = 500
_BACKTICKS = re.compile("`+")


def to_markdown(run: Comparison, summary_line: str) -> str:
    """Return the verdict, the gate, a table of the scenarios, and their problems."""
    lines = [f"## {'Passed' if run.passed else 'Failed'}: {_code(run.dataset_id)}", ""]
    lines += _block([summary_line, *(f"Gate: {check.message}" for check in run.gate)])

    pairs = sorted(run.scenarios, key=_has_passed)[:_MAX_ROWS]
    titles = list(run_report.FIGURE_TITLES.values())
    lines.append(_table_row(["scenario", "verdict", *titles]))
    lines.append(_table_row(["---", "---", *["---:"] * len(titles)]))
    for pair in pairs:
        scenario_id, *cells = run_report.table_row(pair)
        # Two dollar signs would enclose a formula.
        cells = [cell.replace("$", r"\$") for cell in cells]
        lines.append(_table_row([_code(scenario_id), *cells]))
    lines.append("")
    if len(run.scenarios) > len(pairs):
        lines += [f"The job's log has the other {len(run.scenarios) - len(pairs):,}.", ""]
    if run_report.has_noise(run):
        lines += [run_report.NOISE_NOTE, ""]

    for pair in pairs:
        if pair.now and pair.now.problems:
            lines += [f"### {_code(pair.scenario_id)}", ""]
            lines += _block(pair.now.problems[:_MAX_PROBLEMS])
    return "\n".join(lines) + "\n"


def _has_passed(pair: Pair) -> bool:
    return pair.now is None or pair.now.verdict == "passed"


def _table_row(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _one_line(text: str) -> str:
    return escape_controls(excerpt(text, _MAX_LINE_CHARACTERS))


def _fence_for(text: str, at_least: int) -> str:
    """Return more backticks than a text has in a row, so that it cannot end its code."""
    longest = max(map(len, _BACKTICKS.findall(text)), default=0)
    return "`" * max(at_least, longest + 1)


def _code(text: str) -> str:
    """Return a text as code, in which no markup and no mention works."""
    text = _one_line(text)
    fence = _fence_for(text, 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _block(texts: list[str]) -> list[str]:
    lines = [_one_line(text) for text in texts]
    fence = _fence_for("\n".join(lines), 3)
    return [f"{fence}text", *lines, fence, ""]
