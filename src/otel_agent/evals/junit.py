"""Writing a run of scenarios as JUnit XML."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from otel_agent.evals.comparison import Comparison
from otel_agent.evals.outcomes import ScenarioOutcome

# The characters that XML does not allow, such as ESC and lone surrogates.
_ILLEGAL_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_xml(run: Comparison, disabled_ids: list[str]) -> bytes:
    """Return a document with one test case for each scenario, however often it ran.

    Each limit of the gate is a test case too.
    """
    outcomes = [pair.now for pair in run.scenarios if pair.now]
    verdicts = [outcome.verdict for outcome in outcomes]
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        tests=str(len(outcomes) + len(disabled_ids) + len(run.gate)),
        skipped=str(len(disabled_ids)),
        failures=str(verdicts.count("failed") + sum(not check.passed for check in run.gate)),
        errors=str(verdicts.count("error")),
        name=run.dataset_id,
    )
    for outcome in outcomes:
        suite.append(_test_case(outcome, run.dataset_id))
    for scenario_id in disabled_ids:
        case = SubElement(suite, "testcase", classname=run.dataset_id, name=scenario_id)
        SubElement(case, "skipped")
    for check in run.gate:
        name = f"max-increase {check.name}"
        case = SubElement(suite, "testcase", classname=run.dataset_id, name=name)
        if not check.passed:
            SubElement(case, "failure", message=check.message)

    indent(root)
    text = _ILLEGAL_IN_XML.sub(_python_escape, tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode()


def _test_case(outcome: ScenarioOutcome, dataset_id: str) -> Element:
    """Return the element of a scenario that ran, with its problems, warnings and trace."""
    seconds = f"{(outcome.latency_ms or 0) / 1000:.3f}"
    case = Element("testcase", classname=dataset_id, name=outcome.scenario_id, time=seconds)
    if outcome.verdict != "passed":
        tag = "failure" if outcome.verdict == "failed" else "error"
        problems = SubElement(case, tag, message=outcome.problems[0])
        problems.text = "\n".join(outcome.problems)

    lines = [f"{outcome.passes} of {outcome.attempts} passed"]
    lines += [f"warning: {warning}" for warning in outcome.warnings]
    lines.append(f"trace {outcome.trace_id}")
    SubElement(case, "system-out").text = "\n".join(lines)
    return case


def _python_escape(match: re.Match[str]) -> str:
    r"""Spell a character as Python would, such as `\x1b`."""
    return ascii(match[0]).strip("'")
