"""Record LlamaIndex's queries, with their retrievers and rerankers."""

from typing import Any

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import (
    begin_reranking,
    begin_retrieval,
    hook,
    hook_subclasses,
    is_outside_any_chat,
)
from otel_agent.capture.frameworks.runs import FrameworkRun
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"llama-index-core": "llama_index"}

_CORE = "llama_index.core"


def install() -> None:
    queries = ["BaseQueryEngine.query", "BaseQueryEngine.aquery"]
    hook(f"{_CORE}.base.base_query_engine", queries, _begin_query)
    hook_subclasses(f"{_CORE}.chat_engine.types", "BaseChatEngine", ["chat", "achat"], _begin_query)
    retrievers = ["BaseRetriever.retrieve", "BaseRetriever.aretrieve"]
    hook(f"{_CORE}.base.base_retriever", retrievers, _begin_retriever)
    hook_subclasses(
        f"{_CORE}.postprocessor.types",
        "BaseNodePostprocessor",
        ["postprocess_nodes", "apostprocess_nodes"],
        _begin_reranker,
    )


def _text_of(query: Any) -> str | None:
    """Return a query that is given as text or as a `QueryBundle`."""
    text: str | None = getattr(query, "query_str", query)
    return text


def _begin_query(recorder: Recorder, arguments: Arguments) -> Operation | None:
    if not is_outside_any_chat(recorder):
        return None
    query = arguments.get(1, "str_or_query_bundle") or arguments.keywords.get("message")
    run = FrameworkRun(recorder)
    run.begin_chat(type(arguments.self).__name__, _text_of(query))
    return run


def _begin_retriever(recorder: Recorder, arguments: Arguments) -> Operation:
    query = _text_of(arguments.get(1, "str_or_query_bundle"))
    return begin_retrieval(recorder, type(arguments.self).__name__, query)


def _begin_reranker(recorder: Recorder, arguments: Arguments) -> Operation | None:
    name = type(arguments.self).__name__
    query = _text_of(arguments.get(2, "query_bundle") or arguments.get(3, "query_str"))
    return begin_reranking(recorder, name, query, arguments.get(1, "nodes"))
