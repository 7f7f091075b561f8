import logging
import os

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_agent
from otel_agent.tracing import state
from support import jaegers
from support.agent import Agent, Clock
from support.postgres import running_postgres
from support.processes import ROOT
from support.provider import Provider
from support.store import Store
from support.web import Site, serve

_FOREIGN_SETTINGS = (
    "OTEL_",
    "OPENAI_",
    "ANTHROPIC_",
    "AZURE_",
    "AWS_",
    "GOOGLE_",
    "GEMINI_",
    "LANGCHAIN_",
    "LANGSMITH_",
)
_NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class _Faults(logging.Handler):
    def __init__(self):
        super().__init__()
        self.seen = []

    def emit(self, record):
        if record.getMessage().startswith("otel-agent: internal"):
            self.seen.append(record.getMessage())


@pytest.fixture(autouse=True)
def faults(tmp_path, tmp_path_factory, monkeypatch):
    """Each test gets a folder and an environment of its own, and fails if our guard had to hide an error.

    That holds for the processes that it starts too, such as servers.
    """
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(_FOREIGN_SETTINGS):
            monkeypatch.delenv(name)
    for name, value in _NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    (in_children := tmp_path_factory.getbasetemp() / "faults").write_text("")
    monkeypatch.setenv("FAULTS_FILE", str(in_children))
    monkeypatch.setenv(
        "PYTHONPATH", str(ROOT / "tests" / "support" / "in_children"), prepend=os.pathsep
    )
    handler = _Faults()
    logging.getLogger("otel_agent").addHandler(handler)
    yield handler.seen
    state.replay = None
    otel_agent.shutdown()
    logging.getLogger("otel_agent").removeHandler(handler)
    assert not [*handler.seen, *in_children.read_text().splitlines()]


@pytest.fixture
def provider():
    provider = Provider()
    yield provider
    provider.close()


def pytest_generate_tests(metafunc):
    is_marked = metafunc.definition.get_closest_marker
    if (
        is_marked("both_stores")
        and not is_marked("sqlite_only")
        and "default_store" in metafunc.fixturenames
    ):
        metafunc.parametrize(
            "default_store",
            ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)],
            indirect=True,
        )


def pytest_itemcollected(item):
    """The quick tier needs nothing but Python."""
    if {"postgres", "jaeger", "browser"} & {*item.fixturenames}:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def jaeger(tmp_path_factory):
    with jaegers.all_in_one(tmp_path_factory.mktemp("jaeger") / "log") as found:
        yield found


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def default_store(request, tmp_path, monkeypatch):
    """The store that is used when none is named. Nothing is recording."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return Store(tmp_path / "logs" / "evals.sqlite")
    store = request.getfixturevalue("postgres").new_store()
    monkeypatch.setenv("OTEL_AGENT_DB", store.address)
    return store


@pytest.fixture
def store(default_store):
    otel_agent.init()
    return default_store


@pytest.fixture
def site(default_store):
    """The pages and the receiver of the default store, in this process."""
    return Site(otel_agent.evals_app())


@pytest.fixture
def server(default_store):
    """The address of a real `otel-agent serve`."""
    with serve() as url:
        yield url


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def agent(provider, store, clock):
    return Agent(provider, clock)


@pytest.fixture
def application():
    """An application's tracer provider, with `spans()` for what it has exported."""
    exporter, tracer_provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer_provider.spans = exporter.get_finished_spans
    return tracer_provider


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_dependencies.py")
