"""Fixtures that record a test's calls at the wire, and again by another library over OTLP."""

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

import otel_agent


class Posting(SpanExporter):
    """Sends each span to the receiver at once."""

    def __init__(self, site):
        self.site = site

    def export(self, spans):
        body = encode_spans(spans).SerializeToString()
        headers = {"content-type": "application/x-protobuf"}
        assert self.site.post("/v1/traces", content=body, headers=headers).status_code == 200
        return SpanExportResult.SUCCESS


@pytest.fixture(params=["wire", "otlp"])
def way(request, default_store, application):
    """How the calls are recorded: by our hook, or by another library, each in a trace of its own."""
    if request.param == "wire":
        yield "wire"
        return
    # It cannot be installed beside the oldest versions that we allow, which these tests also run on.
    library = pytest.importorskip("openinference.instrumentation.openai")
    application.add_span_processor(SimpleSpanProcessor(Posting(request.getfixturevalue("site"))))
    library.OpenAIInstrumentor().instrument(tracer_provider=application)
    yield "otlp"
    library.OpenAIInstrumentor().uninstrument()


@pytest.fixture
def store(way, default_store):
    if way == "wire":
        otel_agent.init()
    return default_store


def summary(store):
    return [(c.user_message, c.llm_calls_count, c.tool_calls_count) for c in store.chats()]
