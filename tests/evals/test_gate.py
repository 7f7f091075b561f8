"""Baselines, the gate on a rise, and comparisons that must not mislead."""

import json
import random
import re
import shlex
import shutil
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from otel_agent.analysis.noise import Sample, is_within_noise
from support import cli
from support.processes import BIN, ROOT, missing_service, run, script

AGENT = """
    import dataclasses, itertools, os, otel_agent

    costs = itertools.cycle(os.environ.get("COSTS", "0.01").split())

    @dataclasses.dataclass
    class Ticket:
        team: str

    class Plain:
        def __init__(self):
            self.team = "unassigned"

    def ask(message):
        cost = next(costs)
        if cost == "crash":
            otel_agent.record_call("local", input_tokens=1, output_tokens=0, cost_usd=0.0)
            raise OSError("no network")
        cost = None if cost == "unknown" else float(cost)
        otel_agent.record_call("local", text="billing", input_tokens=9, output_tokens=1, cost_usd=cost)
        objects = {"dataclass": Ticket("unassigned"), "plain": Plain(), "number": 7, "nothing": None}
        return objects.get(message, "sorry" if message == os.environ.get("BROKEN") else f"{message}!")
"""
GATE = ("--baseline", "base.json", "--max-increase", "cost=20%")


def suite(*scenarios):
    script(AGENT)
    document = {"dataset_id": "d", "target": "app:ask", "scenarios": scenarios}
    Path("scenarios.yaml").write_text(json.dumps(document))


def not_sorry(name):
    return {"id": name, "input": name, "expectations": {"answer_not_contains": "sorry"}}


def evals(*arguments, status=0, **variables):
    done = run(
        BIN / "otel-agent", "evals", "scenarios.yaml", *arguments, status=status, **variables
    )
    return " ".join(done.stdout.split())


def test_a_rise_fails_in_a_fresh_store(default_store):
    suite(not_sorry("a"), not_sorry("b|`c`"))
    evals("--save-baseline", "base.json", "--db", "first.sqlite")
    saved = Path("base.json").read_text()
    Path("base.json").write_bytes(b"\xef\xbb\xbf" + saved.replace("\n", "\r\n").encode())
    Path("summary.md").write_text("An earlier step\n")

    assert "cost stayed at $0.0200" in evals(*GATE, "--repeat", 3)
    reports = {"GITHUB_STEP_SUMMARY": "summary.md"}
    text = evals(*GATE, "--junit", "junit.xml", status=1, COSTS="0.01 0.33", **reports)

    assert "cost rose from $0.0200 to $0.3400 (+1,600%), over the limit of +20%" in text
    assert "It rose most in b|`c`." in text
    assert ElementTree.parse("junit.xml").find(".//*[failure]").get("name") == "max-increase cost"
    summary = Path("summary.md").read_text()
    assert summary.startswith("An earlier step\n## Failed: `d`")
    assert r"| `` b\|`c` `` | passed | \$0.3300 +3,200% |" in summary
    assert json.loads(saved)["scenarios"]["a"].keys() == {
        *("verdict", "attempts", "passes"),
        *("cost_usd", "total_tokens", "llm_calls", "tool_calls", "latency_ms"),
    }


def test_noise_is_named_and_an_unknown_cost_fails(default_store):
    suite(not_sorry("a"))
    evals("--repeat", 4, "--save-baseline", "base.json", COSTS="0.01 0.03")

    assert "within the noise" in evals(*GATE, "--repeat", 4, COSTS="0.011 0.033")
    assert "cost cannot be checked" in evals(*GATE, status=1, COSTS="unknown")


def test_crashes_hide_no_rise_and_a_failed_gate_is_remembered(default_store, site):
    suite(not_sorry("a"))
    evals("--save-baseline", "base.json")
    saved = Path("base.json").read_text()

    flags = ("--repeat", 3, "--min-pass-rate", 0.6, "--save-baseline", "base.json")
    text = evals(*GATE, *flags, status=1, COSTS="0.016 crash 0.016")

    assert "(+60%)" in text
    assert Path("base.json").read_text() == saved
    assert not site.data("/runs/2")["run"]["passed"]
    assert "Gate: cost rose from $0.0100 to $0.0160" in site.words("/runs/2")


def test_saving_a_part_keeps_the_rest(default_store):
    suite(not_sorry("a"), not_sorry("b"))
    evals("--save-baseline", "base.json")

    evals("--id", "b", "--save-baseline", "base.json", COSTS="0.5")

    saved = json.loads(Path("base.json").read_text())["scenarios"]
    assert {name: one["cost_usd"] for name, one in saved.items()} == {"a": 0.01, "b": 0.5}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--max-increase", "cost=20"), "not a name and a percentage"),
        (("--max-increase", "costs=20%"), 'did you mean "cost"'),
        (("--max-increase", "cost=20%"), "no --baseline"),
        (("--baseline", "missing.json"), "--save-baseline writes one"),
        (("--baseline", "scenarios.yaml"), "is not a baseline"),
        (("--save-baseline", "scenarios.yaml"), "is not a baseline"),
        (("--save-baseline", "no/folder.json"), "Cannot write"),
    ],
)
def test_a_mistake_stops_it_before_any_scenario_runs(default_store, arguments, cause):
    suite(not_sorry("a"))

    done = run(BIN / "otel-agent", "evals", "scenarios.yaml", *arguments, status=2)

    assert cause in done.stderr
    assert "[1/1]" not in done.stderr


def test_chance_alone_is_seldom_taken_for_a_difference():
    rng = random.Random(1)

    def share_beyond_noise(shift):
        verdicts = []
        for _ in range(2000):
            old = Sample.of([rng.gauss(10, 1) for _ in range(rng.randint(3, 12))])
            new = Sample.of([rng.gauss(10 + shift, 2) for _ in range(rng.randint(3, 12))])
            verdicts.append(not is_within_noise([old], [new]))
        return statistics.fmean(verdicts)

    assert 0.03 < share_beyond_noise(0) < 0.07
    assert share_beyond_noise(8) > 0.95


def test_a_scenario_judges_what_was_returned(default_store):
    suite(*({"id": name, "input": name} for name in ("dataclass", "plain", "number", "nothing")))

    results = json.loads(evals("--json"))["results"]

    ticket = '{"team":"unassigned"}'
    answers = {result["scenario_id"]: result["answer"] for result in results}
    assert answers == {"dataclass": ticket, "plain": ticket, "number": "7", "nothing": "billing"}


def test_a_package_named_agents_is_not_taken_for_the_framework(default_store):
    suite({"id": "one", "input": "dataclass"})
    Path("agents").mkdir()
    Path("agents/__init__.py").touch()
    Path("app.py").rename("agents/billing.py")

    (result,) = json.loads(evals("--target", "agents.billing:ask", "--json"))["results"]

    assert result["answer"] == '{"team":"unassigned"}'


@pytest.mark.both_stores
def test_a_regression_is_neither_hidden_nor_called_a_fix(default_store, site):
    turns = [{"input": "b", "expectations": {"answer_not_contains": "sorry"}}, "bye"]
    suite(not_sorry("a"), {"id": "talk", "turns": turns})
    evals()
    evals("--id", "a")

    text = evals("--baseline", "last", status=1, BROKEN="b")

    assert "turn 1 was b! turn 1 now sorry" in text
    for path, query in (("/runs/3", {}), ("/runs/1", {"baseline": 3})):
        _, talk = sorted(site.data(path, **query)["run"]["scenarios"], key=str)
        assert talk["change"] == "regressed"
        assert (talk["before"]["answer"], talk["now"]["answer"]) == ("b!", "sorry")
    assert "Regressed 1 Fixed 0" in site.words("/runs/1", baseline=3)
    assert "There is no run" in cli.refusal("evals", "scenarios.yaml", "--baseline", "v9")


@pytest.mark.slow
def test_the_guides_job_is_valid_and_its_command_passes(default_store):
    if not shutil.which("actionlint"):
        missing_service("set PATH=$(bash .ci/install-actionlint):$PATH")
    guide = (ROOT / "docs" / "guides" / "gate.md").read_text()
    (workflow,) = re.findall(r"```yml\n(.*?)```", guide, re.S)
    Path("gate.yml").write_text(workflow)
    suite(not_sorry("a"))
    evals("--save-baseline", "baseline.json")

    run("actionlint", "gate.yml")
    _, *arguments = shlex.split(yaml.safe_load(workflow)["jobs"]["evals"]["steps"][-1]["run"])
    assert "Gate: calls stayed at 1" in run(BIN / "otel-agent", *arguments).stdout
