"""Recording with no change to the program, in real processes."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from support.processes import BIN, CALL, run, run_python, script
from support.store import Store

ON = {"OTEL_AGENT_ENABLED": "1"}
NO_OTLP = {
    "OTEL_TRACES_EXPORTER": "none",
    "OTEL_METRICS_EXPORTER": "none",
    "OTEL_LOGS_EXPORTER": "none",
}
PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
"""


@pytest.mark.parametrize("value", ["1", "True"])
def test_the_variable_alone(default_store, value):
    done = run_python(CALL, "call()", OTEL_AGENT_ENABLED=value, OTEL_AGENT_SESSION="mine")

    assert done.stdout == ""
    assert done.stderr == ""
    assert default_store.only_chat().session_id == "mine"
    assert default_store.only_chat().total_tokens == 120


@pytest.mark.parametrize("variables", [{}, {"OTEL_AGENT_ENABLED": "0"}])
def test_without_it_nothing_is_even_imported(variables):
    assert (
        run_python(
            CALL, "call(); import sys; print('otel_agent' in sys.modules)", **variables
        ).stdout
        == "False\n"
    )


def test_a_program_that_calls_no_model_leaves_no_file():
    run_python("pass", **ON)
    assert not Path("logs").exists()


def test_otel_sdk_disabled_is_obeyed():
    run_python(
        CALL,
        "import otel_agent; otel_agent.init(); call(); otel_agent.flush(60)",
        OTEL_SDK_DISABLED="true",
        **ON,
    )
    assert not Path("logs").exists()


def loaded_after(program, **variables):
    return set(
        json.loads(
            run_python(
                program, "import json, sys; print(json.dumps(list(sys.modules)))", **variables
            ).stdout
        )
    )


def test_a_program_that_calls_no_model_loads_nothing_heavy():
    heavy = {"sqlalchemy", "genai_prices", "otel_agent.store", "httpx2", "openai", "grpc", "click"}
    heavy |= {
        "opentelemetry.sdk.trace",
        "opentelemetry.metrics",
        "asyncio",
        "ssl",
    }  # gevent must come before ssl
    assert heavy & loaded_after("import otel_agent; otel_agent.traced_chat", **ON) == set()


@pytest.mark.parametrize(
    ("start", "variables"), [("import otel_agent; otel_agent.init()", {}), ("import groq", ON)]
)
def test_the_first_call_has_nothing_heavy_left_to_load(default_store, start, variables):
    assert {"sqlalchemy.dialects.sqlite", "genai_prices.data"} <= loaded_after(start, **variables)
    assert not default_store.path.exists()


ALIASED = pytest.param(
    "import httpx2; httpx2.alias_httpx(); import httpx",
    marks=pytest.mark.skipif(
        not hasattr(httpx2, "alias_httpx"), reason="this httpx2 has no alias_httpx"
    ),
)


@pytest.mark.parametrize("first", ["", "import httpx2", ALIASED])
def test_import_order_does_not_matter(default_store, first):
    run_python(first, "import otel_agent; otel_agent.init()", CALL, "call()")
    assert len(default_store.calls()) == 1


def test_arguments_of_init_win_over_the_automatic_start(default_store):
    run_python(CALL, "import otel_agent; otel_agent.init(db='mine.sqlite'); call()", **ON)
    assert len(Store("mine.sqlite").calls()) == 1
    assert default_store.path.exists() is False


def test_a_tracer_provider_that_is_set_later_keeps_working(default_store):
    program = """
        with trace.get_tracer("app").start_as_current_span("request"):
            call("after")
        print([span.name for span in exporter.get_finished_spans()])
    """
    done = run_python(CALL, "call('before')", PROVIDER, program, **ON)

    assert done.stdout == "['chat gpt-5', 'invoke_agent', 'request']\n"
    assert done.stderr == ""
    assert [chat.user_message for chat in default_store.chats()] == ["before", "after"]


def test_the_log_says_what_was_hooked_and_skipped():
    done = run_python(CALL, "call()", OTEL_AGENT_LOG="otel_agent.capture=info", **ON)

    assert "hooked httpx2.Client._send_single_request" in done.stderr
    assert "skipped httpx for now: it is not imported" in done.stderr
    assert done.stdout == ""
    assert "otel_agent.bootstrap" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["none", "evals"])
def test_opentelemetry_instrument(default_store, exporter):
    variables = NO_OTLP | {"OTEL_TRACES_EXPORTER": exporter}
    run(BIN / "opentelemetry-instrument", sys.executable, script(CALL, "call()"), **variables)

    assert default_store.only_chat().user_message == "hello"
    assert default_store.only_chat().total_tokens == 120


@pytest.mark.slow
def test_the_exporter_by_name_without_our_capture(provider, default_store):
    program = script("""
        import anthropic
        anthropic.Anthropic().messages.create(model="claude-haiku-4-5", max_tokens=9, messages=[])
    """)
    variables = NO_OTLP | {"OTEL_TRACES_EXPORTER": "evals", "OTEL_AGENT_ENABLED": "0"}
    variables |= {
        "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "anthropic"
    }  # OpenInference's; the SDK's own spans remain
    variables |= {"ANTHROPIC_BASE_URL": provider.serve(), "ANTHROPIC_API_KEY": "mock"}

    run(BIN / "opentelemetry-instrument", sys.executable, program, **variables)

    assert default_store.only_chat().estimated_cost_usd == 0.0002
    assert default_store.only_call().protocol is None


def test_run_passes_on_arguments_output_and_status():
    program = script(CALL, r"import sys; call('hi \x1b[2J'); print(sys.argv[1:]); sys.exit(7)")

    done = run(
        BIN / "otel-agent",
        "run",
        "--db",
        "x.db",
        "--session",
        "s",
        "--",
        sys.executable,
        program,
        "--db",
        status=7,
    )

    assert done.stdout == "['--db']\n"
    assert "$0.000325" in done.stderr
    assert "\x1b" not in done.stderr
    assert Store("x.db").only_chat().session_id == "s"


@pytest.mark.slow
def test_run_adds_up_every_session_of_the_program_and_no_other():
    run_python(CALL, "call()", OTEL_AGENT_SESSION="named", **ON)
    program = script(CALL, "import otel_agent\ncall()\nwith otel_agent.session('named'): call()")

    assert "$0.000650" in run(BIN / "otel-agent", "run", sys.executable, program).stderr


def test_run_forwards_a_signal():
    program = script("import time; print('up', flush=True); time.sleep(60)")
    with subprocess.Popen(
        [BIN / "otel-agent", "run", sys.executable, program], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"up\n"
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM


@pytest.mark.slow
def test_run_explains_mistakes():
    assert (
        "use: otel-agent run -- python app.py"
        in run(BIN / "otel-agent", "run", script(""), status=2).stderr
    )
    assert "nothing was recorded" in run(BIN / "otel-agent", "run", sys.executable, "app.py").stderr
    Path("otel-agent.toml").write_text("bd = 'x'")
    assert (
        'unknown setting "bd"'
        in run(BIN / "otel-agent", "run", sys.executable, "app.py", status=2).stderr
    )


def test_run_says_when_it_could_not_enforce_a_limit():
    def summary(*flags):
        printed = run(BIN / "otel-agent", "run", *flags, "--", "sh", "-c", "true").stderr
        return " ".join(printed.split())

    assert "not enforced" in summary("--max-cost-usd", "1")
    assert "`otel-agent proxy`" in summary("--max-repeats", "3")
    assert "not enforced" not in summary()
