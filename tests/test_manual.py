"""The manual says what the code does: its examples run, and its output, references and links are current."""

import re
import sys
from pathlib import Path

import pytest

from otel_agent import settings
from otel_agent.analysis.findings import KINDS
from otel_agent.demo import agent as demo_agent
from support import manual
from support.processes import BIN, ROOT, run, run_python, script


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", manual.GENERATED, ids=name)
def test_the_generated_pages_are_current(page):
    assert page.read_text("utf-8") == manual.GENERATED[page](), "run `make docs`"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in manual.PAGES if "```console" in page.read_text("utf-8")], ids=name
)
def test_the_commands_print_what_the_page_shows(page):
    assert manual.steady(manual.rerun(page)) == manual.steady(page.read_text("utf-8")), (
        "run `make docs`"
    )


def test_every_link_leads_somewhere():
    broken = []
    for page in manual.PAGES:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            path = page.parent / target if target else page
            titles = (
                re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
                if anchor and path.is_file()
                else []
            )
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            broken += [(name(page), target, anchor)] * (
                not path.exists() or anchor not in ("", *anchors)
            )
    assert broken == []


def test_every_setting_and_finding_is_described():
    for page, names in (("settings", settings.NAMES), ("findings", KINDS)):
        text = (ROOT / "docs" / "reference" / f"{page}.md").read_text("utf-8")
        assert [one for one in names if not re.search(rf"`\[{{0,2}}{one}\]{{0,2}}`", text)] == []


def blocks(language):
    found = [
        code
        for page in manual.PAGES
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    assert found
    return found


@pytest.mark.slow
def test_the_docs_python_runs():
    for code in blocks("python"):
        assert run_python(code).stderr == ""


def test_the_docs_toml_is_valid():
    for text in blocks("toml"):
        Path("otel-agent.toml").write_text(text)
        assert settings.load().problems == []


def test_the_docs_sql_finds_something_in_the_demo(store):
    demo_agent.run()
    for query in filter(str.strip, "".join(blocks("sql")).split(";")):
        assert store.query(query)


@pytest.mark.slow
def test_the_docs_scenarios_pass(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples" / "shop"))
    for text in blocks("yaml"):
        Path("scenarios.yaml").write_text(text)
        assert "1 of 1 scenario passed" in run(BIN / "otel-agent", "evals", "scenarios.yaml").stdout
    (test,) = (code for code in blocks("python") if "agent_trace" in code)
    assert "1 passed" in run(sys.executable, "-m", "pytest", script(test)).stdout
