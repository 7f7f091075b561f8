"""Reads a retrieved document, in whichever form a library or a program has it."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

MAX_DOCUMENTS = 200
_MAX_CHARACTERS = 4000
_CUT_NOTE_CHARACTERS = 50  # so that a text is not cut again when it is received
_TEXT_FIELDS = ("page_content", "content", "text", "document", "chunk", "body", "snippet")
_ID_FIELDS = ("id", "id_", "doc_id", "_id")
_SCORE_FIELDS = ("relevance_score", "score", "similarity", "_score", "distance")
_SOURCE_FIELDS = ("source", "url", "file_path", "file_name", "path", "title")

Document = dict[str, Any]


def read_document(item: Any, score: Any = None) -> Document:
    """Return the `id`, `score`, `source` and `content` of a document, as far as it has them."""
    if type(item) is tuple and len(item) == 2 and _as_score(item[1]) is not None:
        item, score = item
    if isinstance(item, str):
        return _known({"score": _as_score(score), "content": _as_text(item)})
    inner = _first([item], ("node", "payload")) or item  # LlamaIndex and Qdrant wrap it
    metadata = _first([inner], ("metadata", "meta"))
    places = [item, inner, metadata]
    if score is None:
        score = _first(places, _SCORE_FIELDS)
    document = {
        "id": _as_text(_first(places, _ID_FIELDS)),
        "score": _as_score(score),
        "source": _as_text(_first(places, _SOURCE_FIELDS)),
        "content": _as_text(_first([inner], _TEXT_FIELDS)),
    }
    return _known(document)


def dropped_from(candidates: list[Document], kept: list[Document]) -> list[Document]:
    """Return the candidates that are not among the kept documents.

    A compressor may shorten a document, which then still has its id.
    """
    ids = {document["id"] for document in kept if "id" in document}
    texts = {document["content"] for document in kept if "content" in document}
    return [
        candidate
        for candidate in candidates
        if candidate.get("id") not in ids and candidate.get("content") not in texts
    ]


def _first(places: list[Any], names: tuple[str, ...]) -> Any:
    """Return the first of these keys or attributes that one of the places has."""
    for place in places:
        for name in names:
            value = place.get(name) if isinstance(place, Mapping) else getattr(place, name, None)
            if value is not None and not callable(value):
                return value
    return None


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    text = str(value)
    if len(text) > _MAX_CHARACTERS + _CUT_NOTE_CHARACTERS:
        # Half a word could be half a secret, which redaction would no longer know.
        start = text[:_MAX_CHARACTERS].rpartition(" ")[0]
        text = f"{start} [cut: {len(text) - len(start)} more characters]"
    return text.encode(errors="replace").decode()


def _as_score(value: Any) -> float | None:
    """Return a number of any library's type as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    score = float(value)
    return score if math.isfinite(score) else None


def _known(document: Document) -> Document:
    return {key: value for key, value in document.items() if value is not None}
