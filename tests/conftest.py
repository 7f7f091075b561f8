"""The fixtures that all tests share, and the hooks that sort tests into quick and slow."""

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
    """Collects the warnings about errors that our guard has hidden."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def emit(self, record):
        if record.getMessage().startswith("otel-agent: internal"):
            self.seen.append(record.getMessage())


def _isolate_environment(monkeypatch):
    """Remove the developer's own settings and keys, and switch off other libraries' telemetry."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN_SETTINGS):
            monkeypatch.delenv(name)
    for name, value in _NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)


def _collect_faults_of_children(monkeypatch, path):
    """Make each Python that the test starts write its hidden errors to a file."""
    path.write_text("")
    monkeypatch.setenv("FAULTS_FILE", str(path))
    with_sitecustomize = ROOT / "tests" / "support" / "in_children"
    monkeypatch.setenv("PYTHONPATH", str(with_sitecustomize), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def faults(tmp_path, tmp_path_factory, monkeypatch):
    """Give each test its own folder and environment, and fail it if our guard hid an error.

    That holds for the processes that it starts too, such as servers.
    """
    monkeypatch.chdir(tmp_path)
    _isolate_environment(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    # Otherwise what `sessions` prints would depend on how busy the machine is.
    monkeypatch.setattr("otel_agent.cli.sessions._CHECKING_SECONDS", 600)
    faults_of_children = tmp_path_factory.getbasetemp() / "faults"
    _collect_faults_of_children(monkeypatch, faults_of_children)
    handler = _Faults()
    logging.getLogger("otel_agent").addHandler(handler)

    yield handler.seen

    state.replay = None
    otel_agent.shutdown()
    logging.getLogger("otel_agent").removeHandler(handler)
    assert not [*handler.seen, *faults_of_children.read_text().splitlines()]


@pytest.fixture
def provider():
    provider = Provider()
    yield provider
    provider.close()


def pytest_generate_tests(metafunc):
    """Run each test that is marked `both_stores` on SQLite and on PostgreSQL."""
    is_marked = metafunc.definition.get_closest_marker
    if not is_marked("both_stores") or is_marked("sqlite_only"):
        return
    if "default_store" in metafunc.fixturenames:
        stores = ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)]
        metafunc.parametrize("default_store", stores, indirect=True)


def pytest_itemcollected(item):
    """Mark each test that uses a service as slow, so that the quick ones need only Python."""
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
    """The default store, with recording switched on."""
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
    exporter = InMemorySpanExporter()
    tracer_provider = TracerProvider(shutdown_on_exit=False)
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer_provider.spans = exporter.get_finished_spans
    return tracer_provider


def pytest_collection_modifyitems(items):
    """Start the longest tests first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_dependencies.py")
