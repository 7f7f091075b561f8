"""The steps that are neither model calls nor tool calls: nodes of a graph, and retrievals."""

from collections.abc import Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard
from otel_agent.rules import documents
from otel_agent.rules.documents import Document
from otel_agent.spans import RetrievalContent
from otel_agent.tracing import scope
from otel_agent.tracing.failures import is_failure
from otel_agent.tracing.running_step import RunningStep
from otel_agent.tracing.scope import Ambient
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import label
from otel_agent.tracing.wrappers import Operation

# The keys under which a function may return its documents
_LIST_KEYS = ("documents", "docs", "results", "matches", "hits", "chunks", "nodes", "data")


def start_span(recorder: Recorder, name: str, attributes: Mapping[str, object]) -> Span:
    """Start the span of a step or an event, in the current chat or session."""
    chat = scope.current().chat
    shared = recorder.shared_attributes(chat)
    return Span(recorder.sink, name, {**attributes, **shared}, scope.parent_in(chat))


class Node(Operation):
    """The operation of one run of a graph's node."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        name = recorder.redactor.text(label(name))
        self._scope = scope.current()._replace(step=RunningStep("node", name))
        self._span = start_span(recorder, f"node {name}", {attr.NODE: name})

    def open(self) -> Ambient:
        return Ambient.under(self._span, self._scope)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if error is not None and is_failure(error):
            self._span.fail_with(error)
        if self._scope.chat:
            self._scope.chat.finish_step(self._span)


class Retrieval(Operation):
    """The operation of a retriever or a reranker, whose result is its documents."""

    def __init__(
        self, recorder: Recorder, name: str, query: object, candidates: object = None
    ) -> None:
        """`candidates` are the documents that a reranker is given."""
        name = recorder.redactor.text(label(name))
        self._step = RunningStep("retrieval", name)
        self._outer = scope.current().step
        self._scope = scope.current()._replace(step=self._step)
        self._query = None if query is None else label(query)
        # They are read now, since a reranker may write its scores into them.
        self._candidates = _read_documents(candidates, self._outer)
        if self._scope.chat:
            self._scope.chat.ensure_row()
        attributes = {attr.OPERATION: attr.RETRIEVAL, attr.DATA_SOURCE: name}
        self._span = start_span(recorder, f"{attr.RETRIEVAL} {name}", attributes)

    def open(self) -> Ambient:
        return Ambient.under(self._span, self._scope)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        content = RetrievalContent(self._query)
        if error is None:
            with guard:
                self._add_documents(content, result)
        elif is_failure(error):
            self._span.fail_with(error)
        if self._outer and self._outer.kind == "retrieval" and self._candidates is None:
            self._outer.scored += self._step.scored
        self._span.finish(content)

    def _add_documents(self, content: RetrievalContent, result: object) -> None:
        content.documents = _read_documents(result, self._step)
        if self._candidates is not None and content.documents is not None:
            content.dropped = documents.dropped_from(self._candidates, content.documents)
        everything = [*(content.documents or ()), *(content.dropped or ())]
        content.size = sum(len(document.get("content", "")) for document in everything)


def _read_documents(found: Any, step: RunningStep | None) -> list[Document] | None:
    """Read a list of documents, with the scores that the searches inside `step` have seen."""
    if isinstance(found, Mapping):
        found = next((found[key] for key in _LIST_KEYS if key in found), [found])
    if isinstance(found, str):
        found = [found]
    if not isinstance(found, list | tuple):  # an iterator must not be consumed
        return None
    scores = {id(document): score for document, score in step.scored} if step else {}
    read = []
    for item in found[: documents.MAX_DOCUMENTS]:
        document = documents.read_document(item)
        if "score" not in document and id(item) in scores:
            document = documents.read_document(item, scores[id(item)])
        read.append(document)
    return read
