"""Record LangChain's retrievers, vector searches and rerankers."""

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import (
    begin_reranking,
    begin_retrieval,
    hook,
    hook_subclasses,
)
from otel_agent.tracing import scope
from otel_agent.tracing.running_step import RunningStep
from otel_agent.tracing.scope import Ambient
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.wrappers import Operation

_SEARCHES = (
    "similarity_search",
    "similarity_search_with_score",
    "similarity_search_with_relevance_scores",
    "max_marginal_relevance_search",
)


def install() -> None:
    retrievers = ["BaseRetriever.invoke", "BaseRetriever.ainvoke"]
    hook("langchain_core.retrievers", retrievers, _begin_retriever)
    searches = [*_SEARCHES, *(f"a{search}" for search in _SEARCHES)]
    hook_subclasses("langchain_core.vectorstores.base", "VectorStore", searches, _begin_search)
    hook_subclasses(
        "langchain_core.documents.compressor",
        "BaseDocumentCompressor",
        ["compress_documents", "acompress_documents"],
        _begin_reranker,
    )


def _begin_retriever(recorder: Recorder, arguments: Arguments) -> Operation:
    retriever = arguments.self
    name = retriever.name or type(retriever).__name__
    return begin_retrieval(recorder, name, arguments.get(1, "input"))


def _begin_reranker(recorder: Recorder, arguments: Arguments) -> Operation | None:
    name = type(arguments.self).__name__
    return begin_reranking(recorder, name, arguments.get(2, "query"), arguments.get(1, "documents"))


def _begin_search(recorder: Recorder, arguments: Arguments) -> Operation:
    step = scope.current().step
    if step and step.kind == "retrieval":
        return _InnerSearch(step)
    return begin_retrieval(recorder, type(arguments.self).__name__, arguments.get(1, "query"))


class _InnerSearch(Operation):
    """A search for a retrieval that has its step already. It adds only the scores."""

    def __init__(self, step: RunningStep) -> None:
        self._step = step

    def open(self) -> Ambient:
        return Ambient.here()

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if isinstance(result, list):
            self._step.scored += [hit for hit in result if type(hit) is tuple and len(hit) == 2]
