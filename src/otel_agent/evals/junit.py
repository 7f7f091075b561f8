"""A run as JUnit XML."""

import re
from xml.etree import ElementTree

from otel_agent.evals.comparison import Comparison

_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(run: Comparison, skipped: list[str]) -> bytes:
    """A case for each scenario, however often it ran."""
    outcomes = [one.now for one in run.scenarios if one.now]
    counts = {"tests": len(outcomes) + len(skipped), "skipped": len(skipped)}
    counts |= {
        name: sum(one.verdict == verdict for one in outcomes) for name, verdict in _COUNTED.items()
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {name: str(n) for name, n in counts.items()}, name=run.dataset_id
    )
    for one in outcomes:
        seconds = f"{(one.latency_ms or 0) / 1000:.3f}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=run.dataset_id, name=one.scenario_id, time=seconds
        )
        if one.verdict != "passed":
            tag = "failure" if one.verdict == "failed" else "error"
            ElementTree.SubElement(case, tag, message=one.problems[0]).text = "\n".join(
                one.problems
            )
        lines = [
            f"{one.passes} of {one.attempts} passed",
            *(f"warning: {warning}" for warning in one.warnings),
        ]
        ElementTree.SubElement(case, "system-out").text = "\n".join(
            [*lines, f"trace {one.trace_id}"]
        )
    for name in skipped:
        case = ElementTree.SubElement(suite, "testcase", classname=run.dataset_id, name=name)
        ElementTree.SubElement(case, "skipped")
    ElementTree.indent(root)
    text = _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode()


_COUNTED = {"failures": "failed", "errors": "error"}
